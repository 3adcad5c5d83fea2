"""Shrinks a failing case, and writes it to a folder."""

import ast
import inspect
import os
import re
import sys
from collections.abc import Callable
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from peat_lightning.ops.call import Call
from peat_lightning.ops.op import crop
from peat_lightning.support.messages import PeatError
from peat_lightning.support.names import slug
from peat_lightning.support.tensors import with_strides
from peat_lightning.verdict.case import Reruns
from peat_lightning.verdict.examine import Examined, examine
from peat_lightning.verdict.findings import Finding
from peat_lightning.verdict.judge.ruling import NUMERICAL
from peat_lightning.verdict.reproducer.script import MARK, Script
from peat_lightning.verdict.variations.integers import lengths_in
from peat_lightning.verdict.variations.resizing import resizable_lengths, with_length
from peat_lightning.verdict.variations.variation import if_possible, varied

#: A race need not show in every call.
_CALLS = 3
#: Each trial needs a reference of its own.
_MOST_TRIALS = 60


def write_reproducer(
    given: Any, shown: Examined, finding: Finding, folder: Path, source: str | None, suffix: str, as_cuda: bool
) -> Path:
    """`given` is the kernel as the user passed it, and `shown` the finding's case."""
    source = source or _source_of(given)
    loading = _loading(source, folder)
    case = replace(shown.case, reruns=Reruns.SAME)
    kinds = [finding.kind, *(NUMERICAL if finding.kind in (*NUMERICAL, "shared_buffer") else ())]

    def failure(call: Call) -> Examined | None:
        runs = (examine(replace(case, load=lambda: call)) for _ in range(_CALLS))
        found = (run for run in runs for f in run.ruling.findings if f.kind in kinds and f.output == finding.output)
        return next(found, None)

    call = case.load()
    if finding.kind != "nan_lost":
        smallest = shrunk(call, lambda smaller: failure(smaller) is not None)
        call, shown = (smallest, again) if (again := failure(smallest)) else (call, shown)
    assert shown.expected is not None
    test = _free_name(folder, re.sub(r"\W", "_", slug(_parts(source)[1].removesuffix(".apply"))) + suffix)
    script = Script(finding, call, shown.expected, shown.results, given)
    is_triton = shown.launches and (shown.launches.count or shown.launches.configs)
    launch = f"{call.launch.config}, tuning={call.launch.tuning}, reverse={call.launch.reverse}, cuda={as_cuda}"
    launch += ", tf32=False" * call.launch.ieee
    text, stored = script.render(loading, launch if is_triton else None), script.stored
    folder.mkdir(parents=True, exist_ok=True)
    if test.exists():
        test.with_suffix(".safetensors").unlink(missing_ok=True)
    if stored:
        test.with_suffix(".safetensors").write_bytes(save(stored))
    test.write_text(text, "utf-8")
    return test


def _loading(source: str, folder: Path) -> list[str]:
    """The lines that define `kernel`. The user's text enters them only as a literal or a checked name."""
    where, name, arguments = _parts(source)
    seeding = ["torch.manual_seed(0)"] * bool(arguments)  # as it was when the module was built
    if not where.endswith(".py"):
        return [*seeding, f"kernel = import_module({where!r}).{name}{arguments}"]
    relative = Path(os.path.relpath(Path(where).parent.resolve(), folder.resolve())).as_posix()
    return [
        f"sys.path.insert(0, str(Path(__file__).parent / {relative!r}))",
        *seeding,
        f"kernel = import_module({Path(where).stem!r}).{name}{arguments}",
    ]


def _parts(source: str) -> tuple[str, str, str]:
    """A class may have the literal arguments that build it: `file.py:Model(16, 0.5)`."""
    match = re.fullmatch(r"(.+):((?:[^\W\d]\w*\.)*[^\W\d]\w*)(\(.*\))?", source, re.DOTALL)
    try:
        arguments = ast.literal_eval(f"[{match[3][1:-1]}]") if match and match[3] else None
    except (SyntaxError, ValueError):
        match = None
    if match is None:
        raise PeatError(f"kernel={source!r} names no function; write module:function or file.py:function")
    return match[1], match[2], "" if arguments is None else f"({repr(arguments)[1:-1]})"


def _free_name(folder: Path, op: str) -> Path:
    """An earlier reproducer is replaced. A file of the user's is not."""
    names = (folder / f"test_{op}{f'_{index}' if index > 1 else ''}.py" for index in count(1))
    return next(path for path in names if not path.exists() or path.read_bytes().startswith(MARK.encode()))


def _source_of(kernel: Any) -> str:
    if inspect.isclass(owner := getattr(kernel, "__self__", None)):  # an `autograd.Function`'s `apply`
        return f"{_source_of(owner)}.{kernel.__name__}"
    name, module = getattr(kernel, "__qualname__", "<"), sys.modules.get(getattr(kernel, "__module__", ""))
    if "<" in name or module is None:
        raise PeatError("the kernel cannot be imported by its name; pass kernel='module:name' or 'file.py:name'")
    if "." in module.__name__ or not hasattr(module, "__file__"):
        return f"{module.__name__}:{name}"
    return f"{inspect.getfile(module)}:{name}"


def shrunk(call: Call, still_fails: Callable[[Call], bool]) -> Call:
    """Each length in turn, the longest first, takes the least size at which the call still fails."""
    settled: set[int] = set()
    trials = 0
    while lengths := [length for length in resizable_lengths(call) if length not in settled]:
        length, others = max(lengths), set(lengths_in(call))
        settled.add(length)
        # A length that meets another would be tied to it. One past a power of two leaves a block its tail.
        sizes = (1, 2, 3, 4, *(2**power + extra for power in range(2, length.bit_length()) for extra in (1, 2**power)))
        for new in (size for size in sizes if size < length and (size == 1 or size not in others - settled)):
            smaller = _smaller(call, length, new) if trials < _MOST_TRIALS else None
            trials += smaller is not None
            if smaller is not None and still_fails(smaller):
                call, settled = smaller, settled | {new}
                break
    return call


def _smaller(call: Call, length: int, new: int) -> Call | None:
    if (small := if_possible(varied, with_length(call, length, new))) is None:
        return None
    kept = {name: crop(call.grad_outputs[name], t.shape) for name, t in small.grad_outputs.items()}
    if all(t is not None and t.shape == small.grad_outputs[name].shape for name, t in kept.items()):
        small = small.but(grad_outputs=kept, loss_scale=call.loss_scale)
    gradients = {name: _laid_out_like(t, call.grad_outputs[name]) for name, t in small.grad_outputs.items()}
    tensors = {name: _laid_out_like(tensor, call[name]) for name, tensor in small.tensors.items()}
    return small.replace(tensors).but(grad_outputs=gradients)


def _laid_out_like(values: Tensor, model: Tensor) -> Tensor:
    """With the model's order of axes, its expanded axes, a gap where it has one, and an offset if it has one."""
    if values.shape == model.shape or values.dim() != model.dim():
        return model if values.shape == model.shape and torch.equal(values, model) else values
    strides, ours, theirs = [0] * model.dim(), 1, 1
    for dim in sorted((dim for dim in range(model.dim()) if model.stride(dim)), key=model.stride):
        strides[dim] = 2 * ours if model.stride(dim) > theirs and model.shape[dim] > 1 else ours
        ours, theirs = strides[dim] * max(values.shape[dim], 1), max(theirs, model.stride(dim) * model.shape[dim])
    laid_out = with_strides(values, tuple(strides), values.device)
    if not model.storage_offset():
        return laid_out
    flat = laid_out.as_strided((laid_out.untyped_storage().nbytes() // laid_out.element_size(),), (1,))
    return torch.cat([flat.new_zeros(16), flat]).as_strided(values.shape, strides, 16)
