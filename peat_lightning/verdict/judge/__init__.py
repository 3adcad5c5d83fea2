"""Decides between a pass and a fault, from results, answers and budgets alone."""
