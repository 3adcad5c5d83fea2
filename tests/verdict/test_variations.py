"""From plain inputs alone, each kind of fault is found, and its correct twin is not accused."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from peat_lightning import PEATCallback, PlaybackRecorder, Swap, assert_kernel, attach, check_kernel
from peat_lightning.support.messages import PeatError, PeatWarning
from zoo.public_bugs import KINDS, PUBLIC, drawn, gated

BUGS = PUBLIC | KINDS


def check(bug, kernel, args, **options):
    truth = {"op" if isinstance(bug.reference, str) else "reference": bug.reference}
    return check_kernel(kernel, args=args, **truth, **options)


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_bug_shows_when_its_trigger_is_in_the_inputs(name):
    bug = PUBLIC[name]
    statuses = [check(bug, kernel, bug.trigger(), vary=False).status for kernel in (bug.right, bug.wrong)]
    assert statuses in (["pass", "fail"], ["pass", "imprecise"])


@pytest.mark.slow
@pytest.mark.parametrize("name", BUGS)
def test_a_bug_is_found_from_plain_inputs(name):
    bug = BUGS[name]
    assert check(bug, bug.wrong, bug.plain()).status in ("fail", "imprecise")


@pytest.mark.slow
@pytest.mark.parametrize("name", BUGS)
def test_its_twin_passes(name):
    verdict = check(BUGS[name], BUGS[name].right, BUGS[name].plain())
    assert verdict.status == "pass", str(verdict)


def test_a_finding_names_its_variation_and_how_to_leave_it_out():
    bug = KINDS["a storage offset ignored"]
    verdict = check(bug, bug.wrong, bug.plain())
    assert {finding.variation for finding in verdict.findings} == {"a storage offset in x"}
    assert "vary=['size', 'value', 'option', 'sequence']" in str(verdict)
    assert check(bug, bug.wrong, bug.plain(), vary=["sequence", "option"]).status == "pass"
    with pytest.raises(PeatError, match=r"'layouts' is not known.*'layout'"):
        check(bug, bug.wrong, bug.plain(), vary="layouts")


def test_axes_of_one_length_come_apart_only_on_request():
    def assumes_square(a, b):
        return a @ b if a.dim() != 2 or len(a) == b.shape[-1] else (a @ b).flip(0)

    args = drawn((8, 8), (8, 8))
    assert_kernel(assumes_square, reference=torch.matmul, args=args, vary="size")
    assert "alone" in str(
        check_kernel(assumes_square, reference=torch.matmul, args=args, vary="shape").findings[0].variation
    )


def test_the_first_line_says_what_was_refused():
    def picky(x, weight):
        assert x.shape == (16, 64)
        assert x.is_contiguous()
        return gated(x, weight)

    verdict = assert_kernel(
        picky, reference=gated, args=drawn((16, 64), (64,)), vary=["size", "layout"], backward=False
    )
    refused = len(verdict.coverage.refused_variations)
    total = refused + len(verdict.coverage.variations)
    gaps = f"not judged: {refused} of {total} variations (refused), input_grad (untested)"
    assert refused > 9
    assert gaps in str(verdict).splitlines()[0]


def test_a_large_call_is_varied_on_a_cropped_copy():
    sizes = []

    def kernel(x, weight):
        sizes.append(x.numel())
        return gated(x, weight)

    assert_kernel(kernel, reference=gated, args=drawn((1024, 768), (768,)), vary=["size", "layout"])
    assert sizes[:3] == [1024 * 768] * 3
    assert max(sizes[3:]) < 1024 * 768


def test_a_reference_that_overflows_by_itself_accuses_nobody():
    def naive(x, weight):
        return x * (x * x).mean(-1, True).add(1e-4).rsqrt() * weight

    assert_kernel(naive, reference=naive, args=drawn((16, 64), (64,), dtype=torch.float16), vary="value")


def test_a_swap_through_shared_scratch_space_fails(tmp_path):
    class Shared(torch.autograd.Function):
        scratch = torch.empty(4, 8)

        @staticmethod
        def forward(ctx, x, weight, bias):
            ctx.save_for_backward(weight)
            return F.linear(Shared.scratch.copy_(x), weight)

        @staticmethod
        def backward(ctx, grad):
            return grad @ ctx.saved_tensors[0], grad.T @ Shared.scratch, None

    net, callback = (
        nn.Sequential(*(nn.Linear(8, 8, bias=False) for _ in range(2))),
        PEATCallback(Swap(Shared, op="linear")),
    )
    with pytest.warns(PeatWarning, match="FAIL.*\n.*dW"), attach(net, callback, log_dir=tmp_path):
        net(torch.randn(4, 8)).square().sum().backward()


def constant_channels():
    x, weight, bias = drawn((8, 6, 12, 12), (6,), (6,))
    x.data[:, :3] = torch.tensor([0.0, 0.1, 7.3]).view(3, 1, 1)
    return x, None, None, weight, bias, True


def channels_last():
    x, weight, bias = drawn((32, 16, 32, 32), (16,), (16,))
    return (
        (x.detach().relu() + 0.5).contiguous(memory_format=torch.channels_last).requires_grad_(),
        None,
        None,
        weight,
        bias,
        True,
    )


def wide_rows():
    x, weight, bias = drawn((4, 65536), (65536,), (65536,))
    return x, (65536,), weight, bias


@pytest.mark.parametrize(
    ("op", "make"), [("batch_norm", channels_last), ("batch_norm", constant_channels), ("layer_norm", wide_rows)]
)
def test_pytorchs_own_fp32_norms_raise_no_alarm(op, make):
    assert_kernel(getattr(F, op), op=op, args=make(), vary=False)


@pytest.mark.cpu_only
def test_that_batch_norm_errs_as_a_plain_serial_fp32_sum_does():
    """With NumPy alone. Half of the terms are equal, and so their roundings do not cancel."""
    x, *_ = channels_last()
    terms = x.detach().permute(0, 2, 3, 1).reshape(-1, 16).numpy()
    squares = np.square(terms - terms.mean(0, dtype=np.float64).astype(np.float32))
    exact = squares.mean(0, dtype=np.float64)
    serial = np.abs(squares.cumsum(0, dtype=np.float32)[-1] / len(terms) / exact - 1).max()
    rstd = torch.native_batch_norm(x.detach(), None, None, None, None, True, 0.0, 0.0)[2].double().numpy()
    assert serial > 4 * 2.0**-24 * len(terms) ** 0.5
    assert np.abs(rstd**-2 / exact - 1).max() <= 2 * serial


def test_a_mask_that_overflows_fp16_raises_no_alarm():
    from zoo.fused import ATTENTION, math_form

    mask = torch.zeros(2, 1, 16, 16).masked_fill(torch.ones(16, 16).triu(1).bool(), -1e9)
    mask[0, :, :, :3] = -1e9
    assert_kernel(math_form, op=ATTENTION, args=(*drawn(*[(2, 4, 16, 8)] * 3), mask), dtype="fp16", vary=False)


def test_a_kernel_for_frozen_weights_need_give_only_da(tmp_path):
    def for_lora(x, weight, bias):
        return F.linear(x, weight.detach(), bias.detach())

    layer = nn.Linear(8, 8).requires_grad_(False)
    with attach(layer, PlaybackRecorder(tmp_path / "r")):
        layer(torch.randn(4, 8, requires_grad=True)).square().sum().backward()
    assert "weight_grad (untested)" in str(assert_kernel(for_lora, tmp_path / "r", op="linear")).splitlines()[0]
    assert assert_kernel(F.linear, tmp_path / "r", op="linear", vary=False).coverage.untested == ()


@pytest.mark.slow
@pytest.mark.parametrize("how", ["sys.exit(0)", "os._exit(0)", "os.abort()"])
def test_in_pytest_a_crash_fails_and_names_its_variation(tmp_path, how):
    (tmp_path / "test_it.py").write_text(
        "import os, sys, torch\nfrom peat_lightning import assert_kernel\n\n"
        f"def kernel(x):\n    if not x.is_contiguous():\n        {how}\n    return x * 2\n\n"
        "def test_it():\n    x = torch.randn(4, 8, requires_grad=True)\n"
        "    assert_kernel(kernel, reference=lambda x: x * 2, args=[x])\n"
    )
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", tmp_path]
    ran = subprocess.run(
        command, capture_output=True, text=True, cwd=tmp_path, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    )
    assert ran.returncode != 0
    assert "x (4, 8), with transposed operands" in ran.stdout + ran.stderr


def test_the_path_that_deterministic_mode_avoids_is_varied_too():
    def kernel(x):
        is_fast = not torch.are_deterministic_algorithms_enabled()
        return (x.as_strided(x.shape, (x.shape[1], 1)) if is_fast else x).exp()

    args = [torch.randn(8, 8, requires_grad=True)]
    assert check_kernel(kernel, reference=torch.exp, args=args, vary="layout").status == "fail"


def _loss(logits, labels, z_loss=0.0, ignore_index=-100, *, counts_all=False):
    kept = (labels != ignore_index) | counts_all
    return F.cross_entropy(logits, labels, ignore_index=ignore_index) + z_loss * (logits.logsumexp(-1) * kept).sum()


def _lookup(weight, ids, padding_idx=None):
    return F.embedding(ids, weight, padding_idx)


def _window(x, window=32):
    return x * (torch.arange(x.shape[1]) < window)


def _shifted(x, offsets, *, least=1):
    parts = x.split(offsets.diff().tolist())
    return torch.cat([part.cumsum(0) * (len(part) >= least) for part in parts])


@pytest.mark.parametrize(
    ("reference", "kernel", "more", "variation"),
    [
        (
            lambda x, labels, z_loss=0.0, ignore_index=-100: _loss(x, labels, z_loss, ignore_index),
            lambda x, labels, z_loss=0.0, ignore_index=-100: _loss(x, labels, z_loss, ignore_index, counts_all=True),
            [torch.arange(16) * 3],
            "z_loss=0.1 and ignore_index=45",
        ),
        (
            _lookup,
            lambda w, ids, padding_idx=None: _lookup(w, ids, padding_idx or None),
            [torch.arange(8)],
            "padding_idx=0",
        ),
        (_window, lambda x, window=32: _window(x, window if window % 16 < 2 else 16), [], "window=23"),
        (
            lambda x, offsets: _shifted(x, offsets),
            lambda x, offsets: _shifted(x, offsets, least=2),
            [torch.tensor([0, 8, 16])],
            "a part of length 1 in offsets",
        ),
    ],
)
def test_a_trigger_among_the_settings(reference, kernel, more, variation):
    args = [torch.randn(16, 64, requires_grad=True), *more]
    verdict = check_kernel(kernel, reference=reference, args=args, vary=["option", "value"])
    assert variation in {finding.variation for finding in verdict.findings if finding.severity != "note"}


def test_a_pass_names_the_arguments_that_it_never_gave():
    def scan(x, positions=None):
        return x.cumsum(0) if positions is None else x[positions].cumsum(0)

    verdict = check_kernel(scan, reference=scan, args=[torch.randn(8, 8, requires_grad=True)], vary="option")
    assert "positions (always None)" in str(verdict).splitlines()[0]
