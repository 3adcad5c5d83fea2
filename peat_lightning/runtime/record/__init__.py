"""Observes steps, and writes them to a recording."""
