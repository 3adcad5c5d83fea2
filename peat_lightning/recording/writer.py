"""Writes one rank's part of a recording. Whenever the process dies, the finished steps open."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
import torch
import xxhash
from filelock import FileLock, Timeout
from msgspec.structs import replace
from torch import Tensor

from peat_lightning.recording.curves import Curves
from peat_lightning.recording.encoding import save_pack, save_values
from peat_lightning.recording.format import (
    CURVES,
    MANIFEST,
    Manifest,
    StepEntry,
    TensorEntry,
    read_manifest,
    read_steps,
)
from peat_lightning.recording.spool import Spool
from peat_lightning.recording.tensors import TensorFiles, checksum, describe, host_values, size_of, stored_bytes
from peat_lightning.support.files import replacing
from peat_lightning.support.messages import PeatError, listing, log
from peat_lightning.support.tensors import with_strides

_OWN_FILE = re.compile(
    r"(manifest|peat_curves|steps/step\d+-rank\d+)\.(json|partial)|tensors/rank\d+/[0-9a-f]{32}\.safetensors"
    r"|tensors/rank\d+/\.tmp\w+"  # a temporary file that a killed writer of format version 1 left
)
_LOCK_FILE = re.compile(r"rank\d+\.lock")
#: A step's tensors up to this size share files. Reading one parses its file's whole header, so their count is bounded.
SMALL_BYTES, PACK_TENSORS = 2**16, 512


def check_folder(folder: Path, *, continuing: bool, overwrite: bool) -> None:
    """Raise unless a run may record here. Nothing is changed."""
    name = repr(str(folder))
    if folder.exists() and not folder.is_dir():
        raise PeatError(f"{name} is a file; give PlaybackRecorder a folder")
    if (folder / MANIFEST).exists():
        if not (continuing or overwrite):
            raise PeatError(f"{name} already holds a recording; choose another folder or pass overwrite=True")
        read_manifest(folder)  # so that another program's manifest.json is never removed
    elif not overwrite and folder.exists():
        others = [path.name for path in folder.iterdir() if not _is_leftover(path)]
        if others:
            raise PeatError(
                f"{name} is not empty: it holds {listing(sorted(others), most=3)}; choose an empty folder, "
                "or pass overwrite=True to record beside those files"
            )


def _is_leftover(path: Path) -> bool:
    return bool(_LOCK_FILE.fullmatch(path.name)) or path.name == "manifest.partial"


def clear_folder(folder: Path) -> None:
    """Remove a recording's own files, and no others. Steps go first, so that what remains always opens."""
    for pattern in ("steps/*", "tensors/*/*", "peat_curves.*", "manifest.*"):
        for path in folder.glob(pattern):
            if _OWN_FILE.fullmatch(path.relative_to(folder).as_posix()):
                path.unlink()


def _in_pack(entry: TensorEntry, packed: Mapping[str, str]) -> TensorEntry:
    return replace(entry, file=packed[entry.checksum], key=entry.checksum) if entry.checksum in packed else entry


class Writer:
    def __init__(self, folder: Path, rank: int, max_bytes: int) -> None:
        self.folder, self.rank, self.max_bytes = folder, rank, max_bytes
        self._sizes: dict[str, int] = {}
        self._unfinished: set[str] = set()
        self._waiting: dict[str, TensorEntry] = {}
        #: The file of each small tensor of the last step, by checksum. One that repeats, repeats in every step.
        self._packed: dict[str, str] = {}
        self._spool = Spool()
        self.nbytes = 0
        # One lock per process: a run that died of an exception must not lock out its own resumption.
        self._lock = FileLock(folder / f"rank{rank}.lock", is_singleton=True, thread_local=False)

    def lock(self) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(blocking=False)
        except Timeout:
            raise PeatError(f"another run is recording to {str(self.folder)!r}; choose another folder") from None
        except OSError as error:
            raise PeatError(f"{str(self.folder)!r} cannot be written ({error}); choose another folder") from None

    def unlock(self) -> None:
        self._lock.release(force=True)

    def continue_from(self, first_step: int) -> list[StepEntry]:
        """Take over this rank's steps before `first_step`. Later ones are about to be trained again."""
        for path in sorted((self.folder / "steps").glob(f"step*-rank{self.rank}.json")):
            if (match := re.match(r"step(\d{8,})-", path.name)) and int(match[1]) >= first_step:
                log.info(f"step {int(match[1])} of the recording lies past the checkpoint, and is recorded again")
                path.unlink()
        kept = read_steps(self.folder, self.rank)
        for folder in ("steps", f"tensors/rank{self.rank}"):
            (self.folder / folder).mkdir(parents=True, exist_ok=True)
        files = {file for step in kept for file in step.files()}
        for path in (self.folder / f"tensors/rank{self.rank}").iterdir():
            file = path.relative_to(self.folder).as_posix()
            if file not in files and _OWN_FILE.fullmatch(file):
                path.unlink()
        for file in files:
            with suppress(FileNotFoundError):  # a damaged old step is no reason to stop recording
                self._account(file, (self.folder / file).stat().st_size)
        self._remember_packs(kept[-1:])
        return kept

    def put(self, tensor: Tensor) -> TensorEntry:
        values = host_values(tensor)
        entry = describe(tensor, checksum(values), self.rank)
        if entry.file in self._sizes or entry.file in self._waiting or entry.checksum in self._packed:
            return entry
        if values.nbytes <= SMALL_BYTES or self.nbytes + stored_bytes(entry) > self.max_bytes:
            # It waits outside the recording: for its pack, or for the room that thinning may yet make.
            self._waiting[entry.file] = self._spool.put(values)
        else:
            self._save(entry, values)
        return entry

    def get(self, entry: TensorEntry, device: torch.device) -> Tensor:
        """A tensor of the step that is being recorded."""
        if entry.file in self._waiting:
            return with_strides(self._waited(entry), entry.strides, device)
        return TensorFiles(self.folder).get(_in_pack(entry, self._packed), device)

    def holds(self, file: str) -> bool:
        """Whether a finished step has this tensor already."""
        return Path(file).stem in self._packed or (file in self._sizes and file not in self._unfinished)

    @property
    def free_bytes(self) -> int:
        """The bytes that the finished steps leave."""
        return self.max_bytes - self.nbytes + sum(self._sizes.get(file, 0) for file in self._unfinished)

    def commit(self, step: StepEntry) -> None:
        self._remove(self._unfinished - step.files())
        waiting = {e.file: e for sample in step.samples for e in sample.stored() if e.file in self._waiting}
        small = [entry for entry in waiting.values() if size_of(entry) <= SMALL_BYTES]
        for entry in (entry for entry in waiting.values() if size_of(entry) > SMALL_BYTES):
            self._save(entry, self._waited(entry))
        packed = dict(self._packed)
        for start in range(0, len(small), PACK_TENSORS):
            packed |= self._save_pack(small[start : start + PACK_TENSORS])
        for sample in step.samples:
            sample.relocate(lambda entry: _in_pack(entry, packed))
        self._write_json(step.file, step.encoded())
        self._unfinished.clear()
        self._remember_packs([step])
        self.discard_unfinished()

    def write_manifest(self, manifest: Manifest) -> None:
        self._write_json(MANIFEST, msgspec.json.format(msgspec.json.encode(manifest)))

    def write_curves(self, curves: Curves) -> None:
        """The steps come first, so the curves end where `max_bytes` is reached."""
        if self.nbytes + len(content := curves.encoded()) <= self.max_bytes:
            self._write_json(CURVES, content)

    def discard_unfinished(self) -> None:
        """Give back the space of the tensors that no finished step refers to."""
        self._waiting.clear()
        self._spool.clear()
        self._remove(set(self._unfinished))

    def _save(self, entry: TensorEntry, values: Tensor) -> None:
        self._require_space(stored_bytes(entry))
        self._unfinished.add(entry.file)
        self._account(entry.file, save_values(values, self.folder / entry.file))

    def _save_pack(self, entries: Sequence[TensorEntry]) -> dict[str, str]:
        tensors = {entry.checksum: self._waited(entry) for entry in entries}
        file = f"tensors/rank{self.rank}/{xxhash.xxh3_128_hexdigest(''.join(tensors).encode())}.safetensors"
        if file not in self._sizes:  # an earlier step may have had the very same tensors
            self._require_space(sum(map(stored_bytes, entries)))
            self._unfinished.add(file)
            self._account(file, save_pack(tensors, self.folder / file))
        return dict.fromkeys(tensors, file)

    def _waited(self, entry: TensorEntry) -> Tensor:
        return self._spool.get(self._waiting[entry.file], torch.device("cpu"))

    def _remember_packs(self, steps: Sequence[StepEntry]) -> None:
        entries = (entry for step in steps for sample in step.samples for entry in sample.stored())
        self._packed = {entry.key: entry.file for entry in entries if entry.key and entry.file in self._sizes}

    def _remove(self, files: set[str]) -> None:
        for file in files:
            (self.folder / file).unlink(missing_ok=True)
            self.nbytes -= self._sizes.pop(file, 0)
        self._unfinished -= files

    def _write_json(self, file: str, content: bytes) -> None:
        self._require_space(len(content))
        with replacing(self.folder / file) as partial:
            partial.write_bytes(content)
        self._account(file, len(content))

    def _require_space(self, nbytes: int) -> None:
        if self.nbytes + nbytes > self.max_bytes:
            raise PeatError("max_bytes is reached; raise it, or choose fewer layers or steps")

    def _account(self, file: str, size: int) -> None:
        self.nbytes += size - self._sizes.get(file, 0)
        self._sizes[file] = size
