"""Which files a shell command would change. Only the usual tools for files are known."""

import glob
import os
import shlex
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise

_CHANGE_EACH = {"rm", "rmdir", "unlink", "shred", "mv", "truncate", "tee", "gzip"}
_CHANGE_THE_LAST = {"cp", "rsync", "ln", "mv"}
_SEPARATORS = {";", "&&", "||", "|", "&", "(", ")"}


def paths_changed_by(command: str | Sequence[str], folder: str) -> Iterator[str]:
    for words in _simple_commands(command):
        program, given = os.path.basename(words[0]), [word for word in words[1:] if not word.startswith("-")]
        if program in ("sh", "bash", "zsh") and "-c" in words[:-1]:
            yield from paths_changed_by(words[words.index("-c") + 1], folder)
        paths = [path for word in given for path in _expanded(word, folder)]
        yield from (p for sign, word in pairwise(words) if sign in (">", ">>", "&>") for p in _expanded(word, folder))
        if program in _CHANGE_THE_LAST and paths:
            *paths, last = paths
            is_into = os.path.isdir(last) and program != "rsync"
            yield from [os.path.join(last, os.path.basename(path)) for path in paths] if is_into else [last]
        if program in _CHANGE_EACH or (program == "find" and {"-delete", "rm"} & {*words}):
            yield from paths


def _simple_commands(command: str | Sequence[str]) -> list[list[str]]:
    if not isinstance(command, str):
        return [list(command)] if command else []
    lexer = shlex.shlex(command.replace("\n", ";"), posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        return [list(words) for is_separator, words in groupby(lexer, _SEPARATORS.__contains__) if not is_separator]
    except ValueError:  # the shell will refuse it too
        return []


def _expanded(word: str, folder: str) -> list[str]:
    path = os.path.join(folder, os.path.expanduser(os.path.expandvars(word)))
    return [os.path.abspath(found) for found in glob.glob(path) or [path]]
