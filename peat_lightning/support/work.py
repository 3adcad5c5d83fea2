"""Runs a job over many samples: on which device, with progress, and shared among processes."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from peat_lightning.support.messages import PeatError, log, one_line

Item = TypeVar("Item")
Result = TypeVar("Result")
#: Called with how many samples are done, and how many there are.
Progress = Callable[[int, int], None] | None
Device = str | torch.device | None


def choose_device(device: Device, recorded: str) -> torch.device:
    """The default is the kind of device that the recording was made on, if this machine has one."""
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    if device is None:
        device = recorded if accelerator and accelerator.type == recorded else "cpu"
        if device != recorded:
            log.info(f"recorded on {recorded}, which this machine lacks; using the CPU")
    try:
        chosen = torch.device(device)
        if chosen.type == "cuda" and chosen.index is None and "LOCAL_RANK" in os.environ:
            chosen = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % max(torch.cuda.device_count(), 1))
        (probe := torch.zeros(1, device=chosen)).item()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise PeatError(f"device={device!r} cannot be used ({one_line(error)[:160]}); try 'cpu'") from None
    return probe.device


def map_samples(
    job: Callable[[Item], Result], items: Sequence[Item], progress: Progress, *, distributed: bool
) -> list[Result]:
    """The results in the items' order. If `distributed`, each process does a share, and each gets them all."""
    if not distributed:
        return _map(job, items, progress)
    own, size = own_share(items, distributed=True), dist.get_world_size()
    share: list[Result] | str
    try:
        share = _map(job, own, progress)
    except Exception as error:  # the other processes are waiting for this one's answer
        share = one_line(error)
    shares: list[Any] = [None] * size
    dist.all_gather_object(shares, share)
    if failures := [share for share in shares if isinstance(share, str)]:
        raise PeatError(failures[0])
    return [shares[index % size][index // size] for index in range(len(items))]


def _map(job: Callable[[Item], Result], items: Sequence[Item], progress: Progress) -> list[Result]:
    results = []
    for item in items:
        results.append(job(item))
        if progress:
            progress(len(results), len(items))
    return results


@contextmanager
def replaying(sample: object) -> Iterator[None]:
    """A step's file may be well formed and still describe a call that the op refuses."""
    try:
        yield
    except PeatError:
        raise
    except Exception as error:
        raise PeatError(f"{sample} cannot be replayed ({one_line(error)}); leave that layer or step out") from error


def own_share(items: Sequence[Item], *, distributed: bool) -> Sequence[Item]:
    if not distributed:
        return items
    if not dist.is_initialized():
        raise PeatError("distributed=True needs a process group; call torch.distributed.init_process_group first")
    return items[dist.get_rank() :: dist.get_world_size()]
