"""A training command as it is typed. One that could run out of our sight is refused."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from peat_lightning.support.messages import PeatError

#: Python programs that only start the ranks.
LAUNCHERS = (
    *("torchrun", "torch.distributed.run", "torch.distributed.launch"),
    *("accelerate", "accelerate-launch", "accelerate.commands.launch", "accelerate.commands.accelerate_cli"),
    *("deepspeed", "deepspeed.launcher.runner", "deepspeed.launcher.launch", "fabric"),
)
FOLDER = "{folder}"
_WRAPPERS = ("srun", "mpirun", "mpiexec", "uv", "poetry", "pixi", "numactl", "taskset", "nice")
_A_VARIABLE = re.compile(r"[A-Za-z_]\w*=.*", re.DOTALL)
_A_PYTHON = re.compile(r"python[\d.]*t?")
_OF_NODES = re.compile(r"srun|mpirun|mpiexec|--(nnodes|num.machines|num.nodes|hostfile)(?!=1$)(=.*)?")
_AN_OPERATOR = re.compile(r"\d?[;&|<>]+\d?")
_UNWATCHED = re.compile(r"(.*/)?(ba|z|da)?sh|.*\.sh|--no.python|--container.*|PYTHONPATH=.*|--export=(?!ALL).*")
_WITHOUT_OUR_HOOK = re.compile(r"-[bBdiOPqRsuvx]*[cIES]")
_A_LOG = re.compile(r"-[oe].*|--(output|error)(=.*)?")


def is_python(word: str) -> bool:
    return bool(_A_PYTHON.fullmatch(Path(word).name))


class Command(NamedTuple):
    text: str
    variables: dict[str, str]
    words: list[str]

    @classmethod
    def of(cls, text: str) -> "Command":
        words, variables = words_of(text), dict[str, str]()
        while words and (words[0] == "env" or _A_VARIABLE.fullmatch(words[0])):
            name, is_set, value = words.pop(0).partition("=")
            variables |= {name: _at_home(value)} if is_set else {}
        if not words:
            raise PeatError("the command is empty; give a script and its flags, such as 'train.py --batch 8'")
        if words[0].endswith(".py") or words[0] == "-m":
            words.insert(0, sys.executable)
        words[0] = _program(words[0], variables.get("PATH"))
        _require_in_sight(words)
        return cls(text, variables, words)

    @property
    def is_our_own_python(self) -> bool:
        """Environments may share one binary through links, so the folder tells them apart."""
        program, python = Path(self.words[0]), Path(sys.executable)
        is_own = program.absolute().parent.samefile(python.parent) and program.samefile(python)
        is_plain = self.words[1].endswith(".py") or (self.words[1] == "-m" and self.words[2] not in LAUNCHERS)
        return is_own and is_plain and not self.variables

    @property
    def may_span_nodes(self) -> bool:
        pairs = (pair for pair in pairwise([Path(self.words[0]).name, *self.words[1:]]) if pair[1] != "1")
        return any(_OF_NODES.fullmatch(word) for word, _ in pairs) or "SLURM_JOB_ID" in os.environ


def words_of(text: str) -> list[str]:
    try:
        words = shlex.split(text.replace("\\\n", " "))
    except ValueError as error:
        raise PeatError(f"{text!r} is not a valid command ({error}); quote it as a shell would") from None
    if operator := next(filter(_AN_OPERATOR.fullmatch, words), None):
        raise PeatError(f"the command holds {operator!r}, which needs a shell; give only the part that trains")
    return [_at_home(os.path.expandvars(word)) for word in words]


def _at_home(word: str) -> str:
    return os.path.expanduser(word)  # noqa: PTH111  # a Path would also tidy a word that is no path


def _program(word: str, path: str | None) -> str:
    """`peat` may be run from an environment that is not activated."""
    found = shutil.which(word, path=path)
    if word in ("python", "python3") and not (found and _has_torch(found)):
        return sys.executable
    if not (found := found or shutil.which(word, path=str(Path(sys.executable).parent))):
        raise PeatError(f"{word!r} is not a program on the PATH; give the command as you type it")
    return found


def _has_torch(python: str) -> bool:
    code = "import importlib.util as u, sys; sys.exit(not u.find_spec('torch'))"
    return subprocess.run([python, "-c", code], capture_output=True).returncode == 0


def is_a_python_program(word: str) -> bool:
    if not (path := shutil.which(word)):
        return False
    with Path(path).open("rb") as file:
        return (start := file.read(512)).startswith(b"#!") and b"python" in b"".join(start.splitlines()[:2])


def _require_in_sight(words: Sequence[str]) -> None:
    """What is out of sight would really train, and write over the user's checkpoints."""
    program = Path(words[0]).name
    if not (is_python(program) or program in (*LAUNCHERS, *_WRAPPERS) or is_a_python_program(words[0])):
        raise PeatError(
            f"{program!r} is no Python program, so your files would not be safe from it; give the command that it runs"
        )
    is_pythons = False
    for before, word in pairwise(["", *words]):
        is_pythons = is_python(before) or (is_pythons and before != "-m")
        if _UNWATCHED.fullmatch(word) or (is_pythons and _WITHOUT_OUR_HOOK.match(word)):
            raise PeatError(f"with {word!r} the script could run unwatched; leave it out, or give the Python command")
        if program == "srun" and _A_LOG.fullmatch(word):
            raise PeatError(f"{word!r} would write over your log; leave it out")
        if word.endswith(".py") and not word.startswith("-"):
            if not Path(word).is_file():
                raise PeatError(f"{word!r} is not a file; give a script and its flags, such as 'train.py --batch 8'")
            return
        if before in ("-m", "--module") and word not in LAUNCHERS:
            return
        if Path(word).name not in (*LAUNCHERS, *_WRAPPERS) and not word.startswith("-") and is_a_python_program(word):
            return
    raise PeatError(f"{shlex.join(words)!r} names no Python script or module; give the command as you type it")


def run_script(more: Sequence[str] = (), folder: Path | None = None) -> None:
    """In a rank, whose `sys.argv` is the script and its flags, or `-m` and a module."""
    words = [*sys.argv, *(word.replace(FOLDER, str(folder)) for word in more)]
    is_module = words[0] == "-m"
    sys.argv = words[is_module:]
    sys.path.insert(0, str(Path.cwd() if is_module else Path(words[0]).resolve().parent))
    if is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")
