"""Plain data about a run's samples. It holds digests and indices, and no sample."""

import msgspec
import numpy as np
import torch
import xxhash
from torch import Tensor

_MOST_ROWS = 4096


class Seen(msgspec.Struct):
    """What one step saw, on one rank."""

    #: A digest of each row of the model's first input, and one of all its inputs in each micro-batch.
    rows: list[int] = []
    inputs: list[int] = []
    #: The rest is known where a `DataLoader` gave the batch. The indices are those of the whole data set.
    indices: list[int] = []
    #: Digests of the loader's tensors that differ from row to row.
    parts: list[int] = []
    dataset: int | None = None
    begins_epoch: bool = False
    shuffles: bool = False
    replaces: bool = False
    #: What a `DistributedSampler` seeds its order with.
    order_seed: int | None = None


class Fetch(msgspec.Struct):
    """One batch, where it was made: in a worker, or in the run's own process."""

    dataset: int
    epoch: tuple[int, int]
    worker: int | None
    #: Empty for a stream.
    indices: list[int]
    rows: list[int]
    #: For each generator that it drew from, a digest of the states before and after.
    draws: dict[str, int]
    #: How many of its rows have no label but -100.
    unlabelled: int


def row_digests(tensor: Tensor) -> list[int]:
    """A row of tokens has the same one however far it is padded."""
    rows = tensor.detach().reshape(len(tensor), -1)[:_MOST_ROWS].cpu()
    lengths = [rows.shape[1]] * len(rows)
    if rows.dtype in (torch.int32, torch.int64) and rows.shape[1] > 1:
        is_padding = (rows == rows[:, -1:]).flip(1).cumprod(1).sum(1)
        lengths = (rows.shape[1] - is_padding * (is_padding > 1)).clamp(min=1).tolist()
    pairs = zip(_bytes_of(rows), lengths, strict=True)
    return [xxhash.xxh3_64_intdigest(row[: length * rows.itemsize].data) for row, length in pairs]


def _bytes_of(rows: Tensor) -> np.ndarray:
    dense = torch.empty(rows.shape, dtype=rows.dtype, device="cpu").copy_(rows.detach())
    return dense.view(torch.uint8).numpy()
