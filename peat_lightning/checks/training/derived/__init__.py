"""Derives the plain run from the Lightning or Hugging Face `Trainer` that a side starts."""
