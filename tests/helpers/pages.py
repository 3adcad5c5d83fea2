"""Runs the blocks of a page of the manual, as a reader would. `docs/contributing.md` gives the rules."""

import contextlib
import io
import logging
import re
import shlex
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from command import peat

_BLOCK = re.compile(r'(<!-- not run -->\n)?^```(\w*)(?: title="(.*?)")?\n(.*?)^```', re.DOTALL | re.MULTILINE)
_NUMBER = r"-?\d[\d,.]*(e[+-]?\d+)?"


class Block(NamedTuple):
    language: str
    file: str
    code: str


def blocks_of(page):
    return [Block(*fields) for is_left_out, *fields in _BLOCK.findall(page.read_text()) if not is_left_out]


def outputs_of(page):
    """For each `text` block, what it shows and what was really printed. The files go to the current folder."""
    names, printed = {"__name__": "page"}, ""
    for index, block in enumerate(blocks_of(page)):
        if block.file:
            Path(block.file).parent.mkdir(exist_ok=True)
            Path(block.file).write_text(block.code)
        elif block.language == "python":
            printed = _run_python(block.code, Path(f"block_{index}.py").absolute(), names)
        elif block.language == "console":
            printed = "".join(map(_run_command, block.code.splitlines()))
        elif block.language == "text":
            yield block.code, printed


def _run_python(code, path, names):
    path.write_text(code)  # Triton reads a kernel's source
    printed, log = io.StringIO(), logging.getLogger("peat_lightning")
    handler = logging.StreamHandler(printed)
    handler.setFormatter(logging.Formatter("PEAT: %(message)s"))
    log.addHandler(handler)
    try:
        with contextlib.redirect_stdout(printed):
            exec(compile(code, path, "exec"), names)
    finally:
        log.removeHandler(handler)
    return printed.getvalue()


def _run_command(line):
    _, program, *arguments = shlex.split(line, comments=True)
    if program == "peat":
        code, out, err = peat(*arguments)
    else:
        command = [sys.executable, *{"python": [], "pytest": ["-m", "pytest"]}[program], *arguments]
        ran = subprocess.run(command, capture_output=True, text=True)
        code, out, err = ran.returncode, ran.stdout, ran.stderr
    assert code == out.startswith("FAIL"), f"{line}\n{out}{err}"
    return out


def first_missing_line(shown, printed):
    """Numbers, and so the widths of columns and the places where lines break, differ between processors."""

    def plain(text):
        return " ".join(re.sub(_NUMBER, "N", re.sub("─+", "", text)).split())

    rest = plain(printed)
    for line in shown.splitlines():
        for part in map(plain, line.split("...")):
            if part not in rest:
                return line
            rest = rest[rest.index(part) + len(part) :]
    return None
