"""One file per op family."""
