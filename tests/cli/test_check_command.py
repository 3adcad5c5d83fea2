"""`peat check` on example arguments: its flags, KernelBench's files, crashes, and the reproducer."""

import json
import runpy
import shutil
import sys
from pathlib import Path

import pytest

from command import peat
from peat_lightning import check_kernel
from zoo import public_bugs

KERNELS = """
import ctypes, os, sys, time
import torch
import torch.nn.functional as F

def swiglu(gate, up):
    return F.silu(gate) * up

def example():
    return tuple(torch.randn(16, 96, dtype=torch.bfloat16, requires_grad=True) for _ in range(2))

def by_name():
    return dict(zip(("gate", "up"), example()))

def fused(gate, up):
    print("chatter")
    return (F.silu(gate.float()) * up.float()).to(gate.dtype)

def ending(how):
    return lambda gate, up: fused(gate, up) if up.is_contiguous() else how()

exits, aborts, hangs = ending(lambda: sys.exit(0)), ending(os.abort), ending(lambda: time.sleep(60))
exits_in_c, faults = ending(lambda: ctypes.CDLL(None)._exit(0)), ending(lambda: ctypes.string_at(0))
"""
PROBLEM = """
import torch

class Model(torch.nn.Module):
    def __init__(self, features, scale):
        super().__init__()
        self.linear, self.scale = torch.nn.Linear(features, 16), scale

    def forward(self, x):
        return self.linear(x).sigmoid() * self.scale

def get_inputs():
    return [torch.rand(32, 8)]

def get_init_inputs():
    return [8, 2.0]
"""
SOLUTION = """
import torch

class ModelNew(torch.nn.Module):
    def __init__(self, features, scale):
        super().__init__()
        self.linear, self.scale = torch.nn.Linear(features, 16), scale

    def forward(self, x):
        return (self.scale / (1 + (-self.linear(x)).exp()) * {factor}).detach()
"""


@pytest.fixture(autouse=True)
def files(in_tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    Path("mine.py").write_text(KERNELS)


def check(kernel, *flags, maker="example"):
    return peat("check", f"mine.py:{kernel}", "--reference", "mine.py:swiglu", "--args", f"mine:{maker}", *flags)


def test_a_kernel_a_reference_and_a_maker():
    ran = check("fused", "--json", "--vary", "layout,sequence", "--strict", maker="by_name")
    document = json.loads(ran.out)
    assert (ran.code, document["status"], document["coverage"]["strict"]) == (0, "pass", True)
    assert {"a sliced gate", "no_grad"} < set(document["coverage"]["variations"])
    assert check("swiglu", "--strict", "--vary", "none").out.startswith("IMPRECISE")


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        ("exits", "tried to end"),
        ("exits_in_c", "code 0"),
        ("aborts", "SIGABRT"),
        ("faults", "SIGSEGV"),
        ("hangs", "--timeout 2"),
    ],
)
def test_a_crash_is_a_verdict(kernel, words):
    ran = check(kernel, "--timeout", "2", "--vary", "layout", "--json")
    document = json.loads(ran.out)
    finding = document["findings"][0]
    assert (ran.code, document["status"], finding["kind"], finding["variation"]) == (
        1,
        "fail",
        "crash",
        "transposed operands",
    )
    assert words in finding["message"]
    assert "gate (16, 96)" in finding["message"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (
            ["broken.py:f", "--reference", "mine.py:swiglu", "--args", "mine.py:example"],
            "'broken.py' could not be imported",
        ),
        (["mine.py:fused", "--reference", "mine.py:swiglu"], "give --args"),
        (["mine.py:fused", "--args", "mine.py:example"], "reference="),
        (["mine.py:fused", "--reference", "mine.py:swiglu", "--args", "mine.py:fused"], "'mine.py:fused' raised"),
        (["mine.py", "--reference", "mine.py"], "KernelBench's 'ModelNew'"),
        (["nowhere"], "no such folder"),
    ],
)
def test_bad_input_is_an_error_that_says_whose_it_is(arguments, words):
    Path("broken.py").write_text("raise SystemExit(0)")
    ran = peat("check", *arguments)
    assert (ran.code, words in ran.err) == (2, True), ran.err


def passes(test):
    try:
        runpy.run_path(str(test))["test_kernel"]()
    except AssertionError:
        return False
    return True


def test_kernelbenchs_files_are_checked_as_they_are():
    Path("problem.py").write_text(PROBLEM)
    for name, factor in (("right", 1), ("slightly_off", 1.0001)):
        Path(f"{name}.py").write_text(SOLUTION.format(factor=factor))
    assert peat("check", "right.py", "--reference", "problem.py").code == 0
    assert "no gradient" in peat("check", "right.py", "--reference", "problem.py", "--backward", "--vary", "none").out
    assert "1.0001 times" in peat("check", "slightly_off.py", "--reference", "problem.py", "--vary", "none").out
    assert not passes("peat-repro/test_ModelNew.py")


@pytest.mark.parametrize(
    "name",
    [
        "the gradient stored over the logits (Liger-Kernel#272)",
        "the first sample's table for all (Liger-Kernel#477)",
        "an expert with no tokens (grouped_gemm#36)",
        "one tensor's step count for all (DeepSpeed#8471)",
        "dW only beside dA (pytorch#183825)",
        "scratch space that a second forward pass overwrites",
        "an output buffer that every call returns",
        "a cached copy of a weight",
        "a wrong path under no_grad",
        "training=False ignored",
        "a storage offset ignored",
        "a write in the gaps",
        "the mask ignored",
    ],
)
def test_the_reproducer_is_short_and_fails_until_the_kernel_is_mended(name, tmp_path, monkeypatch):
    bug = (public_bugs.PUBLIC | public_bugs.KINDS)[name]
    truth = {"op" if isinstance(bug.reference, str) else "reference": bug.reference}
    family = next(family for family, words in FAMILIES.items() if any(word in name for word in words))
    verdict = check_kernel(bug.wrong, args=bug.plain(), vary=family, **truth)
    test = verdict.write_reproducer("repro", kernel="zoo.public_bugs:under_test")
    shutil.move("repro", "moved")
    text = (test := Path("moved", test.name)).read_text()
    assert (len(text.splitlines()) <= 45, str(tmp_path) in text, "peat_lightning" in text) == (True, False, False), text
    assert [path.name for path in test.parent.iterdir()] == [test.name] or "table" in name
    outcomes = []
    for kernel in (bug.wrong, bug.right):
        monkeypatch.setattr(public_bugs, "under_test", kernel, raising=False)
        outcomes.append(passes(test))
    assert outcomes == [False, True], text


FAMILIES = {
    "size": ["table"],
    "value": ["expert", "step count"],
    "option": ["training", "mask"],
    "layout": ["offset", "gaps"],
    "sequence": [""],
}


@pytest.mark.parametrize("where", ["kernel", "--import"])
def test_a_hang_at_import_is_cut_off(where):
    Path("slow.py").write_text("import time\ntime.sleep(600)\n")
    flags = ["slow.py:kernel"] if where == "kernel" else ["mine.py:fused", "--import", "slow.py"]
    ran = peat("check", *flags, "--reference", "mine.py:swiglu", "--args", "mine.py:example", "--timeout", 1)
    assert (ran.code, "slow.py" in ran.err, "--timeout 1 s" in ran.err) == (2, True, True)
