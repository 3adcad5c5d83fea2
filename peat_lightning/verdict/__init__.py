"""The one way to a verdict: cases are run, judged and explained. `decide.py` is where to start."""
