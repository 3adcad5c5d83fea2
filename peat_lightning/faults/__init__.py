"""Error models, and where and when they strike."""
