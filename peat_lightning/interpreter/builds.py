"""One launch as Triton's compiler sees it. The compiler needs no GPU."""

import gc
from collections.abc import Mapping
from functools import cache
from importlib import import_module
from types import CellType, SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import triton
import triton.language as tl
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction, create_function_from_signature

from peat_lightning.interpreter.targets import TARGETS, CompileFailure, Problem, cause_of, causes_of, reason_of
from peat_lightning.support.messages import one_line

_binders: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


def _gpu_target(name: str) -> Any:
    return GPUTarget(*TARGETS[name][:3])


@cache
def _backend(name: str) -> Any:
    """What is imported here, no child has to import again."""
    for module in ("compiler.code_generator", "language.extra.cuda.libdevice", "language.extra.hip.libdevice"):
        import_module(f"triton.{module}")
    return make_backend(_gpu_target(name))


class Build:
    """The types, constants and options of a launch. It holds no tensor."""

    def __init__(self, kernel: Any, args: Any, kwargs: Mapping[str, Any]) -> None:
        self.kernel, self.name = kernel, kernel.fn.__name__
        if kernel.fn not in _binders:
            jitted = kernel if isinstance(kernel, JITFunction) else JITFunction(kernel.fn, **kernel.kwargs)
            _binders[kernel.fn] = create_function_from_signature(jitted.signature, jitted.params, _backend("sm80"))
        _, self._specialization, self._options = _binders[kernel.fn](*args, **kwargs)
        self._options |= {name: value for name, value in kwargs.items() if type(value) in (int, bool)}
        options = sorted(item for item in self._options.items() if item[0] not in kernel.arg_names)
        #: What the front end depends on. Alignment, and a number of warps or of stages, only matter after it.
        typed = [(kind, value) if "constexpr" in str(kind) else kind for kind, value in self._specialization]
        self.signature = repr((typed, [item for item in options if item[0] not in _OF_THE_SCHEDULE]))
        #: The same for launches that differ only in whether a number is 1 or a multiple of 16.
        declared = [name for name, note in kernel.fn.__annotations__.items() if "constexpr" in str(note)]
        outline = [
            value if name in declared else "number" if kind in ("i32", "i64") or value == 1 else kind
            for name, (kind, value) in zip(kernel.arg_names, self._specialization, strict=True)
        ]
        self.outline = kernel.fn, repr((outline, options))
        self.key = kernel.fn, repr((self._specialization, options))

    def compiled(self, target: str, *, whole: bool) -> Problem | None:
        """Only ever in a child process. Without `whole`, it stops after the front end, which finds most errors."""
        try:
            metadata = self._compile(target, whole=whole)
        except _Refused as refused:
            return Problem(CompileFailure.ERROR, str(refused))
        except Exception as error:
            if cause := cause_of(error):
                return Problem(cause, _placed(error))
            return Problem(CompileFailure.UNKNOWN, one_line(error)[:200])
        if (needed := metadata.get("shared", 0)) > (most := TARGETS[target].shared_bytes):
            message = f"it needs {needed / 1024:.0f} KiB of shared memory, and that GPU has {most // 1024} KiB"
            return Problem(CompileFailure.RESOURCES, message)
        if (threads := metadata["num_warps"] * TARGETS[target].warp_size) > _MOST_THREADS:
            return Problem(
                CompileFailure.RESOURCES, f"its num_warps makes {threads} threads, and a GPU takes {_MOST_THREADS}"
            )
        return None

    def _compile(self, name: str, *, whole: bool) -> dict[str, Any]:
        """As `triton.compile` does, but with no cache on disk, which would grow by megabytes for each variation."""
        self.kernel, target = _for_the_compiler(self.kernel), _gpu_target(name)
        triton.runtime.driver._active = SimpleNamespace(get_current_target=lambda: target)
        backend, values = _backend(name), dict(enumerate(value for _, value in self._specialization))
        try:
            options, *typing = self.kernel._pack_args(backend, self._options, values, self._specialization, None)
        except (KeyError, ValueError, AssertionError) as error:  # a launch's option that this GPU does not take
            raise _Refused(str(error.args[0] if error.args else error)) from error
        source, context, stages = ASTSource(self.kernel, *typing), ir.context(), dict[str, Any]()
        ir.load_dialects(context)
        backend.load_dialects(context)
        backend.add_stages(stages, options, source.language)
        functions, metadata = backend.get_codegen_implementation(options), {"target": target, **vars(options)}
        try:
            module = source.make_ir(target, options, functions, backend.get_module_map(), context)
            for stage in stages.values() if whole else ():
                module = stage(module, metadata)
        except RuntimeError as error:
            if any(words in str(error) for words in _OF_A_PASS):
                raise _Refused(reason_of(error)) from error
            raise
        return metadata


_MOST_THREADS = 1024
_OF_THE_SCHEDULE = ("num_warps", "num_stages")
#: MLIR's errors reach Python as these. Any other may come from a tool that is missing.
_OF_A_PASS = ("PassManager::run failed", "error encountered during parsing", "Unsupported function referenced")


class _Refused(Exception):
    pass


def _for_the_compiler(kernel: Any) -> Any:
    """Under `TRITON_INTERPRET=1`, each `triton.jit` has made something that the compiler cannot read."""
    triton.knobs.runtime.interpret = False
    if InterpretedFunction not in (type(kernel), type(tl.zeros)):
        return kernel
    gc.unfreeze()
    found = [item for item in gc.get_objects() if type(item) is InterpretedFunction]
    twins = {id(item): JITFunction(item.fn, **item.kwargs) for item in found}
    for holder in gc.get_referrers(*found):
        if type(holder) is dict:
            holder.update({key: twins[id(value)] for key, value in holder.items() if id(value) in twins})
        elif type(holder) is CellType:
            holder.cell_contents = twins[id(holder.cell_contents)]
    for name in [name for name in vars(tl.tensor) if isinstance(getattr(tl, name, None), JITFunction)]:
        setattr(tl.tensor, name, getattr(tl, name))  # as in `x.sum()`
    return twins.get(id(kernel), kernel)


def _placed(error: BaseException) -> str:
    """The compiler's message, with the innermost line of the kernel that it names."""
    chain = causes_of(error)
    places = [(link.src, link.node) for link in chain if getattr(link, "src", None) and hasattr(link.node, "lineno")]  # type: ignore[attr-defined]
    lines = [source.splitlines()[node.lineno - 1].strip() for source, node in places]
    reason = next((text for link in chain[::-1] if (text := reason_of(link))), "")
    reason += "; that function takes no such dtype" * (type(chain[-1]) is KeyError and "triton.language." in reason)
    return reason + (f" (in `{lines[0 if len(lines) > 2 else -1][:120]}`)" if lines else "")
