"""`PEATCallback`: runtime fault injection and live scores."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from peat_lightning.faults.fault import Fault, Swap
from peat_lightning.ops.registry import choose_ops
from peat_lightning.profiler.profile import by_kind, to_frame, with_curves
from peat_lightning.profiler.profile_files import beside, load_profile
from peat_lightning.runtime.inject.strike_log import load_strikes, strikes_frame
from peat_lightning.runtime.live.live_logs import CallbackHistory
from peat_lightning.runtime.live.live_session import LiveSession, LiveSettings
from peat_lightning.runtime.run import Run
from peat_lightning.runtime.session import Session, StepOffset
from peat_lightning.support.messages import PeatError, require_integer
from peat_lightning.trainers.callback import TrainerCallback
from peat_lightning.trainers.recorder import PlaybackRecorder
from peat_lightning.verdict.verdict import Verdict


class PEATCallback(TrainerCallback):
    """Injects faults into training, and logs error scores and Spearman correlations to TensorBoard.

    It works in Lightning's and Hugging Face's `Trainer`, and through `attach` in any loop. With no fault it only
    observes.

    Args:
        faults: One `Fault` or `Swap`, or a list.
        layers: The layers to observe besides the struck ones. With no fault, the default is all.
        op: The ops to observe, or `"all"`. The default is convolutions, linear layers and norms.
        every: `"epoch"`, or a number of optimizer steps. The default is once an epoch, or ten times in a short run.
        golden: A clean run's recording, to measure this run's drift from.
        seed: Decides which elements are struck. The run's own random numbers are never touched.
        log_dir: A folder for a TensorBoard run of its own. The default is the trainer's run.
        ranks: The processes that observe and log. The default is rank 0.
    """

    def __init__(
        self,
        faults: Fault | Swap | Sequence[Fault | Swap] = (),
        *,
        layers: str | Sequence[str] | None = None,
        op: str | Sequence[str] | None = None,
        every: int | str | None = None,
        golden: str | PathLike | None = None,
        seed: int = 0,
        log_dir: str | PathLike | None = None,
        ranks: int | Sequence[int] | None = None,
    ) -> None:
        super().__init__(layers, op, every, ranks)
        if golden is not None and not isinstance(golden, str | PathLike):
            raise PeatError(f"golden={golden!r} is not a recording; give a Recording or the path of its folder")
        recording, logs = (None if path is None else Path(path).expanduser().absolute() for path in (golden, log_dir))
        self._settings = LiveSettings(_as_faults(faults), recording, require_integer("seed", seed, 0), logs)
        self._history = CallbackHistory()
        self._mailbox: TemporaryDirectory[str] | None = None
        self._parent_mailbox: str | None = None

    @property
    def profile(self) -> pd.DataFrame:
        """The scores so far: one row for each error in each output of each observed call."""
        saved = [load_profile(path) for path in self._spawned_profiles()]
        curves = next((profile.attrs for profile in saved), None) or by_kind(self._history.curves, self._history.golden)
        return with_curves(pd.concat([to_frame([]), *self._history.chunks, *saved], ignore_index=True), curves)

    @property
    def strikes(self) -> pd.DataFrame:
        """The elements struck so far in this process: where, when, their `index` and `bit`, `old` and `new` value."""
        saved = [path for profile in self._spawned_profiles() if (path := beside(profile, "strikes")).is_file()]
        rows = [row for path in saved for row in load_strikes(path).itertuples(index=False, name=None)]
        return strikes_frame([*self._history.strikes.read(), *rows])

    def _spawned_profiles(self) -> list[Path]:
        notes = sorted(Path(self._mailbox.name).iterdir()) if self._mailbox and not self._history.chunks else []
        return [path for note in notes if (path := Path(note.read_text("utf-8"))).is_file()]

    @property
    def verdicts(self) -> dict[str, dict[int, Verdict]]:
        """For each `Swap`, under a label such as `swap-linear`, its verdict at each observed step in this process."""
        return {label: dict(by_step) for label, by_step in self._history.verdicts.items()}

    def __getstate__(self) -> dict[str, Any]:
        # Under ddp_spawn a pickled copy does the training. It leaves word here of where its profile is.
        self._history.strikes.read()
        self._mailbox = self._mailbox or TemporaryDirectory(prefix="peat-")
        return {**super().__getstate__(), "_mailbox": None, "_parent_mailbox": self._mailbox.name}

    def _open(self, run: Run, origin: StepOffset) -> Session:
        for other in run.callbacks if (golden := self._settings.golden) else ():
            if isinstance(other, PlaybackRecorder) and golden and other.path.resolve() == golden.resolve():
                raise PeatError(f"golden={str(other.path)!r} is where this run records; record to another folder")
        ours = [other for other in run.callbacks if isinstance(other, PEATCallback)]
        settings = self._settings._replace(earlier=[other._settings.faults for other in ours[: ours.index(self)]])
        session = LiveSession(run, origin, self._scope, settings, self._history)
        if session.logs and self._parent_mailbox and Path(self._parent_mailbox).is_dir():
            Path(self._parent_mailbox, f"{run.rank:06d}").write_text(str(session.logs.files.profile_path), "utf-8")
        return session


def _as_faults(faults: Fault | Swap | Sequence[Fault | Swap] | None) -> list[Fault | Swap]:
    listed = list(faults) if isinstance(faults, list | tuple) else [] if faults is None else [faults]
    for fault in listed:
        if not isinstance(fault, Fault | Swap):
            raise PeatError(f"faults holds {fault!r}, which is not a Fault or a Swap; write, for instance, Fault('rv')")
        choose_ops(fault.op)
    return listed  # type: ignore[return-value]
