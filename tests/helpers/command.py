"""Runs `peat` in this process, through its real entry point."""

import contextlib
import io
from typing import NamedTuple
from unittest.mock import patch

from peat_lightning.cli.main import main


class Ran(NamedTuple):
    code: int
    out: str
    err: str


def peat(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with (
        patch("sys.argv", ["peat", *map(str, arguments)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as exit:
            return Ran(exit.code, out.getvalue(), err.getvalue())
    raise AssertionError("peat did not exit")
