"""`peat check-resume`: an unedited script, which is killed and started again."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from peat_lightning.checks.resume.check import judged
from peat_lightning.cli.check_training import Script, finish
from peat_lightning.cli.outputs import Outputs

FOLDER = "{folder}"


def run_check_resume(command: str, again: str | None, report: Path | None, as_json: bool, **settings: Any) -> int:
    first = Script.of(command)
    later = Script.of(f"{command} {again}") if again else first
    (outputs := Outputs(None, report, None, as_json)).check()
    verdict = judged(repr(command), partial(_run, first, later), **settings, resumes_trainer=not again)
    return finish(verdict, outputs)


def _run(first: Script, later: Script, folder: Path, is_resumed: bool) -> None:
    script = later if is_resumed else first
    replace(script, words=[word.replace(FOLDER, str(folder)) for word in script.words])()
