"""DeepSpeed, FSDP2 and tensor parallelism on two gloo ranks. `test_distributed.py` runs this file.

On a CPU, Accelerate and Lightning refuse these. Each refusal is lifted here, and the rest of their code is real.
"""

import json
import math
import os
import sys
import warnings
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.utils.data import DataLoader

import tiny
from harness import BATCH, Harness, Net, cross_entropy, examples, same_bits, seeded
from peat_lightning import Fault, Guard, PEATCallback, PlaybackRecorder, Recording, Window, attach, check_recording
from peat_lightning.support.messages import PeatError, PeatWarning
from promises import assert_replays_to, check_promises, whole

RANK, DEVICE = int(os.environ["RANK"]), os.environ.get("PEAT_TEST_DEVICE", "cpu")
BOTH = {"ranks": [0, 1]}


def fitted(net, **more):
    """The weights as a whole, as each rank reads them."""
    parameters = [parameter for parameter in net.parameters() if hasattr(parameter, "ds_id")]
    with sys.modules["deepspeed"].zero.GatheredParameters(parameters) if parameters else torch.no_grad():
        state = {name: whole(tensor).clone() for name, tensor in net.state_dict().items()}
    dist.barrier()
    return SimpleNamespace(state=state, **more)


def holds_all_promises(fit, build, folder, *, struck="block.0", tolerance=1e-4):
    """Those of `docs/trainers.md`, and those of the guard."""
    options = {"struck": struck, "rank": RANK, "tolerance": tolerance, "gradients": False}
    samples, _ = check_promises(fit, build, folder / "recording", **options, **BOTH)
    assert len({sample.layer for sample in samples}) > 2
    assert all(sample.grad_output is not None for sample in samples)

    guard = Guard(folder / "calm", audit_every=2)
    assert same_bits(fit(build(), guard).state, fit(build()).state)
    assert guard.incidents.empty
    assert guard.counts.steps > 1

    def always_nan(tensor, generator):
        return tensor * math.nan

    for phase in ("fwd", "weight_grad"):
        guard = Guard(folder / phase)
        fault = Fault(always_nan, layers=struck, phase=phase, ranks=1, window=Window.steps(1, 2))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "the loss is nan")
            state = fit(build(), guard, PEATCallback(fault, every=100, **BOTH)).state
        assert all(tensor.isfinite().all() for tensor in state.values())
        (incident,) = guard.incidents.itertuples()
        assert (incident.step, incident.action in ("skipped", "repaired")) == (1, True), incident
        assert incident.layer.endswith(struck), incident
        assert incident.rank == 1, incident
    print(f"rank {RANK}: {folder.name} holds", flush=True)


def zero(stage, **more):
    optimization = {"stage": stage, "stage3_param_persistence_threshold": 0, "stage3_max_reuse_distance": 0}
    sizes = {"train_micro_batch_size_per_gpu": BATCH, "steps_per_print": 10**9, "gradient_clipping": 1.0}
    small = {"reduce_bucket_size": 2**12, "allgather_bucket_size": 2**12, "stage3_prefetch_bucket_size": 0}
    return {"zero_optimization": optimization | small, "zero_allow_untested_optimizer": True} | sizes | more


def in_engine(config, folder, net, *callbacks, spoil=None, steps=4):
    import deepspeed

    torch.manual_seed(2)
    engine = deepspeed.initialize(model=net, optimizer=torch.optim.Adam(net.parameters(), 0.01), config=config)[0]
    for buffer in filter(torch.is_floating_point, net.buffers()):  # a CPU's batch norm takes one dtype
        buffer.data = buffer.to(next(net.parameters()).dtype)
    dtype, count = next(net.parameters()).dtype, engine.gradient_accumulation_steps()
    batches, states = DataLoader(examples(size=BATCH * steps * count, seed=RANK), BATCH), []

    def micro_batch(x, labels):
        engine.backward(loss := cross_entropy(engine(x), labels))
        return loss

    with attach(engine, list(callbacks), log_dir=folder / "logs") as run:
        for index, batch in enumerate(batches):
            x = batch["x"] * (math.nan if (index // count, RANK) == (spoil, 1) else 1)
            run.call(micro_batch, x.to(engine.device, dtype), batch["labels"].to(engine.device))
            engine.step()
            states += [fitted(net).state] if spoil and (index + 1) % count == 0 else []
    return fitted(net, states=states, engine=engine)


def deepspeed_in_loops(folder):
    import deepspeed

    deepspeed.init_distributed("gloo" if DEVICE == "cpu" else None)
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # only some CPUs are fast at it
    build = partial(seeded, Net)
    for stage in (1, 2, 3):
        holds_all_promises(partial(in_engine, zero(stage), folder), build, folder / f"ZeRO {stage}")

    # What is recorded is training's own gradient, and a loss scale is divided out.
    for name, config in {"plain": zero(3), "scaled": zero(2, fp16={"enabled": True, "loss_scale": 64})}.items():
        net, seen = build(), []
        net.head.weight.register_hook(lambda gradient, seen=seen: seen.append(gradient.clone()))
        in_engine(config, folder, net, PlaybackRecorder(folder / name, every=4, layers="head", **BOTH))
        (sample,) = (sample for sample in Recording(folder / name).samples() if sample.rank == RANK)
        assert_replays_to([sample], seen[0] / (64 if name == "scaled" else 1), tolerance=1e-3)

    # In bf16, ZeRO 1 and 2 would make the update. The next step must not inherit the NaN.
    for stage in (0, 1, 2, 3):
        config, guard = zero(stage, bf16={"enabled": True}, gradient_accumulation_steps=2), Guard(folder / f"in{stage}")
        before, skipped, after, _ = in_engine(config, folder, build(), guard, spoil=1).states
        assert same_bits(*({k: v for k, v in state.items() if "bn." not in k} for state in (before, skipped)))
        assert all(tensor.isfinite().all() for tensor in after.values())
        assert not same_bits(skipped, after)
        assert guard.incidents[["step", "cause", "action", "rank"]].to_numpy().tolist() == [[1, "input", "skipped", 1]]

    # The loss scaler's overflows are its own business, and such a step is not recorded.
    config = zero(2, fp16={"enabled": True, "initial_scale_power": 19})
    guard, recorder = Guard(folder / "fp16"), PlaybackRecorder(folder / "overflow", every=100)
    guarded = in_engine(config, folder, build(), guard, recorder, steps=10)
    assert same_bits(guarded.state, in_engine(config, folder, build(), steps=10).state)
    assert guard.incidents.empty
    assert 2 <= Recording(folder / "overflow").steps[0] <= guarded.engine.skipped_steps

    try:
        with attach(guarded.engine.module, [PEATCallback()]):
            raise AssertionError("a model without its engine was accepted")
    except PeatError as error:
        assert "pass the engine" in str(error)  # noqa: PT017

    def partitioned_at_birth():
        with deepspeed.zero.Init(config_dict_or_path=zero(3)):
            return build()

    holds_all_promises(partial(in_engine, zero(3), folder), partitioned_at_birth, folder / "zero.Init")
    assert F.linear is not torch._C._nn.linear


def accelerate_on_a_cpu():
    from accelerate import DistributedType, PartialState

    on_gloo = patch.object(PartialState, "_prepare_backend", return_value=("gloo", DistributedType.MULTI_CPU))
    return on_gloo if DEVICE == "cpu" else torch.enable_grad()


def in_hugging_face(folder, extra, net, *callbacks):
    with accelerate_on_a_cpu():
        Harness("transformers", folder).fit(*callbacks, net=net, extra=extra() | {"use_cpu": False})
    return fitted(net)


def deepspeed_in_hugging_face(folder):
    for stage in (1, 2, 3):
        fit = partial(in_hugging_face, folder, lambda stage=stage: {"deepspeed": zero(stage)})
        holds_all_promises(fit, partial(seeded, Net), folder / f"ZeRO {stage}")


def the_llama_recipe(folder):
    from peat_lightning.recipes import llama, ner

    auto = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_clipping"), "auto")
    dist.init_process_group("gloo" if DEVICE == "cpu" else None)
    if RANK == 0:
        tiny.write_model(folder / "model", "llama"), tiny.write_conll(folder / "data.txt")
        (folder / "zero.json").write_text(json.dumps(zero(3) | auto))
    dist.barrier()
    flags = ["--model", folder / "model", "--data", folder / "data.txt", "--deepspeed", folder / "zero.json"]
    flags += ["--batch-size", 2, "--lr", 0.02, "--epochs", 3, "--observe-every", 10]
    struck = ["--fault", "rv", "--window", "steps:10:11", "--golden", folder / "clean"]
    with accelerate_on_a_cpu(), patch.object(ner, "has_gpu", return_value=True):
        for name, more in (("clean", []), ("struck", struck)):
            llama.main(list(map(str, [*flags, *more, "--out", folder / name])))
            dist.barrier()


def fsdp2_in_hugging_face(folder):
    from accelerate import DistributedType
    from accelerate.state import AcceleratorState

    def as_fsdp(state, *args, fsdp_plugin=None, **kwargs):
        create(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    create, config = (
        AcceleratorState.__init__,
        {"version": 2, "auto_wrap_policy": "SIZE_BASED_WRAP", "min_num_params": 100},
    )

    def build():
        net = seeded(Net)
        net.block[1].inplace = False  # FSDP2 itself cannot bear that on a view
        return net

    dist.init_process_group("gloo" if DEVICE == "cpu" else None)
    with patch.object(AcceleratorState, "__init__", as_fsdp if DEVICE == "cpu" else create):
        fit = partial(in_hugging_face, folder, lambda: {"fsdp": True, "fsdp_config": dict(config)})
        fit(net := build())
        assert hasattr(net.head.weight, "full_tensor")
        holds_all_promises(fit, build, folder / "FSDP2")

    # FSDP2 gives a module another class.
    net = nn.Sequential(type("RMSNorm", (Norm,), {})(8)).to(DEVICE)
    fully_shard(net[0], mesh=init_device_mesh(DEVICE, (2,)))
    with attach(net, callback := PEATCallback(**BOTH), log_dir=folder / "norm"):
        net(torch.randn(2, 8, device=DEVICE)).sum().backward()
    assert set(callback.profile["op"]) == {"rms_norm"}


def deepspeed_in_lightning(folder):
    from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy

    class OnACPU(DeepSpeedStrategy):
        setup_environment = DDPStrategy.setup_environment

        def init_deepspeed(self):
            import deepspeed

            start = deepspeed.initialize  # it would be given the index of a GPU
            with patch.object(deepspeed, "initialize", lambda args, **others: start(**others)):
                super().init_deepspeed()

    def fit(stage, net, *callbacks):
        strategy = (OnACPU if DEVICE == "cpu" else DeepSpeedStrategy)(config=zero(stage))
        extra = {"strategy": strategy, "devices": 2, "accelerator": DEVICE}
        with patch("lightning.pytorch.strategies.deepspeed._validate_device_index_selection"):
            trainer = Harness("lightning", folder).fit(*callbacks, net=net, extra=extra, accumulate=2).trainer
        assert trainer.model.zero_optimization_stage() == stage
        return fitted(net)

    for stage in (1, 2, 3):
        holds_all_promises(partial(fit, stage), partial(seeded, Net), folder / f"ZeRO {stage}")


class Norm(nn.Module):
    """As Hugging Face writes it out."""

    def __init__(self, width):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.rand(width) + 0.5), 1e-6

    def forward(self, x):
        return self.weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps))


def tensor_parallel(folder):
    dist.init_process_group("gloo" if DEVICE == "cpu" else None)
    mesh = init_device_mesh(DEVICE, (2,))

    def build():
        layers = {"stem": nn.Linear(16, 8), "rmsnorm": type("RMSNorm", (Norm,), {})(8), "up": nn.Linear(8, 12)}
        layers |= {"relu": nn.ReLU(), "down": nn.Linear(12, 8), "norm": nn.LayerNorm(8), "head": nn.Linear(8, 4)}
        net = nn.Sequential()
        for name, layer in layers.items():
            net.add_module(name, layer)
        plan = {
            "stem": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
            "rmsnorm": SequenceParallel(),
            "up": ColwiseParallel(input_layouts=Shard(1)),
            "down": RowwiseParallel(output_layouts=Shard(1)),
            "norm": SequenceParallel(),
            "head": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
        }
        return parallelize_module(net.to(DEVICE), mesh, plan)

    def fit(net, *callbacks):
        def micro_batch(x, labels):
            cross_entropy(net(x.to(DEVICE).flatten(2)).mean(1), labels.to(DEVICE)).backward()

        optimizer = torch.optim.SGD(net.parameters(), lr=0.05)
        with attach(net, list(callbacks), optimizer=optimizer, log_dir=folder / "logs") as run:
            for batch in DataLoader(examples(), BATCH):
                optimizer.zero_grad()
                run.call(micro_batch, batch["x"], batch["labels"])
                optimizer.step()
        return fitted(net)

    build = partial(seeded, build)
    holds_all_promises(fit, build, folder / "tensor parallelism", struck="up")

    def with_a_split_vocabulary(*callbacks):
        net = seeded(lambda: nn.Sequential(nn.Embedding(10, 4))).to(DEVICE)
        parallelize_module(net, mesh, {"0": RowwiseParallel(input_layouts=Replicate())})
        optimizer = torch.optim.SGD(net.parameters(), lr=0.05)
        with attach(net, list(callbacks), optimizer=optimizer, log_dir=folder / "logs") as run:
            run.call(lambda tokens: net(tokens).square().sum().backward(), torch.arange(10, device=DEVICE))
            optimizer.step()
        return fitted(net).state

    assert same_bits(with_a_split_vocabulary(Guard(folder / "vocabulary")), with_a_split_vocabulary())

    # Each rank's samples are its own kernels, and rank 0 needs no word from the other.
    net, seen = build(), {}
    for name in ("up", "down"):
        hook = partial(lambda name, gradient: seen.setdefault(name, gradient.to_local().clone()) is None or None, name)
        net.get_submodule(name).weight.register_hook(hook)
    recorder = PlaybackRecorder(folder / "one", every=4, results=True)
    assert same_bits(fit(net, *[recorder][RANK:]).state, fit(build()).state)
    if RANK == 0:
        assert len(Recording(folder / "one").layers) == 6
        assert check_recording(folder / "one", op=["linear", "layer_norm"]).status == "pass"
        # The gradients of a norm that is written out never pass through a node of ours.
        assert check_recording(folder / "one", layers="rmsnorm").status == "inconclusive"
        for name, gradient in seen.items():
            assert_replays_to(list(Recording(folder / "one").samples(layers=name)), gradient)
    for phase in ("fwd", "input_grad", "weight_grad"):
        unchanged = PEATCallback(Fault(lambda tensor, _: tensor, layers=["*norm", "up", "down"], phase=phase), **BOTH)
        assert same_bits(fit(build(), unchanged).state, fit(build()).state)
        for layer in ("rmsnorm", "down"):
            struck = PEATCallback(Fault("rz", layers=layer, phase=phase, num_pos=4), **BOTH)
            assert not same_bits(fit(build(), struck).state, fit(build()).state)


if __name__ == "__main__":
    warnings.simplefilter("error", PeatWarning)
    torch.set_num_threads(1)
    if DEVICE == "cuda":
        torch.cuda.set_device(RANK)
        torch.use_deterministic_algorithms(True, warn_only=True)
    globals()[sys.argv[1]](Path(sys.argv[2]))
