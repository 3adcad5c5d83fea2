"""Compares the traces of a resumed run with those of a whole one. Nothing here runs the user's code."""
