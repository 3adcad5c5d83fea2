"""Every check that applies to an unedited training command."""
