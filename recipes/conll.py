"""Reads named-entity files in the CoNLL family of formats."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import NamedTuple

Sentence = tuple[list[str], list[str]]

_TAG = re.compile(r"O|[BIESLU](-\S+)?")
_TYPED_TAG = re.compile(r"O|[BIESLU]-\S+")
_METADATA = re.compile(r"#\s*\w[\w. -]*\s=(\s|$)")
#: CoNLL-2003's chunk column looks like entity tags, but for these types.
_CHUNKS = {"NP", "VP", "PP", "ADJP", "ADVP", "SBAR", "PRT", "CONJP", "INTJ", "LST", "UCP", "NC", "VC", "PC"}


class _Line(NamedTuple):
    number: int
    text: str


class _Layout(NamedTuple):
    separator: re.Pattern[str]
    width: int
    token: int
    tag: int

    def split(self, line: _Line) -> list[str]:
        return self.separator.split(line.text)


def read_conll(path: str | PathLike[str]) -> list[Sentence]:
    """A UTF-8 file's sentences, as `(tokens, iob2_tags)`.

    Tags may be IOB1, IOB2, BIOES or BILOU. The columns of the tokens and the tags are found from the whole file.
    Raises `ValueError` with the file, the line and the cause for a line that cannot be read.
    """
    blocks = list(_blocks(Path(path)))
    layout = _find_layout(path, [[line for line in block if not line.text.startswith("#")] for block in blocks])
    sentences = []
    for block in blocks:
        rows: list[tuple[str, str]] = []
        for line in block:
            if not _is_comment(line, layout, opens_sentence=not rows):
                rows.append(_read_row(path, line, layout))
        if rows:
            sentences.append(([token for token, _ in rows], to_iob2([tag for _, tag in rows])))
    return sentences


def to_iob2(tags: Sequence[str]) -> list[str]:
    converted, open_type = [], None
    for tag in tags:
        prefix, kind = tag[0], tag[1:]
        continues = prefix in "IEL" and kind == open_type
        converted.append("O" if tag == "O" else ("I" if continues else "B") + (kind or "-ENTITY"))
        open_type = kind if prefix in "BI" else None
    return converted


def _blocks(path: Path) -> Iterator[list[_Line]]:
    """Runs of lines between blank lines and document markers."""
    block: list[_Line] = []
    for number, raw in enumerate([*path.read_bytes().splitlines(), b""], start=1):
        try:
            text = raw.decode("utf-8-sig").strip(" \t")
        except UnicodeDecodeError as error:
            raise ValueError(f"{path}, line {number}: not UTF-8 ({error.reason}); save the file as UTF-8") from None
        if text.strip() and "-DOCSTART-" not in text.upper().split()[:2]:
            block.append(_Line(number, text))
        elif block:
            yield block
            block = []


def _find_layout(path: object, blocks: list[list[_Line]]) -> _Layout:
    lines = [line for block in blocks for line in block]
    if not lines:
        raise ValueError(f"{path} holds no sentences")
    separator = re.compile(r"[ \t]+")
    ragged = len({len(separator.split(line.text)) for line in lines}) > 1
    if ragged and all("\t" in line.text for line in lines):  # then a token may hold spaces
        separator = re.compile(r" *\t[ \t]*")
    rows = [separator.split(line.text) for line in lines]
    width = Counter(map(len, rows)).most_common(1)[0][0]
    numbered = [_counts_up([separator.split(line.text)[0] for line in block]) for block in blocks if block]
    numeric = len(rows) >= 10 and sum(row[0][0].isdecimal() for row in rows) >= 0.9 * len(rows)
    token = int(width > 2 and (numeric or 2 * sum(numbered) > len(numbered)))
    tag = _find_tag_column([row for row in rows if len(row) == width], range(token + 1, width))
    if tag is None:
        raise ValueError(
            f"{path}, line {lines[0].number}: no column of {lines[0].text[:80]!r} holds entity tags such as O or "
            "B-PER; each line needs a token and a tag, separated by spaces or tabs"
        )
    return _Layout(separator, width, token, tag)


def _counts_up(fields: list[str]) -> bool:
    start = int(fields[0]) if fields[0] in ("0", "1") else None
    return start is not None and fields[:3] == [str(start + offset) for offset in range(len(fields[:3]))]


def _find_tag_column(rows: list[list[str]], columns: range) -> int | None:
    """The first column of tags that has entities and is not of chunks. Later ones hold nested entities."""

    def merit(column: int) -> tuple[bool, bool]:
        kinds = {row[column][2:] for row in rows if _TYPED_TAG.fullmatch(row[column])} - {""}
        return not (kinds and kinds <= _CHUNKS), bool(kinds)

    tagged = [column for column in columns if 2 * sum(bool(_TAG.fullmatch(row[column])) for row in rows) >= len(rows)]
    return max(tagged, key=merit, default=None)


def _is_comment(line: _Line, layout: _Layout, *, opens_sentence: bool) -> bool:
    """`#` and `#hashtag` are tokens where the rest of the line reads as a token's."""
    if not line.text.startswith("#"):
        return False
    if layout.token or _METADATA.match(line.text):
        return True
    fields = layout.split(line)
    if len(fields) == layout.width and _TAG.fullmatch(fields[layout.tag]):
        return False
    return opens_sentence or len(fields) != layout.width


def _read_row(path: object, line: _Line, layout: _Layout) -> tuple[str, str]:
    fields, where = layout.split(line), f"{path}, line {line.number}"
    if len(fields) <= layout.tag or (len(fields) != layout.width and layout.tag == layout.width - 1):
        raise ValueError(f"{where}: {line.text[:80]!r} has {len(fields)} columns, and the others have {layout.width}")
    if not _TAG.fullmatch(tag := fields[layout.tag]):
        raise ValueError(f"{where}: {tag!r} is not an entity tag; write O, or B-, I-, E- or S- and a type")
    return fields[layout.token], tag
