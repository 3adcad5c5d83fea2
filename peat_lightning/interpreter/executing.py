"""One launch of a Triton kernel, program by program."""

import inspect
import itertools
import math
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from traceback import extract_tb
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import triton.language as tl
from torch import Tensor
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction, TensorWrapper

from peat_lightning.interpreter.arithmetic import Reduction, Scan, numpy_dtype
from peat_lightning.interpreter.builds import Build
from peat_lightning.interpreter.compiler import require_compilable
from peat_lightning.interpreter.host import is_on_the_host
from peat_lightning.interpreter.launches import Builds, Launches, Uninterpretable
from peat_lightning.interpreter.memory import CheckedBuilder
from peat_lightning.interpreter.targets import CompileFailure, Rejected
from peat_lightning.interpreter.translation import Language, plain
from peat_lightning.support.deadline import require_time
from peat_lightning.support.messages import one_line, without_warnings
from peat_lightning.support.torch_names import tree_leaves

#: CUDA's limits on a grid.
_MOST_PROGRAMS = (2**31 - 1, 65535, 65535)
_FORETELLING = 64


def is_on_a_gpu(arguments: Iterable[Any]) -> bool:
    return any(tensor.device.type in ("cuda", "xpu") for tensor in _tensors(arguments))


def _tensors(arguments: Iterable[Any]) -> Iterator[Tensor]:
    """A reinterpreted tensor and a descriptor each have a `base`."""
    leaves = (leaf if isinstance(leaf, Tensor) else getattr(leaf, "base", None) for leaf in tree_leaves([*arguments]))
    held = (leaf.base if isinstance(leaf, TensorWrapper) else leaf for leaf in leaves)
    return (leaf for leaf in held if isinstance(leaf, Tensor))


@contextmanager
def executing(launches: Launches) -> Iterator[None]:
    """A kernel on a GPU's tensors is still compiled, unless it was defined under `TRITON_INTERPRET=1`."""
    compiled_run = JITFunction.run
    machine = cache(partial(_Machine, launches))

    def run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if isinstance(kernel, JITFunction) and is_on_a_gpu([*args, *kwargs.values()]):
            return compiled_run(kernel, *args, grid=grid, warmup=warmup, **kwargs)
        if hasattr(os, "fork"):
            _compile(Build(kernel, args, kwargs), launches, is_warmup=warmup)
        if not warmup:
            machine().launch(kernel, grid, args, kwargs)
        return _Compiled(kernel)

    with ExitStack() as inside:
        for kind in (JITFunction, interpreter.InterpretedFunction):
            inside.enter_context(patch.object(kind, "run", run))
        yield


def _compile(build: Build, launches: Launches, *, is_warmup: bool) -> None:
    if not is_warmup:
        require_compilable(build, launches.targets)
    if launches.builds is not None:
        launches.builds.append(Builds([build]))


class _Compiled:
    """What a launch returns. Launchers size their grids by it."""

    n_regs, n_spills, metadata = 32, 0, SimpleNamespace(shared=1024)

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel

    def _init_handles(self) -> None: ...

    def __getitem__(self, grid: Any) -> Any:
        return self._kernel[grid]


@cache
def _tritons_patches() -> list[tuple[Any, str, Any, Any]]:
    """Each with its owner, name, old value and new value. Triton's interpreter would find them anew in every call."""
    scope = interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    patches = [(owner, name, old, inspect.getattr_static(owner, name)) for owner, name, old in scope._changes]
    scope.restore()
    return patches


class _Machine:
    def __init__(self, launches: Launches) -> None:
        self._launches, self._builder = launches, CheckedBuilder(launches)
        self._semantic = TritonSemantic(self._builder)
        self._language = language = Language(self._semantic, launches.lines)
        ours = {"range": language.range, **dict.fromkeys(("static_assert", "static_print"), lambda *_, **__: None)}
        self._patches = [(owner, name, ours.get(name, new)) for owner, name, _, new in _tritons_patches()]
        replaced = (patch for patch in _tritons_patches() if isinstance(patch[2], FunctionType | type))
        language.aliases |= {old: ours.get(name, new) for _, name, old, new in replaced}
        inner = {"interpreter_semantic": self._semantic, "interpreter_builder": self._builder}
        inner |= {"ReduceOps": Reduction, "ScanOps": Scan, "_get_np_dtype": numpy_dtype}
        self._patches += [(interpreter, name, value) for name, value in inner.items()]
        for kind in (JITFunction, interpreter.InterpretedFunction):
            self._patches.append(
                (kind, "__call__", lambda function, *args, **kwargs: language.of(function)(*args, **kwargs))
            )
        self._patches.append(
            (JITFunction, "__get__", lambda function, at, _: function if at is None else MethodType(function, at))
        )

    def launch(self, kernel: Any, grid: Any, args: Any, kwargs: dict[str, Any]) -> None:
        executor = interpreter.GridExecutor(kernel.fn, kernel.arg_names, grid)
        kwargs = {name: value for name, value in kwargs.items() if name in kernel.arg_names}  # the rest are options
        for hook in kernel.pre_run_hooks:
            hook(*args, **kwargs)
        on_host = executor._init_args_hst(args, kwargs)
        (bound := inspect.signature(kernel.fn).bind(*on_host[0], **on_host[1])).apply_defaults()
        sizes = self._sizes(grid(dict(bound.arguments)) if callable(grid) else grid)
        tensors = {name: [*_tensors([value])] for name, value in bound.arguments.items()}
        if hosted := [name for name in tensors if any(t.numel() and is_on_the_host(t) for t in tensors[name])]:
            self._launches.has_met_the_host = True
            raise Rejected(
                f"{kernel.fn.__name__} gets a CPU tensor as {hosted[0]}, since that was made with no device="
            )
        self._builder.begin(tensors, sizes)
        self._launches.count += 1
        with self._patched(), self._blamed(kernel):
            kinds = inspect.get_annotations(kernel.fn)
            given = {
                name: plain(value) if name in executor.constexprs else self._argument(value, kinds.get(name))
                for name, value in bound.arguments.items()
            }
            function, step = self._language.of(kernel), -1 if self._launches.launch.reverse else 1
            start, programs = time.monotonic(), itertools.product(*(range(size)[::step] for size in reversed(sizes)))
            for done, (z, y, x) in enumerate(programs):
                if done == _FORETELLING:  # a launch that cannot finish in time is given up at once
                    require_time((time.monotonic() - start) * (math.prod(sizes) / done - 1))
                self._builder.set_grid_idx(x, y, z)
                function(**given)
        executor._restore_args_dev(args, on_host[0], kwargs, on_host[1])

    def _sizes(self, grid: Any) -> list[int]:
        if any(
            isinstance(size, float | np.floating) or (isinstance(size, Tensor) and size.is_floating_point())
            for size in grid
        ):
            raise Rejected(f"its grid, {tuple(grid)}, holds a float; divide with // or triton.cdiv")
        sizes = [*map(int, grid), 1, 1][: max(3, len(grid))]
        if len(sizes) > 3 or any(size > most for size, most in zip(sizes, _MOST_PROGRAMS, strict=False)):
            raise Rejected(f"CUDA launches no grid of {tuple(grid)}", CompileFailure.SIZE)
        return sizes

    def _argument(self, value: Any, annotation: Any) -> Any:
        if isinstance(value, int | float) and isinstance(annotation, tl.dtype):
            return self._semantic.scalar_constant(value, annotation)
        if isinstance(value, float):  # the interpreter would leave it a Python number, which takes on bf16
            return self._semantic.scalar_constant(value, tl.float32)
        return interpreter._implicit_cvt(plain(value))

    @contextmanager
    def _patched(self) -> Iterator[None]:
        scope, tracer = interpreter._LangPatchScope(), sys.gettrace()
        try:
            for owner, name, value in self._patches:
                scope._changes.append((owner, name, vars(owner).get(name, interpreter._MISSING)))
                setattr(owner, name, value)
            if getattr(tracer, "is_ours", False):  # a translated kernel notes its own lines, far more cheaply
                sys.settrace(None)
            with np.errstate(all="ignore"), without_warnings():
                yield
        finally:
            sys.settrace(tracer)
            scope.restore()

    @contextmanager
    def _blamed(self, kernel: Callable[..., Any]) -> Iterator[None]:
        """A compiled kernel raises nothing. So an error is a gap in the interpreter."""
        try:
            yield
        except Uninterpretable:
            raise
        except Exception as error:
            frames = extract_tb(error.__traceback__)
            files = {code.co_filename for code in self._launches.lines}
            kernel_frames = [frame for frame in frames if frame.filename in files]
            place = f"{kernel_frames[-1].filename}:{kernel_frames[-1].lineno}" if kernel_frames else kernel.__name__
            raise Uninterpretable(f"Triton's interpreter cannot run {place} ({one_line(error)[:150]})") from error
