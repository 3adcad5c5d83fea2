"""`peat check-training`: each side is an unedited script, and each run of it has a process of its own."""

import json
import runpy
import shlex
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from peat_lightning.checks.training.check import checked_settings, compare
from peat_lightning.cli.check import EXIT_CODES, show
from peat_lightning.cli.outputs import Outputs
from peat_lightning.cli.request import Answer
from peat_lightning.support.messages import PeatError
from peat_lightning.verdict.verdict import Verdict


@dataclass(frozen=True)
class Script:
    words: list[str]
    is_module: bool

    @classmethod
    def of(cls, command: str) -> "Script":
        try:
            words = shlex.split(command)
        except ValueError as error:
            raise PeatError(f"{command!r} is not a valid command ({error}); quote it as a shell would") from None
        if words and Path(words[0]).name.startswith("python") and not words[0].endswith(".py"):
            _require_this_python(words.pop(0))
        if words[:1] == ["-m"] and words[1:]:
            return cls(words[1:], is_module=True)
        if words and words[0] in ("torchrun", "accelerate", "deepspeed"):
            raise PeatError(f"leave {words[0]!r} out of the command; --processes launches the script")
        if not words or not Path(words[0]).is_file():
            raise PeatError(
                f"{(words or [''])[0]!r} is not a file; give a script and its flags, such as 'train.py --batch 8'"
            )
        return cls(words, is_module=False)

    def __call__(self) -> None:
        sys.argv = list(self.words)
        sys.path.insert(0, str(Path.cwd() if self.is_module else Path(self.words[0]).resolve().parent))
        (runpy.run_module if self.is_module else runpy.run_path)(self.words[0], run_name="__main__")


def _require_this_python(word: str) -> None:
    """Environments may share one binary through links, so the folder tells them apart."""
    found, own = shutil.which(word), Path(sys.executable)
    is_own = found and Path(found).absolute().parent.samefile(own.parent) and Path(found).samefile(own)
    if not is_own and word not in ("python", "python3"):
        raise PeatError(
            f"{word!r} is not the Python that runs this check, {sys.executable}, in which both scripts run; "
            "leave it out of the command"
        )


def run_check_training(candidate: str, reference: str | None, report: Path | None, as_json: bool, **given: Any) -> int:
    ours, theirs = Script.of(candidate), None if reference is None else Script.of(reference)
    settings, title = checked_settings(**given), repr(candidate) + f" against {reference!r}" * bool(theirs)
    (outputs := Outputs(None, report, None, as_json)).check()
    verdict = compare(title, ours, theirs, settings, are_scripts=True)
    return finish(verdict, outputs)


def finish(verdict: Verdict, outputs: Outputs) -> int:
    as_json = outputs.as_json
    if outputs.report:
        outputs.save(verdict.profile, verdict)
    document = json.dumps(verdict.to_dict() | outputs.files, indent=2, default=str)
    show(Answer(verdict.status, document if as_json else "\n".join([str(verdict), *outputs.lines()])), as_json=as_json)
    return EXIT_CODES[verdict.status]
