"""KernelBench's files as they are, one pair or folders of them."""

import json

import pytest

from command import peat

PROBLEM = """
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x):
        return self.second(self.first(x).relu())

def get_inputs():
    return [torch.randn(4, 8)]

def get_init_inputs():
    return [8]
"""
SOLUTION = """
import os, time, torch
from torch import nn

class ModelNew(nn.Module):
    def __init__(self, width):
        super().__init__()
        {layers}

    def forward(self, x):
        {before}
        return self.b(self.a(x).relu())
"""
IN_ORDER = "self.a, self.b = nn.Linear(width, width), nn.Linear(width, width)"
ROWS = {
    "right": ("pass", "pass", ""),
    "wrong": ("x = x + 1", "fail", "wrong on the given call"),
    "one_size": ("x = x if len(x) == 4 else 2 * x", "fail", "wrong at another size"),
    "dense": ("x = x.as_strided(x.shape, (x.shape[-1], 1)) if x.dim() == 2 else x", "fail", "ignores strides"),
    "exits": ("os.kill(os.getpid(), 9)", "fail", "crashes or hangs"),
    "hangs": ("time.sleep(1000)", "fail", "crashes or hangs"),
}


def written(folder, before="pass", layers=IN_ORDER):
    folder.mkdir()
    (folder / "problem.py").write_text(PROBLEM)
    (folder / "solution.py").write_text(SOLUTION.format(before=before, layers=layers))
    return folder / "solution.py", "--reference", folder / "problem.py"


@pytest.mark.slow
def test_a_folder_gets_a_row_for_each_solution_and_none_stops_the_others(tmp_path):
    for name, (before, *_) in ROWS.items():
        written(tmp_path / name, before)
    written(tmp_path / "broken", "(")
    ran = peat("check", tmp_path, "--json", "--timeout", 4, "--vary", "size,layout")
    document = json.loads(ran.out)
    rows = {row["name"]: (row["status"], row["reason"]) for row in document["solutions"]}
    assert "could not be imported" in rows.pop("broken")[1]
    assert rows == {name: tuple(row[1:]) for name, row in ROWS.items()}
    assert (ran.code, document["summary"]["fail"], document["summary"]["error"]) == (1, 5, 1)


def test_parameters_are_matched_by_their_seed_whatever_their_order(tmp_path, in_tmp_path):
    layers = "a, self.b = nn.Linear(width, width), nn.Linear(width, width); self.a = a"
    assert peat("check", *written(tmp_path / "own", layers=layers), "--vary", "none").code == 0


def test_a_doubtful_match_is_inconclusive(tmp_path, in_tmp_path):
    layers = "torch.rand(1); self.b, self.a = nn.Linear(width, width), nn.Linear(width, width)"
    ran = peat("check", *written(tmp_path / "own", layers=layers), "--vary", "none")
    assert (ran.code, "by their order alone" in ran.out) == (3, True), ran.out


@pytest.mark.slow
@pytest.mark.parametrize(("name", "code"), [("1_19_ReLU", 1)])
def test_a_generated_kernel(data, name, code, in_tmp_path):
    pytest.importorskip("triton")
    folder = data / "generated_kernels" / name
    ran = peat("check", folder / "solution.py", "--reference", folder / "problem.py", "--seconds", 5)
    assert (ran.code, "in Triton's interpreter" in ran.out) == (code, True), ran.out
