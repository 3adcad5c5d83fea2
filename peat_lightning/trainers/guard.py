"""`Guard`: says why a run went NaN or spiked, and saves it."""

from os import PathLike
from pathlib import Path

import pandas as pd

from peat_lightning.recording.budget import parse_bytes
from peat_lightning.runtime.guard.incidents import read_incidents
from peat_lightning.runtime.guard.session import Counts, GuardSession
from peat_lightning.runtime.run import Run
from peat_lightning.runtime.session import Origin, Session
from peat_lightning.support.messages import PeatError, require_integer
from peat_lightning.trainers.callback import TrainerCallback


class Guard(TrainerCallback):
    """Runs a suspect step again before the weights move. It repairs a transient fault, skips a NaN, and says why.

        Trainer(callbacks=[Guard("runs/guard")])

    It works in Lightning's and Hugging Face's `Trainer`, and through `attach` and `run.call` in any loop. A clean run
    is bit for bit what it would be without it.

    Args:
        path: The folder for its incidents. It will hold training data.
        audit_every: One step in so many runs again, to see whether the device repeats itself. None turns that off.
        max_bytes: A limit on the batches and calls that are kept. Past it, incidents are still listed.
    """

    def __init__(self, path: str | PathLike, *, audit_every: int | None = 400, max_bytes: int | str = "1GiB") -> None:
        super().__init__(None, None, None, None)
        if not isinstance(path, str | PathLike) or path == "":
            raise PeatError(f"path={path!r} is not a path; give the folder for the guard's incidents")
        self.path, self._max_bytes = Path(path).expanduser().absolute(), parse_bytes(max_bytes)
        self._audit_every = None if audit_every is None else require_integer("audit_every", audit_every, 1)
        #: In this process: `steps`, the `trips` among them, and how many were `replayed`, audits included.
        self.counts = Counts()

    @property
    def incidents(self) -> pd.DataFrame:
        """All in the folder, of any rank and of earlier runs: `step`, `cause`, `layer`, `action`, `rank`, `message`."""
        return read_incidents(self.path)

    def _open(self, run: Run, origin: Origin) -> Session:
        if sum(isinstance(other, Guard) for other in run.callbacks) > 1:
            raise PeatError("there are two Guards; one watches the whole model")
        if not run.optimizers():
            raise PeatError("a Guard needs the optimizer, to stop a bad step; pass optimizer= to attach")
        return GuardSession(run, origin, self.path, self._audit_every, self._max_bytes, self.counts)
