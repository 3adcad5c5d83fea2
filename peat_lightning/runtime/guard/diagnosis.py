"""Runs a lost step again until its cause is known. Every rank makes the same repeats, and comes to one answer."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from peat_lightning.runtime.guard import naming
from peat_lightning.runtime.guard.attempt import GRADIENTS_EDITED, WEIGHTS_EDITED, StepAttempt
from peat_lightning.runtime.guard.failed_op import FaultyCall
from peat_lightning.runtime.guard.history import GradientHistory
from peat_lightning.runtime.guard.journal import Journal
from peat_lightning.runtime.guard.naming import IncidentCause, Names
from peat_lightning.runtime.guard.origins import Origins
from peat_lightning.runtime.guard.passes import PassRecord, Size, fetched
from peat_lightning.runtime.guard.readings import StepReading
from peat_lightning.runtime.guard.replay import Replays, SavedGradients
from peat_lightning.step.distributed import local

#: A tensor was struck if it was not finite in the first run, or this many times what it is in a repeat.
_GROSS = 16
#: Compiled and eager code, or kernels that add in any order, move a loss or a norm by less than this.
_ROUNDING = 1e-2


class StepDiagnosis:
    def __init__(
        self,
        attempt: StepAttempt,
        replays: Replays,
        gradients: SavedGradients,
        history: GradientHistory,
        read: Callable[[], StepReading],
    ) -> None:
        """`read` gives the reading of whichever run was the last."""
        self._attempt, self._replays, self._gradients, self._history, self._read = (
            attempt,
            replays,
            gradients,
            history,
            read,
        )
        self._names, self._edits = Names(attempt.run.model), attempt.all_edits()
        self._first_norms = attempt.before_clip or attempt.gradient_norms()
        #: On this rank, the call that made the NaN.
        self.faulty_call: FaultyCall | None = None
        #: Whether the step was lost in a repeat too.
        self.comes_back = False

    def answer(self, what: str, *, may_adopt: bool) -> IncidentCause | None:
        """`what` says what was wrong. None for a finite step that comes back, of which a repeat shows no more."""
        traced, origins, written = self._traced_repeat()
        if self._history.is_lost(reading := self._read()):
            self.comes_back = True
            return None if reading.is_finite else self._origin(origins, what)
        if doubt := self._on_any_rank(written or next(self._doubts(), None)):
            return naming.unproven(what, doubt)
        # A repeat under a dispatch mode may round otherwise, and is never compiled. So it is not the one to keep.
        for _ in range(2):
            earlier, earlier_reading = traced, reading
            self._replays.rewind()
            traced = self._replays.run()
            self._replays.rescale()
            if self._history.is_lost(reading := self._read()):
                self.comes_back = True
                return naming.only_unwatched(what, is_compiled=self._attempt.run.compiled)
            is_same = _losses(earlier) == _losses(traced) and _is_close(earlier_reading.gradient, reading.gradient)
            if not (doubt := self._on_any_rank(None if is_same else "the step gives other numbers each time")):
                break
        if doubt := doubt or self._on_any_rank(self._other_losses(traced)):
            return naming.unproven(what, doubt)
        return self._transient(traced, what, may_adopt=may_adopt)

    def _on_any_rank(self, doubt: str | None) -> str | None:
        return next(filter(None, self._attempt.ranks.gather(doubt)), None)

    def _traced_repeat(self) -> tuple[list[PassRecord], Origins, str | None]:
        attempt, reach = self._attempt, self._attempt.reach
        self._replays.rewind()
        saved = [*(tensor for tensor, _ in attempt.copies.pairs), *self._gradients.lasting()]
        journal = Journal(saved, [*reach.parameters, *reach.state])
        origins = Origins(attempt, self._names, journal)
        try:
            passes = self._replays.run(origins.following, journal)
            origins.follow_to([*(parameter.grad for parameter in attempt.trained), *attempt.statistics.tensors()])
        finally:
            written = journal.undo()
        self._replays.rescale()
        return passes, origins, written

    def _origin(self, origins: Origins, what: str) -> IncidentCause:
        if (origin := origins.behind or next(iter(origins.made), None)) is None:
            gradients = (local(parameter.grad) for parameter in self._attempt.trained if parameter.grad is not None)
            if all(gradient.isfinite().all() for gradient in gradients) and self._has_huge_gradient():
                return IncidentCause(
                    "overflow", None, "the gradient is finite, but its square overflows", phase="backward"
                )
            return IncidentCause("unknown", None, f"{what}, and no op was seen to make it so")
        self.faulty_call = origin.faulty_call
        # FSDP2 reduces into other memory, where the trail is lost.
        return origin.finding(2 if origins.behind else 1)

    def _has_huge_gradient(self) -> bool:
        return math.hypot(*self._attempt.gradient_norms().values()) > math.sqrt(torch.finfo(self._attempt.dtype).max)

    def _doubts(self) -> Iterator[str]:
        """Reasons why a repeat may not have begun where the first run did."""
        if WEIGHTS_EDITED in self._edits:
            yield WEIGHTS_EDITED
        if self._attempt.device.type != "cpu" and any(map(_has_cudnn_dropout, self._attempt.reach.modules)):
            yield "the dropout inside a recurrent layer draws from a state that cannot be put back"

    def _other_losses(self, repeat: Sequence[PassRecord]) -> str | None:
        """A fault explains another loss only in a micro-batch whose forward pass it struck."""
        for batch, again in zip(self._attempt.batches, repeat, strict=True):
            if batch.passes.nodes != again.nodes and not self._attempt.was_intercepted:
                return "it ran other ops, so something that it reads has changed"
            first, second = _losses([batch.passes]), _losses([again])
            if first == second or _struck(batch.passes.layers.outputs, again.layers.outputs):
                continue
            pairs = list(zip(map(float, first), map(float, second), strict=False))
            is_rounding = self._attempt.was_eager and all(_is_close(*pair) for pair in pairs)
            if len(first) != len(second) or not (is_rounding or any(_is_gross(*pair) for pair in pairs)):
                return "it had another loss, so something that it reads has changed"
        return None

    def _transient(self, repeat: Sequence[PassRecord], what: str, *, may_adopt: bool) -> IncidentCause:
        finding = self._place_of_fault(repeat)
        is_edited = self._on_any_rank(GRADIENTS_EDITED if GRADIENTS_EDITED in self._edits else None)
        if is_edited and not any(self._attempt.ranks.gather(finding.certainty > 0)):
            return naming.unproven(what, GRADIENTS_EDITED)  # that code may itself have made the NaN
        self._replays.is_adopted = may_adopt and not is_edited
        return (
            finding._replace(message=f"{finding.message}. It is not repaired, since {is_edited}")
            if is_edited
            else finding
        )

    def _place_of_fault(self, repeat: Sequence[PassRecord]) -> IncidentCause:
        pairs, names = list(zip((batch.passes for batch in self._attempt.batches), repeat, strict=True)), self._names
        for first, again in pairs:
            if struck := _struck(first.layers.outputs, again.layers.outputs):
                # Under tensor parallelism the fault reaches the other ranks, at a later layer.
                place = [module for module, *_ in first.layers.outputs].index(struck[0])
                return naming.transient_forward(names.of_module(struck[0]), 3 + 1 / (2 + place))
        if any(
            _is_gross(float(a), float(b)) for x, y in pairs for a, b in zip(_losses([x]), _losses([y]), strict=False)
        ):
            return naming.transient_forward(None, 2)
        order = [names.of_module(module) for _, again in pairs for module, *_ in again.layers.outputs]
        on_this_rank = [
            names.of_module(m)
            for first, again in pairs
            for m in _struck(first.layers.gradients, again.layers.gradients)
        ]
        is_clipped, norms = bool(self._attempt.before_clip), self._attempt.gradient_norms()
        whole = [p for p, norm in self._first_norms.items() if _is_gross(norm, math.inf if is_clipped else norms[p])]
        return naming.transient_backward(
            on_this_rank or [*map(names.of_owner, whole)], [*order, *map(names.of_owner, norms)], bool(on_this_rank)
        )


def _losses(passes: Sequence[PassRecord]) -> list[str]:
    """As text, so that NaN equals NaN."""
    return [repr(loss.item()) for each in passes for loss in each.losses]


def _is_close(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=_ROUNDING)


def _is_gross(first: float, again: float) -> bool:
    return not math.isnan(again) and (not math.isfinite(first) or abs(first) > _GROSS * abs(again))


def _struck(first: Sequence[Size], again: Sequence[Size]) -> list[nn.Module]:
    """A layer that gives -inf on purpose does so in both runs."""
    pairs = zip(fetched(first), fetched(again), strict=False)
    return [module for (module, size), (_, usual) in pairs if math.isfinite(usual) and _is_gross(size, usual)]


def _has_cudnn_dropout(module: Any) -> bool:
    return isinstance(module, nn.RNNBase) and module.training and module.dropout > 0


def what_is_wrong(
    attempt: StepAttempt, parameters: Sequence[Tensor], reading: StepReading, history: GradientHistory
) -> IncidentCause:
    """All that can be said with no repeat."""
    names, norms = Names(attempt.run.model), attempt.before_clip or attempt.gradient_norms()
    if reading.is_finite:
        what = "the gradient or a running statistic" if reading.statistic else "the gradient"
        return IncidentCause(
            "data", None, f"{what} is {history.how_far_out(reading):.3g} times as large as ever before"
        )
    if spoilt := [parameter for parameter in parameters if not math.isfinite(norms.get(parameter, 0))]:
        return IncidentCause(
            "unknown", names.of_owner(spoilt[-1]), f"the gradient of {names.of_tensor(spoilt[-1])} is not finite"
        )
    if spoilt := [tensor for tensor in attempt.statistics.tensors() if not tensor.isfinite().all()]:
        return IncidentCause("unknown", names.of_owner(spoilt[0]), f"{names.of_tensor(spoilt[0])} is not finite")
    return IncidentCause(
        "unknown",
        None,
        f"{'a running statistic' if math.isfinite(reading.gradient) else 'the gradient'} is not finite",
        -1,
    )


def first_seen(attempt: StepAttempt, seen: IncidentCause) -> IncidentCause:
    """Adds where this rank's first run went wrong, as far as that shows with no repeat."""
    for passes in (batch.passes for batch in attempt.batches):
        # A layer may give -inf on purpose, and then the loss is finite.
        outputs = fetched(passes.layers.outputs) if not all(loss.isfinite() for loss in passes.losses) else []
        if (module := next((module for module, size in outputs if not math.isfinite(size)), None)) is not None:
            layer = Names(attempt.run.model).of_module(module)
            message = f"the output of {layer!r} is the first that is not finite"
            return IncidentCause("unknown", layer, message, 0.75, phase="forward")
    is_this_ranks = attempt.patterns.local_gradients is not None and seen.layer is not None
    return seen._replace(certainty=0.5) if is_this_ranks else seen
