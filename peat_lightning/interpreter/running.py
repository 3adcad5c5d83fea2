"""Turns the interpreter on for one run. It loads without Triton."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module

import torch

from peat_lightning.interpreter.fake_cuda import as_cuda
from peat_lightning.interpreter.launches import Launch, Launches
from peat_lightning.support.private_names import first_missing
from peat_lightning.support.torch_names import as_written

#: Below `triton.runtime`. Releases before 3.6 lack the first, and so cannot undo their own patches.
TRITONS_NAMES = (
    "interpreter._LangPatchScope",
    "interpreter._patch_lang",
    "interpreter._get_np_dtype",
    "interpreter._implicit_cvt",
    "interpreter._MISSING",
    "interpreter.GridExecutor._init_args_hst",
    "interpreter.GridExecutor._restore_args_dev",
    "jit.JITFunction._pack_args",
    "jit.create_function_from_signature",
)


def why_no_interpreter() -> str | None:
    import_module("triton.runtime.interpreter")
    if (name := first_missing(sys.modules["triton.runtime"], TRITONS_NAMES)) is None:
        return None
    return f"this Triton cannot run with no GPU, since it has no triton.runtime.{name}; install one from 3.6 to 3.8"


def can_interpret() -> bool:
    """Triton is only touched if the user's code has imported it."""
    return "triton" in sys.modules and why_no_interpreter() is None


@contextmanager
def launching(launches: Launches, *, fake_cuda: bool, has_a_host: bool = False) -> Iterator[None]:
    """With `fake_cuda`, the user's code takes the CPU for a CUDA device."""
    with ExitStack() as inside:
        if can_interpret():
            from peat_lightning.interpreter.executing import executing
            from peat_lightning.interpreter.tuning import tuning

            inside.enter_context(executing(launches))
            inside.enter_context(tuning(launches))
        if fake_cuda:
            inside.enter_context(as_cuda(has_a_host=has_a_host))
            inside.enter_context(as_written())
        yield


@contextmanager
def interpreted(
    config: int = 0, *, tuning: bool = False, reverse: bool = False, cuda: bool = True, tf32: bool = True
) -> Iterator[None]:
    """Runs Triton kernels on the CPU as a check does, for a reproducer or a script of your own.

        with interpreted():
            y = softmax(torch.randn(8, 100, device="cuda"))

    Each autotuner takes its `config`-th configuration, with `tuning` after timing them. `reverse` runs a grid's last
    program first. With `cuda`, and no GPU, the CPU stands in for one. Without `tf32`, `tl.dot` keeps all of FP32. A
    launch that compiles for no GPU raises `RuntimeError`, and an access outside a tensor `IndexError`.
    """
    import_module("triton")
    launches = Launches(Launch(config, tuning, reverse, ieee=not tf32))
    with launching(launches, fake_cuda=cuda and not torch.cuda.is_available()):
        yield
    if launches.strays:
        raise IndexError(next(iter(launches.strays)))
