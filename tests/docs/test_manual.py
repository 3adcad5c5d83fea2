"""The manual's code and the examples run as they are written, and the links lead somewhere."""

import os
import re
import subprocess
import sys

import pytest

import peat_lightning
from pages import first_missing_line, outputs_of
from paths import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PYTEST = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short"]


def python(*arguments, cwd):
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    return subprocess.run([sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("page", [page for page in PAGES if page.name != "contributing.md"], ids=lambda page: page.name)
def test_a_pages_code_runs_and_prints_what_it_shows(page, tmp_path, monkeypatch):
    if "import triton" in page.read_text():
        pytest.importorskip("triton")
    monkeypatch.chdir(tmp_path)
    for shown, printed in outputs_of(page):
        assert first_missing_line(shown, printed) is None, printed


def test_a_changed_word_is_noticed_and_a_changed_number_is_not():
    printed = "FAIL  gelu: wrong\n  21,000x the budget, here and there"
    assert first_missing_line("FAIL gelu: wrong\n 1.5e3x the budget, ...", printed) is None
    assert first_missing_line("PASS gelu", printed) == "PASS gelu"
    assert first_missing_line("the budget\nwrong", printed) == "wrong"


def test_the_reference_has_every_public_name():
    page = (ROOT / "docs/api.md").read_text()
    names = [name for name in peat_lightning.__all__ if not name.startswith("_")]
    assert [name for name in names if not re.search(rf"(peat_lightning\.|`){name}\b", page)] == []


@pytest.mark.parametrize(("workflow", "page"), [("check-kernels", "ci"), ("check-baseline", "baselines")])
def test_the_manual_shows_a_workflow_as_it_is(workflow, page):
    assert (ROOT / f"examples/{workflow}.yml").read_text() in (ROOT / f"docs/{page}.md").read_text()


@pytest.mark.slow
def test_the_triton_example(tmp_path):
    pytest.importorskip("triton")
    ran = python(*PYTEST, ROOT / "examples/triton_kernel", "-k", "float16", cwd=tmp_path)
    assert ran.returncode == 0, ran.stdout


@pytest.mark.slow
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
    passes = "\nPASS  " in f"\n{ran.stdout}"  # DeepSpeed prints a line of its own, if it is installed
    assert (ran.returncode, passes, words in ran.stdout) == (0, True, True), ran.stdout + ran.stderr[-3000:]


def test_the_guards_example_shows_each_cause(tmp_path):
    rows = python(ROOT / "examples/guard_causes.py", cwd=tmp_path).stdout.splitlines()[1:]
    assert [row.split()[1] for row in rows] == ["transient", "input", "math", "overflow", "kernel", "data", "diverged"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_somewhere(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text())
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], anchor
