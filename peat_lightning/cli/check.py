"""`peat check`."""

import contextlib
import shlex
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from peat_lightning.cli.imports import load_function
from peat_lightning.cli.profiles import Outputs
from peat_lightning.cli.terminal import console, is_leader, print_json, shared_work
from peat_lightning.detector.check import check_kernel
from peat_lightning.detector.verdict import Verdict
from peat_lightning.messages import one_line, warn
from peat_lightning.names import printable

EXIT_CODES = {"pass": 0, "imprecise": 1, "fail": 1, "inconclusive": 3}
_COLOURS = {"pass": "green", "imprecise": "yellow", "fail": "red", "inconclusive": "yellow"}


def run_check(recording: Path, source: str, repro: Path, outputs: Outputs, **options: Any) -> int:
    outputs.check()
    # A kernel that prints must not spoil the JSON.
    with contextlib.redirect_stdout(sys.stderr), shared_work("Checking") as work:
        verdict = check_kernel(load_function(source), recording, **options, **work)
    if not is_leader():
        return 0  # under torchrun a failing rank would get the leader killed before it has reported
    reproducer = _write_reproducer(verdict, repro, source)
    outputs.save(verdict.profile, verdict)
    if outputs.as_json:
        contents = {"coverage": asdict(verdict.coverage), "findings": list(map(asdict, verdict.findings))}
        print_json({"status": verdict.status, "op": verdict.op, **contents, "reproducer": reproducer, **outputs.files})
    else:
        title, *lines = str(verdict).splitlines()
        lines += [f"  reproduce: pytest {shlex.quote(str(reproducer))}"] if reproducer else []
        console().print(title, style=f"bold {_COLOURS[verdict.status]}", soft_wrap=True)
        console().print("\n".join(map(printable, lines)), soft_wrap=True)
        outputs.print_files()
    return EXIT_CODES[verdict.status]


def _write_reproducer(verdict: Verdict, folder: Path, source: str) -> Path | None:
    if verdict._reproduce is None:
        return None
    file, _, function = source.rpartition(":")
    try:
        return verdict.write_reproducer(
            folder, kernel=f"{Path(file).resolve()}:{function}" if file.endswith(".py") else source
        )
    except OSError as error:  # the verdict is worth more than its reproducer
        warn(f"no reproducer was written ({one_line(error)}); choose another folder with --repro")
        return None
