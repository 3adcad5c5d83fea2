"""The README's code and the examples run as they are written, and the manual's links lead somewhere."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from command import peat
from llamas import IDS, llama
from zoo.hugging_face import trainer_of

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text()
PYTEST = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short"]


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", README, re.DOTALL)


def python(*arguments, cwd):
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.run([sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True)


def test_the_readmes_test_gives_the_output_that_it_shows(tmp_path):
    pytest.importorskip("triton")
    kernel = (ROOT / "examples/triton_kernel/swiglu.py").read_text()
    (tmp_path / "swiglu.py").write_text(kernel.replace("grad.contiguous()", "grad"))
    (tmp_path / "test_swiglu.py").write_text(blocks("python")[0])
    printed = re.sub(r"\d[\d,.e+]*", "N", python(*PYTEST, cwd=tmp_path).stdout)
    for line in re.sub(r"\d[\d,.e+]*", "N", blocks("text")[0]).splitlines():
        assert line.removesuffix("...").rstrip() in printed


def test_the_readmes_other_blocks_run(lightning, own_folder):
    names = {
        "model": llama(),
        "ids": IDS,
        "trainer": trainer_of("LlamaForCausalLM"),
        "train": lambda callbacks: lightning.fit(*callbacks),
    }
    for block in blocks("python")[1:]:
        exec(block, names)
    assert str(names["verdict"]).startswith("PASS  2 changed modules")
    commands = [shlex.split(line, comments=True)[2:] for line in README.splitlines() if line.startswith("$ peat ")]
    assert [peat(*command).code for command in commands] == [0, 0]


def test_the_triton_example(tmp_path):
    pytest.importorskip("triton")
    ran = python(*PYTEST, ROOT / "examples/triton_kernel", "-k", "float16", cwd=tmp_path)
    assert ran.returncode == 0, ran.stdout


@pytest.mark.parametrize(
    ("example", "words"),
    [
        ("fused_optimizer", "adamw"),
        ("liger_model", "does not return 'output.logits'"),
        ("plain_loop", "bitflip-fwd-output"),
        ("training_functions", "which is your accumulation count"),
        ("training_trainer", "a short last window"),
    ],
)
def test_an_example_passes(example, words, tmp_path):
    pytest.importorskip("liger_kernel" if example == "liger_model" else "torch")
    ran = python(ROOT / f"examples/{example}.py", cwd=tmp_path)
    assert (ran.returncode, ran.stdout[:4], words in ran.stdout) == (0, "PASS", True), ran.stdout + ran.stderr[-3000:]


def test_the_guards_example_shows_each_cause(tmp_path):
    rows = python(ROOT / "examples/guard_causes.py", cwd=tmp_path).stdout.splitlines()[1:]
    assert [row.split()[1] for row in rows] == ["transient", "input", "math", "overflow", "kernel", "data"]


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_each_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], anchor
