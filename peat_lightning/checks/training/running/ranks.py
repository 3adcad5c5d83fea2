"""Runs a side in several processes, as `torchrun` would, on loopback. None of them outlives the run."""

import faulthandler
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path

import cloudpickle
import psutil
import torch.distributed as dist

from peat_lightning.checks.training.running.side import Side, run_side
from peat_lightning.checks.training.trace import LOOPBACK_INTERFACE, Plan, Trace, load_trace
from peat_lightning.support.messages import PeatError, one_line

#: Ranks that do nothing for so many seconds are waiting for each other.
IDLE_SECONDS = 30
_BUSY_SHARE = 0.02
#: The seconds that stuck ranks get to write their stacks.
_LAST_WORDS = 0.5
_LOOPBACK = "127.0.0.1"


def packed(side: Side) -> bytes:
    """A function from a module that no other process could import goes as its code."""
    home = sys.modules.get(getattr(getattr(side, "func", side), "__module__", None) or "__main__")
    is_hidden = home and home.__name__ != "__main__" and not PathFinder.find_spec(home.__name__.partition(".")[0])
    try:
        cloudpickle.register_pickle_by_value(home) if is_hidden and "peat_lightning" not in home.__name__ else None  # type: ignore[union-attr]
        return cloudpickle.dumps(side)
    except Exception as error:
        raise PeatError(
            f"the candidate cannot be sent to other processes ({one_line(error)[:200]}); "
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


def _environment(rank: int, processes: int, port: int) -> dict[str, str]:
    places = {"RANK": rank, "LOCAL_RANK": rank, "ROLE_RANK": rank, "GROUP_RANK": 0, "GROUP_WORLD_SIZE": 1}
    places |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), processes) | {"MASTER_PORT": port}
    return {
        "OMP_NUM_THREADS": str(max(usable_cores() // processes, 1)),
        **os.environ,
        **{name: str(value) for name, value in places.items()},
        "MASTER_ADDR": _LOOPBACK,
        **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), LOOPBACK_INTERFACE),
        "TORCHELASTIC_RUN_ID": "peat",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "PYTHONPATH": os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path),
    }


def run_ranks(side: bytes, plan: Plan, timeout: float, reference_seconds: float) -> list[Trace]:
    """Each rank's trace, or only that of a rank that raised or hung."""
    for rank in range(plan.processes):
        plan.path(rank, "trace").unlink(missing_ok=True)
    (job := plan.path(0, "job")).write_bytes(cloudpickle.dumps((plan, side)))
    # Torch's own launcher would listen on every interface.
    port = (listener := socket.create_server((_LOOPBACK, 0))).getsockname()[1]
    store = dist.TCPStore(_LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    ranks: list[psutil.Popen] = []
    family: set[psutil.Process] = set()
    try:
        with (log := plan.path(0, "log")).open("wb") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            for rank in range(plan.processes):
                environment = _environment(rank, plan.processes, port)
                ranks.append(psutil.Popen([sys.executable, "-m", __name__, str(job)], env=environment, **streams))
        return _awaited(ranks, family, plan, timeout, reference_seconds) or [_died(log)]
    finally:
        family |= {*ranks, *_descendants(ranks)}
        for process in family:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(list(family), timeout=5)
        del store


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
    ranks: Sequence[psutil.Popen], family: set[psutil.Process], plan: Plan, timeout: float, reference_seconds: float
) -> list[Trace] | None:
    started, own_work, helpers_work = time.time(), _Work(), _Work()

    def since(key: str) -> float:
        paths = (plan.path(rank, key) for rank in range(len(ranks)))
        return time.time() - max([started, *(path.stat().st_mtime for path in paths if path.exists())])

    while True:
        codes, traces = [rank.poll() for rank in ranks], [load_trace(plan, rank) for rank in range(len(ranks))]
        if stopped := [trace for trace in traces if trace and (trace.failure or trace.obstacle)]:
            return [min(stopped, key=lambda trace: plan.path(trace.rank, "trace").stat().st_mtime_ns)]
        if all(traces) or any(code is not None for code in codes):
            return [trace for trace in traces if trace] if all(traces) else None
        family |= {*(helpers := _descendants(ranks))}
        own_work.look_at(ranks)
        helpers_work.look_at(helpers)
        # NCCL spins while it waits. So a rank is stuck too if it stays on one line for longer than any op could take.
        is_stuck = plan.path(0, "moved").exists() and since("moved") > max(IDLE_SECONDS, 2 * reference_seconds)
        is_idle = is_stuck or time.time() - own_work.last_seen > IDLE_SECONDS
        waited = since("beat")
        if waited > timeout or (is_idle and min(waited, time.time() - helpers_work.last_seen) > IDLE_SECONDS):
            return [_hung([rank for rank, trace in enumerate(traces) if not trace], plan, waited)]
        time.sleep(0.1)


def _hung(ranks: list[int], plan: Plan, waited: float) -> Trace:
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
    return Trace(ranks[0], failure=f"hangs, and has made no pass for {waited:.0f} seconds", stack="\n".join(stacks))


def _died(log: Path) -> Trace:
    lines = log.read_text(errors="replace").splitlines()
    return Trace(-1, failure="died with no exception of Python's", stack="\n".join(lines[-40:]))


def _watch(moved: Path, checker: int, is_done: threading.Event) -> None:
    """Notes when the main thread was last seen at another place, and ends this process with the check's."""
    place = None
    while os.getppid() == checker:
        frame = sys._current_frames()[threading.main_thread().ident or 0]
        if (now := (id(frame), frame.f_lasti)) != place and not is_done.is_set():
            moved.touch()
        place = now
        del frame
        time.sleep(0.5)
    os._exit(0)


def _be_a_rank(job: str) -> None:
    (plan, side), rank = cloudpickle.loads(Path(job).read_bytes()), int(os.environ["RANK"])
    sys.argv, is_done = sys.argv[:1], threading.Event()
    watch = threading.Thread(target=_watch, args=(plan.path(rank, "moved"), os.getppid(), is_done), daemon=True)
    watch.start()
    faulthandler.enable()
    with plan.path(rank, "stack").open("w") as stack:
        faulthandler.register(signal.SIGUSR2, stack, all_threads=False)
        (beat := plan.path(rank, "beat")).write_text(str(os.getpid()))
        run_side(lambda: cloudpickle.loads(side)(), plan, rank, beat.touch)
        is_done.set()
        watch.join()  # the other ranks may still need this one's half of a collective. The check ends them all


if __name__ == "__main__":
    _be_a_rank(sys.argv[1])
