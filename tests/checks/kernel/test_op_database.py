"""A seeded part of PyTorch's op database. `benchmarks/op_database.py` runs all of it."""

import subprocess
import sys

import pytest

from paths import ROOT


@pytest.mark.slow
def test_a_part_of_the_op_database_passes_and_shows_one_wrong_element():
    """In a process of its own, since importing the database freezes torch's global flags."""
    command = [sys.executable, ROOT / "benchmarks" / "op_database.py", "--seed", "0", "--part", "40", "--least", "0.9"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("pass and show one wrong element") == 2
    assert "false alarm" not in done.stdout
