"""The arguments of a check, validated."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import torch

from peat_lightning.budgets.allowance import Allowance
from peat_lightning.interpreter.targets import AMD_ONLY
from peat_lightning.support.messages import PeatError, require_choice
from peat_lightning.support.precisions import PRECISIONS
from peat_lightning.verdict.findings import DEFAULT_FAMILIES, FAMILIES, GIVEN, family_of
from peat_lightning.verdict.judge.ruling import CONTRACT_WAIVERS

Dtype = torch.dtype | str | None
Choices = str | Sequence[str]

_DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
_DTYPES |= {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
WAIVERS = (*CONTRACT_WAIVERS, "flush_denormals", "winograd", AMD_ONLY, *(name for name in PRECISIONS if name != "fp64"))


@dataclass(frozen=True)
class Options:
    device: torch.device
    dtype: torch.dtype | None = None
    param_dtype: torch.dtype | None = None
    backward: bool = True
    allowance: Allowance = field(default_factory=Allowance)
    #: Families of variations, or single ones by id.
    vary: tuple[str, ...] = ()
    seconds: float = math.inf


def parse_dtype(name: str, dtype: Dtype) -> torch.dtype | None:
    if dtype is None:
        return None
    require_choice(name, text := str(dtype).removeprefix("torch."), _DTYPES)
    return _DTYPES[text]


def parse_allowance(allow: Choices, strict: bool = False) -> Allowance:
    return Allowance(parse_choices("allow", allow, WAIVERS), bool(strict))


def parse_vary(vary: bool | Choices) -> tuple[str, ...]:
    if isinstance(vary, bool):
        vary = DEFAULT_FAMILIES if vary else ()
    names = [vary] if isinstance(vary, str) else vary
    is_listed = isinstance(names, list | tuple)
    ids = [name for name in names if is_id(name)] if is_listed else []
    families = parse_choices("vary", [name for name in names if name not in ids] if is_listed else vary, FAMILIES)
    return (*ids, *families, *["launch"] * (bool(families) or not ids))


def is_id(name: object) -> bool:
    return isinstance(name, str) and name not in FAMILIES and family_of(name) in (*FAMILIES, GIVEN)


def parse_seconds(seconds: float) -> float:
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not seconds >= 0:
        raise PeatError(f"seconds={seconds!r} is not valid; give a number of 0 or more, or math.inf for no limit")
    return seconds


def parse_choices(argument: str, given: Choices, known: Collection[str]) -> tuple[str, ...]:
    if not isinstance(given, str | list | tuple | set | frozenset):
        example = next(iter(known))
        raise PeatError(f"{argument}={given!r} is not valid; give a name or a list of names, such as [{example!r}]")
    names = [given] if isinstance(given, str) else list(given)
    for name in names:
        require_choice(argument, name, known)
    return tuple(dict.fromkeys(names))
