"""What Triton's interpreter lacks, so that Liger's and flash-linear-attention's kernels run on a CPU.

Call `stand_in` before either is imported.
"""

import os


def stand_in():
    os.environ["TRITON_INTERPRET"] = "1"
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime.autotuner import Autotuner

    libdevice.rsqrt = lambda x: tl.math.rsqrt(x)
    libdevice.tanh = lambda x: _tanh(tl, x)
    Autotuner.prune_configs = lambda self, kwargs: self.configs[:1]
    Autotuner._bench = lambda self, *args, **kwargs: [1.0] * 3


def _tanh(tl, x):
    import numpy as np
    from triton.runtime.interpreter import TensorHandle

    return tl.core.tensor(TensorHandle(np.tanh(x.handle.data), x.handle.dtype), x.type)
