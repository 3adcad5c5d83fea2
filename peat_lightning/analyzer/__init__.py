"""Ranges and correlations of a profile."""
