"""A copy-on-write view of the file system. A file that was there before is never written, moved or deleted.

New files are made for real, since compilers and C libraries must find them. All that the view knows lies in its folder,
so that ranks and workers share it, and so that it can be cleaned up after a process was killed.
"""

import errno
import os
import shutil
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import xxhash

#: A marker for each path that was made, or removed in this view only. And the copy that stands in for a changed file.
_MADE, _GONE, _COPY = "made", "gone", "copy"
#: What a run writes before it trains is a download, or a prepared data set, if it has this many bytes in one place.
_WORTH_KEEPING = 2**20
_TICK = 0.01


def _caches() -> list[str]:
    """Libraries keep these themselves, and other processes share them."""
    cache, names = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")), ("huggingface", "torch", "torch_extensions")
    given = ("HF_HUB_CACHE", "HF_DATASETS_CACHE", "HF_XET_CACHE", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
    folders = [*(cache / name for name in names), "~/.triton", *filter(None, map(os.environ.get, given))]
    folders += [Path(home, name) for name in ("hub", "datasets", "xet") if (home := os.environ.get("HF_HOME"))]
    return [os.path.realpath(os.path.expanduser(str(folder))) + os.sep for folder in folders]


class Overlay:
    """Paths are absolute, and their folders hold no link."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.resolve()
        temporary = os.path.join(os.path.realpath(tempfile.gettempdir()), "torchinductor_")
        self._unprotected = (f"{self._folder.parent}{os.sep}", "/proc/", "/sys/", temporary, *_caches())
        self._differs, self._began = self._folder / "differs", self._folder / "began"
        for kind in (_MADE, _GONE, _COPY):
            (self._folder / kind).mkdir(parents=True, exist_ok=True)

    def _marker(self, kind: str, path: str) -> Path:
        return self._folder / kind / xxhash.xxh128_hexdigest(os.fsencode(path))

    def _copy_of(self, path: str) -> Path:
        """Under the same name, which some formats store."""
        return self._marker(_COPY, path) / os.path.basename(path)

    @property
    def differs(self) -> bool:
        """Until it does, reading needs no care."""
        return os.path.exists(self._differs)

    def is_protected(self, path: str) -> bool:
        """Whether it was there before. A device or a pipe holds nothing."""
        if not (os.path.isfile(path) or os.path.isdir(path) or os.path.islink(path)) or self._is_free(path):
            return False
        return not any(self._marker(_MADE, str(place)).exists() for place in (path, *Path(path).parents))

    def _is_free(self, path: str) -> bool:
        return (path + os.sep).startswith(self._unprotected)

    def is_gone(self, path: str) -> bool:
        return self._marker(_GONE, path).exists()

    def note_made(self, path: str, *, is_temporary: bool = False) -> None:
        if not self._is_free(path):
            owner = os.getpid() if is_temporary else 0
            self._marker(_MADE, path).write_bytes(b"%d %s" % (owner, os.fsencode(path)))

    def to_read(self, path: str) -> str:
        if self.is_gone(path):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        return str(copy) if os.path.lexists(copy := self._copy_of(path)) else path

    def to_write(self, path: str, *, keeps: bool, is_temporary: bool = False) -> str:
        """`keeps` says that the writer needs what is in it."""
        if not os.path.lexists(path):
            self.note_made(path, is_temporary=is_temporary)
        if not self.is_protected(path) or (os.path.isdir(path) and not os.path.islink(path)):
            return path
        self._differs.touch()
        (copy := self._copy_of(path)).parent.mkdir(exist_ok=True)
        if self.is_gone(path):
            self._marker(_GONE, path).unlink(missing_ok=True)
        elif not os.path.lexists(copy):
            shutil.copy2(path, copy) if keeps else copy.touch()
        return str(copy)

    def remove(self, path: str) -> None:
        """A protected file or folder."""
        self.to_read(path)
        if not os.path.islink(path) and os.path.isdir(path) and self.names_in(path):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), path)
        self._differs.touch()
        self._marker(_GONE, path).touch()
        self._copy_of(path).unlink(missing_ok=True)

    def names_in(self, folder: str) -> list[str]:
        return [name for name in os.listdir(folder) if not self.is_gone(os.path.join(folder, name))]

    def bring_back(self, folder: str) -> bool:
        """Whether it had been removed. Then it is there again, and empty."""
        if was_gone := self.is_gone(folder):
            self._marker(_GONE, folder).unlink(missing_ok=True)
        return was_gone

    def move(self, source: str, target: str) -> None:
        is_old, is_folder = self.is_protected(source), os.path.isdir(source) and not os.path.islink(source)
        os.lstat(self.to_read(source))
        if source == target:
            return
        if is_folder and (is_old or self.is_protected(target)):
            if not os.path.lexists(target):
                self.note_made(target)
                os.mkdir(target)
            elif not self.bring_back(target) and self.names_in(target):
                raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), target)
            for name in self.names_in(source):
                self.move(os.path.join(source, name), os.path.join(target, name))
            self.remove(source) if is_old else os.rmdir(source)
        elif is_old:
            Path(place := self.to_write(target, keeps=False)).unlink(missing_ok=True)
            shutil.copy2(self.to_read(source), place, follow_symlinks=False)
            self.remove(source)
        elif (place := self.to_write(target, keeps=False)) != target:
            Path(place).unlink(missing_ok=True)
            shutil.move(source, place)
        else:
            os.replace(source, target)
            for inner in Path(target).rglob("*") if is_folder else ():
                self.note_made(str(inner))

    @property
    def has_begun(self) -> bool:
        return self._began.exists()

    def training_begins(self) -> None:
        if not self.has_begun:
            time.sleep(_TICK)  # or a file that was written just before might have the same time
            self._began.touch()

    def end_run(self) -> None:
        """Removes what the run wrote, or a later one would resume from it, or refuse to start. Downloads stay.

        So does a file that was not seen being made, even in a new folder. It may be another job's.
        """
        markers = [marker.read_bytes().partition(b" ") for marker in (self._folder / _MADE).iterdir()]
        owners = {Path(os.fsdecode(name)): int(owner) for owner, _, name in markers if name}
        # A temporary file's owner removes it, unless it was killed.
        made = {path for path, owner in owners.items() if owner != os.getpid()}
        began = self._began.stat().st_mtime_ns if self._began.exists() else None
        folders = {path for path in made if path.is_dir() and not path.is_symlink()}
        files = {path for path in made if path.is_symlink() or path.is_file()}
        written = {path for path in files if began and path.lstat().st_ctime_ns >= began}
        of_logs = {path.parent for path in written} & made
        places: dict[Path, list[Path]] = defaultdict(list)
        for path in (path for path in files - written if path.parent not in of_logs):
            places[next((parent for parent in reversed(path.parents) if parent in folders), path.parent)].append(path)
        kept = (place for place in places.values() if sum(path.lstat().st_size for path in place) >= _WORTH_KEEPING)
        for path in files.difference(*kept):
            with suppress(OSError):
                path.unlink()
        for folder in sorted(made - files, key=lambda path: -len(path.parts)):
            with suppress(OSError):
                folder.rmdir()
        for path in (path for path in made if not os.path.lexists(path)):
            self._marker(_MADE, str(path)).unlink()
        for kind in (_GONE, _COPY):
            shutil.rmtree(self._folder / kind)
            (self._folder / kind).mkdir()
        self._differs.unlink(missing_ok=True)
        self._began.unlink(missing_ok=True)
