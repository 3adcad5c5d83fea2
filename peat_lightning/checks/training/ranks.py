"""Runs a side in several processes, under torch's own launcher. None of them outlives the run."""

import faulthandler
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path

import cloudpickle
import psutil

from peat_lightning.checks.training.trace import Plan, Trace, load_trace
from peat_lightning.checks.training.watching.side import Side, run_side
from peat_lightning.support.messages import PeatError, one_line

#: Ranks that use no processor for so many seconds are waiting for each other.
_IDLE_SECONDS, _BUSY_SHARE = 30, 0.02
#: The seconds that stuck ranks get to write their stacks.
_LAST_WORDS = 0.5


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


def run_ranks(side: bytes, plan: Plan, processes: int, timeout: float) -> list[Trace]:
    """Each rank's trace, or only that of a rank that raised or hung."""
    for rank in range(processes):
        plan.path(rank, "trace").unlink(missing_ok=True)
    (job := plan.path(0, "job")).write_bytes(cloudpickle.dumps((plan, side)))
    launch = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={processes}", "-m", __name__, str(job)]
    paths = os.pathsep.join(str(Path(own).resolve()) for own in sys.path)
    environment = {
        "OMP_NUM_THREADS": str(max((os.cpu_count() or 1) // processes, 1)),
        **os.environ,
        "PYTHONPATH": paths,
    }
    with (log := plan.path(0, "log")).open("wb") as output:
        command = [sys.executable, "-m", "torch.distributed.run", *launch]
        launcher = psutil.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    family = {launcher}
    try:
        return _awaited(launcher, family, plan, processes, timeout) or [_died(log)]
    finally:
        with suppress(psutil.Error):
            launcher.suspend()  # so that it starts no more
            family |= {*launcher.children(recursive=True)}
        for process in family:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(list(family), timeout=5)


def _awaited(launcher: psutil.Popen, family: set, plan: Plan, processes: int, timeout: float) -> list[Trace] | None:
    work = last_work = 0.0
    busy_at = started = time.time()
    while True:
        has_ended, traces = launcher.poll() is not None, [load_trace(plan, rank) for rank in range(processes)]
        if stopped := [trace for trace in traces if trace and (trace.failure or trace.obstacle)]:
            return [min(stopped, key=lambda trace: plan.path(trace.rank, "trace").stat().st_mtime_ns)]
        if all(traces) or has_ended:
            return [trace for trace in traces if trace] if all(traces) else None
        with suppress(psutil.Error):
            family |= {*launcher.children(recursive=True)}
            work = sum(sum(own.cpu_times()[:2]) for own in family if own.is_running() and own != launcher)
        if abs(work - last_work) > _BUSY_SHARE * _IDLE_SECONDS * processes:
            last_work, busy_at = work, time.time()
        beats = [own.stat().st_mtime for rank in range(processes) if (own := plan.path(rank, "beat")).exists()]
        if (waited := time.time() - max([started, *beats])) > timeout or min(
            waited, time.time() - busy_at
        ) > _IDLE_SECONDS:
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
            *[line for line in lines if f"{Path(__file__).parent}" not in line][:12][::-1],
        ]
    return Trace(ranks[0], failure=f"hangs, and has made no pass for {waited:.0f} seconds", stack="\n".join(stacks))


def _died(log: Path) -> Trace:
    lines = log.read_text(errors="replace").splitlines()
    return Trace(-1, failure="died with no exception of Python's", stack="\n".join(lines[-40:]))


def _be_a_rank(job: str) -> None:
    (plan, side), rank = cloudpickle.loads(Path(job).read_bytes()), int(os.environ["RANK"])
    sys.argv, launcher = sys.argv[:1], psutil.Process().parent()
    faulthandler.enable()
    with plan.path(rank, "stack").open("w") as stack:
        faulthandler.register(signal.SIGUSR2, stack, all_threads=False)
        (beat := plan.path(rank, "beat")).write_text(str(os.getpid()))
        run_side(lambda: cloudpickle.loads(side)(), plan, rank, beat.touch)
        # The other ranks may still need this one's half of a collective. The check ends them all.
        checker = launcher.parent()
        psutil.wait_procs([checker] if checker else [])
    os._exit(0)


if __name__ == "__main__":
    _be_a_rank(sys.argv[1])
