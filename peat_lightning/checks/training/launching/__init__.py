"""Starts a run in fresh processes: those that the user's own launcher would start, or as `torchrun` would."""
