"""A variation, and what its makers share: which tensors may be changed how, and whether a call is valid."""

import re
import warnings
from collections.abc import Callable, Mapping
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor

from peat_lightning.ops.call import Call
from peat_lightning.ops.dry_run import Rehearsal, drawn_gradients, loss_scaled, rehearse
from peat_lightning.support.randomness import own_generator
from peat_lightning.verdict.trial import Procedure, once

#: A call with more arguments than this has its parameters, and then the rest, varied together.
_MOST_GROUPS = 6


class Judged(Enum):
    #: Against a reference of its own, against the unvaried call's, or only for whether its NaN comes through.
    ANEW, AS_BEFORE, FOR_NAN = auto(), auto(), auto()


class Variation(NamedTuple):
    name: str
    #: None if there is no such call, or the reference refuses it. It draws from no state, and so gives the same again.
    make: Callable[[], Call | None]
    judged: Judged = Judged.ANEW
    procedure: Procedure = once
    family: str = ""
    #: Whether the kernel takes long on it, and so runs only once.
    is_large: bool = False


def groups(call: Call, wanted: Callable[[str, Tensor], bool]) -> dict[str, list[str]]:
    """The wanted tensors, under the names by which they are varied. The items of a list go together."""
    found: dict[str, list[str]] = {}
    names = [name for name, tensor in call.tensors.items() if wanted(name, tensor)]
    for name in names:
        found.setdefault(re.sub(r"\[\d+\]$", "", name) if _is_in_list(call, name) else name, []).append(name)
    if len(found) > _MOST_GROUPS and call.parameters:
        found = {key: members for key, members in found.items() if members[0] not in call.parameters}
        found["set of parameters"] = [name for name in names if name in call.parameters]
    if len(found) > 2 * _MOST_GROUPS:
        keys = list(found)[2 * _MOST_GROUPS - 1 :]
        found["set of further tensors"] = [name for key in keys for name in found.pop(key)]
    return {key: members for key, members in found.items() if members}


def _is_in_list(call: Call, name: str) -> bool:
    return name not in call.form.positional and name.endswith("]")


def is_real(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() > 1


def free_tensors(call: Call) -> set[str]:
    """Those that have a gradient can hold any values. Any other may have a structure, as a RoPE table or a mask has."""
    wanted = call.requires_grad | {operand.argument for operand in call.differentiable}
    return {name for name, tensor in call.tensors.items() if name in wanted and is_real(tensor)}


def noise(shape: torch.Size | tuple[int, ...], device: torch.device, seed: int = 0) -> Tensor:
    """Uniform in (-0.5, 0.5), and the same on every device."""
    values = torch.rand(shape, generator=own_generator(seed), dtype=torch.float32, device="cpu")
    return values.sub_(0.5).to(device)


def rehearsed(call: Call) -> Rehearsal | None:
    """None if the reference refuses the call."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if not call.input.is_cpu and any(_may_index(tensor) for tensor in call.tensors.values()):
                rehearse(call.map(Tensor.cpu), backward=False)  # a bad index would poison a GPU
            return rehearse(call, backward=bool(call.grad_outputs))
    except Exception:
        return None


def _may_index(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.int32, torch.int64)


def varied(call: Call | None, changes: Mapping[str, object] = {}, *, finite: bool = False) -> Call | None:
    """The changed call, with a dO that fits it. None if the reference refuses it, or gives a NaN.

    If it must be `finite`, an infinity counts as one.
    """
    if call is None or (rehearsal := rehearsed(call := call.replace(changes))) is None:
        return None
    results = [*rehearsal.outputs.values(), *rehearsal.updated.values()]
    if not results or any((~t.float().isfinite() if finite and is_real(t) else t.isnan()).any() for t in results):
        return None
    if not call.grad_outputs:
        return call
    used = [name for name in rehearsal.differentiable if name in call.grad_outputs] or rehearsal.differentiable
    drawn, before = drawn_gradients(call, rehearsal._replace(differentiable=used)).grad_outputs, call.grad_outputs
    if all(name in before and before[name].shape == tensor.shape for name, tensor in drawn.items()):
        call = call.but(grad_outputs={name: before[name] for name in drawn})
    else:
        call = call.but(grad_outputs=drawn, loss_scale=1.0)
    try:
        return loss_scaled(call, {name: tensor.dtype for name, tensor in drawn.items()}, only_down=call.loss_scale <= 1)
    except RuntimeError:  # it has no backward pass for this call
        return None
