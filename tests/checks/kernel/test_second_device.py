"""What only a device beside the CPU shows. The `device` fixture fails any test that trips a device-side assert."""

from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import standin
from harness import Harness, Net, seeded
from llamas import BATCH, blamed, llama
from peat_lightning import (
    Fault,
    PEATCallback,
    PlaybackRecorder,
    assert_kernel,
    assert_model,
    attach,
    check_kernel,
    check_model,
    check_recording,
    playback,
    register_op,
)
from peat_lightning.verdict.crashes import DeviceError
from tiled import drawn
from zoo import model_changes
from zoo.parts import as_if_dense

pytestmark = pytest.mark.accelerator


@pytest.fixture
def on(device):
    return lambda *shapes: [tensor.detach().to(device).requires_grad_() for tensor in drawn(*shapes)]


@pytest.fixture
def stand_in(device):
    if device != standin.NAME:
        pytest.skip("a real device cannot be revived, or lose its FP64")


def test_the_stand_in_is_as_strict_as_a_gpu(on, stand_in):
    (x,) = on((4, 4))
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(4)
    before = torch.get_rng_state()
    assert not torch.equal(torch.rand_like(x), torch.rand_like(x))
    assert torch.equal(before, torch.get_rng_state())
    for action in (lambda: x[:, [9]], lambda: x + 1):
        with pytest.raises(RuntimeError, match="device-side assert"):
            action()
    assert standin.revive()


@pytest.mark.parametrize("how", ["closure", "by name"])
def test_a_reference_that_is_tied_to_its_device_loses_no_variation(on, device, how):
    def varied(place):
        table = torch.linspace(1, 2, 16, device=place)

        def reference(x):
            return x * (table if how == "closure" else torch.linspace(1, 2, 16, device=place))

        check = partial(check_kernel, reference=reference, args=[drawn((8, 16))[0].to(place)])
        assert check(lambda x: reference(as_if_dense(x))).status == "fail"
        return check(reference).coverage

    here, there = varied("cpu"), varied(device)
    assert (there.variations, there.untried_variations) == (here.variations, here.untried_variations)
    assert len(there.variations) > 20


def positions(x, table):
    return x + F.embedding(torch.arange(x.shape[0], device=x.device), table)


OUT_OF_RANGE = {
    "BCE": (F.binary_cross_entropy, lambda x, y: (x.detach().sigmoid().requires_grad_(), y.detach().sigmoid())),
    "BCE at 1": (lambda x, y: F.binary_cross_entropy(x.sigmoid(), y), lambda x, y: (x, (y > 0).float())),
    "a position table": (positions, lambda x, y: (x, torch.cat([y, y[:4]]))),
    "fixed columns": (lambda x: x[:, [0, 2, 5]], lambda x, y: (x,)),
    "uint8 codes": (lambda x, codes: x[codes.long()], lambda x, y: (x, (y > 0).to(torch.uint8) * 7)),
    "labels": (F.cross_entropy, lambda x, y: (x, y.argmax(1))),
    "gather": (lambda x, index: x.gather(1, index), lambda x, y: (x, y.argsort(1)[:, :3])),
}


@pytest.mark.parametrize("name", OUT_OF_RANGE)
def test_no_variation_trips_a_device_side_assert(on, name):
    function, arguments = OUT_OF_RANGE[name]
    verdict = assert_kernel(function, reference=function, args=arguments(*on((8, 16), (8, 16))))
    assert len(verdict.coverage.variations) > 15


def test_no_draw_trips_a_device_side_assert(on):
    x, y = on((8, 16), (8, 16))
    labels = y.argsort(1).where(torch.arange(16).to(y) < 3, -1)
    assert_kernel(F.multilabel_margin_loss, reference=F.multilabel_margin_loss, args=(x, labels), vary=False)


def test_the_kernels_own_assert_ends_the_check_and_names_the_variation(on, stand_in):
    with pytest.raises(DeviceError, match=r"with (axis|an input) .*, the device failed"):
        check_kernel(lambda x: x + 0 * x[:, [15]], reference=lambda x: x + 0, args=on((2, 16)), vary=["size"])
    assert standin.revive()


def last_states(x, lengths):
    packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True)
    return packed.data.tanh()


def plain_norm(norm, x):
    return F.layer_norm(x, (8,)) * norm.weight + norm.bias


class Packing(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(8)

    def forward(self, x, lengths):
        return last_states(self.norm(x), lengths)


def test_a_tensor_that_is_on_the_cpu_on_purpose_stays_there(on, device, tmp_path, restored_registry):
    args = *on((3, 5, 8)), torch.tensor([5, 3, 2])
    assert_kernel(last_states, reference=last_states, args=args)
    model = Packing().to(device)
    assert_model(model, lambda copy: setattr(copy.norm, "forward", partial(plain_norm, copy.norm)), args=args)
    with attach(model, PlaybackRecorder(tmp_path / "r", op=register_op(last_states), results=True), log_dir=tmp_path):
        model(*args).sum().backward()
    assert check_recording(tmp_path / "r")


class LayerDrop(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)) for _ in range(6))

    def forward(self, x):
        for layer in self.layers:
            x = x if self.training and torch.rand(()) < 0.5 else layer(x)
        return x


def test_a_draw_on_the_cpus_generator_is_seen(on, device):
    def change(model):
        for layer in model.layers:
            layer[1].forward = partial(plain_norm, layer[1])

    model = LayerDrop().to(device)
    before = torch.get_rng_state(), torch.get_device_module(device).get_rng_state()
    assert "dropout was turned off in 1 modules" in str(assert_model(model, change, args=on((4, 8))))
    assert all(map(torch.equal, before, (torch.get_rng_state(), torch.get_device_module(device).get_rng_state())))


class CudnnLike(nn.Conv1d):
    def forward(self, x):
        output = super().forward(x)
        return output + (output.half().float() - output).detach() * torch.backends.cudnn.allow_tf32


def test_cudnns_default_tf32_is_not_blamed_on_a_change(on, device):
    def change(model):
        model[0].__class__ = type("Rewritten", (CudnnLike,), {"forward": lambda s, x: CudnnLike.forward(s, x) * 1.0})

    assert torch.backends.cudnn.allow_tf32
    model = seeded(lambda: nn.Sequential(nn.Conv1d(4, 4, 3), nn.Tanh())).to(device)
    assert "cudnn.allow_tf32 was off in both" in str(assert_model(model, change, args=on((2, 4, 16))))


def test_a_reference_may_set_cudnns_flags(on):
    def reference(x, weight):
        with torch.backends.cudnn.flags(enabled=False):
            return F.conv1d(x, weight)

    assert_kernel(reference, reference=reference, args=on((2, 4, 16), (4, 4, 3)), vary=False)


class Freed(torch.Tensor):
    """As an output of a CUDA graph, it cannot be read once the graph has run again."""

    runs = 0

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if (
            any(getattr(arg, "run", cls.runs) != cls.runs for arg in args if isinstance(arg, cls))
            and function is torch.equal
        ):
            raise RuntimeError("accessing tensor output of CUDAGraphs that has been overwritten by a subsequent run")
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs or {})
        return cls.of(result) if function is torch.Tensor.detach else result

    @classmethod
    def of(cls, tensor):
        (marked := tensor.as_subclass(cls)).run = cls.runs
        return marked


def test_an_earlier_calls_outputs_need_not_be_readable(on):
    def graphed(x):
        Freed.runs += 1
        return Freed.of(x.exp())

    assert_kernel(graphed, reference=torch.exp, args=on((8, 16)), vary="sequence")


@pytest.mark.parametrize("has_fp64", [True, False], ids=["FP64", "no FP64"])
def test_checks_and_callbacks_with_and_without_fp64(on, device, has_fp64, stand_in, tmp_path):
    with nullcontext() if has_fp64 else standin.without_fp64():
        for truth in ({"op": "linear"}, {"reference": F.linear}):
            check = partial(check_kernel, args=on((8, 16), (4, 16), (4,)), **truth)
            assert (verdict := check(F.linear)), verdict
            assert not any("could not be built" in reason for reason in verdict.coverage.untried_variations.values())
            assert check(lambda *args: F.linear(*args).half().float(), vary=False).status == "imprecise"
            wrong = check(lambda x, *rest: F.linear(as_if_dense(x), *rest), vary="layout")
            assert (wrong.status, "could not be looked into" in str(wrong)) == ("fail", False)
            assert wrong.write_reproducer(tmp_path, kernel="kernels:linear").exists()
        model, (module, bug) = llama().to(device), model_changes.planted(next(iter(model_changes.BUGS)), llama())
        assert_model(model, model_changes.everything, kwargs=BATCH)
        assert blamed(check_model(model, bug, kwargs=BATCH)) == {module}
        loop = Harness("loop", tmp_path)
        loop.fit(PlaybackRecorder(tmp_path / "r", results=True), net=seeded(Net))
        loop.fit(struck := PEATCallback([Fault("rv"), Fault("fp16")], golden=tmp_path / "r"), net=seeded(Net))
        assert {"rv", "fp16", "fp64", "drift"} == set(struck.profile["error"])
        assert set(playback(tmp_path / "r")["device"]) == {check_recording(tmp_path / "r").coverage.device} == {device}
        assert check_recording(tmp_path / "r")
