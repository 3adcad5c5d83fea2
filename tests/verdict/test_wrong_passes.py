"""What a verdict may claim. Each of these once passed, or would under a laxer rule."""

import json
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from command import peat
from harness import Harness, Net, scalars, seeded
from llamas import BATCH, llama
from peat_lightning import (
    PEATCallback,
    PlaybackRecorder,
    assert_kernel,
    assert_model,
    attach,
    check_kernel,
    check_model,
    check_recording,
)
from peat_lightning.support.messages import PeatWarning
from tiled import drawn
from zoo import model_changes
from zoo.parts import on_gradient


def doubled(x):
    return 2 * x


def of_doubling(kernel, **options):
    return check_kernel(kernel, reference=doubled, args=drawn((8, 16)), **options)


def kinds(verdict):
    return {finding.kind for finding in verdict.findings if finding.severity != "note"}


@pytest.mark.parametrize("value", [math.inf, math.nan])
@pytest.mark.parametrize("module", ["model.layers.1.mlp.up_proj", "model.layers.0.input_layernorm"])
def test_a_model_that_is_not_finite_is_inconclusive_and_says_where(module, value):
    model = llama()
    model.get_submodule(module).weight.data.view(-1)[0] = value
    verdict = check_model(model, model_changes.sdpa, kwargs=BATCH)
    assert (verdict.status, verdict.findings[0].layer) == ("inconclusive", module), verdict
    assert "first gives NaN or infinity" in str(verdict)
    assert "'weight' is not finite" in str(verdict)


def test_a_model_whose_gradient_alone_is_not_finite_is_inconclusive():
    class Root(nn.Module):
        def forward(self, x):
            return (x - x.detach()).sqrt()

    model = nn.Sequential(nn.Linear(4, 4), Root(), nn.Linear(4, 4))
    verdict = check_model(model, lambda copy: copy.double().float(), args=drawn((3, 4)))
    assert (verdict.status, verdict.findings[0].layer, verdict.findings[0].phase) == ("inconclusive", "1", "input_grad")


@pytest.mark.parametrize(
    "change",
    [lambda copy: None, lambda copy: copy, lambda copy: setattr(copy.config, "use_fused_kernels", True)],
    ids=["nothing", "the copy", "a flag that nothing reads"],
)
def test_a_change_that_changes_nothing_is_inconclusive(change):
    verdict = check_model(llama(), change, kwargs=BATCH)
    assert (verdict.status, kinds(verdict)) == ("inconclusive", {"unchanged"})
    with pytest.raises(AssertionError, match="runs the same ops as the original"):
        assert_model(llama(), change, kwargs=BATCH)


@pytest.mark.parametrize(
    "accident",
    [
        lambda x: [1, 2][x.shape[1]],
        lambda x: {}[x.shape[1]],
        lambda x: x.view(-1, 2, 8),
        lambda x: 1 / 0,
        lambda x: x.blocks,
    ],
    ids=["IndexError", "KeyError", "a shape in torch", "ZeroDivisionError", "AttributeError"],
)
def test_an_accident_at_an_odd_width_fails(accident):
    def kernel(x):
        return accident(x) if x.shape[1] == 15 else 2 * x

    verdict = of_doubling(kernel, vary="size")
    assert (verdict.status, kinds(verdict), verdict.waivers) == ("fail", {"crash"}, ("refusal",))
    assert f"{__file__}:" in str(verdict)
    assert "refused" in str(of_doubling(kernel, vary="size", allow="refusal")).splitlines()[0]


def by_assert(x):
    assert x.shape[1] % 2 == 0


def by_raise(x):
    if x.shape[1] % 2:
        raise IndexError("even widths only")


@pytest.mark.parametrize("refuse", [by_assert, by_raise, lambda x: torch._check(x.shape[1] % 2 == 0)])
def test_a_deliberate_refusal_is_counted_on_the_first_line(refuse):
    verdict = of_doubling(lambda x: refuse(x) or 2 * x, vary="size")
    assert verdict.status == "pass", verdict
    assert "axis 1 of x of length 15" in verdict.coverage.refused_variations
    assert "variations (refused)" in str(verdict).splitlines()[0]


@pytest.mark.parametrize("raises", [lambda dO: dO.view(-1), lambda dO: torch._check(dO.is_contiguous())])
def test_a_backward_pass_cannot_refuse_a_strided_gradient(raises):
    class Doubling(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, dO: (raises(dO), 2 * dO)[1])

    verdict = of_doubling(Doubling, vary="layout")
    assert (verdict.status, kinds(verdict)) == ("fail", {"crash"})
    assert "layout.transposed[dO]" in {finding.variation_id for finding in verdict.findings}


@pytest.mark.parametrize(
    "kernel",
    [lambda x: 2 * x.where(x == x, 0), lambda x: 2 * on_gradient(x, torch.nan_to_num)],
    ids=["forward", "backward"],
)
def test_a_nan_that_vanishes_fails_and_names_its_waiver(kernel):
    verdict = of_doubling(kernel, vary="value")
    assert (verdict.status, kinds(verdict)) == ("fail", {"nan_lost"})
    assert "it would pass with allow='nan_lost'" in str(verdict)
    assert of_doubling(kernel, vary="value", allow="nan_lost")


@pytest.mark.parametrize("truth", [{"op": "batch_norm"}, {"reference": F.batch_norm}], ids=["op", "reference"])
def test_stale_running_statistics_fail_and_name_their_waiver(truth):
    def kernel(x, mean, variance, *rest):
        return F.batch_norm(x, mean.clone(), variance.clone(), *rest)

    x, weight, bias = drawn((16, 4, 5), (4,), (4,))
    args = x, torch.zeros(4), torch.ones(4), weight, bias, True, 0.1, 1e-5
    check = partial(check_kernel, kernel, args=args, vary=False, **truth)
    assert (check().status, kinds(check()), check().waivers) == ("fail", {"stale_state"}, ("stale_state",))
    assert check(allow="stale_state")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_small_imprecision_hides_no_gross_error(dtype):
    def imprecise(x):
        return x.exp().bfloat16().to(x.dtype)

    check = partial(check_kernel, reference=torch.exp, args=drawn((8, 16), dtype=dtype), vary="size")
    assert check(imprecise).status == "imprecise"
    verdict = check(lambda x: imprecise(x) * (0.5 if x.shape[1] % 2 else 1))
    assert verdict.status == "fail"
    assert verdict.findings[0].variation_id.startswith("size.")
    assert "noise" not in verdict.findings[0].message


def test_a_random_error_of_40000_budgets_is_no_noise():
    def kernel(x):
        return x.exp() * (1 + 0.03 * torch.randn_like(x))

    verdict = check_kernel(kernel, reference=torch.exp, args=drawn((32, 64)), backward=False, vary=False)
    assert verdict.coverage.budget_used > 40_000
    assert (verdict.status, "noise" in verdict.findings[0].message) == ("fail", False), verdict


@pytest.mark.parametrize("sign", [1, -1])
def test_the_sign_of_an_operand_widens_no_budget(sign):
    """A log-decay is negative everywhere, and its gradient may be a running sum. A sign does not make it one."""

    def reference(q, k, gate):
        return q * k + gate / 1024

    q, k, gate = drawn(*[(2, 64, 16)] * 3)
    args = 30 * q, 30 * k, sign * gate.abs()
    check = partial(check_kernel, reference=reference, args=args, vary=False)
    assert check(reference)
    verdict = check(lambda q, k, gate: reference(q, k, on_gradient(gate, lambda gradient: gradient * 1.002)))
    assert (verdict.status, verdict.findings[0].output) == ("fail", "grad of gate")


@pytest.mark.parametrize("leave", [lambda t: t.tolist(), lambda t: t.cpu().numpy()], ids=["tolist", "numpy"])
def test_a_reference_that_leaves_the_tape_blames_no_correct_kernel(leave):
    def reference(x):
        return x / x.new_tensor(leave(x.detach().square().sum(1, keepdim=True)))

    def kernel(x, factor=1):
        return (factor * x.float() / x.detach().float().square().sum(1, keepdim=True)).to(x.dtype)

    check = partial(check_kernel, reference=reference, args=drawn((64, 48), dtype=torch.float16), vary=False)
    verdict = check(kernel)
    assert verdict.status in ("pass", "inconclusive")
    assert verdict or f"{__file__}:" in str(verdict)
    assert check(partial(kernel, factor=2)).status == "fail"


def test_only_a_pass_is_true():
    verdicts = [
        of_doubling(kernel, vary=False) for kernel in (doubled, lambda x: 2 * x.half().float(), torch.neg, by_raise)
    ]
    verdicts.append(of_doubling(lambda x: by_assert(x[:, 1:]), vary=False))
    assert [verdict.status for verdict in verdicts] == ["pass", "imprecise", "fail", "fail", "inconclusive"]
    assert list(map(bool, verdicts)) == [True, False, False, False, False]


def test_a_call_with_no_element_is_no_pass():
    verdict = check_kernel(doubled, reference=doubled, args=drawn((0, 4)))
    assert (verdict.status, verdict.coverage.elements) == ("inconclusive", 0)


def test_a_variation_that_cannot_be_tried_is_counted_and_named():
    table = torch.randn(16)
    verdict = assert_kernel(lambda x: x * table, reference=lambda x: x * table, args=drawn((8, 16)), vary="size")
    assert "axis 1 of x of length 15" in verdict.coverage.untried_variations
    assert "could not be tried" in str(verdict).splitlines()[0]
    assert "axis 1 of x of length 15" in str(verdict)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_compiled_runs_verdict_says_that_it_is_of_the_eager_kernels(compiled, tmp_path):
    model = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8))
    model = torch.compile(model, backend="eager") if compiled else model
    with attach(model, PlaybackRecorder(tmp_path / "r", results=True), log_dir=tmp_path):
        model(*drawn((4, 8))).sin().sum().backward()
    assert ("eager kernels of a compiled run" in str(check_recording(tmp_path / "r")).splitlines()[0]) == compiled


class GoesNan(Net):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * (math.nan if self.calls == 4 else 1)


def test_a_nan_that_hugging_faces_trainer_hides_shows_in_every_log_of_ours(tmp_path):
    peat_callback, recorder = PEATCallback(), PlaybackRecorder(tmp_path / "r")
    with pytest.warns(PeatWarning, match="the loss is nan at step 3") as warned:
        fitted = Harness("transformers", tmp_path).fit(peat_callback, recorder, net=seeded(GoesNan))
    assert sum("the loss is" in str(warning.message) for warning in warned) == 1
    assert math.isfinite(fitted.trainer.state.log_history[3]["loss"])
    logged = scalars(fitted.folder)
    for tag in ("0_peat/1_loss", "train/loss"):
        assert [math.isnan(logged[tag][axis]) for axis in (3, 4)] == [False, True]
    assert math.isnan(logged["peat/nonfinite_loss"][4])
    assert math.isnan(dict(peat_callback.profile.attrs["loss"])[3])
    assert "golden" not in (shown := peat("info", tmp_path / "r").out)
    assert "not finite at step 3" in shown
    assert json.loads(peat("info", tmp_path / "r", "--json").out)["nonfinite_loss_at"] == 3
