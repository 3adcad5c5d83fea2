"""Which samples a run loaded, and which each step saw. Every training check records this."""
