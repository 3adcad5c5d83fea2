"""Runs one side of a check, with no callback and no edit, and leaves a `Trace`. `side.py` is where to start."""
