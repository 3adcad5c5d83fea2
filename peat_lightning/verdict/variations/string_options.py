"""Other values of a string option, from the reference's own code and from torch's usual choices."""

from collections.abc import Iterator
from functools import partial
from typing import Any, Literal, get_args, get_origin

from peat_lightning.ops.blueprint import Blueprint
from peat_lightning.ops.call import Call
from peat_lightning.ops.function import FunctionOp
from peat_lightning.support.code import words_in
from peat_lightning.verdict.variations.settings import if_it_matters, settings_of, with_setting
from peat_lightning.verdict.variations.variation import Pairing, Variation, gives_the_same, if_possible

#: Words that stand for each other.
_CHOICES = (
    ("mean", "sum", "none", "batchmean", "max", "min", "amax", "amin", "prod"),
    ("none", "tanh"),
    ("constant", "zeros", "reflect", "replicate", "circular", "border", "reflection"),
    ("nearest", "linear", "bilinear", "bicubic", "trilinear", "area"),
    ("floor", "trunc"),
    ("same", "valid"),
)
_NONSENSE, _MOST_WORDS, _LONGEST = "no such word", 24, 24


def words(call: Call) -> Iterator[Variation]:
    for name, (value, annotation) in settings_of(call).items() if isinstance(call.op, FunctionOp) else ():
        if not (isinstance(value, str) or (value is None and "Tensor" not in str(annotation))):
            continue
        stated = [*_literals(annotation), *(word for word in words_in(_code_of(call)) if _is_a_word(word))]
        usual = [word for choices in _CHOICES if value in choices for word in choices]
        candidates = [word for word in dict.fromkeys([*stated[:_MOST_WORDS], *usual]) if word != value]
        # A reference that ends in `else` takes any word. Which of them the kernel knows for that is a guess.
        otherwise = with_setting(call, name, _NONSENSE)
        for word in candidates:
            is_guess = word not in _literals(annotation) and if_possible(
                gives_the_same, with_setting(call, name, word), otherwise
            )
            if not is_guess or word in usual:
                key, make = f"{name}={word!r}", partial(if_possible, if_it_matters, call, name, word)
                how: dict[str, Any] = {"guess": name, "may_be_refused": True} if is_guess else {}
                yield Variation(f"option.{key}", key, make, pairing=Pairing.LEAD, factor=name, **how)


def _literals(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return [word for word in get_args(annotation) if isinstance(word, str)]
    return [word for inner in get_args(annotation) for word in _literals(inner)]


def _code_of(call: Call) -> Any:
    module = next(iter(call.form.positional), None) and call[call.form.positional[0]]
    if isinstance(module, Blueprint):
        return getattr(module.kind, "forward", None)
    return getattr(call.op.function, "func", call.op.function)


def _is_a_word(text: str) -> bool:
    return len(text) <= _LONGEST and text.replace("-", "_").isidentifier()


VARIES = {"option": words}
