"""Says what a fault probably is. It adds words, and may grade a fault as `imprecise`, but drops none."""
