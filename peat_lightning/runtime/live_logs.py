"""What a `PEATCallback` shows of its run, and when. A failure in here never costs the run."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial

import pandas as pd

from peat_lightning.profiler.context import Row
from peat_lightning.profiler.profile import to_frame
from peat_lightning.report.dashboard import Dashboard
from peat_lightning.runtime.active_faults import Intervention
from peat_lightning.runtime.active_swaps import STATUS_CODES, ActiveSwap
from peat_lightning.runtime.layers import Target
from peat_lightning.runtime.logs import Logs
from peat_lightning.runtime.recognition import Layer
from peat_lightning.verdict.verdict import Verdict

_FAILED = "PEAT's logs could not be written; the callback's .profile still has every score"


class LiveLogs:
    def __init__(
        self,
        files: Logs,
        prefix: str,
        guard: Callable[[str], AbstractContextManager[None]],
        faults: Sequence[Intervention],
        observed: Sequence[Target],
    ) -> None:
        self.files, self._prefix, self._faults, self._observed = files, prefix, faults, observed
        self._guard, self._guarded = guard, partial(guard, _FAILED)
        self._dashboard = Dashboard(prefix)
        self._is_open = False
        self._shown: tuple[bool, int] | None = None

    def open(self, chunks: list[pd.DataFrame], step: int, *, resumed: bool, has_golden: bool) -> None:
        """`chunks` is the profile, which is cut back to `step`, or read from before an interruption."""
        self._is_open, chunks[:] = True, [chunk[chunk["step"] < step] for chunk in chunks]
        if resumed and not chunks:
            with self._guard("the profile from before the interruption could not be read"):
                chunks.append(self.files.earlier_rows(before_step=step))
        with self._guarded():
            ops = dict.fromkeys(target.op.name for target in self._observed)
            has_swaps = any(isinstance(fault, ActiveSwap) for fault in self._faults)
            self.files.open(
                self._dashboard.layout(
                    has_faults=bool(self._faults), has_swaps=has_swaps, has_golden=has_golden, ops=ops
                )
            )
            for chunk in chunks:
                self._choose_curves(rows := chunk.to_dict("records"))
                self._dashboard.remember(rows)
            self.files.save_rows(chunks or [to_frame([])])

    def observed_step(
        self, chunks: list[pd.DataFrame], rows: list[Row], verdicts: Mapping[str, Verdict], active: bool, axis: int
    ) -> None:
        with self._guarded():
            self.files.save_rows(chunks)
        with self._guarded():
            for label, verdict in verdicts.items():
                tag, used = f"{self._prefix}_verdict/{label}", verdict.coverage.budget_used
                self.files.scalars({f"{tag}/status": STATUS_CODES[verdict.status], f"{tag}/budget_used": used}, axis)
                self.files.text(tag, str(verdict), axis)
            self._choose_curves(rows)
            self.files.scalars(self._dashboard.scalars(rows), axis)
        self._log_window(active, axis)

    def follow_window(self, active: bool, axis: int) -> None:
        """Both sides of each edge are logged, so that the curve is a square wave."""
        if self._shown is None or self._shown[0] != active:
            if self._shown:
                self._log_window(self._shown[0], axis - 1)
            self._log_window(active, axis)

    def scalars(self, scalars: dict[str, float], axis: int) -> None:
        with self._guarded():
            self.files.scalars(scalars, axis)

    def mirror(self, metrics: dict[str, float], axis: int) -> None:
        if self.files.is_own_run and self._is_open:
            with self._guarded():
                self.files.mirror(metrics, axis)

    def close(self, active: bool, axis: int | None) -> None:
        if axis is not None:
            self._log_window(active, axis)
        with self._guarded():
            self.files.close()

    def _choose_curves(self, rows: Sequence[Row]) -> None:
        """At the first observation, which shows the modules that call a registered function."""
        if rows and not self._dashboard.curves:
            known = [target.name for target in self._observed if isinstance(target, Layer)]
            names = list(dict.fromkeys([*known, *(row["layer"] for row in rows)]))
            self._dashboard.choose_curves(names, [name for name in names if any(f.covers(name) for f in self._faults)])

    def _log_window(self, active: bool, axis: int) -> None:
        if self._faults and self._shown != (active, axis):
            self._shown = (active, axis)
            self.scalars({f"{self._prefix}/fault_active": float(active)}, axis)
