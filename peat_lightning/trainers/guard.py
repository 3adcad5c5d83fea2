"""`Guard`: says why a run went NaN or spiked, and saves it."""

from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from peat_lightning.recording.budget import parse_bytes
from peat_lightning.runtime.guard.incidents import Incidents, read_incidents
from peat_lightning.runtime.guard.session import Counts, GuardSession
from peat_lightning.runtime.run import Run
from peat_lightning.runtime.session import Session, StepOffset
from peat_lightning.step.samples import Samples
from peat_lightning.support.messages import PeatError, require_integer
from peat_lightning.support.private_names import CHECKS, GUARD, require_features
from peat_lightning.trainers.callback import TrainerCallback


class Guard(TrainerCallback):
    """Stops a NaN before it reaches the weights. It repairs a transient fault, skips any other NaN, and says why.

        Trainer(callbacks=[Guard("runs/guard")])

    It works in Lightning's and Hugging Face's `Trainer`, and through `attach` and `run.call` in any loop. A step that
    the run would survive is never changed, and your code runs only once in it.

    Args:
        path: The folder for its incidents. It will hold training data.
        audit_every: In one step of so many, the main ops run twice, to see if the device errs. None turns that off.
        max_bytes: A limit on the batches and calls that are kept. Past it, incidents are still listed.
    """

    def __init__(self, path: str | PathLike, *, audit_every: int | None = 400, max_bytes: int | str = "1GiB") -> None:
        super().__init__(None, None, None, None)
        if not isinstance(path, str | PathLike) or path == "":
            raise PeatError(f"path={path!r} is not a path; give the folder for the guard's incidents")
        self.path, self._max_bytes = Path(path).expanduser().absolute(), parse_bytes(max_bytes)
        self._audit_every = None if audit_every is None else require_integer("audit_every", audit_every, 1)
        #: In this process: `steps`, the `trips` among them, and how many were `replayed` and `audited`.
        self.counts = Counts()
        self._samples: Samples | None = None
        self._watching = ExitStack()

    @property
    def incidents(self) -> pd.DataFrame:
        """All in the folder, of any rank and of earlier runs: `step`, `cause`, `layer`, `action`, `rank`, `message`."""
        return read_incidents(self.path)

    def _open(self, run: Run, origin: StepOffset) -> Session:
        require_features(GUARD, CHECKS)  # it repeats a step under a dispatch mode, as a check does
        if sum(isinstance(other, Guard) for other in run.callbacks) > 1:
            raise PeatError("there are two Guards; one watches the whole model")
        if not run.optimizers():
            raise PeatError("a Guard needs the optimizer, to stop a bad step; pass optimizer= to attach")
        incidents, samples = Incidents(self.path, self._max_bytes), self._watch_loaders()
        try:
            return GuardSession(run, origin, incidents, self._audit_every, self.counts, samples)
        except BaseException:
            self._close()
            raise

    def _watch_loaders(self) -> Samples:
        if self._samples is None:
            self._samples = Samples()
            self._watching.enter_context(self._samples.watching())
        return self._samples

    def _close(self) -> None:
        self._samples = None
        self._watching.close()

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        """Lightning's workers are asked for their first batches before training starts."""
        if stage == "fit":
            self._watch_loaders()

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self._close()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_samples": None, "_watching": ExitStack()}
