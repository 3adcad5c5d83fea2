"""A tensor for an argument that the example leaves None. Its shape is a guess, among those that the reference takes."""

import math
import re
from collections.abc import Iterator
from functools import partial
from itertools import combinations

import torch
from torch import Tensor

from peat_lightning.ops.call import Call
from peat_lightning.ops.function import FunctionOp
from peat_lightning.support.tensors import uniform_noise
from peat_lightning.support.torch_names import OpLog, as_written
from peat_lightning.verdict.variations.integers import label_tensors
from peat_lightning.verdict.variations.settings import if_it_matters, never_given, settings_of
from peat_lightning.verdict.variations.variation import Pairing, Variation, accepted, gives_the_same, if_possible

#: Nothing says which values these may have.
_STRUCTURED = re.compile(r"^cu_|idx|ind(ex|ices)|ids?$|offset|pos|table|label|target|^out|cos|sin$|dim|seed|slot")
_MASK, _LENGTHS = re.compile(r"mask|padding|valid|keep"), re.compile(r"len(s|gths?)?$")
_INDICES = re.compile(r"idx|ind(ex|ices)|slot")
_MOST_SHAPES = 80


def optional_tensors(call: Call) -> Iterator[Variation]:
    """Larger shapes come first, since a kernel that expects a smaller one stays inside them."""
    notes = {name: str(annotation) for name, (value, annotation) in settings_of(call).items() if value is None}
    tensors = [name for name, note in notes.items() if "Tensor" in note or note.endswith("_empty'>")]
    for name in (name for name in tensors if _INDICES.search(name) and isinstance(call.op, FunctionOp)):
        yield from _like_other_indices(call, name)
    names = [name for name in never_given(call) if name in tensors and not _STRUCTURED.search(name)]
    shapes = _shapes(call) if names else []
    for name in names:
        for kind, shape in _guesses(name, shapes):
            key = f"option.{name}={kind}{list(shape)}".replace(" ", "")
            words, make = f"a {kind} {name} of shape {shape}", partial(_with_tensor, call, name, kind, shape)
            yield Variation(key, words, make, pairing=Pairing.LEAD, factor=name, guess=name, may_be_refused=True)


def _like_other_indices(call: Call, name: str) -> Iterator[Variation]:
    """Slots in a cache, say. They lie past those of the other argument, so that no two calls meet in one."""
    for other in (other for other in label_tensors(call) if _INDICES.search(other) and call[other].dim() == 1):
        make = partial(if_possible, if_it_matters, call, name, call[other] + call[other].max() + 1)
        key, words = f"option.{name}=after[{other}]", f"{name} past {other}"
        yield Variation(key, words, make, pairing=Pairing.LEAD, factor=name, guess=name, may_be_refused=True)


def _shapes(call: Call) -> list[tuple[int, ...]]:
    """Those of the tensors that the reference reads or makes, with any of their axes left out."""
    with as_written(), OpLog() as log:
        accepted(call.but(grad_outputs={}))
    made = (result for _, _, results in log.calls for result in results if isinstance(result, torch.Size))
    whole = dict.fromkeys(
        tuple(shape) for shape in (*(t.shape for t in call.tensors.values()), *made) if len(shape) < 6
    )
    parts = (part for shape in whole for rank in range(len(shape), 0, -1) for part in combinations(shape, rank))
    return list(dict.fromkeys(part for part in parts if min(part) > 1 or part in whole))[:_MOST_SHAPES]


def _guesses(name: str, shapes: list[tuple[int, ...]]) -> list[tuple[str, tuple[int, ...]]]:
    if _LENGTHS.search(name):
        return [("whole", shape) for shape in shapes if len(shape) == 1]
    if not _MASK.search(name):
        return [("float", shape) for shape in sorted(shapes, key=math.prod, reverse=True)]
    shared = [shape for b, _, q, k in (s for s in shapes if len(s) == 4) for shape in ((b, 1, q, k), (b, 1, 1, k))]
    ranked = sorted(dict.fromkeys([*shapes, *shared]), key=math.prod, reverse=True)
    return [(kind, shape) for shape in ranked for kind in ("boolean", "additive")]


def _values(call: Call, kind: str, shape: tuple[int, ...]) -> Tensor:
    draws, dtype = uniform_noise(shape, call.device), call.input.dtype
    if kind == "float":  # positive, so that it may be a weight, a scale or a variance
        return (0.7 + draws).to(dtype if dtype.itemsize > 1 else torch.float32)
    if kind == "whole":
        return (2 + (draws + 0.5) * (min(call.input.shape[1:], default=2) - 2)).to(torch.int32)
    hidden = (draws > 0.25) & (torch.arange(shape[-1], device=call.device) > 0)
    return ~hidden if kind == "boolean" else torch.zeros_like(draws, dtype=dtype).masked_fill(hidden, -1e4)


def _is_used_in_part(call: Call, name: str) -> bool:
    """A reference that only indexes the start of a tensor takes many shapes that are not meant."""
    changed = call[name].clone()
    changed.view(-1)[changed.numel() // 2 :] *= 2
    return bool(if_possible(gives_the_same, call, call.replace({name: changed})))


def _with_tensor(call: Call, name: str, kind: str, shape: tuple[int, ...]) -> Call | None:
    """It gets a gradient if the reference gives one. The kernel need not."""
    values, before = _values(call, kind, shape), accepted(call).outputs
    optional = call.but(known=call.known._replace(optional=call.known.optional | {name}))
    wanting = optional.but(requires_grad=call.requires_grad | {name})
    for base in (wanting, call) if kind == "float" and call.grad_outputs else (call,):
        if found := if_possible(if_it_matters, base, name, values):
            if kind == "float" and _is_used_in_part(found, name):
                return None
            after = accepted(found).outputs
            return found if all(key in after and after[key].shape == before[key].shape for key in before) else None
    return None


VARIES = {"option": optional_tensors}
