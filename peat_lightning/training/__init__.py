"""The callbacks, an adapter for each trainer, and the interception of layers."""
