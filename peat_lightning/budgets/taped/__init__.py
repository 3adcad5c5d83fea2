"""Tapes a reference's ATen calls, and runs them again in another dtype."""
