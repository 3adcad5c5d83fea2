"""The plugin, in a pytest of its own."""

import re
import shlex
import subprocess
import sys

import pytest

KERNELS = """
def plain(x):
    return x.tanh()

def odd_one_out(x):
    return x.tanh() * (1 + (x.shape[-1] == 15))

def picky(x):
    assert x.shape[-1] == 16
    return x.tanh()
"""
TESTS = """
import torch
from peat_lightning import assert_kernel
from own_kernels import *

x = torch.randn(4, 16, generator=torch.Generator().manual_seed(0), requires_grad=True)

def test_wrong():
    assert_kernel(odd_one_out, reference=plain, args=[x], vary="size")

def test_picky():
    assert_kernel(picky, reference=plain, args=[x], vary="size", allow="mutation")
"""


@pytest.fixture
def run(tmp_path):
    (tmp_path / "own_kernels.py").write_text(KERNELS)
    (tmp_path / "test_own.py").write_text(TESTS)

    def run(*arguments):
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout

    return run


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_a_failure_comes_with_its_reproducer_and_its_command(run, workers):
    printed = run("-n", str(workers))
    summary = printed[printed.rindex("= peat =") :]
    assert all(words in summary for words in ("refused: ", "waived: mutation", "1 failed, 1 passed")), printed
    assert "1 failed" in run(re.search(r"reproducer: (peat-repro/test_odd_one_out\S+)", summary)[1])
    again = run(*shlex.split(re.search("rerun this case: pytest (.*)", summary)[1]))
    assert ("1 failed in" in again, "3 variations judged" in again) == (True, True), again


@pytest.mark.slow
def test_the_time_limit_is_an_option(run):
    printed = run("--peat-seconds", "0")
    assert ("2 passed" in printed, "not tried, since the time was up" in printed) == (True, True), printed


def test_it_costs_other_tests_nothing():
    code = "import sys, peat_lightning.pytest_plugin; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
