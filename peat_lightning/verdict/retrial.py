"""Runs a call that went wrong again: with other values, or under a waiver."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any

import torch
from torch import Tensor

from peat_lightning.ops.builtin.conv import Conv
from peat_lightning.ops.call import Call, Results
from peat_lightning.support.flags import narrowing_flags
from peat_lightning.support.messages import PeatError
from peat_lightning.verdict.measure import measure
from peat_lightning.verdict.options import Options, precision_name
from peat_lightning.verdict.reference import Reference, narrowest_dtype
from peat_lightning.verdict.references import reference_for
from peat_lightning.verdict.variations.variation import is_real

#: A product of two such numbers is denormal in FP32.
_TINY = 1e-19


class Retrial:
    """A call that went wrong, to be run again as it was or with other values."""

    def __init__(
        self, load: Callable[[], Call], run: Callable[[Call, Reference], Results], options: Options, *, is_live: bool
    ) -> None:
        """Unless it `is_live`, `run` gives stored results, and knows no other call."""
        self._load, self._run, self.options, self.is_live = load, run, options, is_live
        #: The latest runs, which serve each of the call's results in turn.
        self.kept: dict[object, tuple[Results, Reference] | None] = {}

    @cached_property
    def call(self) -> Call:
        return self._load()

    def on(
        self, call: Call, name: str, options: Options | None = None, key: object = None
    ) -> tuple[Tensor, Reference] | None:
        """Calls with one `key` are the same."""
        if key is None or key not in self.kept:
            self.kept = dict(list(self.kept.items())[-1:]) | {key: self._judged(call, options or self.options)}
        ran = self.kept[key]
        return (ran[0][name], ran[1]) if ran and name in ran[0] and name in ran[1].forms else None

    def _judged(self, call: Call, options: Options) -> tuple[Results, Reference] | None:
        try:
            reference = reference_for(call, options)
        except (PeatError, RuntimeError, ValueError):  # the reference refuses the other values
            return None
        if reference.obstacle:
            return None
        # Other options change the budget, and not what the kernel gives.
        known = (ran[0] for key, ran in self.kept.items() if ran and call is self.call and isinstance(key, Options))
        return next(known, None) or self._run(call, reference), reference

    def plausible_waivers(self) -> list[tuple[str, ...]]:
        """The mildest first."""
        dtype = narrowest_dtype(self.call)
        tensors = [t for t in (*self.call.tensors.values(), *self.call.grad_outputs.values()) if is_real(t)]
        has_tiny = any(t.dtype == torch.float16 or bool(((t != 0) & (t.abs() < _TINY)).any()) for t in tensors)
        others = ["flush_denormals"] * (has_tiny or self.call.autocast == torch.float16)
        others += ["winograd"] * isinstance(self.call.op, Conv)
        has_fp8 = any(own.itemsize == 1 for own in self.call.dtypes)
        precisions = ["bf16", "fp8_e4m3"] if has_fp8 else [precision_name(dtype) or "tf32"]
        precisions = list(dict.fromkeys([*precisions, *self.flags.values()]))
        return [*((waiver,) for waiver in others + precisions), *product(precisions, others)]

    @cached_property
    def flags(self) -> dict[str, str]:
        return narrowing_flags(self.call.device, narrowest_dtype(self.call))

    def passes_with(self, waivers: tuple[str, ...], name: str) -> bool:
        return self.passes(name, allow=(*self.options.allow, *waivers))

    def passes(self, name: str, **changes: Any) -> bool:
        options = replace(self.options, **changes)
        again = self.on(self.call, name, options, key=options)
        if again is None or (options.precision != self.options.precision and not again[1].has_products):
            return False
        return measure(again[0], name, again[1]).excess is None
