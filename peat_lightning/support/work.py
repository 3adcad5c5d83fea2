"""Runs a job over many samples: on which device, with progress, and shared among processes."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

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


class Work(NamedTuple):
    progress: Progress = None
    #: Whether each process of the default group does a share, and gets all the results.
    distributed: bool = False

    def share(self, items: Sequence[Item]) -> Sequence[Item]:
        if self.distributed and not dist.is_initialized():
            raise PeatError("distributed=True needs a process group; call torch.distributed.init_process_group first")
        return items[dist.get_rank() :: dist.get_world_size()] if self.distributed else items

    def each(self, items: Sequence[Item]) -> Iterator[Item]:
        for done, item in enumerate(items, start=1):
            yield item
            if self.progress:
                self.progress(done, len(items))

    def map(self, job: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """The results in the items' order."""
        results = map(job, self.each(self.share(items)))
        shares = gathered(lambda: list(results)) if self.distributed else [list(results)]
        return [shares[index % len(shares)][index // len(shares)] for index in range(len(items))]


def gathered(action: Callable[[], Result], group: Any = None) -> list[Result]:
    """Runs `action` on every process and waits for all. If one raises, all do, so that none is left waiting."""
    outcomes: list[Any] = [None] * dist.get_world_size(group)
    try:
        outcome = action(), ""
    except Exception as error:
        outcome = None, one_line(error)  # type: ignore[assignment]
    dist.all_gather_object(outcomes, outcome, group)
    if failures := [failure for _, failure in outcomes if failure]:
        raise PeatError(failures[0])
    return [result for result, _ in outcomes]


@contextmanager
def replaying(sample: object) -> Iterator[None]:
    """A step's file may be well formed and still describe a call that the op refuses."""
    try:
        yield
    except PeatError:
        raise
    except Exception as error:
        raise PeatError(f"{sample} cannot be replayed ({one_line(error)}); leave that layer or step out") from error


def is_distributed() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1 and "TORCHELASTIC_RUN_ID" in os.environ


def is_leader() -> bool:
    return not is_distributed() or os.environ["RANK"] == "0"
