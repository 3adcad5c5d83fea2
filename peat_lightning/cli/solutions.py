"""`peat check` on folders of KernelBench's files: one row for each solution, each judged in a process of its own."""

import json
import os
import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from time import monotonic
from typing import Any

from peat_lightning.cli.request import Answer, Request
from peat_lightning.support.messages import PeatError, warn
from peat_lightning.support.names import printable

_STATUSES = ("pass", "imprecise", "fail", "inconclusive", "error")
#: A solution's name, its file, and its problem's.
Solution = tuple[str, Path, Path]


def solutions_in(paths: Sequence[str], reference: str | None) -> list[Solution]:
    """Empty unless the paths are folders of such files."""
    folders = [Path(path) for path in paths if Path(path).is_dir()]
    if not folders or any((folder / "manifest.json").exists() for folder in folders):
        return []
    found = [
        pair for folder in folders for pair in (_beside(folder, Path(reference)) if reference else _within(folder))
    ]
    for path in paths if found else ():
        if not any(solution.is_relative_to(path) for _, solution, _ in found):
            warn(f"{path!r} is not a folder with a solution, and was left out")
    return found


def _within(folder: Path) -> Iterator[Solution]:
    for solution in sorted(folder.rglob("solution.py")):
        name = solution.parent.relative_to(folder).as_posix() if solution.parent != folder else folder.resolve().name
        yield name, solution, solution.with_name("problem.py")


def _beside(folder: Path, problems: Path) -> Iterator[Solution]:
    """All are for one problem, or each is for the problem of its own name in a second folder."""
    if not problems.exists():
        raise PeatError(f"--reference {str(problems)!r} does not exist; give a problem's file, or a folder of them")
    for solution in (file for file in sorted(folder.rglob("*.py")) if not file.samefile(problems)):
        name = solution.relative_to(folder)
        twin = name.with_name("problem.py") if name.name == "solution.py" else name
        if name.name not in ("problem.py", "__init__.py"):
            yield name.with_suffix("").as_posix(), solution, problems / twin if problems.is_dir() else problems


def check_solutions(solutions: Sequence[Solution], request: Request, judged: Callable[[Request], Answer]) -> int:
    if request.profile or request.report:
        raise PeatError("--out and --report are for one kernel; check that solution alone, or use --json")
    rows, width = [], max(len(name) for name, _, _ in solutions)
    for solution in solutions:
        rows.append(row := _row(solution, request, judged))
        if not request.as_json:
            print(printable(f"{row['name']:{width}}  {row['status'].upper():12}  {row['reason']}").rstrip(), flush=True)
    counts = Counter(row["status"] for row in rows)
    summary = {status: counts[status] for status in _STATUSES}
    if request.as_json:
        print(json.dumps({"solutions": rows, "summary": summary}, indent=2))
    else:
        print(
            f"\n{len(rows)} solutions: {', '.join(f'{count} {status}' for status, count in summary.items() if count)}"
        )
        if first := next((row for row in rows if row["status"] != "pass"), None):
            command = shlex.join(["peat", "check", first["solution"], "--reference", first["problem"]])
            print(printable(f"For one whole verdict, and its reproducer: {command}"))
    return 1 if counts["fail"] or counts["imprecise"] else 0 if counts["pass"] == len(rows) else 3


def _row(solution: Solution, request: Request, judged: Callable[[Request], Answer]) -> dict[str, Any]:
    (name, kernel, problem), start = solution, monotonic()
    try:
        single = replace(request, kernel=os.fspath(kernel), reference=os.fspath(problem), repro=None, as_json=True)
        verdict = json.loads(judged(single).text)
    except PeatError as error:
        verdict = {"status": "error", "reason": str(error)}
    if verdict["status"] != "pass":
        verdict["reason"] = verdict["reason"] or verdict["findings"][0]["message"]
    files = {"solution": os.fspath(kernel), "problem": os.fspath(problem)}
    return {"name": name, **files, "seconds": round(monotonic() - start, 1), **verdict}
