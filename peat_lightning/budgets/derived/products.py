"""The rounding budget of ops whose every output element is a dot product: linear layers and convolutions."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from peat_lightning.budgets.answer import answer
from peat_lightning.budgets.budget import Budget, Terms
from peat_lightning.budgets.derived.rounding import Rounding
from peat_lightning.budgets.fp32_range import held_by_fp32, scale_toward
from peat_lightning.budgets.thresholds import TRANSFORM_GROWTH
from peat_lightning.ops.builtin.conv import Conv
from peat_lightning.ops.call import Call, Results
from peat_lightning.ops.op import OUTPUT
from peat_lightning.ops.running import run

#: The largest dO is put here, so that the squares of far smaller ones still fit FP32.
_GRADIENT_SIZE = 2.0**30


def product_terms(call: Call, whole: Call, rounding: Rounding) -> dict[str, Terms]:
    answers = answer(call)
    sized = _with_steps(call, whole, rounding) if rounding.scaled_step else call
    powers = (2,) if rounding.is_rough else (2, 1)
    sums = _sums_in_fp32(sized, answers, powers) or _sums(sized, powers)
    channel_dim = 1 - call["weight"].dim() if isinstance(call.op, Conv) else -1
    counts = _term_counts(whole)

    def budget(name: str, value: Tensor, squares: Tensor, absolute: Tensor | None = None) -> Budget:
        root = squares.clamp_(min=0).sqrt_()
        summation = rounding.dot_product(counts[name], value, root if absolute is None else absolute, root)
        if rounding.transformed and (plane := tuple(range(channel_dim + 1, 0))) and name != "dB":
            summation = TRANSFORM_GROWTH * summation.amax(plane, keepdim=True).expand_as(value)
        limit = rounding.result(value).add_(summation)
        if name == OUTPUT and (bias := call["bias"]) is not None:  # the product may be rounded before the bias is added
            limit.add_((value - bias.reshape(-1, *[1] * (-1 - channel_dim))).abs_(), alpha=rounding.unit)
        return Budget(limit, summation, root)

    return {name: Terms(t, [by_name[name] for by_name in sums], partial(budget, name)) for name, t in answers.items()}


def _with_steps(call: Call, whole: Call, rounding: Rounding) -> Call:
    """An operand may lose up to its format's smallest step. It counts as one so large that rounding takes as much."""

    def enlarged(tile: Tensor, tensor: Tensor) -> Tensor:
        step, sizes = 2 * rounding.scaled_step * float(tensor.abs().amax()), tile.abs()  # a scale may leave a bit spare
        return sizes.clamp(max=step).div_(rounding.operand_unit).clamp_(min=sizes)

    gradients = {name: enlarged(tile, whole.grad_outputs[name]) for name, tile in call.grad_outputs.items()}
    return call.replace({n: enlarged(call[n], whole[n]) for n in ("input", "weight")}).but(grad_outputs=gradients)


def _sums(call: Call, powers: Sequence[int]) -> list[Results]:
    """For each power, the sum of each element's terms' magnitudes to that power."""
    return [run(call.map(Tensor.square if power == 2 else Tensor.abs)) for power in powers]


def _sums_in_fp32(call: Call, answers: Results, powers: Sequence[int]) -> list[Results] | None:
    """None if FP32's range does not hold them."""
    scale = scale_toward(_GRADIENT_SIZE, call.grad_output)
    scaled = call.but(grad_outputs={name: tensor * scale for name, tensor in call.grad_outputs.items()})
    sums = _sums(scaled.to(torch.float32), powers)
    if not all(held_by_fp32(sums[0][name], answers[name]) for name in answers):
        return None
    return [
        {name: t.double() if name == OUTPUT else t.double().mul_(1 / scale**power) for name, t in by_name.items()}
        for by_name, power in zip(sums, powers, strict=True)
    ]


def _term_counts(call: Call) -> dict[str, int]:
    weight = call["weight"]
    filters = len(weight) if weight.dim() > 1 else 1
    positions = 0 if call.grad_output is None else call.grad_output.numel() // filters
    input_channels = weight.shape[min(weight.dim() - 1, 1)] * call.arguments.get("groups", 1)
    terms = weight.numel() // filters + 1
    return {OUTPUT: terms, "dA": weight.numel() // input_channels, "dW": positions, "dB": positions}
