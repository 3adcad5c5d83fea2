"""Runs a suspect step again until its cause is known. Every rank makes the same replays, and comes to one answer."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

from peat_lightning.runtime.guard import naming
from peat_lightning.runtime.guard.naming import Named
from peat_lightning.runtime.guard.origins import Guilty, Origins
from peat_lightning.runtime.guard.passes import Fingerprint, MicroBatch, read
from peat_lightning.runtime.guard.replay import LOSS, WHOLE, Replays, Step
from peat_lightning.runtime.guard.tripwire import FACTOR, Tripwire

#: A first run is wrong if it lies so many times further from a replay than two replays lie apart.
_FURTHER = 16
#: Kernels that add in any order move a norm by less than this. So small a difference must stand more replays.
_ROUNDING, _MORE_REPLAYS = 1e-2, 2
#: One parameter's gradient may well double by chance. Alone, it is a spike from so many times its maximum.
_SPIKE_ALONE = 10


class Answer(NamedTuple):
    named: Named | None = None
    rank: int | None = None
    guilty: Guilty | None = None
    is_finite: bool = True


class Inquiry:
    def __init__(self, step: Step, replays: Replays, tripwire: Tripwire, first: Fingerprint) -> None:
        self._step, self._replays, self._tripwire, self._first = step, replays, tripwire, first
        self._model, self._run = step.model, step.model.run
        #: Whether two replays have differed, as they do where kernels are not deterministic.
        self.is_unsteady = False

    def answer(self, earlier: Sequence[MicroBatch], *, may_round_otherwise: bool) -> Answer:
        """`earlier` are the last sound step's micro-batches."""
        if transient := self._transient(may_round_otherwise):
            return transient
        if self._on_any_rank(not self._first.readings.isfinite().all()):
            return self._nonfinite()
        return self._spike(earlier)

    def _on_any_rank(self, holds: object) -> bool:
        return any(self._run.together(lambda: bool(holds)))

    def _apart(self, first: Fingerprint, second: Fingerprint) -> float | None:
        """None if they are the same on every rank."""
        found = self._run.together(lambda: None if first.is_same(second) else first.apart(second))
        return max((own for own in found if own is not None), default=None)

    def _transient(self, may_round_otherwise: bool) -> Answer | None:
        first, second = self._first, self._replays.fingerprint()
        if (apart := self._apart(first, second)) is None or (may_round_otherwise and apart < _ROUNDING):
            return None
        third, (odd, sound) = self._replays.fingerprint(), (first, second)
        if (among_replays := self._apart(second, third)) is not None and self._apart(first, third) is None:
            odd, sound, among_replays = second, first, None  # it was the replay that was struck
        more = (self._replays.fingerprint() for _ in range(_MORE_REPLAYS if apart < _ROUNDING else 0))
        self.is_unsteady = among_replays is not None or any(self._apart(sound, own) is not None for own in more)
        if self.is_unsteady and not apart > max(_FURTHER * (among_replays or 0), _ROUNDING):
            return None
        if self._on_any_rank(not sound.readings.isfinite().all()):
            return None
        self._replays.is_adopted = True
        return self._surest(naming.transient(odd, sound))

    def _nonfinite(self) -> Answer:
        origins, several = Origins(self._model.names, self._model.parameters), len(self._step.batches) > 1
        numbers = {id(batch): f" of micro-batch {index}" * several for index, batch in enumerate(self._step.batches)}
        self._replays.run(self._model.passes(), around=lambda b, given: origins.following(b, given, numbers[id(b)]))
        behind = origins.behind([*self._model.gradients().values(), *self._model.statistics().values()])
        readings = zip(self._model.reading_names(), self._first.readings.isfinite().tolist(), strict=True)
        spoilt = [name for name, is_finite in readings if not is_finite and name not in (LOSS, WHOLE)]
        # FSDP2 reduces into other memory, where the trail is lost.
        named, guilty = naming.nonfinite(behind or next(iter(origins.made), None), 2 if behind else 1, spoilt)
        return self._surest(named)._replace(guilty=guilty, is_finite=False)

    def _spike(self, earlier: Sequence[MicroBatch]) -> Answer:
        readings = self._first.readings.to(self._model.device)
        maxima, trips = self._tripwire.maxima(readings), self._tripwire.trips(readings)
        times = dict(
            zip(self._model.reading_names(), (readings / maxima).where(trips & (maxima > 0), 0).tolist(), strict=True)
        )
        spikes = {name: own for name, own in times.items() if own > (FACTOR if name in (LOSS, WHOLE) else _SPIKE_ALONE)}
        if not self._on_any_rank(spikes):
            return Answer()
        sizes, usual = (self._sizes(batches) if batches else [] for batches in (self._step.batches, earlier))
        name = next(iter(spikes), LOSS)
        what = name if name in (LOSS, WHOLE) else f"the gradient of {name}" if name in self._model.parameters else name
        return self._surest(
            naming.spike(what, spikes.get(name, 0.0), sizes, usual) if spikes else Named("data", None, "", -1)
        )

    def _sizes(self, batches: Sequence[MicroBatch]) -> list[tuple[str, float]]:
        return read(self._replays.run(self._model.passes(sizes=True), batches, lambda *_: nullcontext()).outputs)

    def _surest(self, own: Named) -> Answer:
        every = self._run.together(lambda: own)
        rank = max(range(len(every)), key=lambda rank: every[rank].certainty)
        return Answer(every[rank], rank if every[rank].certainty or len(every) == 1 else None)
