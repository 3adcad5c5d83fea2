"""A case that went wrong is run again, with other values or against another budget."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from peat_lightning.budgets.allowance import Allowance
from peat_lightning.budgets.expected import Expected
from peat_lightning.ops.call import Call, Results
from peat_lightning.support.messages import PeatError
from peat_lightning.support.tensors import like, uniform_noise
from peat_lightning.verdict.case import CannotJudge, Case, Reruns
from peat_lightning.verdict.judge.measure import measure

Ran = tuple[Tensor, Expected]


class Rerun:
    def __init__(self, case: Case, call: Call | None = None) -> None:
        self.case, self.call = case, call or case.load()
        #: The latest runs, which serve each of the call's results in turn.
        self._kept: dict[object, tuple[Results, Expected] | None] = {}

    def on(self, call: Call, name: str, allowance: Allowance | None = None, key: object = None) -> Ran | None:
        """Calls with one `key` are the same. None if the call cannot be judged, or gives no such result."""
        if key is None or key not in self._kept:
            self._kept = dict(list(self._kept.items())[-1:]) | {key: self._ran(call, allowance or self.case.allowance)}
        ran = self._kept[key]
        return (ran[0][name], ran[1]) if ran and name in ran[0] and name in ran[1].forms else None

    def passes(self, name: str, *waivers: str, needs_products: bool = False, **changes: Any) -> bool:
        """Whether the result passes with these waivers too."""
        allowance = replace(self.case.allowance, allow=(*self.case.allowance.allow, *waivers), **changes)
        again = self.on(self.call, name, allowance, key=allowance)
        if again is None or (needs_products and not again[1].has_products):
            return False
        return not measure(again[0], name, again[1]).is_fault

    def _ran(self, call: Call, allowance: Allowance) -> tuple[Results, Expected] | None:
        if self.case.reruns is Reruns.NONE or (self.case.reruns is Reruns.SAME and call is not self.call):
            return None
        try:
            expected = self.case.expect(call, allowance)
        except (CannotJudge, PeatError, RuntimeError, ValueError, IndexError):  # the reference refuses the values
            return None
        if expected.obstacle:
            return None
        # Another allowance changes the budget, and not what the kernel gives.
        is_same = call is self.call and self.case.reruns is Reruns.ANY
        known = (ran[0] for key, ran in self._kept.items() if ran and is_same and isinstance(key, Allowance))
        return next(known, None) or self.case.run(call, expected).results, expected


def jittered(call: Call, share: float, seed: int = 0, factors: Mapping[str, float] = {}) -> Call:
    """Nearly the same data, on which every rounding falls anew. Zeros, signs and ties between tensors stay."""

    def moved(tensor: Tensor, factor: float = 1.0) -> Tensor:
        wide = torch.promote_types(tensor.dtype if tensor.itemsize > 1 else torch.float32, torch.float32)
        jitter = uniform_noise(tensor.shape, tensor.device, seed).to(wide).mul_(share).add_(1).mul_(factor)
        limit = torch.finfo(tensor.dtype).max
        values = (tensor.to(wide) * jitter).clamp(-limit, limit).where(tensor.to(wide).isfinite(), tensor.to(wide))
        return like(values.to(tensor.dtype), tensor)

    names = [o.argument for o in call.differentiable or call.operands if call[o.argument].is_floating_point()]
    names = [name for name in names if call[name].numel() > 1]  # a scalar may be a count of steps
    gradients = {name: moved(t) if t.is_floating_point() else t for name, t in call.grad_outputs.items()}
    return call.replace({name: moved(call[name], factors.get(name, 1.0)) for name in names}).but(grad_outputs=gradients)
