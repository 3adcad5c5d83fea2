"""Kernels with known answers, in plain PyTorch, for the detection benchmark and the tests."""
