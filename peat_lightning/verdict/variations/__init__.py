"""Harder calls than the user's own, since a bug's trigger is seldom in a unit test's inputs.

A file in here lists its generators in `VARIES`, under their family, and `catalogue.py` finds them. None needs to know
whether its call is valid: one that the reference refuses is counted as not tried.
"""
