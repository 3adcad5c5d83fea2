"""One file for each promise of a model. Each has a `PROMISE`, and no list names it."""
