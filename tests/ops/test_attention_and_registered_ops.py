"""Attention and registered ops, through the callbacks, playback and the verdict."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st
from peat_lightning.recipes import custom_ops
from peat_lightning.recipes.kernels.flash_attention import TiledAttention
from torch import nn

import tiny
from harness import HAS_TRANSFORMERS_5, Spy, examples, same_bits, seeded, top10
from peat_lightning import Fault, PEATCallback, PlaybackRecorder, Recording, Swap, assert_kernel, playback, register_op
from peat_lightning.budgets import blocked_attention
from peat_lightning.budgets.answer import answer
from peat_lightning.ops.registry import OPS
from peat_lightning.ops.running import run
from peat_lightning.support.messages import PeatError, PeatWarning
from zoo.fused import ATTENTION, math_form

pytestmark = pytest.mark.usefixtures("restored_registry")


def attend(*args, **kwargs):
    return F.scaled_dot_product_attention(*args, **kwargs)


class Mixer(nn.Module):
    """Its name says nothing, and it reaches the function through a helper."""

    def __init__(self, dropout=0.0):
        super().__init__()
        self.q, self.k, self.v, self.mask = (nn.Parameter(torch.randn(shape)) for shape in [(2, 6, 4)] * 3 + [(6, 6)])
        self.dropout, self.gradients = dropout, {}
        for name, parameter in self.named_parameters():
            parameter.register_hook(lambda gradient, name=name: self.gradients.update({name: gradient.clone()}))

    def forward(self, x):
        return attend(x * self.q, x * self.k, x * self.v, self.mask, self.dropout)


def mix(harness, *callbacks, dropout=0.0):
    net = seeded(lambda: Spy(Mixer(dropout), (2, 6, 4)))
    harness.fit(*callbacks, net=net, data=examples((2, 6, 4)), steps=1)
    return {"O": net.seen["O"][0], **net.layer.gradients}


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_a_fault_in_attention_changes_only_what_it_reaches(either, dropout):
    clean = mix(either, dropout=dropout)

    def changed(fault):
        faulty = mix(either, PEATCallback(fault), dropout=dropout)
        return {
            name: (clean[name] != faulty[name]).sum().item()
            for name in clean
            if not torch.equal(clean[name], faulty[name])
        }

    assert changed(Fault("rz", op=ATTENTION)) == {"O": 4}  # one query's row, with the same dropout
    assert set(changed(Fault("rz", op=ATTENTION, phase="input_grad", operand="value"))) == {"q", "k", "mask"}
    assert set(changed(Fault("bf16", op=ATTENTION, phase="input_grad"))) == {"q", "k", "v", "mask"}


def test_the_logged_error_of_attention_is_the_injected_one(either):
    callback = PEATCallback(Fault("rv", op=ATTENTION, operand="key", num_pos=3))
    error = mix(either, callback)["O"] - mix(either)["O"]
    assert callback.profile.query("error == 'rv'")["top10"].item() == pytest.approx(top10(error), rel=1e-4)


def test_attention_is_never_chosen_by_default_and_can_be_swapped(either, tmp_path):
    with pytest.raises(PeatError, match="no layer of the chosen ops"):
        mix(either, PEATCallback())
    with pytest.raises(PeatError, match="has no such phase"):
        mix(either, PEATCallback(Fault("rz", op=ATTENTION, phase="weight_grad")))
    callback = PEATCallback(Swap(TiledAttention(2), op=ATTENTION))
    swapped, clean = mix(either, callback), mix(either)
    torch.testing.assert_close(swapped, clean)
    assert not same_bits(swapped, clean)
    assert callback.verdicts[f"swap-{ATTENTION}"][0].status == "pass"


class Encoder(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.model = transformers.AutoModelForTokenClassification.from_config(
            tiny.CONFIGS[kind](), attn_implementation="sdpa"
        )

    def forward(self, x):
        mask = torch.arange(7) < torch.tensor([[7], [5], [7], [3]])
        return F.pad(self.model((x.abs() * 7).long(), attention_mask=mask).logits.mean(1), (0, 1))


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "layer"), [("t5", "layer.0.SelfAttention"), ("llama", "self_attn")])
def test_hugging_faces_attention_on_padded_batches(either, tmp_path, kind, layer):
    if kind == "t5" and not HAS_TRANSFORMERS_5:
        pytest.skip("needs transformers 5")

    def fit(*callbacks):
        return either.fit(*callbacks, net=seeded(lambda: Encoder(kind)), data=examples((7,)), steps=2).state

    assert same_bits(fit(PlaybackRecorder(tmp_path / "r", op="all"), PEATCallback(op="all")), fit())
    names = {sample.layer for sample in Recording(tmp_path / "r").samples(op=ATTENTION)}
    assert [name.endswith(layer) for name in names] == [True, True]
    profile = playback(tmp_path / "r", op=ATTENTION, errors=["fp64", "fp16", "fp8_e4m3", "rz"])
    assert set(profile["output"]) == {"O", "dQ", "dK", "dV"} | ({"dMask"} if kind == "t5" else set())
    assert profile["top10"].notna().all()
    for dtype in ("float32", "float16", "bfloat16"):
        for kernel in (math_form, TiledAttention(4)):
            assert_kernel(kernel, tmp_path / "r", op=ATTENTION, dtype=dtype, vary=either.kind == "lightning")


def test_multihead_attention_is_skipped_by_name(lightning, tmp_path):
    class Both(Mixer):
        def __init__(self):
            super().__init__()
            self.stock = nn.MultiheadAttention(4, 1)

        def forward(self, x):
            return attend(x, x, x) + self.stock(x[0], x[0], x[0])[0]

    with pytest.warns(PeatWarning, match="skipping 'net.layer.stock': nn.MultiheadAttention"):
        lightning.fit(
            PlaybackRecorder(tmp_path / "r", op=ATTENTION),
            net=Spy(Both(), (2, 6, 4)),
            data=examples((2, 6, 4)),
            steps=1,
        )
    assert Recording(tmp_path / "r").layers == ["net.layer"]


@given(
    st.sampled_from([None, "causal", "bool", (1, 1, 5, 7), (2, 1, 1, 7), (5, 7), (2, 4, 5, 7)]),
    st.sampled_from([1, 2, 4]),
    st.sampled_from([None, 0.3]),
    st.sampled_from([1, 150, 10**6]),
)
def test_the_blocked_reference_agrees_with_torch(mask, key_heads, scale, block):
    generator = torch.Generator().manual_seed(0)

    def draw(*shape):
        return torch.randn(shape, dtype=torch.float64, generator=generator).requires_grad_()

    given_mask = draw(5, 7) > 0.5 if mask == "bool" else draw(*mask) if isinstance(mask, tuple) else None
    tensors = draw(2, 4, 5, 3), draw(2, key_heads, 7, 3), draw(2, key_heads, 7, 6), given_mask
    call = OPS[ATTENTION].bind(*tensors, is_causal=mask == "causal", scale=scale, enable_gqa=key_heads < 4)
    call = call.but(grad_outputs={"O": draw(2, 4, 5, 6)})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocked_attention, "_LEAST_ROWS", 1)
        patch.setattr(blocked_attention, "tile_size", lambda device: 2 * block)
        blocked = answer(call.map(torch.Tensor.detach))
    torch.testing.assert_close(blocked, run(call))


class Gated(nn.Linear):
    def __init__(self):
        super().__init__(6, 5, bias=False)
        self.slope = 0.2

    def forward(self, x):
        return F.leaky_relu(super().forward(x), self.slope)


def gated(x, weight, slope):
    return F.leaky_relu(x @ weight.T, slope)


def spy_on_gated(harness, *callbacks):
    net = seeded(lambda: Spy(Gated(), (6,)))
    harness.fit(*callbacks, net=net, data=examples((6,)), steps=1)
    return {name: tensors[0] for name, tensors in net.seen.items()}


def test_a_registered_op_is_struck_recorded_and_judged(either, tmp_path):
    assert register_op(Gated, gated) == "gated"
    clean = spy_on_gated(either, PlaybackRecorder(tmp_path / "new", op="gated"), PlaybackRecorder(tmp_path / "old"))
    assert [sample.op for name in ("new", "old") for sample in Recording(tmp_path / name).samples()] == [
        "gated",
        "linear",
    ]
    for phase, output in (("fwd", "O"), ("input_grad", "dA"), ("weight_grad", "dW")):
        callback = PEATCallback(Fault("rz", op="gated", phase=phase, num_pos=3))
        faulty = spy_on_gated(either, callback)
        assert [name for name in clean if not torch.equal(clean[name], faulty[name])] == [output]
        assert callback.profile.query("error == 'rz'")["top10"].item() == pytest.approx(
            top10(faulty[output] - clean[output]), rel=1e-4
        )
    assert set(playback(tmp_path / "new")["output"]) == {"O", "dx", "dW"}
    assert "the budget was estimated" in str(assert_kernel(gated, tmp_path / "new", op="gated"))


@pytest.mark.parametrize(
    ("reference", "message"),
    [(lambda x, weight: x @ weight.T, "does not compute the reference"), (lambda x, gain: x, "'gain'.*attributes=")],
)
def test_a_wrong_registration_is_refused_before_the_first_step(lightning, reference, message):
    register_op(Gated, reference, name="mine")
    with pytest.raises(PeatError, match=message):
        spy_on_gated(lightning, PEATCallback(op="mine"))
    with pytest.raises(PeatError, match="no built-in op"):
        register_op(Gated, reference, name="linear")


@pytest.mark.slow
def test_the_worked_example_and_the_import_flag(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["custom_ops", "--out", str(tmp_path)])
    custom_ops.main()
    titles = [line.split()[0] for line in capsys.readouterr().out.splitlines() if line.startswith(("PASS", "FAIL"))]
    assert titles == ["PASS", "FAIL", "PASS", "FAIL"]
    module = custom_ops.__name__
    command = [
        sys.executable,
        "-m",
        "peat_lightning",
        "check",
        tmp_path / "recording",
        "--op",
        "swiglu",
        "--steps",
        "0",
    ]
    without = subprocess.run([*command, "torch:mul"], capture_output=True, text=True)
    assert (without.returncode, "--import" in without.stderr) == (2, True)
    assert subprocess.run([*command, f"{module}:fused_swiglu", "--import", module], capture_output=True).returncode == 0


def test_a_registered_op_under_autocast_with_float_settings(lightning, tmp_path):
    class Clamped(nn.Linear):
        bounds = (-0.5, 1.5)

        def forward(self, x):
            return super().forward(x).clamp(*self.bounds)

    def clamped(x, w, bias, bounds):
        return F.linear(x, w, bias).clamp(*bounds)

    def fit(*callbacks):
        net = seeded(lambda: Spy(nn.Sequential(nn.Linear(6, 6), Clamped(6, 5)), (6,)))
        return lightning.fit(*callbacks, net=net, data=examples((6,)), steps=1, precision="bf16-mixed").state

    register_op(Clamped, clamped, attributes={"w": "weight"})
    clean = fit(PlaybackRecorder(tmp_path / "r", op="clamped"))
    assert next(Recording(tmp_path / "r").samples()).args[3] == (-0.5, 1.5)
    assert same_bits(fit(PEATCallback(Swap(clamped, op="clamped"), golden=tmp_path / "r")), clean)


def test_rows_that_a_large_mask_hides_whole_raise_no_alarm(lightning, tmp_path):
    net = seeded(lambda: Spy(Mixer(), (2, 6, 4)))
    net.layer.q.data *= 10
    net.layer.mask.data[4:] = -1e9
    lightning.fit(PlaybackRecorder(tmp_path / "r", op=ATTENTION), net=net, data=examples((2, 6, 4)), steps=1)
    assert_kernel(math_form, tmp_path / "r", op=ATTENTION)
