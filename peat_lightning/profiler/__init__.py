"""Replays samples and scores their errors."""
