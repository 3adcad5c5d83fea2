"""Takes tensors off the training thread: each is copied, from a GPU without waiting, and written by a worker."""

import os
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from peat_lightning.recording.format import StepEntry, TensorEntry
from peat_lightning.recording.tensors import TensorSink, describe
from peat_lightning.recording.writer import Writer

#: The training thread waits while more than this is on its way.
QUEUE_BYTES = 256 * 2**20
_CORES = os.cpu_count() or 1


def goes_in_background(tensor: Tensor, sink: TensorSink) -> bool:
    """A worker needs a copy of a CPU tensor. That pays only for a write to disk, with a core that torch leaves free."""
    return tensor.is_cuda or (tensor.is_cpu and isinstance(sink, Writer) and torch.get_num_threads() < _CORES)


class BackgroundSink:
    """A file is named by its checksum, so an entry has a provisional name until `settle`."""

    def __init__(self, sink: TensorSink) -> None:
        self._sink = sink
        self._worker: ThreadPoolExecutor | None = None
        self._written: dict[str, Future[TensorEntry]] = {}
        self._queue: deque[tuple[Future[TensorEntry], int]] = deque()

    def put(self, tensor: Tensor) -> TensorEntry:
        if not goes_in_background(tensor, self._sink):
            self._wait_for_space(QUEUE_BYTES + 1)  # the sink serves one thread at a time
            return self._sink.put(tensor)
        self._wait_for_space(tensor.nbytes)
        host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
        host.copy_(tensor.detach(), non_blocking=True)
        copied = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None
        self._worker = self._worker or ThreadPoolExecutor(1, thread_name_prefix="peat")
        entry = describe(tensor, f"{len(self._written):032x}", rank=2**31)
        self._written[entry.file] = self._worker.submit(self._write, host, copied)
        self._queue.append((self._written[entry.file], tensor.nbytes))
        return entry

    def settle(self, step: StepEntry) -> None:
        """Waits for the writes, raises the first failure among them, and gives the entries their files."""

        def final(entry: TensorEntry) -> TensorEntry:
            written = self._written.get(entry.file)
            return replace(entry, file=written.result().file) if written else entry

        for sample in step.samples:
            sample.relocate(final)

    def close(self) -> None:
        if self._worker:
            self._worker.shutdown()

    def _write(self, host: Tensor, copied: Any) -> TensorEntry:
        if copied is not None:
            copied.synchronize()
        return self._sink.put(host)

    def _wait_for_space(self, nbytes: int) -> None:
        while self._queue and nbytes + sum(size for _, size in self._queue) > QUEUE_BYTES:
            self._queue.popleft()[0].result()
