"""The worst call, shrunk, as a pytest file that needs only torch and the kernel."""

import ast
import inspect
import os
import re
import sys
from itertools import count
from pathlib import Path
from typing import Any

from safetensors.torch import save

from peat_lightning.ops.call import Call
from peat_lightning.support.messages import PeatError
from peat_lightning.support.names import slug
from peat_lightning.verdict.examination import Examination
from peat_lightning.verdict.judgement import Located
from peat_lightning.verdict.kernels import Kernel
from peat_lightning.verdict.options import Options
from peat_lightning.verdict.reference import Reference
from peat_lightning.verdict.references import reference_for
from peat_lightning.verdict.script import MARK, Script
from peat_lightning.verdict.shrinking import shrunk
from peat_lightning.verdict.trial import Trial, run_kernel
from peat_lightning.verdict.variations.sequences import other_values
from peat_lightning.verdict.varying import call_again, options_for

#: A race need not show in every call.
_CALLS = 3


def write_reproducer(
    given: Any, kernel: Kernel, worst: Located, options: Options, folder: Path, source: str | None
) -> Path:
    finding, subject, found = worst
    assert subject is not None
    assert found is not None
    loading = _loading(source or _source_of(given), folder)
    call, procedure = call_again(subject, found, options, finding.variation)
    options = options_for(finding.variation, found.variations.get(finding.variation), call, options)
    poison = finding.variation in found.poisoned
    known = {breach.kind for _, breach in found.breaches} - {"refusal"}

    def failure(call: Call) -> tuple[Reference, Trial] | None:
        reference = reference_for(call, options)
        for _ in range(_CALLS) if not reference.obstacle or finding.kind == "nan_lost" else ():
            seen, trial = Examination.of(call), run_kernel(kernel, call, reference, procedure=procedure, poison=poison)
            seen.judge("", trial.results if finding.kind != "nan_lost" else {}, reference)
            kinds = {breach.kind for breach in (*trial.breaches, *(breach for _, breach in seen.breaches))}
            measured = seen.measurements.get(("", finding.output or ""))
            if finding.kind in kinds or (measured and measured.excess and kinds <= known):
                return reference, trial
        return None

    call = shrunk(call, lambda smaller: failure(smaller) is not None) if finding.kind != "nan_lost" else call
    reference, trial = failure(call) or (reference_for(call, options), Trial())
    test = _free_name(folder, re.sub(r"\W", "_", slug(call.op.name)))
    script = Script(finding, reference, trial, options, procedure, other_values(call), given)
    text, stored = script.render(loading), script.stored
    folder.mkdir(parents=True, exist_ok=True)
    if test.exists():
        test.with_suffix(".safetensors").unlink(missing_ok=True)
    if stored:
        test.with_suffix(".safetensors").write_bytes(save(stored))
    test.write_text(text, "utf-8")
    return test


def _loading(source: str, folder: Path) -> list[str]:
    """The lines that define `kernel`. The user's text enters them only as a literal or a checked name."""
    where, name, arguments = _parts(source)
    if not where.endswith(".py"):
        return [f"kernel = import_module({where!r}).{name}{arguments}"]
    relative = Path(os.path.relpath(Path(where).parent.resolve(), folder.resolve())).as_posix()
    return [
        f"sys.path.insert(0, str(Path(__file__).parent / {relative!r}))",
        f"kernel = import_module({Path(where).stem!r}).{name}{arguments}",
    ]


def _parts(source: str) -> tuple[str, str, str]:
    """A class may have the literal arguments that build it: `file.py:Model(16, 0.5)`."""
    match = re.fullmatch(r"(.+):((?:[^\W\d]\w*\.)*[^\W\d]\w*)(\(.*\))?", source, re.DOTALL)
    try:
        arguments = ast.literal_eval(f"[{match[3][1:-1]}]") if match and match[3] else None
    except (SyntaxError, ValueError):
        match = None
    if match is None:
        raise PeatError(f"kernel={source!r} names no function; write module:function or file.py:function")
    return match[1], match[2], "" if arguments is None else f"({repr(arguments)[1:-1]})"


def _free_name(folder: Path, op: str) -> Path:
    """An earlier reproducer is replaced. A file of the user's is not."""
    names = (folder / f"test_{op}{f'_{index}' if index > 1 else ''}.py" for index in count(1))
    return next(path for path in names if not path.exists() or path.read_bytes().startswith(MARK.encode()))


def _source_of(kernel: Any) -> str:
    name, module = getattr(kernel, "__qualname__", "<"), sys.modules.get(getattr(kernel, "__module__", ""))
    if "<" in name or module is None:
        raise PeatError(
            "the kernel cannot be imported by its name; pass kernel='module:function' or 'file.py:function'"
        )
    if "." in module.__name__ or not hasattr(module, "__file__"):
        return f"{module.__name__}:{name}"
    return f"{inspect.getfile(module)}:{name}"
