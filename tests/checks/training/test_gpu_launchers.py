"""What Accelerate, Hugging Face's Trainer and Lightning refuse on a CPU: FSDP and DeepSpeed. They need two GPUs."""

import json

import pytest
import torch

from command import peat
from paths import ROOT
from peat_lightning import assert_training
from peat_lightning.checks.training import sizes
from small_training import Classifier, fit, loader

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs"),
    pytest.mark.usefixtures("in_tmp_path"),
]
SCRIPT = ROOT / "benchmarks/zoo/trainer_script.py"
LAUNCHES = {
    "FSDP2": "--use_fsdp --fsdp_version 2 --fsdp_auto_wrap_policy TRANSFORMER_BASED_WRAP",
    "ZeRO 3": "--use_deepspeed --zero_stage 3 --gradient_accumulation_steps 4",
}


@pytest.mark.parametrize("fits", [True, False])
@pytest.mark.parametrize("wrapper", LAUNCHES)
def test_accelerate_launch(wrapper, fits, monkeypatch):
    pytest.importorskip("deepspeed" if "ZeRO" in wrapper else "accelerate")
    monkeypatch.setattr(sizes, "_SHARE", 0.6 * fits)
    ran = peat("preflight", f"accelerate launch --num_processes 2 {LAUNCHES[wrapper]} {SCRIPT} --gpu", "--json")
    assert (ran.code, wrapper in json.loads(ran.out)["ran"][0]) == (0, True), ran


def test_lightnings_deepspeed():
    pytest.importorskip("deepspeed")
    verdict = assert_training(
        lambda: fit(Classifier(), loader(4), accelerator="cuda", devices=2, strategy="deepspeed_stage_3")
    )
    assert "ZeRO 3" in str(verdict)
