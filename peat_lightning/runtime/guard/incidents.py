"""A guard's folder: a JSON file for each incident, and beside it a folder with the batch and the guilty call."""

import json
import os
import shutil
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any
from uuid import uuid4

import pandas as pd
from safetensors.torch import save_file
from torch import Tensor

from peat_lightning.ops.function import AppliedFunction, FunctionOp
from peat_lightning.ops.trees import named_tensors
from peat_lightning.recording.format import MANIFEST, Manifest, SampleEntry, StepEntry
from peat_lightning.recording.writer import Writer
from peat_lightning.runtime.guard.failed_op import FaultyCall
from peat_lightning.step.distributed import local
from peat_lightning.support.files import write_whole
from peat_lightning.support.messages import PeatError, one_line

COLUMNS: Mapping[str, Any] = {
    "step": "int64",
    **dict.fromkeys(("cause", "layer", "action"), object),
    "rank": "Int64",
    **dict.fromkeys(("op", "phase", "message", "folder", "time", "samples"), object),
}
_ROWS = "incidents"
#: Room for a recording's JSON.
_SPARE_BYTES = 2**16


def is_guards_folder(path: Path) -> bool:
    return (path / _ROWS).is_dir() and not (path / MANIFEST).exists()


def read_incidents(path: Path) -> pd.DataFrame:
    """A resumed run may meet an incident again. Then the later one stands."""
    rows = sorted(map(_row_in, (path / _ROWS).glob("*.json")), key=lambda row: (row["step"], row["time"]))
    latest = {(row["step"], row["cause"], row["layer"], row["rank"]): row for row in rows}
    folders = ({**row, "folder": row["folder"] and os.fspath(path / row["folder"])} for row in latest.values())
    return pd.DataFrame(list(folders), columns=list(COLUMNS), dtype=object).astype(COLUMNS)


def _row_in(file: Path) -> dict[str, Any]:
    try:
        row = json.loads(file.read_bytes())
        return {name: row.get(name) if name == "samples" else row[name] for name in COLUMNS}
    except (ValueError, KeyError, TypeError) as error:
        raise PeatError(f"{str(file)!r} is damaged ({one_line(error)}); delete it to read the others") from None


class Incidents:
    def __init__(self, path: Path, max_bytes: int) -> None:
        self._path, self._max_bytes = path, max_bytes
        try:
            (path / _ROWS).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise PeatError(f"the guard's folder {str(path)!r} cannot be made ({error}); give another path") from None

    def add(self, row: Mapping[str, Any]) -> None:
        text = json.dumps({**row, "time": datetime.now().astimezone().isoformat()}, indent=2)
        write_whole(self._path / _ROWS / f"step{row['step']:08d}-{uuid4().hex[:8]}.json", text)

    def keep(
        self, step: int, rank: int, batches: Sequence[Mapping[str, Tensor]], call: tuple[str, FaultyCall] | None
    ) -> str | None:
        """Returns the new folder's name, or None if there is no room for the batch."""
        tensors = {f"{index}/{name}": tensor for index, batch in enumerate(batches) for name, tensor in batch.items()}
        used = sum(file.stat().st_size for file in self._path.glob("step*/**/*") if file.is_file())
        if (free_bytes := self._max_bytes - used - sum(tensor.nbytes + 256 for tensor in tensors.values())) < 0:
            return None
        (folder := self._path / f"step{step:08d}-rank{rank}-{uuid4().hex[:4]}").mkdir()
        save_file(
            {name: local(tensor).cpu().contiguous().clone() for name, tensor in tensors.items()},
            folder / "batch.safetensors",
        )
        if (
            call
            and sum(tensor.nbytes for tensor in named_tensors(call[1][1:], "").values()) + _SPARE_BYTES < free_bytes
        ):
            try:
                _record(folder / "call", step, *call, free_bytes)
            except BaseException:
                shutil.rmtree(folder / "call", ignore_errors=True)
                raise
        return folder.name


def _record(folder: Path, step: int, layer: str, faulty_call: FaultyCall, free_bytes: int) -> None:
    function = AppliedFunction(faulty_call.function) if isinstance(faulty_call.function, type) else faulty_call.function
    name = function.__name__.partition(".")[0]
    op = FunctionOp(name, function, None if isinstance(function, AppliedFunction) else lambda *args, **kwargs: None)
    call, writer = op.bind(*faulty_call.args, **faulty_call.kwargs), Writer(folder, 0, free_bytes)
    writer.lock()
    try:
        writer.write_manifest(Manifest(writer=uuid4().hex, layers={layer: name}))
        writer.continue_from(step)
        tensors = {key: writer.put(tensor) for key, tensor in call.tensors.items()}
        settings = {key: value for key, value in call.arguments.items() if key not in tensors}
        entry = SampleEntry(layer, name, 0, tensors, settings, call.device.type, form=call.form)
        incoming = faulty_call.incoming[0] if len(faulty_call.incoming) == 1 else tuple(faulty_call.incoming)
        entry.grad_outputs = {key: writer.put(tensor) for key, tensor in named_tensors(incoming, op.output).items()}
        entry.parameters = tuple(sorted(call.parameters))
        writer.commit(StepEntry(step, 0, 0, samples=[entry]))
    finally:
        writer.unlock()
