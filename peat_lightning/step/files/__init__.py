"""Lets the user's code run with no harm to their files. `protecting.py` stands in for the calls that touch one."""
