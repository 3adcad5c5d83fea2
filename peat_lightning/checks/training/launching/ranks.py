"""Runs a job in fresh processes, one for each rank. None of them outlives the run."""

import faulthandler
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from importlib.machinery import PathFinder
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist

from peat_lightning.checks.training.launching.command import FOLDER
from peat_lightning.checks.training.launching.hosts import Host
from peat_lightning.checks.training.launching.rank_slots import (
    HAS_A_STORE,
    LOOPBACK,
    LOOPBACK_INTERFACE,
    RankSlot,
    as_torchrun_would,
    local_slot,
)
from peat_lightning.checks.training.launching.servers import serving
from peat_lightning.checks.training.trace import USERS_FOLDER, Ending, Kind, Places, load_ending
from peat_lightning.support.files import write_whole
from peat_lightning.support.messages import PeatError, one_line
from peat_lightning.support.private_names import CHECKS, GUARD, TRAINING, require_features

#: Ranks that do nothing for this many seconds are waiting for each other.
IDLE_SECONDS = 30
_BUSY_SHARE = 0.02
#: The seconds that stuck ranks get to write their stacks.
_LAST_WORDS = 0.5
#: The seconds between looks for the traces, and between the dearer looks at the processes.
_POLL, _LOOK = 0.02, 0.5
#: Each rank's host, and its process there.
_Ranks = Sequence[tuple[Host, int]]


def packed(side: Callable[..., object], users: Any = None) -> bytes:
    """What no other process could import goes as its code. `users` is the user's function, if `side` wraps it."""
    users = users or side
    home = sys.modules.get(getattr(getattr(users, "func", users), "__module__", None) or "__main__")
    is_hidden = home and home.__name__ != "__main__" and not PathFinder.find_spec(home.__name__.partition(".")[0])
    try:
        cloudpickle.register_pickle_by_value(home) if is_hidden and "peat_lightning" not in home.__name__ else None  # type: ignore[union-attr]
        return cloudpickle.dumps(side)
    except Exception as error:
        raise PeatError(
            f"the function cannot be sent to other processes ({one_line(error)[:200]}); "
            "make that object inside the function"
        ) from error
    finally:
        with suppress(ValueError):
            cloudpickle.unregister_pickle_by_value(home)


class Launcher:
    """It runs in the slots that a launcher gave. Any other number of processes is started from the first slot."""

    def __init__(self, slots: Sequence[RankSlot], processes: int, timeout: float, shared: Path | None = None) -> None:
        require_features(TRAINING, GUARD, CHECKS)  # a run is watched as the guard watches one, in other processes
        self.slots, self.processes, self.timeout, self._shared = list(slots), processes, timeout, shared
        self._imports: dict[str, None] = {}
        #: Whether each run is shrunk, and what that has taken from the command's launch.
        self.shrinks, self.not_run = False, list[str]()

    @property
    def is_a_command(self) -> bool:
        return bool(self.slots[0].words)

    @contextmanager
    def folder(self) -> Iterator[Path]:
        """One that every rank sees."""
        with TemporaryDirectory(prefix=".peat-" if self._shared else "peat-", dir=self._shared) as folder:
            yield Path(folder).resolve()

    def follows(self, ending: Ending) -> bool:
        """Whether the run was about to start other processes, which the next run will be."""
        handover = ending.handover if self.is_a_command else None
        if not (handover or (ending.wants_ranks and not ending.obstacle)):
            return False
        self.processes = ending.wants_ranks or self.processes
        if handover:
            given = {"environment": handover.environment, "words": handover.words, "folder": handover.folder}
            self.slots = [self.slots[0]._replace(**given)]  # type: ignore[arg-type]
        return True

    def _assign_slots(self, processes: int, generation: int) -> Iterator[tuple[str, RankSlot]]:
        """Each process has its own order of a set, as those have that are started anew. Each check has the same."""
        is_as_launched = processes == len(self.slots) and self.is_a_command
        for rank in range(processes):
            slot = self.slots[rank * is_as_launched]
            given = slot.environment if is_as_launched else as_torchrun_would(slot.environment, rank, processes)
            usual = {"PYTHONHASHSEED": str(1 + rank + generation * processes)}
            usual |= {} if self.is_a_command else {"OMP_NUM_THREADS": str(torch.get_num_threads())}
            local = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), LOOPBACK_INTERFACE)
            if is_as_launched and len({slot.node for slot in self.slots}) > 1:
                local = {}
            elif "MASTER_ADDR" in given:
                local["MASTER_ADDR"] = LOOPBACK
            yield f"{rank} {processes} {generation}", slot._replace(environment={**usual, **given, **local})

    def prepare(self, imports: Iterable[str] = (), *, is_alone: bool = False, generation: int = 0) -> None:
        """`generation` is 0 for a run's first processes, and 1 for those that take their place."""
        self._imports |= dict.fromkeys(imports)
        slots = self._assign_slots(1 if is_alone else self.processes, generation)
        _answers(slot.host.ask("prepare", key, slot.environment, [*self._imports]) for key, slot in slots)

    def run(
        self,
        work: Callable[[int, Callable[[], None]], object],
        plan: Places,
        kind: type[Kind],
        patience: float = 0,
        *,
        is_alone: bool = False,
        generation: int = 0,
    ) -> list[Kind]:
        """Each rank's trace, or only that of a rank that raised or hung. Then they are killed, wherever they are.

        `work` gets the rank, and a function to call at each pass. `patience` is the longest that one op may take.
        """
        self.prepare(is_alone=is_alone, generation=generation)
        slots, ranks = list(self._assign_slots(1 if is_alone else self.processes, generation)), list[tuple[Host, int]]()
        for rank, key in ((rank, key) for rank in range(len(slots)) for key in ("trace", "port", "moved", "beat")):
            plan.path(rank, key).unlink(missing_ok=True)
        (job := plan.path(0, "job")).write_bytes(cloudpickle.dumps(partial(_be_a_rank, work, plan)))
        (log := plan.path(0, "log")).write_bytes(b"")
        try:
            for rank, (key, slot) in enumerate(slots):
                request = {"job": str(job), "log": str(log), "rank": rank, "environment": slot.environment}
                words = [word.replace(FOLDER, str(plan.folder / USERS_FOLDER)) for word in slot.words]
                request |= {"words": words, "folder": slot.folder}
                ranks.append((slot.host, slot.host.ask("start", key, request)()))
            endings = _awaited(ranks, plan, kind, self.timeout, patience)
        finally:
            _ask_each(ranks, "end")
        ending = endings[0] if endings else kind(-1, failure="died with no exception of Python's", has_exited=True)
        if ending.refusal:
            raise PeatError(ending.refusal)
        if ending.has_exited:
            ending.stack = "\n".join(log.read_text(errors="replace").splitlines()[-40:])
        ending.not_run += self.not_run
        return endings or [ending]


@contextmanager
def default_launcher(processes: int, timeout: float, words: Sequence[str] = ()) -> Iterator[Launcher]:
    with serving() as servers:
        yield Launcher([local_slot(servers, list(words))], processes, timeout)


def _answers(asked: Iterable[Callable[[], Any]]) -> list[Any]:
    return [answer() for answer in list(asked)]


def _ask_each(ranks: _Ranks, method: str) -> list[Any]:
    return _answers(host.ask(method, pid) for host, pid in ranks)


class _Work:
    """When some processes last used a processor."""

    def __init__(self) -> None:
        self._seconds, self.last_seen = 0.0, time.time()

    def note(self, seconds: Sequence[float]) -> None:
        if abs(sum(seconds) - self._seconds) > _BUSY_SHARE * IDLE_SECONDS * len(seconds):
            self._seconds, self.last_seen = sum(seconds), time.time()


def _awaited(ranks: _Ranks, plan: Places, kind: type[Kind], timeout: float, patience: float) -> list[Kind] | None:
    started = looked = time.time()
    own_work, helpers_work, has_died = _Work(), _Work(), False
    traces: list[Kind | None] = [None] * len(ranks)

    def since(key: str) -> float:
        paths = (plan.path(rank, key) for rank in range(len(ranks)))
        return time.time() - max([started, *(path.stat().st_mtime for path in paths if path.exists())])

    while True:
        traces = [trace or load_ending(plan, rank, kind) for rank, trace in enumerate(traces)]
        if stopped := [trace for trace in traces if trace and (trace.failure or trace.obstacle)]:
            return [min(stopped, key=lambda trace: plan.path(trace.rank, "trace").stat().st_mtime_ns)]
        if all(traces) or has_died:
            return [trace for trace in traces if trace] if all(traces) else None
        time.sleep(_POLL)
        if time.time() < looked + _LOOK:
            continue
        ended, own_seconds, helpers_seconds = zip(*_ask_each(ranks, "look"), strict=True)
        looked, has_died = time.time(), any(ended)
        own_work.note(own_seconds)
        helpers_work.note(helpers_seconds)
        # NCCL spins while it waits. So a rank is stuck too if it stays on one line for longer than any op could take.
        is_stuck = plan.path(0, "moved").exists() and since("moved") > max(IDLE_SECONDS, patience)
        is_idle = len(ranks) > 1 and (is_stuck or time.time() - own_work.last_seen > IDLE_SECONDS)
        waited = since("beat")
        if waited > timeout or (is_idle and min(waited, time.time() - helpers_work.last_seen) > IDLE_SECONDS):
            _ask_each(ranks, "ask_for_stack")
            return [_hung([rank for rank, trace in enumerate(traces) if not trace], plan, waited, kind)]


def _hung(ranks: list[int], plan: Places, waited: float, kind: type[Kind]) -> Kind:
    time.sleep(_LAST_WORDS)
    stacks = []
    for rank in (rank for rank in ranks if plan.path(rank, "stack").exists()):
        lines = plan.path(rank, "stack").read_text().splitlines()[1:]
        stacks += [
            f"rank {rank} is at:",
            *[line for line in lines if f"{Path(__file__).parents[1]}" not in line][:12][::-1],
        ]
    return kind(ranks[0], failure=f"hangs, and has made no pass for {waited:.0f} seconds", stack="\n".join(stacks))


def _watch(moved: Path, server: int, is_done: threading.Event) -> None:
    """Notes when the main thread was last seen at another place, and ends this process with the check's."""
    place = None
    while os.getppid() == server:
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        if (now := (id(frame), frame.f_lasti)) != place and not is_done.is_set():
            moved.touch()
        place = now
        del frame
        time.sleep(0.5)
    os._exit(0)


def _meet(rank: int, told: Path) -> Any:
    """Each run has a port and a store of its own, since the launcher's store keeps the keys of the run before."""
    if not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        return None
    store, address = None, os.environ["MASTER_ADDR"]
    if not rank:  # torch itself would listen on every interface
        port = (listener := socket.create_server((address, 0))).getsockname()[1]
        if os.environ.get(HAS_A_STORE) == "True":
            store = dist.TCPStore(address, port, None, True, wait_for_workers=False, master_listen_fd=listener.detach())
        listener.close()
        write_whole(told, str(port))
    while not told.exists():
        time.sleep(_POLL)
    os.environ["MASTER_PORT"] = told.read_text()
    return store


def _be_a_rank(work: Callable[[int, Callable[[], None]], object], plan: Places, rank: int) -> None:
    is_done = threading.Event()
    watch = threading.Thread(target=_watch, args=(plan.path(rank, "moved"), os.getppid(), is_done), daemon=True)
    watch.start()
    faulthandler.enable()
    with plan.path(rank, "stack").open("w") as stack:
        faulthandler.register(signal.SIGUSR2, stack, all_threads=False)
        _store = _meet(rank, plan.path(0, "port"))
        work(rank, plan.path(rank, "beat").touch)
        is_done.set()
        watch.join()  # the other ranks may still need this one's half of a collective. The check ends them all
