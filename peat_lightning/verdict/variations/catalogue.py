"""All the variations of one call."""

from collections.abc import Collection, Iterator
from functools import partial

from peat_lightning.ops.call import Call
from peat_lightning.support.names import modules_in
from peat_lightning.verdict import variations
from peat_lightning.verdict.findings import family_of
from peat_lightning.verdict.variations.variation import Variation

#: Those that need no answer of their own come first.
_ORDER = ("layout", "sequence", "option", "size", "value", "shape")


def variations_of(call: Call, chosen: Collection[str]) -> Iterator[Variation]:
    """`chosen` holds families and ids. Of two variations with one id, the first counts."""
    seen: set[str] = set()
    for family in (family for family in _ORDER if family in map(family_of, chosen)):
        for variation in _of_family(call, family):
            if variation.id not in seen and (family in chosen or variation.id in chosen):
                seen.add(variation.id)
                yield variation


def _of_family(call: Call, family: str) -> Iterator[Variation]:
    for module in modules_in(variations):
        generate = getattr(module, "VARIES", {}).get(family)
        try:
            yield from generate(call) if generate else ()
        except Exception as error:  # so that what is lost with it is named
            name = generate.__name__  # type: ignore[union-attr]
            yield Variation(f"{family}.{name}", f"further {name.replace('_', ' ')}", partial(_raise, error))


def _raise(error: Exception) -> None:
    raise error
