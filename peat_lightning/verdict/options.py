"""The arguments of a check, validated."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch

from peat_lightning.support.messages import PeatError, require_choice
from peat_lightning.support.precisions import PRECISIONS

Dtype = torch.dtype | str | None
Choices = str | Sequence[str]

_DTYPES = {
    **dict.fromkeys(("float32", "fp32"), torch.float32),
    **dict.fromkeys(("float16", "fp16"), torch.float16),
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
}
WAIVERS = ("mutation", "refusal", "flush_denormals", "winograd", *(name for name in PRECISIONS if name != "fp64"))
DEFAULT_FAMILIES = ("layout", "size", "value", "option", "sequence")
FAMILIES = (*DEFAULT_FAMILIES, "shape")


@dataclass(frozen=True)
class Options:
    device: torch.device
    dtype: torch.dtype | None = None
    param_dtype: torch.dtype | None = None
    backward: bool = True
    allow: tuple[str, ...] = ()
    strict: bool = False
    #: Families of variations, or single ones by name.
    vary: tuple[str, ...] = ()
    #: On extreme values that we chose, a kernel need only be right for inputs within FP32's rounding of them.
    backward_stable: bool = False
    #: A factor on the limits that a replay's first draws give.
    margin: float = 1.0

    @property
    def precision(self) -> str | None:
        """The narrowest accepted precision."""
        return max((name for name in self.allow if name in PRECISIONS), key=lambda n: PRECISIONS[n].unit, default=None)


def precision_name(dtype: torch.dtype) -> str | None:
    """The waiver that admits partial sums in this dtype."""
    return {torch.float16: "fp16", torch.bfloat16: "bf16"}.get(dtype)


def parse_dtype(name: str, dtype: Dtype) -> torch.dtype | None:
    if dtype is None:
        return None
    require_choice(name, text := str(dtype).removeprefix("torch."), _DTYPES)
    return _DTYPES[text]


def parse_allow(allow: Choices) -> tuple[str, ...]:
    return _parse_choices("allow", allow, WAIVERS)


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
