import json
import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

from command import peat
from paths import HELPERS
from peat_lightning.profiler.profile_files import load_profile

SCRIPT = HELPERS / "two_processes.py"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def run(*command, expect=0, **variables):
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "OMP_NUM_THREADS": "1"}
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])  # DeepSpeed runs ninja
    environment = os.environ | loopback | {"CUDA_VISIBLE_DEVICES": "", "PATH": path} | variables
    ran = subprocess.run(list(map(str, command)), env=environment, capture_output=True, text=True, timeout=420)
    assert ran.returncode == expect, ran.stderr[-6000:]
    return ran.stdout


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["lightning", "transformers"])
def test_ddp_and_fsdp2(tmp_path, kind):
    assert run(*TORCHRUN, SCRIPT, kind, tmp_path).count("already holds a recording") == 2


@pytest.mark.slow
def test_ddp_in_a_plain_loop_and_the_refusal_of_fsdp1(tmp_path):
    assert run(*TORCHRUN, SCRIPT, "loop", tmp_path).count("FSDP1 is not supported") == 2


@pytest.mark.slow
def test_the_guard_repairs_a_fault_on_one_rank(tmp_path):
    assert run(*TORCHRUN, SCRIPT.with_name("two_guarded_ranks.py"), tmp_path).count("all hold") == 2


SHARDED = {
    "deepspeed_in_hugging_face": 3,
    "deepspeed_in_lightning": 3,
    "deepspeed_in_loops": 4,
    "fsdp2_in_hugging_face": 1,
    "tensor_parallel": 1,
}


def assert_sharded_runs_hold(printed, folder, setup):
    recordings = list(folder.glob("*/recording"))
    assert printed.count(" holds") == 2 * len(recordings) == 2 * SHARDED[setup]
    for recording in recordings:
        assert peat("playback", recording, "--errors", "fp16", "--out", folder / "profile.csv").code == 0
        assert set(load_profile(folder / "profile.csv")["rank"]) == {0, 1}


@pytest.mark.slow
@pytest.mark.parametrize("setup", SHARDED)
def test_deepspeed_fsdp2_and_tensor_parallelism(setup, tmp_path):
    if "deepspeed" in setup and sys.platform != "linux":
        pytest.skip("DeepSpeed is installed only on Linux")
    printed = run(*TORCHRUN, SCRIPT.with_name("two_sharded_ranks.py"), setup, tmp_path)
    assert_sharded_runs_hold(printed, tmp_path, setup)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="DeepSpeed is installed only on Linux")
def test_the_llama_recipe_under_zero_3(tmp_path):
    run(*TORCHRUN, SCRIPT.with_name("two_sharded_ranks.py"), "the_llama_recipe", tmp_path)
    assert json.loads((tmp_path / "clean/metrics.json").read_text())["accuracy"] > 0.8
    assert list((tmp_path / "struck").rglob("peat_golden_accuracy.csv"))
    drift = load_profile(next((tmp_path / "struck").rglob("peat_profile.csv"))).query("error == 'drift'")
    assert drift.loc[drift["top10"] > 0, "step"].min() == 10
    assert peat("playback", tmp_path / "clean/recording", "--errors", "fp16", "--out", tmp_path / "p.csv").code == 0


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("setup", SHARDED)
def test_deepspeed_fsdp2_and_tensor_parallelism_on_gpus(setup, tmp_path):
    script = SCRIPT.with_name("two_sharded_ranks.py")
    printed = run(*TORCHRUN, script, setup, tmp_path, CUDA_VISIBLE_DEVICES="0,1", PEAT_TEST_DEVICE="cuda")
    assert_sharded_runs_hold(printed, tmp_path, setup)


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
