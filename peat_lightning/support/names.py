"""Users' text, made safe for tags and file names, and our own modules by name."""

import pkgutil
import re
from importlib import import_module
from types import ModuleType

import xxhash

_UNSAFE = re.compile(r"[^A-Za-z0-9_.-]|^[.-]|\.$|\.(?=\.)")


def slug(text: str) -> str:
    """Ordinary layer names stay as they are. Any other gets a digest, so that two names never merge."""
    safe = _UNSAFE.sub("_", text)[:120]
    return safe if safe == text and text else f"{safe}-{xxhash.xxh32_hexdigest(text.encode())[:6]}"


def printable(text: str) -> str:
    """Control characters are spelt out, so that a name cannot steer a terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def modules_in(package: ModuleType) -> list[ModuleType]:
    """Imported, in the order of their names. So a new op or variation is one file, and no list names it."""
    return [import_module(f"{package.__name__}.{found.name}") for found in pkgutil.iter_modules(package.__path__)]


def class_names(value: object) -> set[str]:
    """Of its class and that one's bases, which tells another library's object without importing the library."""
    return {base.__name__ for base in type(value).__mro__}


def is_hugging_face_model(model: object) -> bool:
    """By its attributes, so that a wrapper that passes them on counts too."""
    return hasattr(model, "config") and hasattr(model, "main_input_name")
