"""A baseline's file: the sketches of a run, with the runs that measure its limits. It holds no sample and no pickle.

It is one line that names the format, and then zlib's compression of MessagePack.
"""

import os
import re
import tempfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from peat_lightning.checks.training.data.records import Seen
from peat_lightning.checks.training.judging.evidence import without_samples
from peat_lightning.checks.training.trace import (
    REFERENCE,
    Noise,
    Purpose,
    Series,
    Start,
    Trace,
    TrainingRun,
    TrainingStep,
)
from peat_lightning.support.messages import PeatError, format_bytes

FORMAT = 1
_FIRST_LINE = re.compile(rb"peat baseline (\d+)\0\r?\n")
_MOST_BYTES = 2**29
_SAVE_IT = "save it with save_baseline, --save-baseline or pytest --peat-update"


class Baseline(msgspec.Struct):
    steps: int
    ranks: int
    judged: Trace
    #: The digests of its first values under another seed.
    other_seed: dict[str, int]
    draws: list[tuple[Noise, Trace]]

    @classmethod
    def of(cls, series: Series, traces: Mapping[TrainingRun, Sequence[Trace]], ranks: int) -> "Baseline":
        judged, other_seed = (
            traces[TrainingRun(series, REFERENCE, purpose)][0] for purpose in (Purpose.JUDGED, Purpose.OTHER_SEED)
        )
        steps, later = ([_without_data(step) for step in steps] for steps in (judged.steps, judged.later))
        draws = [
            (
                run.noise,
                Trace(
                    steps=[replace(step, seen=Seen(), sketches=b"") for step in ranks[0].steps],
                    overflowed=ranks[0].overflowed,
                ),
            )
            for run, ranks in traces.items()
            if run.noise and (run.series, run.side) == (series, REFERENCE)
        ]
        for _, draw in draws:
            for found in (found for step in draw.steps for stage in step.stages.values() for found in stage.values()):
                found.digest = 0
        digests = {name: start.digest for name, start in other_seed.starts.items()}
        return cls(
            series.steps, ranks, replace(judged, steps=steps, later=later, fetches=[], imports=[]), digests, draws
        )

    @property
    def series(self) -> Series:
        return Series(self.steps, is_as_written=False)

    def traces(self) -> dict[TrainingRun, Sequence[Trace]]:
        other_seed = Trace(starts={name: Start(digest) for name, digest in self.other_seed.items()})
        return {
            TrainingRun(self.series, REFERENCE): [self.judged],
            TrainingRun(self.series, REFERENCE, Purpose.OTHER_SEED): [other_seed],
            **{TrainingRun(self.series, REFERENCE, Purpose.ROUNDING, noise): [trace] for noise, trace in self.draws},
        }


def _without_data(step: TrainingStep) -> TrainingStep:
    return replace(step, seen=Seen(), sketches=step.sketches and without_samples(step.sketches))


def require_writable(path: Path) -> None:
    """Before the work. Only an earlier baseline is ever replaced."""
    if path.is_dir():
        raise PeatError(f"{str(path)!r} is a folder; give the baseline a file name, such as tests/train.peat")
    if path.exists() and path.stat().st_size:
        with path.open("rb") as file:
            if not _FIRST_LINE.match(file.read(64)):
                raise PeatError(
                    f"{str(path)!r} is there already, and is no baseline; choose another name, or delete it"
                )
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise PeatError(f"{str(path.parent)!r} cannot be written to; choose another place for the baseline")


def write_baseline(baseline: Baseline, path: Path) -> None:
    """The zero byte tells git that it is no text, whose line endings it might change."""
    (path := path.resolve()).parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".peat-", dir=path.parent) as folder:
        (whole := Path(folder, "baseline")).write_bytes(
            b"peat baseline %d\0\n" % FORMAT + zlib.compress(msgspec.msgpack.encode(baseline), 9)
        )
        whole.replace(path)


def read_baseline(path: Path) -> Baseline:
    name = repr(str(path))
    if not path.is_file():
        raise PeatError(f"the baseline {name} is not a file; {_SAVE_IT}")
    with path.open("rb") as file:
        first = file.readline(64)
        if first.startswith(b"version https://git-lfs"):
            raise PeatError(f"{name} is only git LFS's pointer to the baseline; run git lfs pull")
        if not (header := _FIRST_LINE.fullmatch(first)):
            raise PeatError(f"{name} is {'no baseline' if first else 'empty'}; give another file, or {_SAVE_IT}")
        if int(header[1]) > FORMAT:
            raise PeatError(
                f"{name} has format {int(header[1])}, and this release reads {FORMAT}; upgrade peat-lightning"
            )
        packed = file.read(_MOST_BYTES)
    try:
        plain = (stream := zlib.decompressobj()).decompress(packed, _MOST_BYTES)
        if len(plain) == _MOST_BYTES:
            raise PeatError(f"{name} holds more than {format_bytes(_MOST_BYTES)}, which no baseline does; {_SAVE_IT}")
        if not stream.eof:
            raise PeatError(f"the baseline {name} is cut off; restore the file, or {_SAVE_IT}")
        return msgspec.msgpack.decode(plain, type=Baseline)
    except (zlib.error, msgspec.DecodeError, RecursionError) as error:
        raise PeatError(f"the baseline {name} is damaged ({error}); restore the file, or {_SAVE_IT}") from None
