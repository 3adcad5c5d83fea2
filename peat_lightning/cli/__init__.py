"""The `peat` command. Only `main` is imported at start, so that `--help` needs no torch."""
