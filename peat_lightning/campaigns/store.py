"""A campaign's folder: `seedN/NAME/` for each run, which is finished once it holds `run.json`."""

import json
import shutil
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

from peat_lightning.faults.fault import Fault
from peat_lightning.support.files import write_whole
from peat_lightning.support.messages import PeatError, one_line

GOLDEN = "golden"
MARK, _RECORD, _VERSION = "campaign.json", "run.json", 1


@dataclass
class Record:
    """What is kept of one run."""

    fault: str | None
    #: For each optimizer step.
    steps: list[int] = field(default_factory=list)
    loss: list[float] = field(default_factory=list)
    optimizer_history: list[float] = field(default_factory=list)
    running_variance: list[float] = field(default_factory=list)
    #: The first step in which the fault fired, and the first after which a parameter was not finite.
    fired_at: int | None = None
    nonfinite_at: int | None = None
    #: The first element that was struck, as a row of `PEATCallback.strikes`.
    strike: dict[str, Any] = field(default_factory=dict)
    #: A digest of the final parameters and buffers.
    weights: str | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    crash: str | None = None
    #: Of a guarded run: each incident's cause and action, and the steps that tripped.
    incidents: list[list[str]] = field(default_factory=list)
    trips: int = 0


class CampaignJob(NamedTuple):
    folder: Path
    seed: int
    fault: Fault | None = None
    is_guarded: bool = False

    def guarded(self) -> "CampaignJob":
        return CampaignJob(
            self.folder.parent.with_name(f"seed{self.seed}-guarded") / self.folder.name, self.seed, self.fault, True
        )

    @property
    def description(self) -> str | None:
        return None if self.fault is None else repr(self.fault)

    @property
    def lock(self) -> FileLock:
        """The system frees it when its process dies."""
        return FileLock(self.folder.parents[1] / "locks" / f"{self.folder.parent.name}-{self.folder.name}")

    @property
    def last_words(self) -> Path:
        """Where a fatal signal's traceback goes."""
        return self.folder / "fatal.txt"

    @property
    def is_finished(self) -> bool:
        return (self.folder / _RECORD).exists()

    def load(self) -> Record | None:
        path = self.folder / _RECORD
        try:
            record = Record(**json.loads(path.read_bytes()))
        except FileNotFoundError:
            return None
        except (ValueError, TypeError) as error:
            raise PeatError(f"{str(path)!r} is damaged ({one_line(error)}); delete it to repeat that run") from None
        if record.fault != self.description:
            raise PeatError(f"{str(self.folder)!r} holds a run of {record.fault}; give {self.fault} another name")
        return record

    def clear(self) -> None:
        """An interrupted run starts again."""
        if self.folder.exists():
            shutil.rmtree(self.folder)
        self.folder.mkdir(parents=True)

    def save(self, record: Record) -> None:
        write_whole(self.folder / _RECORD, json.dumps(asdict(record)))


def claim(path: Path) -> None:
    """Unfinished runs' folders are deleted, so the folder must be a campaign's."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        (path / "locks").mkdir(exist_ok=True)
        with FileLock(path / "locks" / "campaign"):
            if not (path / MARK).exists():
                if any(path.glob("seed*")):
                    raise PeatError(f"{str(path)!r} holds seed folders that no campaign made; give another path")
                write_whole(path / MARK, json.dumps({"version": _VERSION}))
    except OSError as error:
        raise PeatError(f"the campaign's folder {str(path)!r} cannot be written ({error}); give another path") from None
    if (version := json.loads((path / MARK).read_bytes())["version"]) > _VERSION:
        raise PeatError(f"{str(path)!r} is a campaign of version {version}; upgrade peat-lightning")
