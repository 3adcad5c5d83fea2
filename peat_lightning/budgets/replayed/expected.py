"""What any function should give."""

import math
from collections.abc import Collection
from functools import cached_property

import torch
from torch import Tensor

from peat_lightning.budgets.allowance import Allowance
from peat_lightning.budgets.budget import Budget
from peat_lightning.budgets.expected import Expected
from peat_lightning.budgets.replayed.draws import Replayed
from peat_lightning.budgets.replayed.formats import Formats
from peat_lightning.budgets.replayed.running_sums import floors
from peat_lightning.ops.call import Call, Results
from peat_lightning.ops.dry_run import dry_run
from peat_lightning.ops.running import Pass, under_autocast
from peat_lightning.ops.trees import named_tensors
from peat_lightning.support.flags import full_fp32, keeping_denormals
from peat_lightning.support.tensors import like


class ReplayedExpected(Expected):
    is_replayed = True

    def __init__(self, call: Call, allowance: Allowance) -> None:
        with under_autocast(call.device, None), full_fp32(call.device), keeping_denormals():
            ran = dry_run(call, backward=bool(call.grad_outputs))
            super().__init__(call, allowance, ran.outputs.values())
            self.updated = list(ran.updated)
            self.numbers = ran.outputs.keys() - named_tensors(ran.returned, call.op.output).keys()
            del ran
            copies = call.map(lambda tensor: like(tensor, tensor))
            waived = self.allowed_unit, "flush_denormals" in allowance.allow, allowance.backward_stable
            formats = Formats(self.dtype, allowance.strict, *waived, self.scaled_step, "winograd" in allowance.allow)
            self._replayed = Replayed(lambda: self._run(copies), formats, allowance.seed)
        if call.op.shares_globals:
            self._replayed.program.copy_constants(but=[*copies.tensors.values(), *copies.grad_outputs.values()])
        self.answers, self.untaped = self._replayed.answers, self._replayed.program.untaped
        nominal, self.has_products = self._replayed.nominal, self._replayed.has_products
        self.forms = {name: torch.empty_like(result, device="meta") for name, result in nominal.items()}
        self.integers = {n: t.to(self.answers[n].device) for n, t in nominal.items() if t.dtype == torch.int64}
        self._out_of_range = [name for name, result in nominal.items() if _overflows(result, self.answers[name])]
        nominal.clear()
        self._floors = floors(call, self.answers) if self.dtype != torch.float64 else {}

    @cached_property
    def budgets(self) -> dict[str, Budget]:  # type: ignore[override]
        return {name: self._widened(name, budget) for name, budget in self._replayed.budgets().items()}

    def is_provisional(self, name: str) -> bool:
        return name in self.budgets and self._replayed.is_provisional(name)

    def firm_up(self, names: Collection[str]) -> None:
        self.budgets.update(
            {name: self._widened(name, budget) for name, budget in self._replayed.firm_up(names).items()}
        )

    def draw_further(self, names: Collection[str]) -> bool:
        self.make_firm(names)
        return self._replayed.draw_further(names)

    def surer_budget(self, name: str) -> Budget:
        first = self.budgets[name]
        if first.draws is None:  # it is the sum of two results'
            return first
        limit = self._replayed.latest_limit(name).add_(self._floors.get(name, 0.0))
        return first._replace(limit=limit.clamp_(min=first.limit))

    def _widened(self, name: str, budget: Budget) -> Budget:
        if floor := self._floors.get(name):
            draws = budget.draws and budget.draws._replace(limit=budget.draws.limit + floor)
            budget = budget._replace(limit=budget.limit + floor, summation=budget.summation + floor, draws=draws)
        return budget if self.allowance.margin == 1 else budget._replace(limit=self.allowance.margin * budget.limit)

    def _run(self, call: Call) -> Results:
        operands = call.differentiable if call.grad_outputs else []
        ran = Pass(call, operands, writable=[o.argument for o in operands if o.argument in self.updated])
        results = ran.outputs | {name: ran.call[name] for name in self.updated}
        for operand, gradient in zip(operands, ran.backward(call.grad_outputs).values(), strict=True):
            results[operand.gradient] = torch.zeros_like(call[operand.argument]) if gradient is None else gradient
        return results


def _overflows(nominal: Tensor, exact: Tensor) -> bool:
    """An infinity that both runs give, as in a masked logit, is an answer like any other. A NaN is none."""
    if not nominal.is_floating_point() or not exact.numel():
        return False
    nominal = nominal.to(exact.device).to(nominal.dtype if nominal.itemsize > 1 else torch.float32)
    if math.isfinite(float(exact.sum()) + float(nominal.sum())):
        return False
    return bool(exact.isnan().any() or (exact.isfinite() != nominal.isfinite()).any())
