"""Starts fresh processes quickly. A server imports the slow libraries, runs none of the user's code, and forks.

Python's own fork server is one for each process, outlives its use, and runs the user's main module again.
"""

import gc
import json
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import psutil

from peat_lightning.support.messages import PeatError

_SLOW_LIBRARIES = (
    *("torch", "torchvision", "torchdata", "torchmetrics", "lightning", "pytorch_lightning", "timm"),
    *("transformers", "accelerate", "datasets", "deepspeed", "peft", "trl"),
)
_OURS = ("peat_lightning.checks", "peat_lightning.interpreter")
#: Libraries read these once, as they load, and choose their threads and instructions by them.
_OF_THE_ARITHMETIC = ("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "ATEN_", "DNNL_", "ONEDNN_")
_open: list["Servers"] = []


def read_on_import() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(("HF_", "TRANSFORMERS_", "DS_"))}


def slow_imports(variables: Mapping[str, str]) -> list[str]:
    """Those of this process that a server may make for it, if it had `variables` at its start.

    An import may start CUDA, as flash-attn's does, and no later fork could use it. And a script may set HF_HOME first.
    """
    if sys.platform != "linux" or sys.modules["torch"].accelerator.is_available() or read_on_import() != variables:
        return []
    return [name for name in list(sys.modules) if name.partition(".")[0] in _SLOW_LIBRARIES or name.startswith(_OURS)]


class Servers:
    def __init__(self) -> None:
        self._servers: dict[str, Any] = {}
        self._imports: dict[str, None] = {}
        #: An import may make temporary files, which a server that is killed would leave.
        self._folder = tempfile.TemporaryDirectory(prefix="peat-", ignore_cleanup_errors=True)

    def preload(self, imports: Iterable[str]) -> None:
        """In the background."""
        if new := [name for name in imports if name not in self._imports]:
            self._imports |= dict.fromkeys(new)
            for server in self._servers.values():
                _send(server, {"imports": new})

    def prepare(self, key: str, environment: Mapping[str, str]) -> None:
        """Some variables are read as Python starts, or on import. Processes that differ in those need other keys."""
        key = _whole_key(key, environment)
        if key not in self._servers or self._servers[key].poll() is not None:
            streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            environment = {**environment, "TMPDIR": self._folder.name}
            self._servers[key] = psutil.Popen([sys.executable, "-m", __name__], env=environment, text=True, **streams)
            _send(self._servers[key], {"imports": list(self._imports)})

    def start(self, key: str, request: Mapping[str, Any]) -> psutil.Process:
        """Its `job` is a file with a pickled function of the `rank`."""
        _send(server := self._servers[_whole_key(key, request["environment"])], request)
        if not (answer := server.stdout.readline()):
            raise PeatError(f"a new process of {sys.executable} ended while it imported torch and its libraries")
        return psutil.Process(int(answer))

    def close(self) -> None:
        for server in self._servers.values():
            with suppress(psutil.Error, OSError), server:
                server.kill()
        self._folder.cleanup()


def _whole_key(key: str, environment: Mapping[str, str]) -> str:
    return repr((key, sorted(item for item in environment.items() if item[0].startswith(_OF_THE_ARITHMETIC))))


def _send(server: Any, request: Mapping[str, Any]) -> None:
    with suppress(BrokenPipeError):
        print(json.dumps(request), file=server.stdin, flush=True)


@contextmanager
def serving() -> Iterator[Servers]:
    """Checks inside one such block share their servers."""
    _open.append(_open[-1] if _open else Servers())
    try:
        yield _open[-1]
    finally:
        servers = _open.pop()
        if not _open:
            servers.close()


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # an import may print
    children: list[int] = []
    gc.disable()  # collecting is a third of an import's time
    given = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    sys.path[:], own_paths = sys.path[1:], [path for path in sys.path[1:] if path not in given]
    for request in map(json.loads, sys.stdin):
        for name in request.get("imports", ()):
            with suppress(Exception):
                import_module(name)
        if "job" in request:
            children = [child for child in children if not os.waitpid(child, os.WNOHANG)[0]]
            gc.freeze()  # or a collection in the child would walk and copy all that was imported
            if not (child := os.fork()):
                answers.close()
                _work(request, own_paths)
            children.append(child)
            print(child, file=answers, flush=True)


def _work(request: Mapping[str, Any], own_paths: list[str]) -> None:
    try:
        gc.enable()
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # a trainer would save on it. The check ends this process
        log = os.open(request["log"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        for source, stream in ((os.open(os.devnull, os.O_RDONLY), 0), (log, 1), (log, 2)):
            os.dup2(source, stream)
        os.chdir(request["folder"])
        # A process that is killed does not remove the folder that it shares with its workers.
        multiprocessing.current_process()._config["tempdir"] = tempfile.mkdtemp()  # type: ignore[attr-defined]
        os.environ.clear()
        os.environ.update(request["environment"])
        tempfile.tempdir = None
        sys.path[:] = dict.fromkeys([*os.environ["PYTHONPATH"].split(os.pathsep), *own_paths])
        sys.argv = request["words"] or sys.argv[:1]
        pickle.loads(Path(request["job"]).read_bytes())(request["rank"])
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        sys.stderr.flush()
        os._exit(1)


if __name__ == "__main__":
    _serve()
