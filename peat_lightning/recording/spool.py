"""Holds one step's tensors from the forward pass until they are scored, in bounded memory."""

from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from peat_lightning.recording.encoding import save_values
from peat_lightning.recording.format import TensorEntry
from peat_lightning.recording.tensors import TensorFiles, checksum, describe, host_values
from peat_lightning.support.tensors import with_strides

MEMORY_BYTES = 256 * 2**20


class Spool:
    """What does not fit in `MEMORY_BYTES` goes to a temporary folder."""

    def __init__(self) -> None:
        self._held: dict[str, Tensor] = {}
        self._held_bytes = 0
        self._overflow: TemporaryDirectory[str] | None = None

    def put(self, tensor: Tensor) -> TensorEntry:
        if self._held_bytes + tensor.nbytes > MEMORY_BYTES:
            return self._spill(tensor)
        entry = describe(tensor, f"{len(self._held):032x}", rank=0)
        self._held[entry.file] = tensor.detach().to("cpu", copy=True)
        self._held_bytes += tensor.nbytes
        return entry

    def get(self, entry: TensorEntry, device: torch.device) -> Tensor:
        if entry.file in self._held:
            return with_strides(self._held[entry.file], entry.strides, device)
        return TensorFiles(self._folder()).get(entry, device)

    def clear(self) -> None:
        self._held.clear()
        self._held_bytes = 0
        if self._overflow is not None:
            self._overflow.cleanup()
            self._overflow = None

    def _spill(self, tensor: Tensor) -> TensorEntry:
        values = host_values(tensor)
        entry = describe(tensor, checksum(values), rank=0)
        path = self._folder() / entry.file
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            save_values(values, path)
        return entry

    def _folder(self) -> Path:
        self._overflow = self._overflow or TemporaryDirectory(prefix="peat-")
        return Path(self._overflow.name)
