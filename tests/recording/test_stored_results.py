"""`results=True`, `check_recording`, and the faults of the set-ups that only real libraries show."""

import json
import os
import subprocess
import sys
from types import MethodType

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import tiny
from command import peat
from harness import EveryOp, Net, Spy, examples, same_bits, seeded
from layers import LAYERS
from peat_lightning import (
    Fault,
    PEATCallback,
    PlaybackRecorder,
    Recording,
    Swap,
    attach,
    check_kernel,
    check_recording,
    compare,
)
from peat_lightning.support.messages import PeatError, PeatWarning
from setups import SETUPS
from zoo import parts

pytestmark = pytest.mark.usefixtures("in_tmp_path")
IMAGES = torch.randn(4, 4, 12, 12, generator=torch.Generator().manual_seed(0))


def record(folder, *callbacks, net=None, around=torch.enable_grad()):  # noqa: B008
    net = net or seeded(EveryOp)
    with attach(net, [PlaybackRecorder(folder, results=True), *callbacks]), around:
        net(IMAGES).float().square().mean().backward()
    return folder


@pytest.mark.parametrize("name", LAYERS)
def test_the_stored_results_are_what_autograd_computed(name):
    _, build, shape = LAYERS[name]
    net = seeded(lambda: Spy(build(), shape))
    with attach(net, PlaybackRecorder("r", results=True)):
        net(torch.randn(4, *shape)).square().sum().backward()
    (sample,) = Recording("r").samples()
    for key, result in sample.results.items():
        if key != "dA" or result.shape == net.seen[key][0].shape:  # otherwise it is the padded input's
            assert torch.equal(result.T if key == "dW" and "gpt2" in name else result, net.seen[key][0])
    assert {"O", "dA", *({"dW"} & net.seen.keys())} <= sample.results.keys()
    assert check_recording("r").status == "pass"


@pytest.mark.parametrize("name", [name for name in SETUPS if "module" not in SETUPS[name].options])
def test_storing_results_changes_no_bit_and_each_call_has_its_own_gradients(lightning, name):
    setup = SETUPS[name]
    states = [
        lightning.fit(*callbacks, net=seeded(setup.build), **{"steps": 2} | setup.options).state
        for callbacks in ([], [PlaybackRecorder("r", results=True)])
    ]
    assert same_bits(*states)
    verdict = check_recording("r", op="linear")  # PyTorch's other half-precision kernels depend on the processor
    assert (verdict.status, verdict.coverage.untested) == ("pass", ())


def test_storing_results_changes_no_bit_of_a_llama_under_autocast():
    def gradients(*callbacks):
        model = seeded(lambda: transformers.LlamaForCausalLM(tiny.CONFIGS["llama"]()))
        with attach(model, list(callbacks)), torch.autocast("cpu", torch.bfloat16):
            losses = [model(ids, labels=ids).loss for ids in torch.arange(16).view(2, 1, 8)]
            sum(losses).backward()
        return {name: parameter.grad for name, parameter in model.named_parameters()}

    assert same_bits(gradients(PlaybackRecorder("r", results=True)), gradients())
    assert check_recording("r").status == "pass"


class WrongElement(TorchDispatchMode):
    """In the matrix product that gives this shape, as a faulty device would make one."""

    def __init__(self, shape):
        super().__init__()
        self.shape = shape

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm) and result.shape == self.shape:
            result[5, 7] *= 1.01
        return result


@pytest.mark.parametrize(("shape", "output"), [((64, 96), "O"), ((64, 144), "dA"), ((96, 144), "dW")])
def test_one_wrong_element_is_found_in_its_layer_alone(shape, output):
    verdict = check_recording(record("r", around=WrongElement(shape)))
    assert {(f.severity, f.layer, f.output) for f in verdict.findings} == {("fail", "tokens.0", output)}
    assert "in one element" in str(verdict)
    ran = peat("check", "r", "--json")
    assert (ran.code, json.loads(ran.out)["findings"][0]["layer"]) == (1, "tokens.0")
    assert peat("check", "r", "--layers", "image").code == 0


def test_a_recording_without_results_says_how_to_get_them(every_op):
    with pytest.raises(PeatError, match="results=True"):
        check_recording(every_op)
    assert "--dtype is for a kernel" in peat("check", record("r"), "--dtype", "bf16").err


def off_by_a_percent(*args):
    return 1.01 * F.layer_norm(*args)


def test_drift_shows_in_the_row_of_the_layer_that_caused_it():
    callback = PEATCallback(Swap(off_by_a_percent, op="layer_norm"), golden=record("golden"), layers="tokens")
    with pytest.warns(PeatWarning, match="FAIL"):
        record("faulty", callback)
    for profile in (compare("golden", "faulty"), callback.profile):
        drift = profile.query("error == 'drift' and output == 'O'").set_index("layer")["max"]
        assert (drift["tokens.0"], drift["tokens.1"] > 0.01) == (0, True)
    assert {finding.layer for finding in check_recording("faulty").findings} == {"tokens.1"}


def test_a_fault_is_found_where_it_struck():
    record("r", PEATCallback(Fault("rz", layers="image.0", phase="weight_grad")))
    assert {(finding.layer, finding.output) for finding in check_recording("r").findings} == {("image.0", "dW")}


def test_small_tensors_share_files(tmp_path):
    net = seeded(lambda: nn.Sequential(*(nn.Linear(8, 8) for _ in range(200))))
    with attach(net, PlaybackRecorder("r")):
        net(torch.randn(4, 8)).sum().backward()
    assert len(list((tmp_path / "r").rglob("*.safetensors"))) == 2  # of 512 tensors at most
    assert all(
        torch.equal(sample.args[1], layer.weight) for sample, layer in zip(Recording("r").samples(), net, strict=True)
    )


right_batch_norm = parts.batch_norm_through(parts.two_pass)


def test_each_op_is_judged_and_swapped_in_the_dtypes_that_it_got():
    def zeros_in_bf16(x, *rest):
        return right_batch_norm(x, *rest) * (x.dtype != torch.bfloat16)

    def spying(x, mean, variance, weight, *rest):
        got.add((x.dtype, weight.dtype))
        return right_batch_norm(x, mean, variance, weight, *rest)

    net, got, gave = seeded(EveryOp), set(), []
    net.image[1].register_forward_hook(lambda *args: gave.append(args[-1].dtype))
    record("r", PEATCallback(Swap(spying, op="batch_norm")), net=net, around=torch.autocast("cpu", torch.bfloat16))
    assert (got, gave) == ({(torch.bfloat16, torch.float32)}, [torch.bfloat16])
    with pytest.warns(PeatWarning, match="not a clean baseline"):
        assert check_kernel(zeros_in_bf16, "r", op="batch_norm", vary=False).status == "fail"


def test_a_gpus_autocast_list_is_known_without_one(tmp_path):
    record("r", around=torch.autocast("cpu", torch.bfloat16))
    step = json.loads((path := tmp_path / "r/steps/step00000000-rank0.json").read_text())
    for sample in step["samples"]:  # as format 2 held a GPU's
        sample["device"] = "cuda"
        del sample["cast"]
    path.write_text(json.dumps(step))
    casts = {call.entry.op: call.cast for call in Recording("r")._archive.calls()}
    assert (casts["layer_norm"], casts["batch_norm"], casts["conv2d"]) == (torch.float32, None, torch.bfloat16)


@pytest.mark.parametrize("compile_model", [False, True])
def test_a_compiled_kernel_is_swapped_in_and_judged_as_compiled(lightning, compile_model):
    def miscompiles(graph, inputs):
        return lambda *args: [2 * result for result in graph(*args)]

    torch._dynamo.reset()
    kernel = torch.compile(lambda x, weight, bias: F.linear(x, weight, bias), backend=miscompiles)
    net = seeded(lambda: Spy(nn.Linear(6, 5, bias=False), (6,)))
    if compile_model:
        net.layer.compile(backend="eager")
    with pytest.warns(PeatWarning, match="2 times the reference"):
        lightning.fit(
            PEATCallback(Swap(kernel, op="linear")), PlaybackRecorder("r"), net=net, data=examples((6,)), steps=1
        )
    torch.testing.assert_close(net.seen["O"][0], 2 * net.seen["A"][0] @ net.seen["W"][0].T)


class Rebinds(Net):
    """As a model with hub kernels does whenever it is put in a mode."""

    def train(self, mode=True):
        self.head.forward = MethodType(nn.Linear.forward, self.head)
        return super().train(mode)


def test_train_cannot_displace_a_layer(either):
    either.fit(PlaybackRecorder("r", layers="head"), net=seeded(Rebinds), steps=2)
    assert [sample.step for sample in Recording("r").samples()] == [0, 1]


def test_a_layer_that_is_displaced_otherwise_is_named():
    net = seeded(Net)
    net.block.register_forward_hook(lambda *_: setattr(net.head, "forward", MethodType(nn.Linear.forward, net.head)))
    with pytest.warns(PeatWarning) as caught, attach(net, PlaybackRecorder("r")):
        net(torch.randn(4, 2, 4, 4))
    assert "the forward of 'head' was replaced" in str(caught[0].message)


def train_llama(folder, *callbacks, model, **arguments):
    data = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 4
    quiet = {"use_cpu": True, "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1, "report_to": "none"}
    options = transformers.TrainingArguments(str(folder), max_steps=2, **quiet | arguments)
    transformers.Trainer(model, options, train_dataset=data, callbacks=list(callbacks)).train()


def test_a_pretrained_llama_with_hub_kernels_keeps_its_norms_at_step_0(tmp_path):
    pytest.importorskip("kernels")
    saved = tiny.write_model(tmp_path / "model", "llama")
    model = transformers.AutoModelForCausalLM.from_pretrained(saved, dtype=torch.float32, use_kernels=True)
    train_llama(tmp_path, PlaybackRecorder("r", op="rms_norm"), model=model)
    assert [sample.step for sample in Recording("r").samples()] == [0] * 5 + [1] * 5


WITH_LIGER = """
import sys, torch, triton.language as tl
from liger_kernel.ops import layer_norm
from liger_kernel.transformers.monkey_patch import _patch_layer_norm_module
from peat_lightning import PlaybackRecorder, attach, check_recording

layer_norm.rsqrt = lambda x: tl.math.rsqrt(x)
net = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8))
_patch_layer_norm_module(net[1])
with attach(net, PlaybackRecorder("r", results=True)):
    (net(torch.randn(4, 8)) * torch.randn(4, 8)).sum().backward()
verdict = check_recording("r")
print(verdict.status, verdict.op)
"""


@pytest.mark.slow
def test_a_layer_norm_that_liger_patched_is_recognised():
    pytest.importorskip("liger_kernel")
    environment = os.environ | {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    ran = subprocess.run([sys.executable, "-c", WITH_LIGER], env=environment, capture_output=True, text=True)
    assert ran.stdout.strip() == "pass linear, layer_norm", ran.stderr[-3000:]


def test_scores_reach_wandb_and_mlflow(tmp_path, monkeypatch):
    mlflow, wandb = pytest.importorskip("mlflow"), pytest.importorskip("wandb")
    offline = {
        "WANDB_MODE": "offline",
        "WANDB_DIR": str(tmp_path),
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_CONSOLE": "off",
    }
    offline |= {
        "MLFLOW_TRACKING_URI": (tmp_path / "mlruns").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "DO_NOT_TRACK": "true",
    }
    for name, value in offline.items():
        monkeypatch.setenv(name, value)
    callback, tag = PEATCallback(Fault("rz", layers="lm_head")), "peat_ops/linear/fault_rz-fwd-weight/O/top10_worst"
    model = seeded(lambda: transformers.LlamaForCausalLM(tiny.CONFIGS["llama"]()))
    try:
        train_llama(tmp_path, callback, model=model, report_to=["wandb", "mlflow"])
        expected = callback.profile.query("error == 'rz'")["top10"].tolist()
        assert wandb.run.summary[f"train/{tag}"] == pytest.approx(expected[-1])
    finally:
        wandb.finish()
        wandb.teardown()
    history = mlflow.MlflowClient().get_metric_history(mlflow.last_active_run().info.run_id, tag)
    assert [(metric.step, metric.value) for metric in history] == [(1, expected[0]), (2, expected[1])]
    assert (mlflow.active_run(), len(mlflow.MlflowClient().search_runs(["0"]))) == (None, 1)


class DropsWeightGradient(nn.Linear):
    def forward(self, x):
        y = F.linear(x, self.weight)
        y.grad_fn.register_hook(lambda gradients, _: (gradients[0], None))
        return y


@pytest.mark.parametrize("kind", [nn.Linear, DropsWeightGradient])
def test_a_gradient_that_never_came_is_no_pass(tmp_path, kind):
    model = nn.Sequential(nn.Linear(8, 8), kind(8, 8, bias=False))
    with attach(model, PlaybackRecorder(tmp_path / "r", results=True)):
        model(torch.randn(4, 8)).square().sum().backward()
    assert (check_recording(tmp_path / "r").status == "pass") == (kind is nn.Linear)


def test_a_layer_whose_gradients_are_all_zeros_is_named(tmp_path):
    model = nn.Sequential(nn.Linear(8, 2), nn.Linear(2, 8))
    nn.init.zeros_(model[1].weight)  # as in LoRA's first step
    with attach(model, PlaybackRecorder(tmp_path / "r", results=True)):
        model(torch.randn(4, 8)).exp().sum().backward()
    assert ("0", "dW") in {
        (f.layer, f.output) for f in check_recording(tmp_path / "r").findings if f.kind == "untested"
    }
