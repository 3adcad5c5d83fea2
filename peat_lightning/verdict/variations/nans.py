"""One NaN among the values. Loss scaling relies on it coming through, and a hardware maximum drops it."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress

import torch
from torch import Tensor

from peat_lightning.ops.call import Call, Results
from peat_lightning.ops.dry_run import in_range_on
from peat_lightning.ops.op import BuiltinOp
from peat_lightning.ops.running import run
from peat_lightning.support.tensors import is_real, same_bits
from peat_lightning.verdict.case import Breach, Outcome
from peat_lightning.verdict.run import KernelRun, once
from peat_lightning.verdict.variations.variation import Variation, accepted, free_tensors

#: Where in the tensor it is put, as shares of the length. The first place that any result depends on is taken.
_PLACES = (0.5, 0.3, 0.9, 0.0)


def nans(call: Call) -> Iterator[Variation]:
    free = free_tensors(call)
    for name in [name for name, tensor in call.tensors.items() if tensor is call.input and name in free][:1]:
        nan = _Nan(call, name)
        yield Variation(f"value.nan[{name}]", f"a NaN in {name}", nan.make, keeps_answer=True, procedure=nan.follow)
    if any(map(is_real, call.grad_outputs.values())):
        nan = _Nan(call, None)
        yield Variation("value.nan[dO]", "a NaN in dO", nan.make, keeps_answer=True, procedure=nan.follow)


class _Nan:
    def __init__(self, call: Call, argument: str | None) -> None:
        """With no `argument`, it goes into each dO."""
        self._call, self._argument = call, argument
        self._reached: list[str] = []

    def make(self) -> Call | None:
        """`0 * NaN` is a NaN too, but a kernel may skip what no result depends on, such as an ignored row."""
        plain = _results(self._call)
        for place in _PLACES:
            poisoned = self._with(place, lambda value: math.nan)
            accepted(poisoned)
            spoilt = {name for name, result in _results(poisoned).items() if is_real(result) and result.isnan().any()}
            depend = set()
            for factor in (0.5, -1.0):
                with suppress(RuntimeError, ValueError, IndexError):  # outside the reference's domain
                    other = _results(self._with(place, factor.__mul__))
                    depend |= {name for name in spoilt if not same_bits(other[name], plain[name])}
            if depend:
                self._reached = [name for name in plain if name in depend]
                return poisoned
        return None

    def follow(self, attempt: KernelRun, another: Callable[[Call], KernelRun]) -> None:
        try:
            once(attempt, another)
        finally:  # they have no answers
            results, attempt.outcome = attempt.outcome.results, Outcome(breaches=attempt.outcome.breaches)
        for name in (name for name in self._reached if name in results and results[name].float().isfinite().all()):
            message = f"the NaN does not reach {name}, so training would go on without seeing it"
            attempt.outcome.breaches.append(Breach("nan_lost", self._call.phase_of(name), name, message))

    def _with(self, place: float, change: Callable[[float], float]) -> Call:
        def changed(tensor: Tensor) -> Tensor:
            tensor = tensor.clone(memory_format=torch.contiguous_format)
            if tensor.numel() and is_real(tensor):
                element = tensor.view(-1)[int(place * tensor.numel())]
                element.fill_(change(float(element)))
            return tensor

        if self._argument is not None:
            return self._call.replace({self._argument: changed(self._call[self._argument])})
        return self._call.but(grad_outputs={name: changed(t) for name, t in self._call.grad_outputs.items()})


def _results(call: Call) -> Results:
    with in_range_on(call.device):
        return run(call.to(torch.float32) if isinstance(call.op, BuiltinOp) else call)


VARIES = {"value": nans}
