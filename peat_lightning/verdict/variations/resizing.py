"""A call with other lengths. What is equal in the example stays equal, and what has a structure keeps it."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from peat_lightning.ops.blueprint import Blueprint
from peat_lightning.ops.builtin.conv import Conv
from peat_lightning.ops.call import Call
from peat_lightning.ops.op import BuiltinOp
from peat_lightning.ops.running import Pass
from peat_lightning.support.tensors import is_real, uniform_noise
from peat_lightning.support.torch_names import OpLog
from peat_lightning.verdict.variations import integers
from peat_lightning.verdict.variations.integers import Meaning, has_distinct_rows, is_integral, lengths_in
from peat_lightning.verdict.variations.variation import accepted, free_tensors, if_possible

#: A tensor's name, and one of its dimensions.
Axis = tuple[str, int]
#: What one call of an op costs a replay, in elements.
_CALL_COST = 1500


def resizable_lengths(call: Call) -> list[int]:
    """Not 1, which may be a broadcast, nor one along which a tensor repeats itself, as RoPE's tables do."""
    free = free_tensors(call)
    tables = (tensor for name, tensor in call.tensors.items() if name not in free and is_real(tensor))
    fixed = {length for table in tables for dim, length in enumerate(table.shape) if _repeats(table, dim)}
    return [length for length in lengths_in(call) if length > 1 and length not in fixed]


def _repeats(tensor: Tensor, dim: int) -> bool:
    """In halves or in pairs, and not merely because it is constant along the axis."""
    if tensor.shape[dim] % 2 or tensor.shape[dim] < 4 or not tensor.diff(dim=dim).nan_to_num().any():
        return False
    halves, pairs = tensor.chunk(2, dim), tensor.unflatten(dim, (-1, 2)).unbind(dim + 1)
    return any(torch.equal(first.abs(), second.abs()) for first, second in (halves, pairs))


def resized(call: Call, lengths: Mapping[int, int], only: Collection[Axis] | None = None) -> Call | None:
    """The call with every axis, or `only` these, at its new length. None if the reference refuses it.

    A setting that equals an old length, as `normalized_shape` does, follows if the reference needs it to.
    """
    changed = _with_tensors(call, lengths, only)
    if changed is None or if_possible(accepted, changed) is not None:
        return changed
    geometry = {"stride", "padding", "dilation"} if isinstance(call.op, Conv) else set()
    own = call.arguments.keys() - call.tensors.keys() - geometry
    followed = {name: _following(changed[name], lengths) for name in own if changed[name] is call[name]}
    return changed if if_possible(accepted, changed := changed.replace(followed)) else None


def with_length(call: Call, length: int, new: int) -> Call | None:
    """If the reference refuses that, the lengths that are its multiples follow it, as a fused pair of weights needs."""
    allowed = resizable_lengths(call)
    multiples = [other for other in lengths_in(call) if other > length and other % length == 0 and other <= 8 * length]
    choices = [{}, *({other: other // length * new} for other in multiples if other in allowed)]
    return next(filter(None, (resized(call, {length: new, **others}) for others in choices)), None)


def _with_tensors(call: Call, lengths: Mapping[int, int], only: Collection[Axis] | None) -> Call | None:
    free, known, changed = free_tensors(call), lengths_in(call), {}
    for name, value in call.arguments.items():
        meaning, total = integers.meaning_of(value, known) if not isinstance(call.op, BuiltinOp) else (Meaning.OTHER, 0)
        if isinstance(value, Tensor):
            new = [lengths.get(n, n) if only is None or (name, d) in only else n for d, n in enumerate(value.shape)]
            if meaning is Meaning.OFFSETS and len(value) - 1 in lengths:
                return None
            changed[name] = _with_shape(value, new, is_free=name in free)
        if meaning is Meaning.PERMUTATION:
            changed[name] = changed[name].argsort(stable=True).argsort().to(value.dtype) if name in changed else value
        elif meaning is not Meaning.OTHER:
            own = changed.get(name, value)
            if meaning is Meaning.OFFSETS and len(own) != len(value):
                return None
            changed[name] = integers.shared_out(
                own, meaning, integers.parts_of(own, meaning), lengths.get(total, total)
            )
        elif isinstance(value, Tensor) and is_integral(value) and value.numel():
            changed[name] = _within(changed[name], value, known, lengths)
            if len(value.shape) > 1 and len(value) >= 8 and has_distinct_rows(value) and _has_repeats(changed[name]):
                return None
    return call.replace(changed)


def _has_repeats(tensor: Tensor) -> bool:
    return tensor.shape[-1] > 1 and not has_distinct_rows(tensor)


def _with_shape(tensor: Tensor, shape: list[int], *, is_free: bool) -> Tensor:
    """It is cropped, or repeated. Repeats of a free tensor are roughened, since equal terms round alike."""
    grown = any(new > old for new, old in zip(shape, tensor.shape, strict=True))
    if list(tensor.shape) == shape:
        return tensor
    for dim, length in enumerate(shape):
        if length <= tensor.shape[dim]:
            tensor = tensor.narrow(dim, 0, length)
        else:
            tensor = torch.cat([tensor] * -(-length // tensor.shape[dim]), dim).narrow(dim, 0, length)
    if grown and is_free:
        tensor = (tensor * (0.8 + 0.4 * uniform_noise(tensor.shape, tensor.device))).to(tensor.dtype)
    return tensor.clone(memory_format=torch.contiguous_format)


def _within(indices: Tensor, before: Tensor, known: list[int], lengths: Mapping[int, int]) -> Tensor:
    """Integers are taken to index the shortest axis that they fit."""
    indexed = min((length for length in known if length > int(before.max())), default=None)
    if indexed is None or lengths.get(indexed, indexed) >= indexed:
        return indices
    return indices.where(indices < 0, indices % max(lengths[indexed], 1))


def _following(value: Any, lengths: Mapping[int, int]) -> Any:
    if isinstance(value, Blueprint):
        return value  # the kernel's module has its own settings
    if isinstance(value, tuple | list) and all(type(item) is int for item in value):
        return type(value)([lengths.get(item, item) for item in value])
    return lengths.get(value, value) if type(value) is int else value


def work_of(call: Call) -> int:
    """The elements that the reference's forward pass reads and writes, from which a replay's time and memory follow."""
    plain = call.to(torch.float32) if isinstance(call.op, BuiltinOp) else call
    copies = plain.but(grad_outputs={}).map(Tensor.clone)
    with OpLog() as log:
        Pass(copies)
    made = (results for op, _, results in log.calls if not op.is_view)
    work = sum(_CALL_COST + sum(own.numel() for own in results if isinstance(own, torch.Size)) for results in made)
    # Attention's scores are never written out.
    work += sum(4 * given[0][:-1].numel() * given[1][-2] for op, given, _ in log.calls if "attention" in str(op))
    return work + sum(tensor.numel() for tensor in call.tensors.values())
