"""What a kernel returns beside its tensors' values: Python numbers, views, and keys of any kind."""

import runpy
from collections import namedtuple
from functools import partial

import pytest
import torch

from peat_lightning import check_kernel
from zoo.public_bugs import drawn

check = partial(check_kernel, vary=False)
Moments = namedtuple("Moments", "mean count")


def with_numbers(x, wrong=None):
    numbers = {
        "count": int((x > 0).sum()),
        "loss": x.square().mean().item(),
        "overflows": False,
        "rows": [1] * 3,
        "phase": 1j,
    }
    return 2 * x, numbers | (wrong or {})


@pytest.mark.parametrize(
    "wrong", [{"count": 7}, {"loss": 1.5}, {"overflows": True}, {"rows": [1, 1, 2]}, {"loss": None}, {"phase": 2j}]
)
def test_a_wrong_number_fails(wrong):
    verdict = check(partial(with_numbers, wrong=wrong), reference=with_numbers, args=drawn((8, 32)))
    assert (verdict.status, verdict.findings[0].output.startswith(f"output[1].{min(wrong)}")) == ("fail", True), str(
        verdict
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_number_may_round_otherwise(dtype):
    def kernel(x):
        return with_numbers(x, {"loss": x.float().flip(0).square().sum().item() / x.numel(), "rows": (1.0, 1, 1)})

    verdict = check_kernel(kernel, reference=lambda x: with_numbers(x), args=drawn((8, 32), dtype=dtype), vary="value")
    assert (verdict.status, verdict.findings) == ("pass", []), str(verdict)


def test_many_numbers_are_one_result():
    def counts(x, first=0):
        return 2 * x, [count + first * (index == 0) for index, count in enumerate((x > 0).sum(0).tolist())]

    assert check(lambda x: counts(x), reference=counts, args=drawn((8, 32)))
    assert (
        check(lambda x: counts(x, 1), reference=counts, args=drawn((8, 32))).findings[0].output
        == "the numbers in output"
    )


def test_a_number_is_no_tensor():
    verdict = check(lambda x: x.sum().item(), reference=torch.sum, args=drawn(8, grad=False), backward=False)
    assert verdict.findings[0].kind == "shape"


@pytest.mark.parametrize(
    ("kernel", "reference", "base"),
    [
        (lambda x: x.view(-1), lambda x: x.flatten().clone(), "x"),
        (lambda x: (y := 2 * x, y), lambda x: (2 * x, 2 * x), "output[0]"),
        (lambda x: x.view(-1), lambda x: x.reshape(-1), None),
        (lambda x: x.flatten().clone(), lambda x: x.reshape(-1), None),
        (lambda x: torch.stack([x, 2 * x]).unbind(), lambda x: (x.clone(), 2 * x), None),
    ],
)
def test_an_output_is_a_view_only_where_the_references_is(kernel, reference, base):
    verdict = check(kernel, reference=reference, args=drawn((8, 32)))
    assert [finding.kind for finding in verdict.findings] == ["aliasing"] * bool(base), str(verdict)
    assert base is None or (f"shares its memory with {base}," in str(verdict) and verdict.waivers == ("mutation",))


def keyed(x, factor=1.0):
    return {'it\'s [0]. "a"\n': {("a-b", 1): [Moments(x.mean(0) * factor, len(x))]}}


def wrongly_keyed(x):
    return keyed(x, 1.0 if MENDED else 1.5)


def miscounted(x):
    return keyed(torch.cat([x, x]) if not MENDED else x)


MENDED = False


@pytest.mark.parametrize("kernel", [wrongly_keyed, miscounted])
def test_a_reproducer_picks_a_result_by_any_key(kernel, tmp_path, monkeypatch):
    verdict = check(kernel, reference=lambda x: keyed(x), args=drawn((8, 4)))
    monkeypatch.syspath_prepend(tmp_path)
    test = runpy.run_path(str(verdict.write_reproducer(tmp_path)))["test_kernel"]
    with pytest.raises(AssertionError):
        test()
    monkeypatch.setitem(globals(), "MENDED", True)
    test()
