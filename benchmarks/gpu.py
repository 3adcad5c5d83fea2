"""Everything that needs a GPU, in under ten minutes: its tests, the self-test, real kernels and the benchmarks.

The timed job runs first and alone. The others run side by side, and one that is not done in time is stopped.
"""

import argparse
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

ROOT = Path(__file__).parent.parent
TIMED = {"sizes": "benchmarks/sizes.py --dtype float32 bfloat16 --device {device}"}
OTHERS = {
    "selftest": "-m peat_lightning selftest --device {device}",
    "tests": "-m pytest -m gpu -n 4 -q",
    "second_device": "-m pytest -q --device {device} tests/checks/kernel/test_second_device.py",
    "guard": "-m pytest -q --device {device} tests/runtime/guard/test_guard_lost_steps.py",
    "real_kernels": "benchmarks/real_kernels.py --device {device}",
    "op_database": "benchmarks/op_database.py --seed 12 --device {device}",
}


def run(name, command, options, deadline):
    start, log = time.monotonic(), options.out / f"{name}.txt"
    with log.open("w") as output:
        try:
            words = [sys.executable, *command.format(device=options.device).split()]
            code = subprocess.run(words, stdout=output, stderr=output, cwd=ROOT, timeout=deadline - start).returncode
        except subprocess.TimeoutExpired:
            code = None
    outcome = "was stopped" if code is None else f"exited with {code}"
    print(f"\n## {name} {outcome} after {time.monotonic() - start:.0f} s; see {log}", flush=True)
    print("\n".join(log.read_text().splitlines()[-40:]), flush=True)
    return code == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--only", nargs="+", choices=TIMED | OTHERS, default=list(TIMED | OTHERS))
    parser.add_argument("--seconds", type=float, default=570, help="default: %(default)s")
    parser.add_argument("--out", type=Path, default=Path("runs/gpu"), help="for each job's output")
    options = parser.parse_args()
    if options.device.startswith("cuda") and not torch.cuda.is_available():
        parser.error("torch sees no CUDA device; `make test` runs all that needs none")
    options.out.mkdir(parents=True, exist_ok=True)
    deadline, passed = time.monotonic() + options.seconds, []
    for jobs in (TIMED, OTHERS):
        with ThreadPoolExecutor(len(jobs)) as pool:
            passed += pool.map(
                lambda name, jobs=jobs: run(name, jobs[name], options, deadline), jobs.keys() & options.only
            )
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
