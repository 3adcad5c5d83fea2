"""Watches one process of a run, from its start to its death."""
