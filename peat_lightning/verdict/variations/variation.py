"""A variation, and what its makers share: which tensors may be changed how, and whether a call is valid."""

import re
from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from peat_lightning.ops.call import Call
from peat_lightning.ops.dry_run import DryRun, drawn_gradients, dry_run, loss_scaled
from peat_lightning.support.messages import without_warnings
from peat_lightning.support.tensors import is_real, same_bits
from peat_lightning.verdict.case import CannotJudge
from peat_lightning.verdict.findings import family_of
from peat_lightning.verdict.run import Procedure, once

#: A call with more arguments than this has its parameters, and then the rest, varied together.
_MOST_GROUPS = 6
Made = TypeVar("Made")


class Pairing(Enum):
    """How it joins other changes. A lead meets every other change that takes part in pairs."""

    #: It often takes a kernel down another path; it is worth trying on each such path; it also leaves work out.
    LEAD, PARTNER, HIDING = range(3)
    #: It joins only the random combinations; or none, since its values are extreme or its run is special.
    RANDOM, ALONE = range(3, 5)


class Variation(NamedTuple):
    #: Its family, a dot, what it does and to what: `layout.transposed[gate]`. Logic reads this, and people the name.
    id: str
    name: str
    #: None if there is no such call, as a vector has no transpose. Raises `CannotJudge` if the reference refuses it.
    #: It draws from no state, and so gives the same again.
    make: Callable[[], Call | None]
    #: Whether the unvaried call's answers hold for it.
    keeps_answer: bool = False
    procedure: Procedure = once
    #: Whether the kernel takes long on it, and so runs only once.
    is_large: bool = False
    #: Whether its point lies in exact values, as that of a tie does.
    is_exact: bool = False
    pairing: Pairing = Pairing.ALONE
    #: What it changes, if that is less than its whole family. Two that change the same never meet.
    factor: str = ""
    #: The argument, if it is one of several guesses at what the kernel takes there.
    guess: str = ""
    #: Whether few kernels promise it, so that any exception or wrong shape counts as a refusal.
    may_be_refused: bool = False
    #: False for one of many like it, which are left to the random combinations.
    is_single: bool = True
    #: Of a large one: the most `work_of` that it makes, and its forms for when there is no time for so much.
    work: int = 0
    smaller: tuple[Any, ...] = ()

    @property
    def subject(self) -> str:
        """What it changes. A random combination changes each subject once."""
        return self.factor or "".join(re.findall(r"\[.*\]", self.id))

    @property
    def changes(self) -> tuple[str, str]:
        return family_of(self.id), self.factor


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


def free_tensors(call: Call) -> set[str]:
    """Those that have a gradient can hold any values. Any other may have a structure, as a RoPE table or a mask has."""
    wanted = call.requires_grad | {operand.argument for operand in call.differentiable}
    return {name for name, tensor in call.tensors.items() if name in wanted and is_real(tensor)}


def module_tensors(call: Call) -> set[str]:
    """The parameters and buffers of the module that is called."""
    arguments = {*call.form.positional, *call.form.keywords}
    return {name for name in call.tensors if name not in arguments and re.split(r"[.\[]", name)[0] not in arguments}


def gives_the_same(call: Call, other: Call) -> bool:
    ours, theirs = ({**ran.outputs, **ran.updated} for ran in map(accepted, (call, other)))
    return all(name in theirs and same_bits(tensor, theirs[name]) for name, tensor in ours.items())


def accepted(call: Call) -> DryRun:
    """The reference's own run. No call of ours reaches the kernel, or the device, without one."""
    try:
        with without_warnings():
            return dry_run(call, backward=bool(call.grad_outputs))
    except Exception as error:
        raise CannotJudge(f"the reference raises {type(error).__name__} there") from error


def if_possible(make: Callable[..., Made | None], *args: Any, **kwargs: Any) -> Made | None:
    try:
        return make(*args, **kwargs)
    except CannotJudge:
        return None


def varied(call: Call | None, changes: Mapping[str, object] = {}, *, finite: bool = False) -> Call:
    """The changed call, with a dO that fits it. The reference must give no NaN, and if `finite` no infinity."""
    if call is None:
        raise CannotJudge("the reference takes no such size")
    ran = accepted(call := call.replace(changes))
    results = [*ran.outputs.values(), *ran.updated.values()]
    if not results or any((~t.float().isfinite() if finite and is_real(t) else t.isnan()).any() for t in results):
        raise CannotJudge("the reference is not finite there")
    if not call.grad_outputs:
        return call
    used = [name for name in ran.differentiable if name in call.grad_outputs] or ran.differentiable
    drawn, before = drawn_gradients(call, ran._replace(differentiable=used)).grad_outputs, call.grad_outputs
    if all(name in before and before[name].shape == tensor.shape for name, tensor in drawn.items()):
        call = call.but(grad_outputs={name: before[name] for name in drawn})
    else:
        call = call.but(grad_outputs=drawn, loss_scale=1.0)
    try:
        return loss_scaled(call, {name: tensor.dtype for name, tensor in drawn.items()}, only_down=call.loss_scale <= 1)
    except RuntimeError as error:
        raise CannotJudge("the reference has no backward pass there") from error
