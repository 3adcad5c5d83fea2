import json
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from command import peat
from peat_lightning.profiler.profile_files import load_profile

SCRIPT = Path(__file__).with_name("two_processes.py")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def run(*command, expect=0):
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "OMP_NUM_THREADS": "1"}
    environment = os.environ | loopback | {"CUDA_VISIBLE_DEVICES": ""}
    ran = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True, timeout=420)
    assert ran.returncode == expect, ran.stderr[-6000:]
    return ran.stdout


@pytest.mark.parametrize("kind", ["lightning", "transformers"])
def test_ddp_and_fsdp2(tmp_path, kind):
    assert run(*TORCHRUN, SCRIPT, kind, tmp_path).count("already holds a recording") == 2


def test_ddp_in_a_plain_loop_and_the_refusal_of_fsdp1(tmp_path):
    assert run(*TORCHRUN, SCRIPT, "loop", tmp_path).count("FSDP1 is not supported") == 2


def test_the_guard_repairs_a_fault_on_one_rank(tmp_path):
    assert run(*TORCHRUN, SCRIPT.with_name("two_guarded_ranks.py"), tmp_path).count("all hold") == 2


@pytest.mark.slow
def test_ddp_spawn(tmp_path):
    run(sys.executable, SCRIPT, "spawn", tmp_path)
    assert len(list(tmp_path.rglob("peat_profile*.csv"))) == 2


@pytest.mark.slow
def test_playback_and_check_share_their_samples(golden, profile, every_op, tmp_path):
    run(*TORCHRUN, "-m", "peat_lightning", "playback", golden, "--out", tmp_path / "profile.parquet")
    pd.testing.assert_frame_equal(load_profile(tmp_path / "profile.parquet"), profile)
    check = ["check", every_op, "peat_lightning.recipes.kernels.gemm:racy_linear", "--op", "linear", "--json"]
    check += ["--repro", tmp_path / "repro"]
    assert json.loads(run(*TORCHRUN, "-m", "peat_lightning", *check, expect=1)) == json.loads(peat(*check).out)
