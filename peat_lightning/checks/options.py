"""The arguments of a check, validated."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import torch

from peat_lightning.budgets.allowance import Allowance
from peat_lightning.support.messages import PeatError, require_choice
from peat_lightning.support.precisions import PRECISIONS
from peat_lightning.verdict.findings import DEFAULT_FAMILIES
from peat_lightning.verdict.judge.ruling import CONTRACT_WAIVERS

Dtype = torch.dtype | str | None
Choices = str | Sequence[str]

_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_DTYPES |= {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
WAIVERS = (*CONTRACT_WAIVERS, "flush_denormals", "winograd", *(name for name in PRECISIONS if name != "fp64"))
FAMILIES = (*DEFAULT_FAMILIES, "shape")


@dataclass(frozen=True)
class Options:
    device: torch.device
    dtype: torch.dtype | None = None
    param_dtype: torch.dtype | None = None
    backward: bool = True
    allowance: Allowance = field(default_factory=Allowance)
    #: Families of variations, or single ones by id.
    vary: tuple[str, ...] = ()


def parse_dtype(name: str, dtype: Dtype) -> torch.dtype | None:
    if dtype is None:
        return None
    require_choice(name, text := str(dtype).removeprefix("torch."), _DTYPES)
    return _DTYPES[text]


def parse_allowance(allow: Choices, strict: bool = False) -> Allowance:
    return Allowance(_parse_choices("allow", allow, WAIVERS), bool(strict))


def parse_vary(vary: bool | Choices) -> tuple[str, ...]:
    if isinstance(vary, bool):
        return DEFAULT_FAMILIES if vary else ()
    return _parse_choices("vary", vary, FAMILIES)


def _parse_choices(argument: str, given: Choices, known: Collection[str]) -> tuple[str, ...]:
    if not isinstance(given, str | list | tuple | set | frozenset):
        example = next(iter(known))
        raise PeatError(f"{argument}={given!r} is not valid; give a name or a list of names, such as [{example!r}]")
    names = [given] if isinstance(given, str) else list(given)
    for name in names:
        require_choice(argument, name, known)
    return tuple(dict.fromkeys(names))
