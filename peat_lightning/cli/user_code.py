"""The user's code, named on the command line. A recording never names code to run."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import reduce
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from peat_lightning.interpreter.fake_cuda import reaches_triton
from peat_lightning.interpreter.launches import Launches
from peat_lightning.interpreter.running import can_interpret, launching
from peat_lightning.support.messages import PeatError, listing, one_line
from peat_lightning.verdict.crashes import watchdog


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
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[spec.name]
        raise
    return module


def load_function(source: str) -> Callable[..., Any]:
    where, _, name = source.rpartition(":")
    if not where or not name:
        raise PeatError(f"{source!r} names no function; write module:function or file.py:function")
    module = load_module(where)
    try:
        return reduce(getattr, name.split("."), module)  # type: ignore[return-value]
    except AttributeError:
        defined = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise PeatError(f"{where!r} has no {name!r}; it defines {listing(defined) or 'no function'}") from None


def load(source: str, how: Callable[[str], Any] = load_function) -> Any:
    """A file that needs a GPU to be imported is tried once more, with the CPU standing in."""
    try:
        return _watched(f"the import of {source!r}", how, source)
    except PeatError:
        if torch.cuda.is_available() or not can_interpret():
            raise
    with launching(Launches(), fake_cuda=True):
        return _watched(f"the import of {source!r}", how, source)


def made_by(maker: Any, source: str, *arguments: Any, kernel: object) -> Any:
    """Each starts from the same seed. For a Triton `kernel` with no GPU, what is made for `cuda` lies on the CPU."""
    torch.manual_seed(0)
    fake_cuda = reaches_triton(kernel) and can_interpret() and not torch.cuda.is_available()
    try:
        with launching(Launches(), fake_cuda=True) if fake_cuda else nullcontext():
            return _watched(repr(source), maker, *arguments) if callable(maker) else maker
    except Exception as error:
        raise PeatError(f"{source!r} raised ({one_line(error)}); fix it") from error


def _watched(what: str, action: Callable[..., Any], *arguments: Any) -> Any:
    """The user's code can hang before any kernel runs."""
    tell: Any = watchdog.get()
    tell(what)
    try:
        return action(*arguments)
    finally:
        tell(None)
