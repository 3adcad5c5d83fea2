"""The arguments of a check, validated."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from peat_lightning.messages import PeatError, require_choice

Dtype = torch.dtype | str | None

_DTYPES = {
    **dict.fromkeys(("float32", "fp32"), torch.float32),
    **dict.fromkeys(("float16", "fp16"), torch.float16),
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
}
#: The unit roundoff of each precision that `allow` may accept.
PRECISION_UNITS = {"tf32": 2.0**-11, "fp16": 2.0**-11, "bf16": 2.0**-8, "fp8_e4m3": 2.0**-4, "fp8_e5m2": 2.0**-3}
WAIVERS = ("mutation", "refusal", "flush_denormals", "winograd", *PRECISION_UNITS)


@dataclass(frozen=True)
class Options:
    device: torch.device
    dtype: torch.dtype | None = None
    param_dtype: torch.dtype | None = None
    backward: bool = True
    allow: tuple[str, ...] = ()

    @property
    def precision(self) -> str | None:
        """The narrowest accepted precision."""
        return max(
            (name for name in self.allow if name in PRECISION_UNITS), key=PRECISION_UNITS.__getitem__, default=None
        )

    @property
    def reference_device(self) -> torch.device:
        return torch.device("cpu") if self.device.type == "mps" else self.device  # it has no FP64


def parse_dtype(name: str, dtype: Dtype) -> torch.dtype | None:
    if dtype is None:
        return None
    require_choice(name, text := str(dtype).removeprefix("torch."), _DTYPES)
    return _DTYPES[text]


def parse_allow(allow: str | Sequence[str]) -> tuple[str, ...]:
    if not isinstance(allow, str | list | tuple | set | frozenset):
        raise PeatError(f"allow={allow!r} is not valid; give a name or a list of names, such as ['mutation']")
    names = [allow] if isinstance(allow, str) else list(allow)
    for name in names:
        require_choice("allow", name, WAIVERS)
    return tuple(dict.fromkeys(names))
