"""The set-ups of real training, in one process."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader

from harness import (
    BATCH,
    NEEDS_TORCH_2_9,
    NET_LAYERS,
    Harness,
    LightningModel,
    Net,
    cross_entropy,
    examples,
    footprint,
    same_bits,
    seeded,
)
from peat_lightning import Fault, PEATCallback, PlaybackRecorder, Recording, Window, assert_kernel, playback
from peat_lightning.support.flags import full_fp32
from peat_lightning.support.messages import PeatWarning
from promises import assert_replays_to, check_promises
from setups import (
    SETUPS,
    Checkpointed,
    Reentrant,
)


@pytest.mark.parametrize("name", SETUPS)
def test_the_promises_hold(either, tmp_path, name):
    setup = SETUPS[name]
    if "module" in setup.options and either.kind == "transformers":
        pytest.skip("a Lightning feature")
    samples, seen = check_promises(
        lambda net, *callbacks: either.fit(*callbacks, net=net, **setup.options),
        lambda: seeded(setup.build),
        tmp_path / "recording",
        struck=setup.struck,
    )
    users = [sample for sample in samples if sample.layer.removeprefix("net.") in setup.users]
    assert_replays_to(users, seen[setup.parameter][0], setup.tolerance)
    assert [sample.call for sample in users] == ([0, 1] if name == "a layer called twice" else [0] * len(users))
    if name == "channels-last":
        assert users[0].args[0].is_contiguous(memory_format=torch.channels_last)
    if name == "frozen weights":
        assert samples[0].grad_output is None


@pytest.mark.parametrize("build", [Checkpointed, Reentrant])
def test_checkpointing_changes_nothing_that_a_fault_does(either, build):
    def faults():
        return PEATCallback(
            [Fault("rv", layers="block", phase=phase, num_pos=2) for phase in ("fwd", "input_grad", "weight_grad")]
        )

    plain, recomputed = faults(), faults()
    assert same_bits(either.fit(recomputed, net=seeded(build)).state, either.fit(plain).state)
    assert (
        recomputed.profile.sort_values(["step", "layer"], kind="stable")
        .reset_index(drop=True)
        .equals(plain.profile.sort_values(["step", "layer"], kind="stable").reset_index(drop=True))
    )


def test_fp16_gradients_are_unscaled_and_an_overflow_is_not_kept(either, tmp_path):
    samples, seen = check_promises(
        lambda net, *callbacks: either.fit(*callbacks, net=net, precision="16-mixed"),
        lambda: seeded(Net),
        tmp_path / "recording",
        struck="block.0",
        scored_step=1,
    )
    assert not seen["head.weight"][0].isfinite().all()
    assert Recording(tmp_path / "recording").steps == [1, 2, 4, 6]
    assert samples[-1].autocast == torch.float16
    assert_replays_to(samples[-1:], seen["head.weight"][1] / 2**10, tolerance=2e-3)


def test_a_model_that_was_compiled_whole_keeps_its_layers_names(tmp_path):
    module = torch.compile(LightningModel(seeded(Net), cross_entropy, 0.05), backend="eager")
    callback = PEATCallback(Fault("rz", layers="net.head", window=Window.steps(2)), layers="*", every=100)
    quiet_trainer(tmp_path, callback).fit(module, DataLoader(examples(), BATCH))
    assert list(callback.profile["layer"].unique()) == NET_LAYERS
    assert list(callback.profile.query("error == 'rz'")["step"]) == [2]
    assert torch._dynamo.eval_frame._stance.stance == "default"


def quiet_trainer(folder, *callbacks, **options):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return L.Trainer(
        default_root_dir=folder,
        callbacks=list(callbacks),
        accelerator="cpu",
        limit_val_batches=0,
        **{"max_epochs": 1} | quiet | options,
    )


def test_a_learning_rate_search_is_neither_struck_nor_recorded(tmp_path):
    def run(*callbacks):
        module, loader = LightningModel(seeded(Net), cross_entropy, 0.05), DataLoader(examples(), BATCH)
        trainer = quiet_trainer(tmp_path, *callbacks)
        losses = Tuner(trainer).lr_find(module, loader, num_training=12, update_attr=False).results["loss"]
        trainer.fit(module, loader)
        return losses

    callback = PEATCallback(Fault("rz", num_pos=3))
    assert run(callback, PlaybackRecorder(tmp_path / "r")) == run()
    assert Recording(tmp_path / "r").steps == list(callback.profile["step"].unique()) == [0, 1, 2, 3]


class Configurable(LightningModel):
    def __init__(self):
        super().__init__(seeded(Net), cross_entropy, 0.05)

    def train_dataloader(self):
        return DataLoader(examples(), BATCH)


CONFIG = """
trainer:
  max_epochs: 2
  accelerator: cpu
  limit_val_batches: 0
  enable_progress_bar: false
  default_root_dir: {folder}
  callbacks:
    - class_path: peat_lightning.PlaybackRecorder
      init_args: {{path: {folder}/recording, layers: [head], max_bytes: 10MiB}}
    - class_path: peat_lightning.PEATCallback
      init_args:
        every: epoch
        faults:
          - class_path: peat_lightning.Fault
            init_args:
              error: rv
              layers: head
              num_pos: 3
              window: {{unit: epochs, start: 1, stop: 2}}
"""


def test_lightning_cli(tmp_path, monkeypatch):
    (tmp_path / "config.yaml").write_text(CONFIG.format(folder=tmp_path))
    monkeypatch.setattr("sys.argv", ["train.py", "fit", "--config", str(tmp_path / "config.yaml")])
    callback = next(c for c in LightningCLI(Configurable).trainer.callbacks if isinstance(c, PEATCallback))
    assert callback.profile.query("error == 'rv'")[["step", "num_pos"]].to_numpy().tolist() == [[4, 3]]
    assert Recording(tmp_path / "recording").layers == ["net.head"]


def test_a_second_fit_continues_the_recording_and_the_profile(either, tmp_path):
    callback, recorder = PEATCallback(layers="head"), PlaybackRecorder(tmp_path / "r", overwrite=True)
    net = either.fit(callback, recorder, epochs=1).net
    either.fit(callback, recorder, net=net, epochs=1)
    assert Recording(tmp_path / "r").steps == list(callback.profile["step"].unique()) == list(range(8))
    assert [sample.epoch for sample in Recording(tmp_path / "r").samples("head")] == [0] * 4 + [1] * 4


def test_the_same_trainer_can_go_on(tmp_path):
    callback, module = PEATCallback(layers="head"), LightningModel(seeded(Net), cross_entropy, 0.05)
    trainer, before = quiet_trainer(tmp_path, callback, PlaybackRecorder(tmp_path / "r")), footprint(module.net)
    for trainer.fit_loop.max_epochs in (1, 2):
        trainer.fit(module, DataLoader(examples(), BATCH))
    assert Recording(tmp_path / "r").steps == list(callback.profile["step"].unique()) == list(range(8))
    assert footprint(module.net) == before


class Int8Linear(nn.Linear):
    def __init__(self):
        super().__init__(48, 3)
        self.weight = nn.Parameter(torch.randint(-9, 9, (3, 48), dtype=torch.int8), requires_grad=False)

    def forward(self, x):
        return F.linear(x, self.weight / 50, self.bias)


def test_a_quantized_layer_is_skipped_by_name(either, tmp_path):
    net = seeded(Net)
    net.head = Int8Linear()
    with pytest.warns(PeatWarning, match="'net.head': its weight is quantized"):
        either.fit(PlaybackRecorder(tmp_path / "r"), net=net)
    assert Recording(tmp_path / "r").layers == NET_LAYERS[:-1]


class GradientPenalty(Net):
    def forward(self, x):
        x = x.clone().requires_grad_()
        output = super().forward(x)
        (gradient,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        return output + gradient.square().mean()


def test_a_double_backward_pass_is_not_harmed(lightning, tmp_path):
    observed = lightning.fit(PlaybackRecorder(tmp_path / "r"), PEATCallback(), net=seeded(GradientPenalty))
    clean = lightning.fit(net=seeded(GradientPenalty)).state
    assert same_bits(observed.state, clean)
    harmless = Fault(lambda tensor, generator: tensor, phase="input_grad")
    torch.testing.assert_close(lightning.fit(PEATCallback(harmless), net=seeded(GradientPenalty)).state, clean)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["lightning", "transformers"])
@pytest.mark.parametrize("precision", [None, "bf16-mixed"])
def test_on_a_gpu(tmp_path, kind, precision, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    extra = {"accelerator": "cuda", "devices": 1} if kind == "lightning" else {"use_cpu": False}
    harness, states = Harness(kind, tmp_path), []

    def fit(net, *callbacks):
        fitted = harness.fit(*callbacks, net=net, precision=precision, extra=extra)
        states.append(torch.cuda.get_rng_state())
        return fitted

    before = torch.backends.cudnn.conv.fp32_precision
    check_promises(fit, lambda: seeded(Net), tmp_path / "r", struck="head", tolerance=1e-3)
    assert all(torch.equal(state, states[0]) for state in states)
    floor = playback(tmp_path / "r", errors="fp64", op="conv2d").query("output == 'O'")
    assert set(floor["device"]) == {"cuda"}
    assert floor["max"].max() < 1e-5  # TF32 would give 1e-3
    assert torch.backends.cudnn.conv.fp32_precision == before
    assert_kernel(F.linear, tmp_path / "r", op="linear", dtype="float32")


@pytest.mark.parametrize("device", ["cuda", "cpu"])
@NEEDS_TORCH_2_9
def test_tf32_is_switched_off_for_golden_results_and_restored(device):
    switch = torch.backends.cuda.matmul if device == "cuda" else torch.backends.mkldnn.matmul
    before, switch.fp32_precision = switch.fp32_precision, "tf32"
    try:
        with full_fp32(torch.device(device)):
            assert switch.fp32_precision == "ieee"
        assert switch.fp32_precision == "tf32"
    finally:
        switch.fp32_precision = before


class Decorated(Net):
    @torch.compile(backend="eager", fullgraph=True)
    def forward(self, x):
        return super().forward(x)


def test_a_compiled_method_is_recorded(either, tmp_path):
    recorded = either.fit(PlaybackRecorder(tmp_path / "r", every=3), net=seeded(Decorated))
    assert same_bits(recorded.state, either.fit(net=seeded(Decorated)).state)
    assert Recording(tmp_path / "r").layers == NET_LAYERS


class Mapped(Net):
    def forward(self, x):
        return torch.vmap(self.head)(self.block(self.features(x)).flatten(1))


def test_a_layer_under_vmap_is_skipped_by_name(lightning, tmp_path):
    with pytest.warns(PeatWarning) as caught:
        lightning.fit(PlaybackRecorder(tmp_path / "r"), PEATCallback(Fault("rv")), net=seeded(Mapped))
    assert any("'net.head' inside torch.vmap" in str(warning.message) for warning in caught)
    assert Recording(tmp_path / "r").layers == NET_LAYERS[:-1]


class TooLargeAtFirst(Net):
    calls = 0

    def forward(self, x):
        self.calls += 1
        if len(x) > 2 and self.calls == 3:
            raise RuntimeError("CUDA out of memory.")
        return super().forward(x)


def test_a_retry_with_a_smaller_batch_keeps_the_trainers_step_numbers(tmp_path):
    fault = PEATCallback(Fault("rv", layers="head", window=Window.steps(1, 2)), every=1)
    callbacks = fault, PlaybackRecorder(tmp_path / "r", every=1)
    extra = {"auto_find_batch_size": True}
    fitted = Harness("transformers", tmp_path).fit(*callbacks, net=seeded(TooLargeAtFirst), steps=4, extra=extra)
    assert fitted.trainer.state.global_step == 4
    assert Recording(tmp_path / "r").steps == sorted(set(fault.profile["step"])) == [0, 1, 2, 3]
    assert list(fault.strikes["step"]) == [1]
    assert all(len(sample.args[0]) < 4 for sample in Recording(tmp_path / "r").samples("head"))
