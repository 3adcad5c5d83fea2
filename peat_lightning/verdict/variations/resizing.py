"""A call with other lengths. What is equal in the example stays equal, and what has a structure keeps it."""

import inspect
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor

from peat_lightning.ops.blueprint import Blueprint
from peat_lightning.ops.builtin.conv import Conv
from peat_lightning.ops.call import Call
from peat_lightning.ops.op import BuiltinOp
from peat_lightning.ops.running import Pass
from peat_lightning.ops.trees import Slot
from peat_lightning.support.code import is_users
from peat_lightning.support.tensors import is_real, uniform_noise
from peat_lightning.support.torch_names import DispatchMode, OpLog, as_written, name_of
from peat_lightning.verdict.case import CannotJudge
from peat_lightning.verdict.variations import integers
from peat_lightning.verdict.variations.integers import Meaning, has_distinct_rows, is_integral, lengths_in
from peat_lightning.verdict.variations.variation import accepted, free_tensors, if_possible, module_tensors

#: A tensor's name, and one of its dimensions.
Axis = tuple[str, int]
#: What one call of an op costs a replay, in elements.
_CALL_COST = 1500
#: The names of settings that state a length, and of those that only say how to cut it up.
_MOST_ELEMENTS = 2**23
_A_LENGTH = re.compile(r"len|size|width|^n(um)?_|_dim$|^d_")
_A_TILE = re.compile(r"block|chunk|tile|group|window|page|split|warp|stage|top")


def resizable_lengths(call: Call) -> list[int]:
    """Not 1, which may be a broadcast, nor one along which a tensor repeats itself, as RoPE's tables do."""
    free = free_tensors(call)
    tables = (tensor for name, tensor in call.tensors.items() if name not in free and is_real(tensor))
    fixed = {length for table in tables for dim, length in enumerate(table.shape) if _repeats(table, dim)}
    fixed |= {length for length in call.known.fixed if not batch_axes(call, length)}
    listed = _with_an_entry_for_each_item(call)
    others = {n for name, t in call.tensors.items() for dim, n in enumerate(t.shape) if (name, dim) not in listed}
    return [length for length in lengths_in(call) if length > 1 and length in others - fixed]


def batch_axes(call: Call, length: int) -> list[Axis]:
    """Where a module is built for a length, a batch may still happen to have it."""
    held = module_tensors(call)
    return [(n, 0) for n, t in call.tensors.items() if n not in held and t.dim() > 1 and len(t) == length]


def _repeats(tensor: Tensor, dim: int) -> bool:
    """In halves or in pairs, and not merely because it is constant along the axis."""
    if tensor.shape[dim] % 2 or tensor.shape[dim] < 4 or not tensor.diff(dim=dim).nan_to_num().any():
        return False
    halves, pairs = tensor.chunk(2, dim), tensor.unflatten(dim, (-1, 2)).unbind(dim + 1)
    return any(torch.equal(first.abs(), second.abs()) for first, second in (halves, pairs))


def resized(call: Call, lengths: Mapping[int, int], only: Collection[Axis] | None = None) -> Call | None:
    """The call with every axis, or `only` these, at its new length. None if the reference refuses it.

    A setting that equals an old length follows if its name says that it is one, or else if the reference needs it to.
    """
    _refuse_a_huge_call(call, lengths, only)
    if (changed := _with_tensors(call, lengths, only)) is None:
        return None
    geometry = {"stride", "padding", "dilation"} if isinstance(call.op, Conv) else set()
    unchanged = [name for name in call.arguments.keys() - call.tensors.keys() - geometry if changed[name] is call[name]]
    named = [name for name in unchanged if _A_LENGTH.search(name) and not _A_TILE.search(name) and only is None]
    for names in dict.fromkeys(map(frozenset, (named, (), unchanged))):
        followed = changed.replace({name: _following(call[name], lengths) for name in names})
        if _is_accepted(followed, call):
            return followed
    return None


def _refuse_a_huge_call(call: Call, lengths: Mapping[int, int], only: Collection[Axis] | None) -> None:
    """Before any tensor is made. Where several axes grow at once, a small tensor can come to take gigabytes."""
    elements = sum(
        math.prod(lengths.get(n, n) if only is None or (name, dim) in only else n for dim, n in enumerate(t.shape))
        for name, t in call.tensors.items()
    )
    if elements > max(_MOST_ELEMENTS, 3 * sum(tensor.numel() for tensor in call.tensors.values())):
        raise CannotJudge("the call would be too large")


def _is_accepted(changed: Call, call: Call) -> bool:
    """A length of 1 fits anything, so the reference may take by broadcasting what it was never meant to."""
    if isinstance(call.op, BuiltinOp):
        return if_possible(accepted, changed) is not None
    broadcasts = if_possible(_broadcasts, changed)
    return broadcasts is not None and (not broadcasts or broadcasts <= _broadcasts(call))


class _Broadcasts(DispatchMode):
    """Notes each place in the reference, with the op's argument and axis, at which a length of 1 is stretched."""

    def __init__(self) -> None:
        super().__init__()
        self.found: set[tuple[object, ...]] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **kwargs or {})
        if (torch.Tag.pointwise in op.tags or name_of(op) == "copy_") and isinstance(result, Tensor):
            shapes = ((place, arg.shape) for place, arg in enumerate(args) if isinstance(arg, Tensor))
            for place, shape in shapes:
                axes = enumerate(zip(shape[::-1], result.shape[::-1], strict=False))
                self.found |= {(_caller(), op, place, axis) for axis, (size, whole) in axes if size == 1 < whole}
        return result


def _caller() -> object:
    frames = (frame for frame, _ in walk_stack(inspect.currentframe()))
    return next(((f.f_code, f.f_lasti) for f in frames if is_users(f.f_globals.get("__name__", ""))), None)


def _broadcasts(call: Call) -> set[tuple[object, ...]]:
    with as_written(), _Broadcasts() as log:
        accepted(call.but(grad_outputs={}))
    return log.found


def with_length(call: Call, length: int, new: int) -> Call | None:
    """Lengths that are one more or one less follow it, as a convolution's state follows its width.

    If the reference refuses that, so do its multiples, as in a fused pair of weights, or its sums with another length.
    """
    if length in call.known.fixed:
        return resized(call, {length: new}, batch_axes(call, length))
    offsets = {name for name, (meaning, _) in integers.partitions_in(call).items() if meaning is Meaning.OFFSETS}
    known = {size for name, tensor in call.tensors.items() if name not in offsets for size in tensor.shape}
    is_function, allowed = not isinstance(call.op, BuiltinOp), resizable_lengths(call)
    near = {size: size - length + new for size in _tied_to(length, known - call.known.fixed, call) if is_function}
    if any(size < 1 for size in near.values()):
        return None
    multiples = {size: size // length * new for size in allowed if size % length == 0 and length < size <= 8 * length}
    sums = [{size: size - length + new} for size in allowed if size - length in known - {length}]
    choices = [near, {}, *({multiple: multiples[multiple]} for multiple in multiples), multiples, *sums]
    distinct = (dict(items) for items in dict.fromkeys(tuple(choice.items()) for choice in choices))
    return next(filter(None, (resized(call, {length: new, **others}) for others in distinct)), None)


def _tied_to(length: int, known: set[int], call: Call) -> Iterator[int]:
    """Its neighbours, and theirs. A batch's length lies next to another by chance."""
    shapes = [tensor.shape for tensor in call.tensors.values()]
    batches = {shape[0] for shape in shapes if len(shape) > 1} - {size for shape in shapes for size in shape[1:]}
    for step in (-1, 1):
        tied = length
        while (tied := tied + step) in known and tied > 1:
            if (pair := {tied, tied - step}) & batches and any(pair <= {*shape} for shape in shapes):
                break
            yield tied


def divided(call: Call, names: Sequence[str], shares: Sequence[float]) -> Call | None:
    """These counts or offsets, in other shares. With another number of parts, all that has one for each follows."""
    found = integers.partitions_in(call)
    counts = {name: len(integers.sizes_of_parts(call[name], meaning)) for name, (meaning, _) in found.items()}
    count, free, changed = counts[names[0]], free_tensors(call), {}
    if len(shares) != count:
        names = [name for name in found if counts[name] == count]
        is_listed = any(len(call[name]) == count for name, _ in _with_an_entry_for_each_item(call))
        if count == 1 or is_listed or count in call.known.fixed or count in (total for _, total in found.values()):
            return None
        for name, value in call.arguments.items():
            if isinstance(value, Tensor):
                shape = [len(shares) if size == count else size for size in value.shape]
                changed[name] = _with_shape(value, shape, is_free=name in free)
            elif _A_LENGTH.search(name) and not _A_TILE.search(name):
                changed[name] = _following(value, {count: len(shares)})
    changed |= {name: integers.shared_out(call[name], found[name][0], shares, found[name][1]) for name in names}
    return _with_longest_parts(call, changed)


def _with_longest_parts(call: Call, changed: Mapping[str, Any]) -> Call:
    """A setting such as `max_seqlen` is a promise about the parts, which must stay true."""
    longest: dict[int, int] = {}
    for name, (meaning, _) in integers.partitions_in(call).items():
        old, new = (
            max(integers.sizes_of_parts(value, meaning), default=0)
            for value in (call[name], changed.get(name, call[name]))
        )
        longest[old] = max(new, longest.get(old, 0))
    bounds = {name: value for name, value in call.arguments.items() if type(value) is int and "max" in name}
    kept = {
        n: longest.get(bound, max(bound, *longest.values()))
        for n, bound in bounds.items()
        if longest and bound >= min(longest)
    }
    return call.replace(changed, **kept)


def _with_tensors(call: Call, lengths: Mapping[int, int], only: Collection[Axis] | None) -> Call | None:
    free, known, changed = free_tensors(call), lengths_in(call), {}
    if listed := _with_an_entry_for_each_item(call):
        every = [(name, dim) for name, tensor in call.tensors.items() for dim in range(tensor.dim())]
        only = [axis for axis in (every if only is None else only) if axis not in listed]
    for name, value in call.arguments.items():
        meaning, total = integers.meaning_of(call, name) if not isinstance(call.op, BuiltinOp) else (Meaning.OTHER, 0)
        if isinstance(value, Tensor):
            new = [lengths.get(n, n) if only is None or (name, d) in only else n for d, n in enumerate(value.shape)]
            if meaning is Meaning.OFFSETS and len(value) - 1 in lengths:
                return None
            changed[name] = _with_shape(value, new, is_free=name in free)
        if meaning is Meaning.PERMUTATION:
            changed[name] = changed[name].argsort(stable=True).argsort().to(value.dtype) if name in changed else value
        elif meaning is not Meaning.OTHER:
            current = changed.get(name, value)
            if meaning is Meaning.OFFSETS and len(current) != len(value):
                return None
            changed[name] = integers.shared_out(
                current, meaning, integers.sizes_of_parts(current, meaning), lengths.get(total, total)
            )
        elif isinstance(value, Tensor) and is_integral(value) and value.numel() and integers.holds_lengths(name):
            whole = min((length for length in known if length >= int(value.max())), default=0)
            new_whole = lengths.get(whole, whole)
            changed[name] = (
                changed[name].clamp(max=new_whole).masked_fill(changed[name] == whole, new_whole)
                if whole
                else changed[name]
            )
        elif isinstance(value, Tensor) and is_integral(value) and value.numel():
            changed[name] = _within(changed[name], value, known, lengths)
            if integers.has_repeats(changed[name]) and integers.must_be_distinct(call, name):
                indexed = min((length for length in known if length > int(value.max())), default=0)
                if (places := lengths.get(indexed, indexed)) < changed[name].numel():
                    return None
                order = uniform_noise((places,), value.device).argsort().to(value.dtype)
                changed[name] = order[: changed[name].numel()].view(changed[name].shape)
            changed[name] = changed[name].sort().values if integers.is_sorted(value) else changed[name]
            if (
                len(value.shape) > 1
                and len(value) >= 8
                and has_distinct_rows(value)
                and _has_repeats_in_a_row(changed[name])
            ):
                return None
    return call.replace(changed) if isinstance(call.op, BuiltinOp) else _with_longest_parts(call, changed)


def _with_an_entry_for_each_item(call: Call) -> set[Axis]:
    """Such as the steps of a list of tensors. The list keeps its length, and a `zip` would hide that they do not."""
    lists = (value for value in call.arguments.values() if isinstance(value, list | tuple))
    counts = {len(items) for items in lists if any(isinstance(item, Slot) for item in items)}
    in_lists = {name for name in call.tensors if name.endswith("]") and name not in call.form.positional}
    tables = (name for name, t in call.tensors.items() if t.dim() == 1 or (t.dim() and name not in free_tensors(call)))
    return {(name, 0) for name in tables if name not in in_lists and len(call[name]) in counts} if counts else set()


def _has_repeats_in_a_row(tensor: Tensor) -> bool:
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
    work = sum(
        _CALL_COST + sum(result.numel() for result in results if isinstance(result, torch.Size)) for results in made
    )
    # Attention's scores are never written out.
    work += sum(4 * given[0][:-1].numel() * given[1][-2] for op, given, _ in log.calls if "attention" in str(op))
    return work + sum(tensor.numel() for tensor in call.tensors.values())
