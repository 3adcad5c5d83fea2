"""Finds a model's layers, stands in for them during one micro-batch, and captures or strikes their calls."""
