"""A `Fault`, fitted to one run: its layers, its window in steps, and its strikes."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from peat_lightning.faults.fault import Fault, as_ranks
from peat_lightning.faults.precision import PRECISIONS
from peat_lightning.faults.strike import CUSTOM, PHASES, Strike, derive_seed
from peat_lightning.faults.swap import Swap
from peat_lightning.faults.window import Window, fit_to_run
from peat_lightning.messages import PeatError, listing, log, warn
from peat_lightning.ops.base import Op
from peat_lightning.ops.registry import choose_ops
from peat_lightning.training.layers import ModelLayers
from peat_lightning.training.run import Position, Run

_NEVER_FIRES = {
    "fwd": "the layer was not called, or has no such operand",
    "input_grad": "nothing before the layer needs a gradient, or the layer was not called",
    "weight_grad": "the layer's weight is frozen or missing, or the layer was not called",
}


class Timing:
    """Follows a run through a window."""

    def __init__(self, window: Window | None, every: int, run: Run) -> None:
        self._window = fit_to_run(window or Window.steps(), run.total_steps, run.total_epochs)
        self._every = every
        self._first_step: int | None = int(self._window.start) if self._window.unit == "steps" else None
        self.is_open = self.is_due = self.is_first = self.was_due = self.has_begun = False

    def advance(self, position: Position) -> None:
        window = self._window
        now = position.epoch if window.unit == "epochs" else position.step
        self.has_begun = now >= window.start
        self.is_open = self.has_begun and (window.stop is None or now < window.stop)
        if self.is_open and self._first_step is None:
            # On a resume in mid-window, the earlier epochs are taken to be of one length.
            epoch_start = position.step - position.step_in_epoch
            self._first_step = epoch_start * int(window.start) // position.epoch if position.epoch else 0
        since = position.step - (self._first_step or 0)
        self.is_due = self.is_open and since % self._every == 0
        self.is_first = self.is_open and since == 0
        self.was_due |= self.is_due


class Intervention(ABC):
    """What a fault and a swap share: layers, ranks and a window."""

    def __init__(self, spec: Fault | Swap, label: str, model: ModelLayers, run: Run, every: int) -> None:
        self.spec, self.label, self._run = spec, label, run
        self._ranks = as_ranks(spec.ranks) or tuple(range(run.world_size))
        run.check_ranks(self._ranks)
        self.timing = Timing(spec.window, every, run)
        self.layers = model.choose(spec.layers, spec.op)
        self.fired: set[str] = set()
        if run.rank == 0:
            log.info(f"{spec} applies to {len(self.layers)} layers: {listing(layer.name for layer in self.layers)}")

    @property
    def is_here(self) -> bool:
        """Whether it applies to this step, in this process."""
        return self.timing.is_due and self._run.rank in self._ranks

    @abstractmethod
    def idle_reason(self) -> str: ...

    def warn_if_idle(self) -> None:
        if self._run.rank != self._ranks[0]:
            return
        if not self.timing.has_begun:
            warn(f"{self.spec} never fired: training ended before its window opened")
        elif self.timing.was_due and (idle := [layer.name for layer in self.layers if layer.name not in self.fired]):
            warn(f"{self.spec} never fired in {listing(idle, most=12)}: {self.idle_reason()}")


class ActiveFault(Intervention):
    def __init__(self, fault: Fault, label: str, draw: int, model: ModelLayers, run: Run) -> None:
        super().__init__(fault, label, model, run, fault.every)
        self.fault, self._draw = fault, draw
        self.templates = {layer.name: self._templates(layer.op) for layer in self.layers}
        self._check_weights()

    def idle_reason(self) -> str:
        return _NEVER_FIRES[self.fault.phase or "fwd"]

    def strikes(self, layer: str, position: Position, seed: int) -> list[Strike]:
        templates = self.templates[layer] if self.is_here else []
        return [replace(strike, seed=self._seed(strike, layer, position, seed)) for strike in templates]

    def _seed(self, strike: Strike, layer: str, position: Position, seed: int) -> int:
        return derive_seed(
            seed,
            step=position.step,
            micro_batch=position.micro_batch,
            layer=layer,
            rank=self._run.rank,
            site=(strike.error, strike.phase, strike.operand),
            draw=self._draw,
        )

    def _templates(self, op: Op) -> list[Strike]:
        fault = self.fault
        if isinstance(fault.error, str) and fault.error in PRECISIONS:
            return [Strike(fault.error, phase, fault=self.label) for phase in PHASES if fault.phase in (None, phase)]
        phase = fault.phase or "fwd"
        operand = _resolve_operand(op, phase, fault.operand)
        error, function = (fault.error, None) if isinstance(fault.error, str) else (CUSTOM, fault.error)
        return [Strike(error, phase, operand, fault.num_pos, fault.bit, fault=self.label, function=function)]

    def _check_weights(self) -> None:
        for layer in self.layers:
            for strike in self.templates[layer.name]:
                if strike.operand == "weight" and layer.weight is not None:
                    strike.check(layer.weight, layer.name)


def _resolve_operand(op: Op, phase: str, operand: str | None) -> str:
    valid = [name for site_phase, name in op.sites() if site_phase == phase]
    first_input = op.operands[0].name
    if operand is None:
        operand = "weight" if phase != "weight_grad" and "weight" in valid else first_input
        operand = operand if operand in valid or not valid else valid[0]
    elif operand == "activation":
        operand = first_input if first_input in valid else operand
    if operand not in valid:
        remedy = f"choose from {listing(valid)}" if valid else "it has no such phase"
        raise PeatError(f"phase={phase!r} of {op.name} does not read operand={operand!r}; {remedy}")
    return operand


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
    has_default = all(op.by_default for op in choose_ops(fault.op))  # other ops' default operands differ
    return f"{kind}-{operand}" if fault.operand or has_default else kind
