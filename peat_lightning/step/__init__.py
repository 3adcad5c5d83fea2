"""The one way to watch a training step: what is patched, what happens in it, and what it can change."""
