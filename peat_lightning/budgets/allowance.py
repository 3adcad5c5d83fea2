"""What a kernel is allowed beyond the reference's own rounding."""

from dataclasses import dataclass

import torch

from peat_lightning.support.precisions import PRECISIONS


@dataclass(frozen=True)
class Allowance:
    #: The user's waivers.
    allow: tuple[str, ...] = ()
    strict: bool = False
    #: On extreme values that we chose, a kernel need only be right for inputs within FP32's rounding of them.
    backward_stable: bool = False
    #: A factor on the limits that a replay's first draws give.
    margin: float = 1.0
    #: The replay's noise follows from this alone.
    seed: int = 0

    @property
    def precision(self) -> str | None:
        """The narrowest accepted precision."""
        return max((name for name in self.allow if name in PRECISIONS), key=lambda n: PRECISIONS[n].unit, default=None)


def precision_name(dtype: torch.dtype) -> str | None:
    """The waiver that admits partial sums in this dtype."""
    return {torch.float16: "fp16", torch.bfloat16: "bf16"}.get(dtype)
