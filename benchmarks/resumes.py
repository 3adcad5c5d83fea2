"""`check_resume` on runs that lose something, on their fixed twins, and on correct runs with several seeds."""

import argparse
import sys
import time
from functools import partial

import pandas as pd

from peat_lightning import check_resume
from peat_lightning.checks.training.launching.servers import serving
from tables import show
from zoo import resumes
from zoo.resume_reports import KINDS, REPORTS


def row_for(name, train, expected):
    start = time.perf_counter()
    verdict = check_resume(train, processes=resumes.processes_of(train))
    print(f"{name}\n{verdict}", file=sys.stderr, flush=True)
    kinds = {finding.kind for finding in verdict.findings if finding.severity != "note"}
    row = {"run": name, "status": verdict.status, "found": ", ".join(sorted(kinds)), "right": kinds == expected}
    return row | {
        "limit used": round(verdict.coverage.budget_used, 2),
        "seconds": round(time.perf_counter() - start, 1),
    }


def cases(seeds, noise):
    if noise:
        for wobble in (1e-7, 1e-5, 1e-3):
            for seed in range(seeds):
                yield f"gradients {wobble:g} off, seed {seed}", partial(resumes.loop, wobble=wobble, seed=seed), set()
            yield (
                f"gradients {wobble:g} off, a counter lost",
                partial(resumes.loop, wobble=wobble, lose=["counter"]),
                {"counter"},
            )
        return
    for name, (train, kinds) in resumes.WRONG.items():
        yield name, train, kinds
    for bug, (report, kind) in resumes.EMULATED.items():
        yield report, resumes.emulated(bug, is_fixed=False), {kind}
        yield f"{report}, fixed", resumes.emulated(bug, is_fixed=True), set()
    for report, (wrong, fixed, *_) in REPORTS.items():
        yield report, wrong, {KINDS[report]}
        yield f"{report}, fixed", fixed, set()
    for name, train in resumes.CORRECT.items():
        for seed in range(seeds):
            yield f"{name}, seed {seed}", partial(train, seed=seed), set()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="words in the runs' names")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--noise", action="store_true", help="try runs that do not repeat themselves")
    args = parser.parse_args()
    with serving():  # so that the seconds are without the imports, but for the first run's of each library
        rows = [row_for(*case) for case in cases(args.seeds, args.noise) if any(map(case[0].count, args.only))]
    show({"Resumes": pd.DataFrame(rows)}, as_json=False)


if __name__ == "__main__":
    main()
