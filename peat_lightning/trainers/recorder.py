"""`PlaybackRecorder`: records the training context for playback."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path

from peat_lightning.recording.budget import parse_bytes
from peat_lightning.runtime.record.recording_session import RecordingSession
from peat_lightning.runtime.run import Run
from peat_lightning.runtime.session import Session, StepOffset
from peat_lightning.support.messages import PeatError
from peat_lightning.trainers.callback import TrainerCallback


class PlaybackRecorder(TrainerCallback):
    """Records each chosen layer's operands, arguments and output gradient at the observed steps.

    It works in Lightning's and Hugging Face's `Trainer`, and through `attach` in any loop. Training is bit for bit
    what it would be without it.

    Args:
        path: The recording's folder. A resumed run, or a second `fit`, continues what is there.
        layers: Globs over module names. The default is every layer.
        op: Op names, or `"all"`. The default is convolutions, linear layers and norms.
        every: `"epoch"`, or a number of optimizer steps. The default is once an epoch, or ten times in a short run.
        max_bytes: A hard limit on the recording's size. Over it, layers are left out, and never steps.
        overwrite: Let a fresh run replace an earlier recording in `path`. Other files there are never removed.
        ranks: The processes that record. The default is rank 0.
        results: Also store what each call returned, and its own gradients, for `check_recording`.
    """

    def __init__(
        self,
        path: str | PathLike,
        *,
        layers: str | Sequence[str] | None = None,
        op: str | Sequence[str] | None = None,
        every: int | str | None = None,
        max_bytes: int | str = "8GiB",
        overwrite: bool = False,
        ranks: int | Sequence[int] | None = None,
        results: bool = False,
    ) -> None:
        super().__init__(layers, op, every, ranks)
        if not isinstance(path, str | PathLike) or path == "":
            raise PeatError(f"path={path!r} is not a path; give the folder to record into")
        self.path = Path(path).expanduser().absolute()
        self._max_bytes, self._overwrite, self._results = parse_bytes(max_bytes), overwrite, bool(results)

    def _open(self, run: Run, origin: StepOffset) -> Session:
        for other in run.callbacks:
            if isinstance(other, PlaybackRecorder) and other is not self and other.path == self.path:
                raise PeatError(f"two recorders would write to {str(self.path)!r}; give each a folder of its own")
        return RecordingSession(run, origin, self._scope, self.path, self._max_bytes, self._overwrite, self._results)
