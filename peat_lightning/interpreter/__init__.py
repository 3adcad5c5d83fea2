"""Runs Triton kernels with no GPU and no edit. `running.py` is where to start.

Triton's own interpreter does the work. These files mend where it differs from the compiler, for one run at a time.
"""
