"""A model against another implementation of it. Tensors and weights are matched by value, and not by name."""
