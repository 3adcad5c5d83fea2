"""A `PEATCallback` at work: its scores and its logs."""
