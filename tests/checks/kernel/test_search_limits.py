"""The search keeps to its time, goes on past the pairs, and accuses no correct kernel on the way."""

import dataclasses
import math
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

from peat_lightning import Coverage, Verdict, check_kernel
from peat_lightning.checks.options import Options
from peat_lightning.checks.subjects import ReferenceOp, from_example
from peat_lightning.verdict import examine
from peat_lightning.verdict.case import CannotJudge
from peat_lightning.verdict.judge.ruling import judge
from peat_lightning.verdict.variations.resizing import with_length
from zoo.later_reports import LATER
from zoo.public_bugs import PUBLIC, drawn


@pytest.fixture
def clock(monkeypatch):
    """Only what a test adds to it passes, so that no test depends on the machine's speed."""
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    return now


@pytest.mark.parametrize("is_the_kernel_slow", [True, False])
def test_seconds_is_a_limit(clock, is_the_kernel_slow):
    def scan(x, cost=0.0):
        rows = []
        for row in x:
            clock[0] += cost
            rows.append(row.sin())
        return torch.stack(rows)

    slow = partial(scan, cost=0.01) if is_the_kernel_slow else partial(scan, cost=0.002)
    kernel, reference = (lambda x: slow(x), torch.sin) if is_the_kernel_slow else (torch.sin, lambda x: slow(x))
    check_kernel(kernel, reference=reference, args=drawn((16, 4)), vary=False)
    given, clock[0] = clock[0], 0.0
    verdict = check_kernel(kernel, reference=reference, args=drawn((16, 4)), vary="size", seconds=5)
    assert 1 < clock[0] - given < 1.5 * 5
    assert (verdict.status, verdict.coverage.out_of_time > 0) == ("pass", True), str(verdict)


def test_a_slow_kernel_gets_a_smaller_large_case_which_its_id_replays(clock):
    def kernel(x):
        clock[0] += 0.06 * x.numel() / 2**14
        return x.sin() * (x.shape[1] < 1024)

    checked = partial(check_kernel, kernel, reference=lambda x: x.sin(), args=drawn((64, 256)))
    smaller, whole = (checked(vary="size", seconds=seconds).findings[0].variation_id for seconds in (6, math.inf))
    assert (smaller.partition("/")[:2], whole) == ((whole, "/"), "size.longer[x:1]")
    assert checked(vary=smaller).status == "fail"


def scaled(x, scale=1.0, bias=None, causal=False):
    y = scale * (x.tril() if causal else x)
    return y if bias is None else y + bias


def scaled_wrongly(x, scale=1.0, bias=None, causal=False):
    is_hit = causal and bias is not None and scale != 1 and x.shape[-1] > 64 and x.shape[-1] % 16 == 0
    return scaled(x, scale, bias, causal) * (1.5 if is_hit else 1)


@pytest.mark.whole_search
def test_a_trigger_of_four_things_is_found_and_shrunk_and_repeats():
    checked = partial(check_kernel, reference=scaled, args=drawn((8, 32)), seconds=math.inf)
    case = checked(scaled_wrongly).findings[0].variation_id
    assert [part.partition("=")[0] for part in sorted(case.split("+"))] == [
        *("option.bias", "option.causal", "option.scale", "size.length[x:1]")
    ]
    assert checked(scaled_wrongly).findings[0].variation_id == case
    assert (checked(scaled_wrongly, vary=case).status, checked(scaled).status) == ("fail", "pass")


@pytest.mark.slow
@pytest.mark.whole_search
@pytest.mark.parametrize(
    "word", ["cached causal", "embedding bag", "average pooling", "linear attention", "group norm", "rotary"]
)
def test_a_later_report_is_found_from_plain_inputs(word):
    bug = next(bug for name, bug in LATER.items() if word in name)
    backward = word not in ("cached causal", "rotary")
    checked = partial(check_kernel, reference=bug.reference, args=bug.plain(), backward=backward, seconds=math.inf)
    assert (checked(bug.wrong).status, checked(bug.right).status) == ("fail", "pass")


def segment_means(x, offsets, unused=0.0):
    result = torch.full_like(x, unused)
    for start, end in pairwise(offsets.tolist()):
        result[start:end] = x[start:end].mean(0)
    return result


def test_a_tail_after_the_last_part():
    checked = partial(check_kernel, reference=lambda x, offsets: segment_means(x, offsets), vary="value")
    args = (*drawn((24, 4)), torch.tensor([0, 8, 24]))
    assert checked(partial(segment_means, unused=1.0), args=args).findings[0].variation_id == "value.tail[offsets]"


@pytest.mark.parametrize("has_provided", [True, False])
def test_a_whole_row_of_markers_under_a_softmax(has_provided):
    def weights(scores, indices, zeroes):
        result = scores.gather(1, indices.clamp(min=0)).masked_fill(indices < 0, -1e30).softmax(-1)
        return result.masked_fill(indices < 0, 0) if zeroes else result

    def reference(scores, indices):
        return weights(scores, indices, has_provided)

    args = (*drawn((8, 32)), torch.stack([torch.randperm(32)[:4] for _ in range(8)]))
    verdict = check_kernel(partial(weights, zeroes=not has_provided), reference=reference, args=args, vary="value")
    assert [finding.variation_id for finding in verdict.findings[:1]] == ["value.row[indices]=-1"] * has_provided


def test_lengths_follow_their_axis():
    def padded_sums(x, seq_lens):
        return torch.stack([row[:length].sum() for row, length in zip(x, seq_lens.tolist(), strict=True)])

    def kernel(x, seq_lens):
        return torch.stack([row[torch.arange(length)].sum() for row, length in zip(x, seq_lens.tolist(), strict=True)])

    checked = partial(check_kernel, reference=padded_sums, args=(*drawn((4, 16)), torch.full((4,), 16)))
    assert checked(kernel, vary="size")
    assert checked(lambda x, seq_lens: x.sum(1), vary="value").findings[0].variation_id == "value.random[seq_lens]=0"


def rotated(x, sign=1):
    angle = sign * (torch.arange(len(x))[:, None] * 1e4 ** (-torch.arange(0, x.shape[-1], 2) / x.shape[-1]))[:, None]
    left, right = x.chunk(2, -1)
    return torch.cat([left * angle.cos() - right * angle.sin(), right * angle.cos() + left * angle.sin()], -1)


class Rope(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: rotated(x))
    backward = staticmethod(lambda ctx, grad: rotated(grad, -1))


def test_a_width_that_the_reference_takes_only_by_broadcasting_is_not_tried():
    verdict = check_kernel(Rope, reference=lambda x: rotated(x), args=drawn((24, 1, 4)), vary="size")
    assert (verdict.status, "axis 2 of x of length 3" in verdict.coverage.untried_variations) == ("pass", True)


@pytest.mark.whole_search
def test_a_table_keeps_an_entry_for_each_tensor_of_a_list():
    def reference(tensors, steps):
        return [tensor / step for tensor, step in zip(tensors, steps.tolist(), strict=False)]

    def kernel(tensors, steps):
        return [tensor / int(steps[index]) for index, tensor in enumerate(tensors)]

    verdict = check_kernel(kernel, reference=reference, args=(list(drawn((32, 32), (32, 32))), torch.tensor([3, 5])))
    assert verdict, str(verdict)


def attention(q, k, v):
    return (q @ k.mT).softmax(-1) @ v


class Flash(torch.autograd.Function):
    """Its backward pass takes each row's sum from dO and the output."""

    @staticmethod
    def forward(ctx, q, k, v):
        ctx.save_for_backward(q, k, v, attention(q, k, v))
        return attention(q, k, v)

    @staticmethod
    def backward(ctx, grad):
        q, k, v, output = ctx.saved_tensors
        p = (q @ k.mT).softmax(-1)
        ds = p * (grad @ v.mT - (grad * output).sum(-1, True))
        return ds @ k, ds.mT @ q, p.mT @ grad


def test_a_row_with_one_key_cancels_in_the_reference_alone():
    """Such rows are the few in a packed batch that stand alone, and here the ones with a large query."""
    q, k, v = (tensor.detach() for tensor in drawn((16, 64, 8), (16, 3, 8), (16, 3, 512)))
    q[:, ::16] *= 1000
    args = [tensor.requires_grad_() for tensor in (q, k, v)]
    verdict = check_kernel(Flash, reference=attention, args=args, vary=False)
    assert (verdict.status, verdict.findings, verdict.coverage.budget_used < 0.7) == ("pass", [], True), str(verdict)


def test_a_tiled_attention_has_room_on_an_outlier_channel():
    bug = next(bug for name, bug in PUBLIC.items() if "109517" in name)
    for seed in range(8):
        generator = torch.Generator().manual_seed(seed)
        q, k, v = (torch.randn(2, 4, 32, 16, generator=generator, requires_grad=True) for _ in range(3))
        k = (k.detach() * (1 + 63 * (torch.arange(16) == 12))).requires_grad_()
        verdict = check_kernel(bug.right, reference=bug.reference, args=(q, k, v, bug.plain()[3]), vary=False)
        assert (verdict.findings, verdict.coverage.budget_used < 0.7) == ([], True), str(verdict)


@pytest.mark.cpu_only
def test_winograd_is_a_waiver_for_a_reference_too():
    def by_fft(x, weight):
        size = x.shape[2:]
        spectrum = torch.einsum("nchw,ochw->nohw", torch.fft.rfft2(x), torch.fft.rfft2(weight, size).conj())
        return torch.fft.irfft2(spectrum, size)[..., :-2, :-2]

    x, weight = drawn((128, 2, 8, 8), (2, 2, 3, 3))
    x.detach()[0, :, 3, 3] *= 1e4  # a transform spreads its rounding over that image
    args = x, weight
    checked = partial(check_kernel, reference=lambda x, weight: F.conv2d(x, weight), args=args, vary=False)
    assert checked(by_fft).waivers == ("winograd",)
    assert checked(by_fft, allow="winograd", vary="size")
    assert checked(lambda x, weight: 1.001 * by_fft(x, weight), allow="winograd").status == "fail"


@pytest.mark.cpu_only
def test_checks_in_threads_take_turns():
    def checked(factor):
        return check_kernel(lambda x: factor * x.exp(), reference=torch.exp, args=drawn((8, 32)), vary="layout").status

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(checked, (1, 1.01, 1))) == ["pass", "fail", "pass"]
    assert (torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled()) == (torch.float32, False)


def test_the_judge_is_a_function_of_its_evidence_and_no_ruling_changes(monkeypatch):
    judged = []
    monkeypatch.setattr(examine, "judge", lambda evidence: judged.append((evidence, judge(evidence))) or judged[-1][1])
    verdict = check_kernel(lambda x: x.half().float().exp(), reference=torch.exp, args=drawn((8, 32)), vary="layout")
    assert (verdict.status, len(judged) > 5) == ("imprecise", True)
    assert all(judge(evidence).findings == ruling.findings for evidence, ruling in judged)
    with pytest.raises(dataclasses.FrozenInstanceError):
        judged[0][1].findings = ()


def test_each_kind_of_coverage_answers_to_every_name():
    document = check_kernel(torch.exp, reference=torch.exp, args=drawn(8), seconds=0).to_dict()
    older = {name: value for name, value in document["coverage"].items() if name not in ("out_of_time", "compiled_for")}
    assert Verdict.from_dict(document | {"coverage": older}).to_dict() == document
    staged = Verdict.from_dict(document | {"coverage": {"stages": ["loss"]}}).coverage
    assert (isinstance(staged, Coverage), staged.stages, staged.never_run, staged.modules) == (
        True,
        ("loss",),
        (),
        None,
    )


@pytest.mark.whole_search
def test_a_rank_may_be_refused_in_any_combination():
    def kernel(x, scale=1.0, bias=None, causal=False):
        if causal:
            _, _ = x.shape
        return scaled(x, scale, bias, causal)

    verdict = check_kernel(kernel, reference=scaled, args=drawn((8, 32)), seconds=math.inf)
    assert verdict, str(verdict)


@pytest.mark.whole_search
def test_places_that_are_written_to_stay_distinct():
    def written(cache, x, at, order=lambda tensor: tensor):
        return cache.index_put([order(at)], order(x))

    args = (*drawn((32, 4), (6, 4), grad=False), torch.tensor([30, 2, 17, 9, 25, 11]))
    kernel = partial(written, order=lambda tensor: tensor.flip(0))
    verdict = check_kernel(kernel, reference=lambda cache, x, at: written(cache, x, at), args=args, backward=False)
    assert (verdict.status, "axis 0 of cache of length 31" in verdict.coverage.variations) == ("pass", True), str(
        verdict
    )


def test_an_input_with_no_gradient_gets_a_zero_row():
    def unit(x, least=1e-12):
        return x / x.abs().amax(-1, True).clamp(min=least)

    args, kernel = drawn((8, 32), grad=False), partial(unit, least=0)
    verdict = check_kernel(kernel, reference=lambda x: unit(x), args=args, backward=False, vary="value")
    assert verdict.findings[0].variation_id == "value.zero_row[x]"


def test_lengths_that_follow_each_other_make_no_huge_tensor():
    options = Options(torch.device("cpu"), backward=False)
    call = from_example(ReferenceOp(torch.exp), [torch.rand(9, 3, 4, 5, 6, device="cpu")], {}, options).load()
    assert with_length(call, 4, 8).input.shape == (9, 7, 8, 9, 10)
    with pytest.raises(CannotJudge, match="too large"):
        with_length(call, 4, 64)
