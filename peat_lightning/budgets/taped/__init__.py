"""The machinery of the replayed budget: a tape of ATen calls, and its replays, exact or with noise."""
