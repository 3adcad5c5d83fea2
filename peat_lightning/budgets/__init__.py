"""What a call should give: each result's FP64 answer and budget. `choice.expect` makes that `Expected`."""
