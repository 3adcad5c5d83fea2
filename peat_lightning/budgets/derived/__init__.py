"""Budgets of built-in ops by formula, which is only a faster way to what the replay gives."""
