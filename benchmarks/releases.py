"""Runs a benchmark again, with another release of a library."""

import os
import subprocess
import sys
import tempfile


def again_with(requirement, script, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--target", folder, requirement], check=True)
        paths = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
        sys.exit(
            subprocess.run([sys.executable, script, *arguments], env=os.environ | {"PYTHONPATH": paths}).returncode
        )
