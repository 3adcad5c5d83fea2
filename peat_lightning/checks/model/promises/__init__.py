"""A model against its own promises. Each is two calls that must agree on some outputs."""
