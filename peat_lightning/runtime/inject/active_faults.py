"""A `Fault`, fitted to one run: its layers, its window in steps, and its strikes."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from peat_lightning.faults.fault import Fault, Swap, as_ranks
from peat_lightning.faults.strike import CUSTOM, PHASES, RESULT, Strike, derive_seed
from peat_lightning.faults.striking import is_on_result, struck_result
from peat_lightning.ops.call import Call
from peat_lightning.ops.op import BuiltinOp, Op
from peat_lightning.ops.registry import choose_ops
from peat_lightning.runtime.inject.fault_operands import check_operand_name, resolve_operand
from peat_lightning.runtime.inject.strike_log import StrikeLog, Where
from peat_lightning.runtime.intercept.function_calls import FunctionCalls
from peat_lightning.runtime.intercept.handling import Plan
from peat_lightning.runtime.intercept.layers import ModelLayers, Target
from peat_lightning.runtime.intercept.recognition import Layer
from peat_lightning.runtime.run import Position, Run
from peat_lightning.runtime.schedule import Timing
from peat_lightning.support.messages import PeatError, counted, listing, log, warn
from peat_lightning.support.precisions import PRECISIONS
from peat_lightning.support.torch_names import in_backward_pass

_NEVER_FIRES = {
    "fwd": "the layer was not called, or has no such operand",
    "input_grad": "nothing before the layer needs a gradient, or the layer was not called",
    "weight_grad": "the layer's weight is frozen or missing, or the layer was not called",
}


class Intervention(ABC):
    """What a fault and a swap share: layers, ranks and a window."""

    #: False if the run stays a golden one.
    is_harmful = True

    def __init__(self, spec: Fault | Swap, label: str, model: ModelLayers, run: Run, every: int) -> None:
        self.spec, self.label, self._run = spec, label, run
        self._ranks = as_ranks(spec.ranks) or tuple(range(run.world_size))
        run.check_ranks(self._ranks)
        self.timing = Timing(spec.window, every, run)
        self.targets = model.choose(spec.layers, spec.op)
        self.fired: set[Target] = set()
        if run.rank == 0:
            names = [target.name for target in self.targets]
            log.info(f"{spec} applies to {counted(len(names), 'layer')}: {listing(names)}")

    @property
    def is_here(self) -> bool:
        """Whether it applies to this step, in this process."""
        return self.timing.is_due and self._run.rank in self._ranks

    def covers(self, layer: str) -> bool:
        return any(layer in t.chosen if isinstance(t, FunctionCalls) else layer == t.name for t in self.targets)

    @abstractmethod
    def plans(self, position: Position, *, is_first_batch: bool) -> list[Plan]: ...

    @abstractmethod
    def idle_reason(self) -> str: ...

    def warn_if_idle(self) -> None:
        if self._run.rank != self._ranks[0]:
            return
        idle = [target.name for target in self.targets if target not in self.fired and target.is_expected]
        if not self.timing.has_begun:
            warn(f"{self.spec} never fired: training ended before its window opened")
        elif self.timing.was_due and idle:
            warn(f"{self.spec} never fired in {listing(idle, most=12)}: {self.idle_reason()}")


class ActiveFault(Intervention):
    def __init__(self, fault: Fault, label: str, seeds: tuple[int, int], model: ModelLayers, run: Run) -> None:
        """`seeds` are the callback's, and the fault's number among those of its kind."""
        super().__init__(fault, label, model, run, fault.every)
        self.fault, (self._seed, self._draw) = fault, seeds
        #: Where its strikes are listed, and what is added to the trainer's steps there.
        self.listed_in: tuple[StrikeLog, int] | None = None
        ops = dict.fromkeys(target.op for target in self.targets)
        #: A built-in op's operands are known beforehand. Any other's show only in a call.
        self._fixed: dict[Op, list[Strike]] = {op: self._templates(op, None) for op in ops if isinstance(op, BuiltinOp)}
        for target in self.targets:
            check_operand_name(target, fault.operand)
            for strike in self._fixed.get(target.op, ()):
                if (
                    _is_like_a_weight(strike)
                    and isinstance(target, Layer)
                    and (weight := target.blank_weight) is not None
                ):
                    strike.check(weight, target.name)

    def idle_reason(self) -> str:
        return _NEVER_FIRES[self.fault.phase or "fwd"]

    def plans(self, position: Position, *, is_first_batch: bool) -> list[Plan]:
        # Activations' sizes are known only from a call, so the first one is checked, whenever the window is.
        sized = self.fault.num_pos > 1 or bool(self.fault.bit) or self.fault.index is not None
        strikes, plans = partial(self._strikes, position) if self.is_here else None, []
        for target in self.targets if strikes or is_first_batch else ():
            check = self._check if is_first_batch and (sized or target.op not in self._fixed) else None
            if strikes or check:
                plans.append(Plan(target, strikes, partial(self._note_firing, target), check))
        return plans

    def _note_firing(self, target: Target, strike: Strike) -> None:
        if strike.fault == self.label:
            self.fired.add(target)

    def _strikes(self, position: Position, layer: str, call: Call) -> list[Strike]:
        try:
            templates = self._fixed.get(call.op) or self._templates(call.op, call)
        except PeatError:  # this call lacks the operand. In the first batch, `_check` says so
            return []
        where = {"step": position.step, "micro_batch": position.micro_batch, "rank": self._run.rank, "draw": self._draw}
        seeds = (derive_seed(self._seed, layer=layer, site=(s.error, s.phase, s.operand), **where) for s in templates)
        witness = None
        if self.listed_in and not self.listed_in[0].is_full:
            strikes, first_step = self.listed_in
            place = Where(first_step + position.step, position.micro_batch, self._run.rank, layer)
            witness = partial(_list, strikes, place)
        return [replace(strike, seed=seed, witness=witness) for strike, seed in zip(templates, seeds, strict=True)]

    def _check(self, layer: str, call: Call) -> None:
        for strike in self._fixed.get(call.op) or self._templates(call.op, call):
            tensor = call.get(strike.operand)
            if is_on_result(strike, call):
                shaped = {o.gradient: call[o.argument] for o in call.operands} | dict(call.grad_outputs)
                tensor = shaped.get(struck_result(call, strike.phase, shaped) or "")
            if tensor is not None and tensor.numel():
                strike.check(tensor, layer, may_grow=not (self.timing.is_due or _is_like_a_weight(strike)))

    def _templates(self, op: Op, call: Call | None) -> list[Strike]:
        fault = self.fault
        if isinstance(fault.error, str) and fault.error in PRECISIONS:
            return [Strike(fault.error, phase, fault=self.label) for phase in PHASES if fault.phase in (None, phase)]
        phase = fault.phase or "fwd"
        operand = resolve_operand(op, call, phase, fault.operand)
        error, function = (fault.error, None) if isinstance(fault.error, str) else (CUSTOM, fault.error)
        return [Strike(error, phase, operand, fault.num_pos, fault.bit, 0, self.label, function, fault.indices)]


def _is_like_a_weight(strike: Strike) -> bool:
    return strike.operand == "weight" or (strike.operand, strike.phase) == (RESULT, "weight_grad")


def _list(strikes: StrikeLog, where: Where, strike: Strike, *elements: Any) -> None:
    if strike.phase != "fwd" or not in_backward_pass():  # checkpointing makes a forward strike again
        strikes.note(where, strike, *elements)


def labels(specs: Sequence[Fault | Swap]) -> list[tuple[str, int]]:
    """Each one's label, such as `rv-fwd-weight`, and its number among those of one kind, by which they draw apart."""
    seen: Counter[str] = Counter()
    numbered = []
    for spec in specs:
        kind = f"swap-{spec.op}" if isinstance(spec, Swap) else _kind(spec)
        numbered.append((f"{kind}-{seen[kind] + 1}" if seen[kind] else kind, seen[kind]))
        seen[kind] += 1
    return numbered


def _kind(fault: Fault) -> str:
    if isinstance(fault.error, str) and fault.error in PRECISIONS:
        return f"{fault.error}-{fault.phase}" if fault.phase else fault.error
    phase = fault.phase or "fwd"
    operand = fault.operand or ("activation" if phase == "weight_grad" else "weight")
    kind = f"{fault.error if isinstance(fault.error, str) else CUSTOM}-{phase}"
    has_default = all(op.layer for op in choose_ops(fault.op))  # other ops' default operands differ
    return f"{kind}-{operand}" if fault.operand or has_default else kind
