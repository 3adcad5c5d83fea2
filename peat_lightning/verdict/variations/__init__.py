"""Harder calls than the user's own, since a bug's trigger is seldom in a unit test's inputs.

Each family is a file, whose generator yields a `Variation` for any function. `op_contracts.py` adds what only a
built-in op's contract allows. None needs to know if its call is valid: one that the reference refuses is dropped.
"""

from collections.abc import Callable, Collection, Iterator, Mapping

from peat_lightning.ops.call import Call
from peat_lightning.verdict.variations.integers import integers
from peat_lightning.verdict.variations.layouts import layouts
from peat_lightning.verdict.variations.masks import masks
from peat_lightning.verdict.variations.op_contracts import op_contracts
from peat_lightning.verdict.variations.sequences import sequences
from peat_lightning.verdict.variations.settings import settings
from peat_lightning.verdict.variations.sizes import shapes, sizes
from peat_lightning.verdict.variations.values import values
from peat_lightning.verdict.variations.variation import Variation

_GENERATORS: Mapping[str, tuple[Callable[[Call], Iterator[Variation]], ...]] = {
    "layout": (layouts,),
    "sequence": (sequences,),
    "option": (op_contracts, settings),
    "size": (sizes,),
    "value": (values, integers, masks),
    "shape": (shapes,),
}


def variations_of(call: Call, chosen: Collection[str]) -> Iterator[Variation]:
    """`chosen` holds families, and the names of single sequences. Of two variations with one name, the first counts."""
    seen: set[str] = set()
    for family, generators in _GENERATORS.items():
        for generate in generators if family in chosen or family == "sequence" else ():
            for variation in generate(call):
                if variation.name not in seen and (family in chosen or variation.name in chosen):
                    seen.add(variation.name)
                    yield variation._replace(family=family)
