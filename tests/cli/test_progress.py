"""A long check shows progress on a terminal, and nowhere else."""

import os
import pty
import subprocess
import sys
from contextlib import suppress

import pytest

SCRIPT = """
import time, torch
from peat_lightning import assert_kernel
from peat_lightning.support import progress

def test_it():
    def slow_double(x):
        time.sleep(0.3)
        return x * 2

    for progress.QUIET_SECONDS, slow_double.__name__ in ((0.1, "long_one"), (60, "short_one")):
        assert_kernel(slow_double, reference=lambda x: x + x, args=(torch.ones(3, requires_grad=True),), vary=False)

if __name__ == "__main__":
    test_it()
"""


def on_a_terminal(command, folder):
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    child = subprocess.Popen(command, stdout=theirs, stderr=theirs, cwd=folder, env=environment)
    os.close(theirs)
    shown = b""
    with suppress(OSError):  # Linux's word for the end
        while chunk := os.read(ours, 4096):
            shown += chunk
    os.close(ours)
    assert child.wait() == 0
    return shown.decode()


@pytest.mark.slow
@pytest.mark.parametrize("runner", [[], ["-m", "pytest"]], ids=["script", "pytest"])
def test_only_a_long_check_shows_progress(runner, tmp_path):
    (tmp_path / "test_it.py").write_text(SCRIPT)
    shown = on_a_terminal([sys.executable, *runner, "test_it.py"], tmp_path)
    assert "Checking long_one" in shown
    assert "a repeated call" in shown
    assert "short_one" not in shown


def test_a_log_gets_no_progress(tmp_path):
    (tmp_path / "test_it.py").write_text(SCRIPT)
    finished = subprocess.run([sys.executable, "test_it.py"], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "Checking" not in finished.stdout + finished.stderr
