"""`check_training`: does one training set-up take the same steps as another? `check.py` is where to start."""
