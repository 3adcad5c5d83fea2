"""The built-in ops. A file in here lists its own in `BUILT_IN`, and the registry finds them."""
