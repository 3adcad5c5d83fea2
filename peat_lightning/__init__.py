"""Test training kernels in the context of real training (PEAT, arXiv 2609.13544)."""

import lazy_loader

__version__ = "0.1.0"

# `__init__.pyi` lists the public names. Each is imported on first use, so that `peat` starts without torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
