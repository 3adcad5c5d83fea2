"""Sends the calls that touch a file through an `Overlay`: Python's own, and those of the libraries that write in C."""

import errno
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import safetensors.torch
import torch

from peat_lightning.step.files.commands import paths_changed_by
from peat_lightning.step.files.overlay import Overlay
from peat_lightning.step.files.writers import FOLDER_WRITERS, WRITERS
from peat_lightning.step.outside_patches import everywhere, once_imported
from peat_lightning.step.patching import Wrapper, around, replaced_item
from peat_lightning.support.messages import log
from peat_lightning.support.names import printable
from peat_lightning.support.private_names import TRAINING, private
from peat_lightning.support.torch_names import FILE_WRITER

#: A call's positional and keyword arguments, of which a handler may replace the paths.
Call = tuple[list[Any], dict[str, Any]]
#: A checkpoint that is saved in the background may take so long.
_MOST_SECONDS = 600
_NUMPYS_OPENERS = private("numpy.lib._datasource._file_openers._file_openers", TRAINING)
_IDLE = {"wait", "_worker", "select", "poll", "_wait_for_tstate_lock", "join"}
_PRIVATE_FILE, _PRIVATE_FOLDER = 0o600, 0o700


def _given(call: Call, place: int, name: str, default: Any = None) -> Any:
    return call[0][place] if len(call[0]) > place else call[1].get(name, default)


def _folder_of(descriptor: int) -> str:
    if sys.platform == "darwin":
        import fcntl

        return os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    return os.readlink(f"/proc/self/fd/{descriptor}")


class _Listing:
    """What `os.scandir` gives."""

    def __init__(self, entries: list[os.DirEntry]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> "_Listing":
        return self

    def __next__(self) -> os.DirEntry:
        return next(self._entries)

    def close(self, *_: Any) -> None: ...

    __enter__, __exit__ = __iter__, close


class _Calls(threading.local):
    """Each handler either changes the call's paths and returns None, or returns what is to be done in its place."""

    is_inside = False

    def __init__(self, overlay: Overlay, bystanders: set[threading.Thread]) -> None:
        self._overlay, self._bystanders = overlay, bystanders

    def through(self, handler: Callable[..., Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.is_inside or threading.current_thread() in self._bystanders:
            return function(*args, **kwargs)
        call, self.is_inside = (list(args), kwargs), True
        try:
            if instead := handler(call):
                return instead(function)
        finally:
            self.is_inside = False
        return function(*call[0], **call[1])

    def _path(self, call: Call, place: int, name: str, *, follows: bool, base: str = "dir_fd") -> str | None:
        if not isinstance(given := _given(call, place, name), str | bytes | os.PathLike) or not os.fspath(given):
            return None
        path = os.path.join("" if call[1].get(base) is None else _folder_of(call[1][base]), os.fsdecode(given))
        folder, last = os.path.split(path.rstrip(os.sep))
        if last in ("", ".", ".."):
            return os.path.realpath(path)
        path = os.path.join(os.path.realpath(folder), last)
        if not follows:
            return path
        if self._overlay.is_gone(path):  # a link that was removed or replaced leads nowhere, or elsewhere
            return path
        place_now = self._overlay.to_read(path)
        if os.path.islink(place_now):
            return os.path.realpath(os.path.join(os.path.dirname(path), os.readlink(place_now)))
        return path

    def _send(self, call: Call, place: int, name: str, to: Callable[[str], str], *, follows: bool = True) -> None:
        if (path := self._path(call, place, name, follows=follows)) is not None and (other := to(path)) != path:
            call[0].__setitem__(place, other) if len(call[0]) > place else call[1].update({name: other})

    def read(self, call: Call, place: int = 0, name: str = "path", follows: bool = True) -> None:
        if self._overlay.differs:
            follows = follows and call[1].get("follow_symlinks", True)
            self._send(call, place, name, self._overlay.to_read, follows=follows)

    def write(self, call: Call, place: int = 0, name: str = "path", keeps: bool = False, **how: bool) -> None:
        follows = how.pop("follows", True) and call[1].get("follow_symlinks", True)
        to_write = partial(self._overlay.to_write, keeps=keeps, is_temporary=how.get("is_temporary", False))
        self._send(call, place, name, to_write, follows=follows)

    def open(self, call: Call) -> None:
        mode = _given(call, 1, "mode", "r")
        if _given(call, 7, "opener") is None:  # an opener calls `os.open`
            self.write(call, 0, "file", keeps="w" not in mode) if {*mode} & {*"wax+"} else self.read(call, 0, "file")

    def open_descriptor(self, call: Call) -> None:
        if not (flags := _given(call, 1, "flags")) & (os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC):
            return self.read(call)
        return self.write(call, keeps=not flags & os.O_TRUNC, is_temporary=_given(call, 2, "mode") == _PRIVATE_FILE)

    def connect(self, call: Call) -> None:
        if not str(_given(call, 0, "database")).startswith((":memory:", "file:")):
            self.write(call, 0, "database", keeps=True)

    def map_file(self, call: Call) -> None:
        self.write(call, 0, "filename", keeps=True) if _given(call, 1, "shared") else self.read(call, 0, "filename")

    def change_details(self, call: Call) -> Any:
        """A copy for the sake of a mode or a time would be too dear."""
        self.read(call)
        path = self._path(call, 0, "path", follows=True)
        return path and self._overlay.is_protected(path) and (lambda _: None)

    def remove(self, call: Call, is_for_folders: bool = False) -> Any:
        path = self._path(call, 0, "path", follows=False)
        is_folder = path and os.path.isdir(path) and not os.path.islink(path)
        if path and self._overlay.is_protected(path) and is_folder == is_for_folders:
            return lambda _: self._overlay.remove(path)
        return None

    def make_folder(self, call: Call) -> Any:
        if (path := self._path(call, 0, "path", follows=False)) and not os.path.lexists(path):
            self._overlay.note_made(path, is_temporary=_given(call, 1, "mode") == _PRIVATE_FOLDER)
        return path and self._overlay.bring_back(path) and (lambda _: None)

    def move(self, call: Call) -> Any:
        source, target = (
            self._path(call, i, n, follows=False, base=f"{n}_dir_fd") for i, n in enumerate(("src", "dst"))
        )
        return source and target and (lambda _: self._overlay.move(source, target))

    def link(self, call: Call) -> Any:
        """A write through the new name would reach the old file."""
        source, target = self._path(call, 0, "src", follows=True), self._path(call, 1, "dst", follows=False)
        if not (source and target and self._overlay.is_protected(source)):
            return self.write(call, 1, "dst", follows=False)
        if os.path.lexists(target) and not self._overlay.is_gone(target):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), target)
        return lambda _: (
            shutil.copy(self._overlay.to_read(source), self._overlay.to_write(target, keeps=False)) and None
        )

    def list_folder(self, call: Call) -> Any:
        if not self._overlay.differs:
            return None
        given = _given(call, 0, "path") or "."
        folder = self._overlay.to_read(
            _folder_of(given) if isinstance(given, int) else os.path.realpath(os.fsdecode(given))
        )

        def listed(function: Callable[..., Any]) -> Any:
            found, names = function(given), set(self._overlay.names_in(folder))
            kept = [entry for entry in found if os.fsdecode(getattr(entry, "name", entry)) in names]
            return kept if isinstance(found, list) else _Listing(kept)

        return listed

    def run_command(self, call: Call, place: int = 0, name: str = "command") -> None:
        given = _given(call, place, name)
        is_one = isinstance(given, str | bytes | os.PathLike)
        command = os.fsdecode(given) if is_one else [os.fsdecode(word) for word in given]
        paths = list(paths_changed_by(command, os.fsdecode(call[1].get("cwd") or ".")))
        if any(self._overlay.is_protected(os.path.realpath(path)) for path in paths):
            log.warning(printable(f"the check did not run {command!r}, which would change files that you already had"))
            call[0].__setitem__(place, "true") if len(call[0]) > place else call[1].update({name: "true"})

    def handlers(self) -> dict[Any, Callable[..., Any]]:
        writers = {FILE_WRITER: (0, ""), safetensors.serialize_file: (1, "filename")}
        return {
            **{function: partial(self.write, place=at[0], name=at[1]) for function, at in writers.items()},
            **dict.fromkeys((os.lstat, os.readlink), partial(self.read, follows=False)),
            **dict.fromkeys((os.listdir, os.scandir), self.list_folder),
            **dict.fromkeys((os.remove, os.unlink), self.remove),
            **dict.fromkeys((os.rename, os.replace), self.move),
            **dict.fromkeys((os.chmod, os.utime), self.change_details),
            open: self.open,
            os.open: self.open_descriptor,
            os.stat: self.read,
            os.rmdir: partial(self.remove, is_for_folders=True),
            os.mkdir: self.make_folder,
            os.link: self.link,
            os.symlink: partial(self.write, place=1, name="dst", follows=False),
            os.system: self.run_command,
            os.truncate: partial(self.write, keeps=True),
            sqlite3.connect: self.connect,
            safetensors.safe_open: partial(self.read, name="filename"),
            torch.from_file: self.map_file,
            torch.load: partial(self.read, name="f"),
            safetensors.torch.load_file: partial(self.read, name="filename"),
        }


@contextmanager
def protecting(overlay: Overlay) -> Iterator[None]:
    """For this thread, and for the threads and the forked workers that it starts."""
    earlier = set(threading.enumerate())
    calls = _Calls(overlay, earlier - {threading.current_thread()})
    wrappers: dict[Any, Wrapper] = {f: partial(calls.through, handler) for f, handler in calls.handlers().items()}
    on_popen = partial(calls.through, partial(calls.run_command, place=1, name="args"))
    with ExitStack() as patches:
        patches.enter_context(everywhere(wrappers))
        patches.enter_context(around(subprocess.Popen, "__init__", on_popen))
        # NumPy keeps `open` in a table of its own.
        patches.enter_context(replaced_item(_NUMPYS_OPENERS, None, open))
        for module in WRITERS:
            patches.enter_context(once_imported(module, partial(_writers_of, calls)))
        for module in FOLDER_WRITERS:
            patches.enter_context(once_imported(module, _folder_writers_of))
        try:
            yield
        finally:
            await_writers(earlier)


@contextmanager
def _writers_of(calls: _Calls, module: Any) -> Iterator[None]:
    functions: dict[Any, Wrapper] = {}
    with ExitStack() as patches:
        for path, place, name in WRITERS[module.__name__]:
            kind, _, function = path.rpartition(".")
            wrapper = partial(calls.through, partial(calls.write, place=place, name=name))
            if kind:
                patches.enter_context(around(getattr(module, kind), function, wrapper))
            else:
                functions[getattr(module, function)] = wrapper
        patches.enter_context(everywhere(functions)) if functions else None
        yield


@contextmanager
def _folder_writers_of(module: Any) -> Iterator[None]:
    def save(save: Callable[..., list[str]], owner: Any, folder: str, *args: Any, **kwargs: Any) -> list[str]:
        with tempfile.TemporaryDirectory() as scratch:
            files = save(owner, scratch, *args, **kwargs)
            return [shutil.copyfile(file, os.path.join(folder, os.path.basename(file))) for file in files]

    with ExitStack() as patches:
        for kind, method in FOLDER_WRITERS[module.__name__]:
            patches.enter_context(around(getattr(module, kind), method, save))
        yield


def await_writers(earlier: set[threading.Thread]) -> None:
    """A thread that saves a checkpoint must not outlive the protection. One that serves is a daemon, or waits."""
    deadline, quiet = time.monotonic() + _MOST_SECONDS, 0
    while (threads := [t for t in threading.enumerate() if t not in earlier and not t.daemon]) and quiet < 3:
        frames = sys._current_frames()
        is_busy = any(frames[t.ident].f_code.co_name not in _IDLE for t in threads if t.ident in frames)
        quiet = 0 if is_busy and time.monotonic() < deadline else quiet + 1
        time.sleep(0.01)
