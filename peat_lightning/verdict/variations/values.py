"""Other values in the floating tensors: the extremes, zeros and ties that random normal data never has."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import combinations

import torch
from torch import Tensor

from peat_lightning.ops.blueprint import Blueprint
from peat_lightning.ops.call import Call
from peat_lightning.ops.op import BuiltinOp
from peat_lightning.support.tensors import in_fp64, is_real, uniform_noise
from peat_lightning.verdict.case import CannotJudge
from peat_lightning.verdict.variations.variation import Pairing, Variation, free_tensors, groups, if_possible, varied

#: Root mean squares, as powers of two. At 2^9 squares overflow FP16, and `exp` overflows FP32. At 2^-10 `eps` counts.
_LARGE, _SMALL = (9, 6, 3), (-10, -6)
#: As far as the dtype still resolves the spread.
_SHIFTS = {torch.float32: 512, torch.float64: 512}
_HALF_SHIFT, _OUTLIER = 16, 64

Change = Callable[[Tensor], Tensor | None]


def values(call: Call) -> Iterator[Variation]:
    def change(names: Sequence[str], how: Change) -> Callable[[], Call | None]:
        return partial(_changed, call, names, how)

    free, state = free_tensors(call), call.op.state if isinstance(call.op, BuiltinOp) else ()
    for label, names in groups(call, lambda name, t: name not in state and can_be_scaled(t, name in free)).items():
        pairing, larger = (
            Pairing.PARTNER if call[names[0]] is call.input else Pairing.ALONE,
            partial(_rescaled, call, names, _LARGE),
        )
        yield Variation(f"value.larger[{label}]", f"a much larger {label}", larger, pairing=pairing)
        yield Variation(f"value.smaller[{label}]", f"a much smaller {label}", partial(_rescaled, call, names, _SMALL))
    if constant := [name for name in call.tensors if name in free and _is_constant(call[name])]:
        # A new norm's weight is all ones and its bias all zeros, and a kernel could ignore both.
        yield Variation("value.rough_parameters", "other parameters", change(constant, _roughened))
    inputs = {operand.argument for operand in call.operands if operand.phase == "input_grad"}
    # With no gradients at all, nothing tells data from a table, but the input is data.
    data = free or {name for name, t in call.tensors.items() if t is call.input and can_be_scaled(t, is_free=False)}
    for label, names in groups(call, lambda name, tensor: name in data and tensor.numel() > 1).items():
        yield Variation(f"value.zero_row[{label}]", f"a zero row in {label}", change(names, _with_zero_row))
        if call[names[0]].dim() > 1 and names[0] in inputs:
            yield Variation(f"value.outlier[{label}]", f"an outlier channel in {label}", change(names, _with_outlier))
    if first := next((name for name, tensor in call.tensors.items() if tensor is call.input and name in free), None):
        yield Variation(f"value.shifted_mean[{first}]", f"a shifted mean in {first}", change([first], _shifted))
    yield from _signs(call, free)
    yield from _ties(call, free)
    if rough := {name: _roughened(t) for name, t in call.grad_outputs.items() if is_real(t) and _is_constant(t)}:
        make = partial(call.but, grad_outputs={**call.grad_outputs, **rough})
        yield Variation("value.rough[dO]", "a dO that differs by element", make)


def _signs(call: Call, free: set[str]) -> Iterator[Variation]:
    """With only negative values, a maximum shows that it was padded with zeros."""
    name, tensor = next((name, tensor) for name, tensor in call.tensors.items() if tensor is call.input)
    if isinstance(call.op, BuiltinOp) or tensor.numel() < 8 or not can_be_scaled(tensor, name in free):
        return
    low, high, mean = float(tensor.min()), float(tensor.max()), float(tensor.float().mean())
    # `torch.rand` is a habit, and no promise, where it stands for a layer's input.
    is_layer = any(isinstance(value, Blueprint) for value in call.arguments.values())
    if is_drawn := is_layer and 0 <= low < 0.1 and 0.9 < high <= 1 and abs(mean - 0.5) < 0.1:
        make = partial(if_possible, _changed, call, [name], lambda t: 6 * t - 3)
        yield Variation(f"value.signed[{name}]", f"both signs in {name}", make, pairing=Pairing.PARTNER)
    if is_drawn or (low < 0 < high and (name in free or is_layer or not free)):
        make = partial(if_possible, _changed, call, [name], lambda t: -t.abs())
        yield Variation(f"value.negative[{name}]", f"only negative values in {name}", make, pairing=Pairing.PARTNER)


def _ties(call: Call, free: set[str]) -> Iterator[Variation]:
    plain = [name for name, tensor in call.tensors.items() if is_real(tensor) and name not in call.parameters]
    pairs = [pair for pair in combinations(plain, 2) if call[pair[0]].shape == call[pair[1]].shape and free & {*pair}]
    for pair in pairs[:2] if not isinstance(call.op, BuiltinOp) else ():
        ours, other = pair if pair[0] in free else pair[::-1]
        make = partial(_changed, call, [ours], partial(_tied, call[other]))
        yield Variation(f"value.ties[{ours},{other}]", f"ties between {ours} and {other}", make, is_exact=True)


def can_be_scaled(tensor: Tensor, is_free: bool) -> bool:
    """Not a mask, a count or a row of probabilities, whose scale is its meaning."""
    if not is_real(tensor) or not tensor.numel():
        return False
    if is_free:
        return True
    wide = tensor.float()
    is_whole = bool(((wide == wide.round()) | wide.isinf()).all())
    sums = (rows.sum(-1) for rows in (wide, wide.exp()))
    is_normalised = tensor.dim() > 0 and any(bool(((total - 1).abs() < 0.02).all()) for total in sums)
    return tensor.dim() > 0 and not is_whole and not is_normalised and float(wide.abs().max()) < 1e4


def _changed(call: Call, names: Sequence[str], change: Change) -> Call | None:
    changed = {name: tensor for name in names if (tensor := change(call[name])) is not None}
    return varied(call, changed) if changed else None


def _rescaled(call: Call, names: Sequence[str], powers: Sequence[int]) -> Call | None:
    """By a power of two, which rounds nothing. It goes as far as the reference stays finite."""
    size = math.sqrt(sum(float(in_fp64(call[name]).square().mean()) for name in names) / len(names))
    for power in powers if 0 < size < math.inf else ():
        exponent = power - round(math.log2(size))
        if exponent * power <= 0:
            return None
        scaled = {name: (in_fp64(call[name]) * 2.0**exponent).to(call[name]) for name in names}
        is_finite = all(tensor.isfinite().all() for tensor in scaled.values())
        if is_finite and (found := if_possible(varied, call, scaled, finite=True)):
            return found
    if 0 < size < math.inf:
        raise CannotJudge("the reference is not finite there")
    return None


def _is_constant(tensor: Tensor) -> bool:
    return tensor.numel() > 1 and bool(tensor.float().std() <= 0.05 * tensor.float().abs().mean())


def _roughened(tensor: Tensor) -> Tensor:
    draws = uniform_noise(tensor.shape, tensor.device)
    return (tensor * (1 + draws) if tensor.any() else draws).to(tensor.dtype)


def _with_zero_row(tensor: Tensor) -> Tensor:
    changed = tensor.clone(memory_format=torch.contiguous_format)
    rows = changed.view(-1, tensor.shape[-1]) if tensor.dim() > 1 and tensor.shape[-1] > 1 else changed.view(-1, 1)
    rows[len(rows) // 2] = 0
    return changed


def _with_outlier(tensor: Tensor) -> Tensor | None:
    changed = tensor.clone(memory_format=torch.contiguous_format)
    changed[..., -1 - tensor.shape[-1] // 5] *= _OUTLIER  # late, so that a running maximum must move
    return changed if changed.isfinite().all() else None


def _shifted(tensor: Tensor) -> Tensor | None:
    if tensor.numel() < 2 or not 0 < (spread := float(in_fp64(tensor).std())) < math.inf:
        return None
    return (in_fp64(tensor) * 2.0 ** -round(math.log2(spread)) + _SHIFTS.get(tensor.dtype, _HALF_SHIFT)).to(tensor)


def _tied(other: Tensor, tensor: Tensor) -> Tensor:
    return tensor.where(uniform_noise(tensor.shape, tensor.device) < 0.25, other.to(tensor))


VARIES = {"value": values}
