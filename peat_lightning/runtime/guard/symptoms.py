"""What the guard says of steps that the run survives: a spike, or a loss that diverges. It changes nothing."""

import math
from collections.abc import Sequence

from torch import Tensor

from peat_lightning.runtime.guard import naming
from peat_lightning.runtime.guard.attempt import StepAttempt
from peat_lightning.runtime.guard.divergence import Divergence
from peat_lightning.runtime.guard.history import WINDOW, GradientHistory
from peat_lightning.runtime.guard.naming import IncidentCause, Names
from peat_lightning.runtime.guard.passes import Size, fetched
from peat_lightning.runtime.guard.readings import StepReading, total
from peat_lightning.runtime.guard.reporting import KEPT, Incident, Reporter


class Symptoms:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter, self.divergence = reporter, Divergence()
        #: A spike is reported once the loss is back, since it may be the start of a divergence.
        self._spikes: list[Incident] = []
        self._usual_outputs: list[Size] = []

    def watch(
        self, attempt: StepAttempt, reading: StepReading, history: GradientHistory, losses: Sequence[Tensor]
    ) -> bool:
        """Returns whether the step is a spike."""
        if not (math.isfinite(reading.loss) and math.isfinite(reading.unclipped)):
            what = "the gradient before its clip" if math.isfinite(reading.loss) else "the loss"
            self._reporter.note_once(
                f"{what} is not finite, but what the optimizer reads is, so the guard changes nothing"
            )
        times = None if self.divergence.is_under_way else history.spike(reading)
        if times:
            finding = self.spike(attempt, f"the gradient is {times:.3g} times its recent maximum", losses)
            self._spikes.append(self._reporter.incident(finding, KEPT, attempt.batches))
        else:
            self._usual_outputs = _outputs(attempt)
        history.learn(reading)
        self.report(is_lost=False)
        return bool(times)

    def spike(self, attempt: StepAttempt, start: str, losses: Sequence[Tensor]) -> IncidentCause:
        names, usual = Names(attempt.run.model), dict[str, float]()
        for module, size in fetched(self._usual_outputs):
            usual[names.of_module(module)] = max(size, usual.get(names.of_module(module), 0))
        sizes = [(names.of_module(module), size) for module, size in fetched(_outputs(attempt))]
        return naming.spike(start, sizes, usual, total(losses, attempt.device).item())

    def report(self, *, is_lost: bool) -> None:
        if finding := self.divergence.finding(is_lost=is_lost):
            self._spikes = []
            self._reporter.report(self._reporter.incident(finding, KEPT))
        elif is_lost or not 0 < self.divergence.trend.high_for <= WINDOW:
            self.report_spikes()

    def report_spikes(self) -> None:
        while self._spikes:
            self._reporter.report(self._spikes.pop(0))


def _outputs(attempt: StepAttempt) -> list[Size]:
    return [size for batch in attempt.batches for size in batch.passes.layers.outputs]
