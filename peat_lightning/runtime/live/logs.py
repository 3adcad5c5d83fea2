"""Where a `PEATCallback`'s scalars and profile go."""

import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from torch.utils.tensorboard import SummaryWriter

from peat_lightning.profiler.csv_files import write_csv
from peat_lightning.profiler.profile import to_frame, with_curves
from peat_lightning.profiler.profile_files import beside, load_profile
from peat_lightning.runtime.run import Run
from peat_lightning.support.files import replacing
from peat_lightning.support.messages import PeatError, log


def choose_folder(run: Run, log_dir: Path | None) -> Path:
    """Beside the trainer's own TensorBoard run, if it has one on this machine."""
    if log_dir is not None:
        return log_dir
    writer = run.tensorboard()
    if writer is not None and "://" not in str(writer.get_logdir()):
        return Path(writer.get_logdir()).absolute()
    return run.default_log_dir().absolute()


class Logs:
    def __init__(self, run: Run, folder: Path, prefix: str, *, separate_run: bool) -> None:
        self._run, self.folder, self.prefix = run, folder, prefix
        self.profile_path = folder / f"{prefix}_profile{f'_rank{run.rank}' if run.rank else ''}.csv"
        self._writer: Any = None if separate_run or run.rank else run.tensorboard()
        #: Whether loss and accuracy reach this run only if they are copied into it.
        self.is_separate_run = self._writer is None
        self._has_header = False
        self._golden: SummaryWriter | None = None
        #: For each table beside the profile, how many of its rows are saved.
        self._saved: dict[str, int] = {}
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise PeatError(f"the log folder {str(folder)!r} cannot be made ({error}); pass another log_dir") from None

    def earlier_profile(self) -> Path | None:
        return self.profile_path if self.profile_path.is_file() else self._run.earlier_profile(self.profile_path.name)

    def earlier_rows(self, before_step: int) -> pd.DataFrame:
        """The profile from before an interruption, up to the checkpoint."""
        here, path = self.profile_path, self.earlier_profile()
        if path is None:
            log.info(f"no earlier {here.name} was found, so the profile starts at step {before_step}")
            return to_frame([])
        profile = with_curves(load_profile(path), {})
        return profile[profile["step"] < before_step]

    def open(self, layout: dict[str, Any]) -> None:
        if self.is_separate_run:
            folder = self.folder / f"rank{self._run.rank}" if self._run.rank else self.folder
            self._writer = SummaryWriter(str(folder))
            log.info(f"writing a TensorBoard run of its own; see it with: tensorboard --logdir {folder}")
        log.info(f"the profile is saved to {self.profile_path}")
        self._writer.add_custom_scalars(layout)

    def scalars(self, scalars: dict[str, float], axis: int) -> None:
        self.mirror(scalars, axis)
        self._writer.flush()
        if self._run.rank == 0:
            self._run.log_elsewhere(scalars, axis)

    def mirror(self, scalars: dict[str, float], axis: int) -> None:
        for tag, value in scalars.items():
            self._writer.add_scalar(tag, value, axis)

    def golden(self, scalars: dict[str, float], axis: int) -> None:
        """As a run of its own, since TensorBoard draws only runs in one chart."""
        if self._run.rank == 0:
            self._golden = self._golden or SummaryWriter(str(self.folder / "golden"))
            for tag, value in scalars.items():
                self._golden.add_scalar(tag, value, axis)

    def text(self, tag: str, text: str, axis: int) -> None:
        self.markdown(tag, textwrap.indent(text, "    "), axis)  # as a code block, so that it stays as it is

    def markdown(self, tag: str, text: str, axis: int) -> None:
        self._writer.add_text(tag, text, axis)

    def save_rows(self, chunks: list[pd.DataFrame]) -> None:
        """Appends the last chunk. After a failure, or at the start, the file is replaced whole."""
        appendable, self._has_header = self._has_header, False
        if appendable:
            write_csv(chunks[-1], self.profile_path, append=True)
        else:
            with replacing(self.profile_path) as partial:
                write_csv(pd.concat(chunks), partial)
        self._has_header = True

    def save_beside(self, kind: str, rows: Sequence[Any], frame: Callable[[Sequence[Any]], pd.DataFrame]) -> None:
        """Appends the new rows of a table that only grows. After a failure, or at the start, it is written whole."""
        saved = self._saved.pop(kind, None)
        if saved != len(rows):
            write_csv(frame(rows[saved:]), beside(self.profile_path, kind), append=saved is not None)
        self._saved[kind] = len(rows)

    def start_anew(self, kind: str) -> None:
        self._saved.pop(kind, None)

    def close(self) -> None:
        if self._golden:
            self._golden.close()
        if self._writer is None:
            return
        self._writer.flush()
        # Hugging Face's trainer drops its writer before our last points, which open it again.
        if self.is_separate_run or self._run.tensorboard() is None:
            self._writer.close()
