"""Runs as `sitecustomize` in each Python that the user's command starts, as coverage.py's hook does.

A launcher goes on untouched. A rank never begins its script: it serves the check, which runs that script many times.
This file is copied, and imports only the standard library.
"""

import json
import os
import sys
import traceback
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any

SETTINGS, SERVING = "settings.json", "PEAT_SERVING"


class _Finder:
    """Lends single packages. A whole folder of ours would change what the user's libraries find installed."""

    def __init__(self, folders: dict[str, str]) -> None:
        self._folders = folders

    def find_spec(self, name: str, *_: Any) -> Any:
        return PathFinder.find_spec(name, [self._folders[name]]) if name in self._folders else None


def _run_the_users_own(here: Path) -> None:
    if (
        spec := PathFinder.find_spec("sitecustomize", [entry for entry in sys.path if entry != str(here)])
    ) and spec.loader:
        spec.loader.exec_module(module_from_spec(spec))


def _start(here: Path) -> None:
    settings = json.loads((here / SETTINGS).read_text())
    sys.meta_path.insert(0, _Finder(settings["ours"]))
    sys.meta_path.append(_Finder(settings["lent"]))
    is_module = sys.argv[0] == "-m"
    main = sys.orig_argv[-len(sys.argv)].removeprefix("-m") if is_module else sys.argv[0]
    if Path(main).name not in settings["scripts"] or SERVING in os.environ:
        return
    try:
        import_module("peat_lightning.checks.training.launching.agent").serve(
            here, ["-m"] * is_module + [main, *sys.argv[1:]]
        )
    except ImportError as error:
        print(f"{sys.executable} lacks what the check needs ({error}); install {settings['needs']} there", flush=True)
    except BaseException:
        traceback.print_exc()
    else:
        os._exit(0)
    os._exit(1)  # Python would go on to the script after an error here


if __name__ == "sitecustomize":
    try:
        _run_the_users_own(Path(__file__).parent)
    finally:
        _start(Path(__file__).parent)
