"""From traces to a verdict. Nothing in here runs a side, or reads a file. Start at `ruling.py`."""
