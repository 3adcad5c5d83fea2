"""Tells of an incident: a line in the log, a row and the batch in the guard's folder, and a mark in TensorBoard."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from peat_lightning.runtime.guard.batches import MicroBatch
from peat_lightning.runtime.guard.failed_op import FaultyCall
from peat_lightning.runtime.guard.incidents import Incidents
from peat_lightning.runtime.guard.naming import IncidentCause
from peat_lightning.runtime.session import Session
from peat_lightning.step.distributed import Ranks
from peat_lightning.step.samples import Samples, deliveries_of
from peat_lightning.support.messages import listing, log, warn
from peat_lightning.support.names import printable

REPAIRED, SKIPPED, KEPT = "repaired", "skipped", "kept"
#: The batch has no part in these causes. The line of any other names its samples.
_NOT_OF_THE_BATCH = ("transient", "diverged")


class Incident(NamedTuple):
    finding: IncidentCause
    action: str
    step: int
    axis: int
    #: Whether this rank writes it down, and whether it tells of it. No rank waits for another to do either.
    is_mine: bool
    is_mine_to_tell: bool
    batches: Sequence[dict[str, Tensor]] = ()
    faulty_call: FaultyCall | None = None


def _with_samples(finding: IncidentCause, batches: Sequence[MicroBatch], samples: Samples) -> IncidentCause:
    chosen = batches if finding.micro_batch is None else [batches[finding.micro_batch]]
    found = [deliveries_of(batch.tensors(), finding.tensor, samples.recent()) for batch in chosen]
    if not found or any(len(deliveries) != 1 for deliveries in found):  # an index means nothing without its loader
        return finding
    indices, rows = [index for (delivery,) in found for index in delivery.indices], finding.rows
    if rows and found[0][0].keeps_order and finding.row_count == len(indices):
        indices = [indices[row] for row in rows]
    words = f"; {'that is sample' if len(indices) == 1 else 'see samples'} {listing(indices, most=8)} of the data set"
    return finding._replace(samples=indices, message=finding.message + words * (finding.cause not in _NOT_OF_THE_BATCH))


class Reporter:
    def __init__(
        self,
        session: Session,
        incidents: Incidents,
        ranks: Ranks,
        samples: Samples,
        when: Callable[[], tuple[int, int]],
    ) -> None:
        """`when` gives the step's number, and its place on TensorBoard's axis."""
        self._session, self._run, self._incidents = session, session.run, incidents
        self._ranks, self._samples, self._when = ranks, samples, when
        self._said: set[str] = set()

    def incident(
        self,
        finding: IncidentCause,
        action: str,
        batches: Sequence[MicroBatch] = (),
        faulty_call: FaultyCall | None = None,
    ) -> Incident:
        """Every rank must come here. They agree on the surest finding, which names a rank only if it points there."""
        with self._session.guard("an incident's samples could not be found"):
            finding = _with_samples(finding, batches, self._samples)
        every, is_leader = self._ranks.gather(finding._replace(rank=self._run.rank)), self._ranks.is_leader
        finding = max(every, key=lambda found: found.certainty)
        finding = finding if finding.certainty > 0 or len(every) == 1 else finding._replace(rank=None)
        is_mine = is_leader if finding.rank is None else finding.rank == self._run.rank
        stored = [batch.to_store() for batch in batches] if is_mine else []
        return Incident(finding, action, *self._when(), is_mine, is_leader, stored, faulty_call)

    def report_alone(self, finding: IncidentCause, action: str) -> None:
        """For what only this rank knows."""
        self.report(Incident(finding._replace(rank=self._run.rank), action, *self._when(), True, True))

    def report(self, incident: Incident) -> None:
        finding = incident.finding
        rank = f" on rank {finding.rank}" * (self._run.world_size > 1 and finding.rank is not None)
        line = printable(f"step {incident.step} {incident.action}{rank}: {finding.message}")
        if incident.is_mine_to_tell:
            log.warning(line)
        if incident.is_mine:
            with self._session.guard("an incident could not be saved"):
                row = {name: getattr(finding, name) for name in ("cause", "layer", "op", "phase", "message", "rank")}
                row |= {"step": incident.step, "action": incident.action, "samples": list(finding.samples) or None}
                self._incidents.add(row | {"folder": self._keep(incident)})
        if incident.is_mine_to_tell and self._run.rank == 0:
            with self._session.guard("an incident could not be logged"):
                self._mark(f"guard/{finding.cause}", line, incident.axis)

    def _keep(self, incident: Incident) -> str | None:
        folder, call = None, incident.faulty_call and (incident.finding.layer or "model", incident.faulty_call)
        with self._session.guard("an incident's batch or call could not be saved"):
            if incident.batches and not (
                folder := self._incidents.keep(incident.step, self._run.rank, incident.batches, call)
            ):
                self.warn_once("the guard's folder has reached max_bytes, so incidents are listed without their batch")
        return folder

    def _mark(self, tag: str, line: str, axis: int) -> None:
        if writer := self._run.open_tensorboard():
            writer.add_scalar(tag, 1.0, axis)
            writer.add_text("guard/incidents", f"    {line}", axis)  # as a code block, so that it is not Markdown
            writer.flush()
        for peer in self._session.peers():
            peer.mirror({tag: 1.0}, axis) if peer.mirrors else None
        self._run.log_elsewhere({tag: 1.0}, axis)

    def warn_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warn(message)

    def note_once(self, note: str) -> None:
        """For what needs no action, and is no incident."""
        if note not in self._said and self._run.rank == 0:
            self._said.add(note)
            log.info(f"step {self._when()[0]}: {note}. This is said once")
