"""The user's code, named on the command line. A recording never names code to run."""

import sys
from collections.abc import Callable
from functools import reduce
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from peat_lightning.support.messages import PeatError, listing, one_line


def load_module(source: str) -> ModuleType:
    """A module's name, which may be in the current folder, or a `.py` file, which may import its neighbours."""
    is_file = source.endswith(".py")
    if is_file and not Path(source).is_file():
        raise PeatError(f"{source!r} does not exist; give module:function or file.py:function")
    sys.path.insert(0, str(Path(source).resolve().parent if is_file else Path.cwd()))
    try:
        return _run_file(Path(source).resolve()) if is_file else import_module(source)
    except (Exception, SystemExit) as error:
        raise PeatError(f"{source!r} could not be imported ({one_line(error)})") from error


def _run_file(path: Path) -> ModuleType:
    known = sys.modules.get(path.stem)
    if known and getattr(known, "__file__", None) == str(path):
        return known
    spec = spec_from_file_location(f"peat_user_{path.stem}" if known else path.stem, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def load_function(source: str) -> Callable[..., Any]:
    where, _, name = source.rpartition(":")
    if not where or not name:
        raise PeatError(f"{source!r} names no function; write module:function or file.py:function")
    module = load_module(where)
    try:
        return reduce(getattr, name.split("."), module)  # type: ignore[return-value]
    except AttributeError:
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise PeatError(f"{where!r} has no {name!r}; it defines {listing(own) or 'no function'}") from None
