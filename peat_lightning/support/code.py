"""The user's code as data: whose a function is, its syntax tree, and the words in it."""

import ast
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

_LIBRARIES = {"torch", "triton", "numpy", "scipy", "pytest", "_pytest", "pluggy", "hypothesis", "peat_lightning"}
_MOST_DEPTH = 3


@cache
def is_users(module: str) -> bool:
    """Whether a module of that name may hold a kernel or a reference. Our example kernels count."""
    package = module.partition(".")[0]
    is_library = package in _LIBRARIES or (package in sys.stdlib_module_names and package != "__main__")
    return not is_library or module.startswith("peat_lightning.recipes.")


@cache
def is_installed(module: str) -> bool:
    """Whether it is a library's, and no part of the user's own project."""
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return not is_users(module) or not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)


def parsed(source: str, line: int) -> ast.stmt:
    """One definition, however far it is indented, with the lines that it has in its file."""
    is_nested = source[0].isspace()
    tree: Any = ast.parse("if True:\n" * is_nested + source)
    return ast.increment_lineno(tree.body[0].body[0] if is_nested else tree.body[0], line - 1 - is_nested)


def words_in(value: Any, depth: int = 0) -> Iterator[str]:
    """The strings in a function, and in the tables and the user's functions that it names."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, CodeType):
        yield from (word for constant in value.co_consts for word in words_in(constant, depth))
    elif depth > _MOST_DEPTH:
        return
    elif isinstance(value, tuple | list | dict | set | frozenset):
        items = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
        yield from (word for item in items for word in words_in(item, depth + 1))
    elif isinstance(value, FunctionType) and (not depth or is_users(value.__module__ or "")):
        named = [value.__globals__.get(name) for name in value.__code__.co_names]
        for held in (value.__code__, *named, *captured_by(value)):
            yield from words_in(held, depth + 1)


def captured_by(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # it is not assigned yet
            continue
