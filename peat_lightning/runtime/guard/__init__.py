"""Watches each step, runs a suspect one again, and repairs or skips it. `session.py` is where to start."""
