"""Files that a reader, or a kill, sees whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a file to write, which then takes the place of `path`."""
    yield (partial := path.with_suffix(".partial"))
    partial.replace(path)


def write_whole(path: Path, text: str) -> None:
    """It also survives a power cut."""
    with replacing(path) as partial, partial.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
