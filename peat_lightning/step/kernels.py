"""Stands in for ops where they reach the device's kernels, below autograd, autocast and every tensor subclass.

A dispatch mode would be simpler, but torch notices one. It then picks other formulas, as for `cumprod`'s gradient, and
runs compiled code eagerly. Both change a run's bits.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from peat_lightning.support.torch_names import LAST_KEY, OpOverload, remove_kernels, run_device_kernel

#: It gets the op, a function that runs its kernel, and the call's positional and keyword arguments.
KernelWrapper = Callable[[OpOverload, Callable[..., Any], Any, dict[str, Any]], Any]
#: Another thread may be entering one of our kernels just as it is removed, so the last ones are not freed yet.
_last_kernels: list[object] = []


@contextmanager
def around_kernels(ops: Iterable[OpOverload], wrapper: KernelWrapper) -> Iterator[None]:
    """The dispatcher is the whole process's, so `wrapper` is called on every thread."""

    def kernel(op: OpOverload, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(op, partial(run_device_kernel, op, keys), args, kwargs)

    library, kernels = torch.library.Library("aten", "IMPL"), []
    try:
        for op in ops:
            library.impl(op, torch.compiler.disable(partial(kernel, op)), LAST_KEY, with_keyset=True)
            kernels += [torch.library.get_kernel(op, LAST_KEY)] if hasattr(torch.library, "get_kernel") else []
        yield
    finally:
        _last_kernels[:] = kernels
        remove_kernels(library)
