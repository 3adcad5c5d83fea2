"""Runs first in each Python that a test starts. Collecting garbage is a third of the time of importing a trainer."""

import gc

gc.set_threshold(200_000)
