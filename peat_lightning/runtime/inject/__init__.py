"""A `Fault` or a `Swap`, fitted to one run."""
