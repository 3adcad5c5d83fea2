"""What was struck: a row for each element. Values are read only later, so that a strike never waits for a GPU."""

import ast
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor

from peat_lightning.faults.corruption import flipped_bit, unravel
from peat_lightning.faults.strike import Strike
from peat_lightning.profiler.csv_files import read_table
from peat_lightning.support.messages import log

COLUMNS: Mapping[str, Any] = {
    **dict.fromkeys(("step", "micro_batch", "rank"), "int64"),
    **dict.fromkeys(("layer", "fault", "error", "phase", "operand", "index"), object),
    "bit": "Int64",
    **dict.fromkeys(("old", "new"), "float64"),
}
#: A fault in every layer at every step would otherwise fill the memory.
MOST_ROWS = 100_000
_MOST_UNREAD = 1024


class Where(NamedTuple):
    step: int
    micro_batch: int
    rank: int
    layer: str


class StrikeLog:
    def __init__(self) -> None:
        self.rows: list[tuple] = []
        self._unread: list[tuple[Where, Strike, Sequence[int], list[int], Tensor]] = []
        self._count = 0

    @property
    def is_full(self) -> bool:
        return self._count >= MOST_ROWS

    def note(self, where: Where, strike: Strike, shape: Sequence, positions: list, old: Tensor, new: Tensor) -> None:
        if self.is_full:
            return
        self._unread.append((where, strike, shape, positions, torch.stack([old, new])))
        self._count += len(positions)
        if self.is_full:
            log.info(f"the strikes after step {where.step} are not listed, since {MOST_ROWS:,} are; the faults go on")
        if len(self._unread) >= _MOST_UNREAD:
            self.read()

    def read(self) -> list[tuple]:
        for where, strike, shape, positions, (old, new) in self._unread:
            bits = flipped_bit(old, new) if strike.error == "bitflip" else [None] * len(positions)
            indices = (unravel(position, shape) for position in positions)
            site = strike.fault, strike.error, strike.phase, strike.operand
            values = ((t.float() if t.itemsize < 4 else t).tolist() for t in (old, new))
            self.rows += [(*where, *site, *rest) for rest in zip(indices, bits, *values, strict=True)]
        self._unread.clear()
        return self.rows

    def rewind(self, step: int, earlier: pd.DataFrame | None) -> None:
        """For a run that starts at `step`. `earlier` holds the strikes from before an interruption."""
        rows = self.read() or ([] if earlier is None else list(earlier.itertuples(index=False, name=None)))
        self.rows = [row for row in rows if row[0] < step]
        self._count = len(self.rows)


def strikes_frame(rows: Sequence[tuple]) -> pd.DataFrame:
    return pd.DataFrame(list(rows), columns=list(COLUMNS)).astype(COLUMNS)


def load_strikes(path: Path) -> pd.DataFrame:
    table = read_table(path, COLUMNS)
    return table.assign(index=table["index"].map(ast.literal_eval).astype(object))
