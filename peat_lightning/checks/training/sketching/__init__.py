"""Compares two runs by a few numbers for each tensor, where neither may store its tensors."""
