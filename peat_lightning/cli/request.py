"""What `peat check` is asked, and what its child process answers."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from peat_lightning.support.names import printable
from peat_lightning.verdict.verdict import Verdict


@dataclass(frozen=True)
class Request:
    recording: Path | None
    #: Each is `module:name` or `file.py:name`, or a KernelBench file.
    kernel: str | None
    reference: str | None
    args: str | None
    imports: list[str]
    repro: Path | None
    profile: Path | None
    report: Path | None
    as_json: bool
    #: The keywords that were given for `check_kernel` or `check_recording`.
    options: dict[str, Any] = field(default_factory=dict)


class Answer(NamedTuple):
    status: str
    text: str

    @classmethod
    def of(cls, verdict: Verdict, request: Request, files: Mapping = {}, lines: Sequence[str] = ()) -> "Answer":
        """`files` were written beside it, and `lines` say so."""
        if request.as_json:
            document = {**verdict.to_dict(), "reproducer": None, **files}
            return cls(verdict.status, json.dumps(document, indent=2, default=str))
        return cls(verdict.status, "\n".join([str(verdict), *map(printable, lines)]))
