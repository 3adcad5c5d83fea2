"""The one judge: its properties, the verdict as plain data, and what one new file adds."""

import json
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import peat_lightning
from llamas import BATCH, llama
from paths import ROOT
from peat_lightning import PeatError, Verdict, check_kernel, check_model
from peat_lightning.budgets.replayed import draws
from peat_lightning.checks.options import Options
from peat_lightning.checks.subjects import ReferenceOp, from_example
from peat_lightning.support.work import Work
from peat_lightning.verdict.case import Case, Outcome, Reruns
from peat_lightning.verdict.decide import alone, decide
from peat_lightning.verdict.findings import Label
from tiled import CPU, drawn, expected_of
from zoo import model_changes

REFERENCES = [torch.exp, lambda x: x.softmax(-1), lambda x: x @ x.T, lambda x: F.layer_norm(x, x.shape[-1:]).sum(0)]
DTYPES = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])
ERRORS = {
    "noise": lambda answer, noise: answer.abs() * noise,
    "a factor": lambda answer, noise: answer,
    "a shift": lambda answer, noise: answer.abs(),
    "one element": lambda answer, noise: answer * (noise == noise.max()),
}


def case_of(reference, x, error, size, label):
    """Its result is the FP64 answer, and `size` units of roundoff of that kind of error."""

    def run(call, expected):
        answer = expected.answers["output"]
        noise = torch.randn(answer.shape, generator=torch.Generator().manual_seed(0))
        return Outcome({"output": answer + size * expected.unit * ERRORS[error](answer, noise)})

    subject = from_example(ReferenceOp(reference), [x], {}, Options(CPU, backward=False))
    return Case(subject.load, run, label=label, reruns=Reruns.ANY)


def verdict_on(cases):
    return decide("cases", cases, CPU, False, Work(), alone)


@given(st.sampled_from(REFERENCES), DTYPES, st.sampled_from(list(ERRORS)), st.floats(0, 6), st.floats(0, 1))
def test_shrinking_an_error_never_costs_a_pass(reference, dtype, error, power, share):
    (x,) = drawn((12, 16), dtype=dtype)
    larger, smaller = (verdict_on([case_of(reference, x, error, 2**power * own, Label())]) for own in (1, share))
    assert smaller or not larger


@given(st.lists(st.integers(0, 3), min_size=1, max_size=3), st.sampled_from([0.0, 1.0, float("nan"), float("inf")]))
def test_a_pass_has_judged_an_element(shape, fill):
    x = (fill * torch.linspace(1, 2, torch.Size(shape).numel())).view(shape).requires_grad_()
    verdict = check_kernel(torch.sin, reference=torch.sin, args=[x], vary=False)
    assert bool(verdict) == (x.numel() > 0 and fill in (0, 1)), verdict
    assert verdict.coverage.elements == (2 * x.numel() if verdict else 0)


@settings(max_examples=15)
@given(
    st.lists(st.tuples(st.sampled_from("ab"), st.sampled_from([0, 3, 12, 2**10, 2**22])), min_size=2, max_size=4),
    st.sampled_from(list(ERRORS)),
    st.randoms(),
)
def test_no_order_or_batching_of_cases_changes_a_verdict(calls, error, random):
    (x,) = drawn((12, 16))
    cases = [
        case_of(torch.exp, x + index / 8, error, size, Label(index, layer)) for index, (layer, size) in enumerate(calls)
    ]
    together, shuffled = verdict_on(cases), verdict_on(random.sample(cases, len(cases)))
    assert (shuffled.status, set(shuffled.findings)) == (together.status, set(together.findings))
    worst = min((verdict_on([case]).status for case in cases), key=["fail", "imprecise", "pass"].index)
    assert together.status == worst


@settings(max_examples=10)
@given(st.sampled_from(REFERENCES), DTYPES, st.integers(0, 12))
def test_the_draws_follow_from_the_seed_however_they_are_batched(reference, dtype, power):
    def limits():
        expected = expected_of(reference, drawn((12, 16), dtype=dtype))
        return [expected.surest_budget(name).limit for name in expected.forms]

    usual = limits()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(draws, "_CACHED_ELEMENTS", 2**power)
        torch.testing.assert_close(limits(), usual, rtol=1e-6, atol=0)


def failed_verdicts():
    yield check_kernel(lambda x: x.exp() / (x > -1), reference=torch.exp, args=drawn((8, 8)), vary="layout")
    yield check_model(model := llama(), model_changes.planted(next(iter(model_changes.BUGS)), model)[1], kwargs=BATCH)


def test_a_failed_verdict_pickles_and_survives_json():
    for verdict in failed_verdicts():
        pickled = pickle.loads(pickle.dumps(verdict))
        parsed = Verdict.from_dict(json.loads(json.dumps(verdict.to_dict(), allow_nan=False)))
        for copy in (pickled, parsed):
            assert (copy, str(copy), copy.status, bool(copy)) == (verdict, str(verdict), "fail", False)
        assert pickled.profile.equals(verdict.profile)
        with pytest.raises(PeatError, match="holds no kernel"):
            pickled.write_reproducer()


USERS_TEST = """
import torch
from peat_lightning import Verdict, assert_kernel, assert_model

x = torch.ones(3)
verdict: Verdict = assert_kernel(torch.exp, reference=torch.exp, args=(x,), allow="tf32")
assert_kernel(torch.exp, referense=torch.exp, args=(x,))
assert_kernel(torch.exp, reference=torch.exp, args=(x,), strict="yes")
assert_model(torch.nn.ReLU(), change=3)
count: int = assert_kernel(torch.exp, reference=torch.exp, args=(x,))
"""


@pytest.mark.slow
def test_mypy_checks_a_users_call(tmp_path):
    (tmp_path / "mine.py").write_text(USERS_TEST)
    ran = subprocess.run([sys.executable, "-m", "mypy", tmp_path / "mine.py"], cwd=ROOT, capture_output=True, text=True)
    assert re.findall(r"mine.py:(\d+): error", ran.stdout) == ["7", "8", "9", "10"], ran.stdout


@pytest.mark.slow
def test_each_new_part_is_one_file(tmp_path):
    """As `contributing.md` shows them: each block that begins with a path is that file, and the last one uses them."""
    shutil.copytree(Path(peat_lightning.__file__).parent, tmp_path / "peat_lightning")
    *files, usage = re.findall(r"```python\n(.*?)```", (ROOT / "docs/contributing.md").read_text(), re.DOTALL)
    for text in files:
        (tmp_path / text.splitlines()[0].removeprefix("# ")).write_text(text)
    ran = subprocess.run([sys.executable, "-c", usage], cwd=tmp_path, capture_output=True, text=True)
    assert (len(files), ran.returncode) == (5, 0), ran.stderr
