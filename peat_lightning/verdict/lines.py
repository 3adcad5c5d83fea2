"""Which lines of the user's functions never ran. A bug in those was not looked for."""

import ast
import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from peat_lightning.support.code import is_users, parsed


class Lines:
    def __init__(self) -> None:
        self._ran: dict[CodeType, set[int]] = {}
        self._is_followed: dict[CodeType, bool] = {}
        #: Of installed packages, only the one that is entered first is followed. The others are its libraries.
        self._package: str | None = None
        self._can_watch, self._is_complete = sys.gettrace() is None, False  # a debugger or coverage.py comes first

    def __len__(self) -> int:
        return sum(map(len, self._ran.values()))

    @property
    def is_wanted(self) -> bool:
        return self._can_watch and not self._is_complete

    def add(self, ran: Mapping[CodeType, set[int]]) -> None:
        for code, lines in ran.items():
            self._ran.setdefault(code, set()).update(lines)

    @contextmanager
    def watching(self) -> Iterator[None]:
        def enter(frame: FrameType, event: str, _: Any) -> Any:
            return note if self._follows(frame) else None

        def note(frame: FrameType, event: str, _: Any) -> Any:
            if event == "line":
                self._ran.setdefault(frame.f_code, set()).add(frame.f_lineno)
            return note

        if not self.is_wanted:
            yield
            return
        enter.is_ours = True  # type: ignore[attr-defined]
        sys.settrace(enter)
        try:
            yield
        finally:
            sys.settrace(None)
            self._is_complete = not any(self.never_run())

    def _follows(self, frame: FrameType) -> bool:
        if (code := frame.f_code) not in self._is_followed:
            module = str(frame.f_globals.get("__name__", "torch"))
            if module == "torch._dynamo.eval_frame":  # compiled code runs none of its lines
                sys.settrace(None)
                self._can_watch, self._ran = False, {}
            if is_followed := is_users(module) and not code.co_name.startswith("<"):
                self._package = self._package or module.partition(".")[0]
                is_followed = "-packages" not in code.co_filename or self._package == module.partition(".")[0]
            self._is_followed[code] = is_followed
        return self._is_followed[code]

    def never_run(self) -> Iterator[str]:
        """For each function that was entered: `kernels.py:31-34, 40 (forward)`."""
        for code, ran in self._ran.items():
            definition = _definition(code, code.co_filename)
            spans = _joined(list(_missed(definition.body, ran))) if definition else []
            if lines := ", ".join(f"{first}-{last}" if last > first else str(first) for first, last in spans):
                yield f"{Path(code.co_filename).name}:{lines} ({code.co_name})"


@lru_cache(maxsize=1024)
def _definition(code: CodeType, file: str) -> ast.FunctionDef | None:
    try:
        source, line = inspect.getsourcelines(code)
        tree = parsed("".join(source), line)
    except (OSError, SyntaxError):  # it was typed at a prompt, or generated
        return None
    return tree if isinstance(tree, ast.FunctionDef) else None


def _missed(block: list[ast.stmt], ran: set[int]) -> Iterator[tuple[int, int]]:
    """What only leads to a `raise` computes nothing."""
    for statement in block:
        first, last = statement.lineno, statement.end_lineno or statement.lineno
        is_docstring = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
        if is_docstring or isinstance(
            statement, ast.Pass | ast.Global | ast.Nonlocal | ast.FunctionDef | ast.AnnAssign
        ):
            continue
        if not ran.isdisjoint(range(first, last + 1)):
            for inner in (getattr(statement, name, []) for name in ("body", "orelse")):
                yield from _missed(inner, ran)
        elif not isinstance(block[-1], ast.Raise):
            yield first, last


def _joined(spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    joined: list[tuple[int, int]] = []
    for first, last in spans:
        joined.append((joined.pop()[0] if joined and first <= joined[-1][1] + 2 else first, last))
    return joined
