"""Where each rank runs, and the variables that it gets."""

import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from peat_lightning.checks.training.launching.hosts import Host, LocalHost
from peat_lightning.checks.training.launching.servers import Servers

LOOPBACK, LOOPBACK_INTERFACE = "127.0.0.1", "lo0" if sys.platform == "darwin" else "lo"
#: Whether the ranks join a store that is there already.
HAS_A_STORE = "TORCHELASTIC_USE_AGENT_STORE"
_RANKS = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
#: A batch script has SLURM_NTASKS too, and is one process all the same.
_SIZES = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_OF_A_RANK = re.compile(
    r"((LOCAL|GROUP|ROLE|NODE|CROSS)_)?(RANK|(WORLD_)?SIZE)|MASTER_(ADDR|PORT)|(TORCHELASTIC|OMPI|PMI|PMIX|MV2)_\w+"
    r"|SLURM_(N?TASKS\w*|NPROCS|PROCID|LOCALID|NODEID|STEP\w+)"
)


class RankSlot(NamedTuple):
    host: Host
    environment: Mapping[str, str]
    #: The script and its flags, or `-m` and a module. Empty for a function.
    words: list[str]
    folder: str
    node: str = ""


def local_slot(servers: Servers, words: list[str]) -> RankSlot:
    """With this Python, and its modules."""
    paths = os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path)
    return RankSlot(LocalHost(servers), {**os.environ, "PYTHONPATH": paths}, words, str(Path.cwd()))


def place_in(environment: Mapping[str, str]) -> tuple[int, int]:
    """The rank, and the number of ranks."""
    places = (pair for pair in zip(_RANKS, _SIZES, strict=True) if {*pair} <= environment.keys())
    return next(((int(environment[rank]), int(environment[size])) for rank, size in places), (0, 1))


def usable_cores(environment: Mapping[str, str]) -> int:
    """A batch system gives a job some of the machine's."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    limit = environment.get("SLURM_CPUS_PER_TASK") or environment.get("SLURM_CPUS_ON_NODE") or ""
    return min(cores, int(limit)) if limit.isdigit() else cores


def as_torchrun_would(environment: Mapping[str, str], rank: int, processes: int) -> dict[str, str]:
    rest = {name: value for name, value in environment.items() if not _OF_A_RANK.fullmatch(name)}
    if processes == 1:
        return rest
    places = {"RANK": rank, "LOCAL_RANK": rank, "ROLE_RANK": rank, "GROUP_RANK": 0, "GROUP_WORLD_SIZE": 1}
    places |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), processes)
    return {
        "OMP_NUM_THREADS": str(max(usable_cores(environment) // processes, 1)),
        **rest,
        **{name: str(value) for name, value in places.items()},
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": "0",
        "TORCHELASTIC_RUN_ID": "peat",
        "TORCHELASTIC_RESTART_COUNT": "0",
        HAS_A_STORE: "True",
    }
