"""Runs a side in fresh processes, as `torchrun` would, on loopback. None of them outlives the run."""

import faulthandler
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle
import psutil
import torch
import torch.distributed as dist

from peat_lightning.checks.training.running.servers import Servers
from peat_lightning.checks.training.trace import LOOPBACK_INTERFACE, Kind, Places, load_ending
from peat_lightning.support.messages import PeatError, one_line

#: Ranks that do nothing for so many seconds are waiting for each other.
IDLE_SECONDS = 30
_BUSY_SHARE = 0.02
#: The seconds that stuck ranks get to write their stacks.
_LAST_WORDS = 0.5
#: The seconds between looks for the traces, and between the dearer looks at the processes.
_POLL, _LOOK = 0.02, 0.5
_LOOPBACK = "127.0.0.1"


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


def usable_cores() -> int:
    """A batch system gives a job some of the machine's."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limit = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE") or ""
    return min(cores, int(limit)) if limit.isdigit() else cores


def _environment(rank: int, processes: int, generation: int) -> dict[str, str]:
    """Each process has its own order of a set, as those have that are started anew. It is the same in each check."""
    places = {"RANK": rank, "LOCAL_RANK": rank, "ROLE_RANK": rank, "GROUP_RANK": 0, "GROUP_WORLD_SIZE": 1}
    places |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), processes)
    of_a_rank = {
        **{name: str(value) for name, value in places.items()},
        "MASTER_ADDR": _LOOPBACK,
        "TORCHELASTIC_RUN_ID": "peat",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    return {
        "OMP_NUM_THREADS": str(max(usable_cores() // processes, 1) if processes > 1 else torch.get_num_threads()),
        "PYTHONHASHSEED": str(1 + rank + generation * processes),
        **os.environ,
        **(of_a_rank if processes > 1 else {}),
        **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), LOOPBACK_INTERFACE),
        "PYTHONPATH": os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path),
    }


class Launcher(NamedTuple):
    servers: Servers
    processes: int
    timeout: float
    #: 0 for a run's first processes, and 1 for those that take their place.
    generation: int = 0

    def prepare(self, imports: Sequence[str] = ()) -> None:
        # An import may start CUDA, as flash-attn's does, and no process that is forked after that can use it.
        if sys.platform == "linux" and not torch.accelerator.is_available():
            self.servers.preload(imports)
        for rank in range(self.processes):
            self.servers.prepare(
                (rank, self.processes, self.generation), _environment(rank, self.processes, self.generation)
            )

    def run(
        self, work: Callable[[int, Callable[[], None]], object], plan: Places, kind: type[Kind], patience: float = 0
    ) -> list[Kind]:
        """Each rank's trace, or only that of a rank that raised or hung. Then they are killed, wherever they are.

        `work` gets the rank, and a function to call at each pass. `patience` is the longest that one op may take.
        """
        self.prepare()
        for rank in range(self.processes):
            plan.path(rank, "trace").unlink(missing_ok=True)
        (job := plan.path(0, "job")).write_bytes(cloudpickle.dumps(partial(_be_a_rank, work, plan, self.processes)))
        (log := plan.path(0, "log")).write_bytes(b"")
        store, meeting = _meeting_place() if self.processes > 1 else (None, {})
        ranks: list[psutil.Process] = []
        family: set[psutil.Process] = set()
        try:
            for rank in range(self.processes):
                environment = _environment(rank, self.processes, self.generation) | meeting
                ranks.append(self.servers.start((rank, self.processes, self.generation), job, environment, log))
            return _awaited(ranks, family, plan, kind, self.timeout, patience) or [_died(log, kind)]
        finally:
            _kill({*family, *ranks, *_descendants(ranks)})
            del store


def _meeting_place() -> tuple[Any, dict[str, str]]:
    """Torch's own launcher would listen on every interface."""
    port = (listener := socket.create_server((_LOOPBACK, 0))).getsockname()[1]
    store = dist.TCPStore(_LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    return store, {"MASTER_PORT": str(port)}


def _has_ended(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.Error:
        return True


def _kill(processes: set[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    deadline = time.monotonic() + 5
    while not all(map(_has_ended, processes)) and time.monotonic() < deadline:
        time.sleep(0.005)


def _descendants(ranks: Sequence[psutil.Process]) -> list[psutil.Process]:
    found = []
    for rank in ranks:
        with suppress(psutil.Error):
            found += rank.children(recursive=True)
    return found


class _Work:
    """When some processes last used a processor."""

    def __init__(self) -> None:
        self._seconds, self.last_seen = 0.0, time.time()

    def look_at(self, processes: Sequence[psutil.Process]) -> None:
        with suppress(psutil.Error):
            seconds = sum(sum(process.cpu_times()[:2]) for process in processes)
            if abs(seconds - self._seconds) > _BUSY_SHARE * IDLE_SECONDS * max(len(processes), 1):
                self._seconds, self.last_seen = seconds, time.time()


def _awaited(
    ranks: Sequence[psutil.Process],
    family: set[psutil.Process],
    plan: Places,
    kind: type[Kind],
    timeout: float,
    patience: float,
) -> list[Kind] | None:
    started = looked = time.time()
    own_work, helpers_work = _Work(), _Work()

    def since(key: str) -> float:
        paths = (plan.path(rank, key) for rank in range(len(ranks)))
        return time.time() - max([started, *(path.stat().st_mtime for path in paths if path.exists())])

    while True:
        has_died, traces = any(map(_has_ended, ranks)), [load_ending(plan, rank, kind) for rank in range(len(ranks))]
        if stopped := [trace for trace in traces if trace and (trace.failure or trace.obstacle)]:
            return [min(stopped, key=lambda trace: plan.path(trace.rank, "trace").stat().st_mtime_ns)]
        if all(traces) or has_died:
            return [trace for trace in traces if trace] if all(traces) else None
        time.sleep(_POLL)
        if time.time() < looked + _LOOK:
            continue
        looked = time.time()
        family |= {*(helpers := _descendants(ranks))}
        own_work.look_at(ranks)
        helpers_work.look_at(helpers)
        # NCCL spins while it waits. So a rank is stuck too if it stays on one line for longer than any op could take.
        is_stuck = plan.path(0, "moved").exists() and since("moved") > max(IDLE_SECONDS, patience)
        is_idle = len(ranks) > 1 and (is_stuck or time.time() - own_work.last_seen > IDLE_SECONDS)
        waited = since("beat")
        if waited > timeout or (is_idle and min(waited, time.time() - helpers_work.last_seen) > IDLE_SECONDS):
            return [_hung([rank for rank, trace in enumerate(traces) if not trace], plan, waited, kind)]


def _hung(ranks: list[int], plan: Places, waited: float, kind: type[Kind]) -> Kind:
    for path in (own for rank in ranks if (own := plan.path(rank, "beat")).exists()):
        with suppress(OSError, ValueError):
            os.kill(int(path.read_text()), signal.SIGUSR2)
    time.sleep(_LAST_WORDS)
    stacks = []
    for rank in (rank for rank in ranks if plan.path(rank, "stack").exists()):
        lines = plan.path(rank, "stack").read_text().splitlines()[1:]
        stacks += [
            f"rank {rank} is at:",
            *[line for line in lines if f"{Path(__file__).parents[1]}" not in line][:12][::-1],
        ]
    return kind(ranks[0], failure=f"hangs, and has made no pass for {waited:.0f} seconds", stack="\n".join(stacks))


def _died(log: Path, kind: type[Kind]) -> Kind:
    lines = log.read_text(errors="replace").splitlines()
    return kind(-1, failure="died with no exception of Python's", stack="\n".join(lines[-40:]))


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


def _be_a_rank(work: Callable[[int, Callable[[], None]], object], plan: Places, processes: int) -> None:
    rank, sys.argv, is_done = int(os.environ["RANK"]) if processes > 1 else 0, sys.argv[:1], threading.Event()
    watch = threading.Thread(target=_watch, args=(plan.path(rank, "moved"), os.getppid(), is_done), daemon=True)
    watch.start()
    faulthandler.enable()
    # A process that is killed does not remove the folder that it shares with its workers.
    (shared := plan.path(rank, "workers").with_name(f"workers-{rank}")).mkdir(exist_ok=True)
    multiprocessing.current_process()._config["tempdir"] = str(shared)  # type: ignore[attr-defined]
    with plan.path(rank, "stack").open("w") as stack:
        faulthandler.register(signal.SIGUSR2, stack, all_threads=False)
        (beat := plan.path(rank, "beat")).write_text(str(os.getpid()))
        work(rank, beat.touch)
        is_done.set()
        watch.join()  # the other ranks may still need this one's half of a collective. The check ends them all
