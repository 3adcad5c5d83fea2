"""All the variations of one call, and several of them at once."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial

from peat_lightning.ops.call import Call
from peat_lightning.support.names import modules_in
from peat_lightning.verdict import variations
from peat_lightning.verdict.findings import family_of
from peat_lightning.verdict.variations.variation import Variation, if_possible

#: In this order changes are made, since each would undo those that follow it.
ORDER = ("option", "size", "shape", "value", "layout", "sequence", "launch")
BEFORE_VALUES = ORDER[:3]


def variations_of(call: Call, chosen: Collection[str]) -> Iterator[Variation]:
    """`chosen` holds families and ids. Of two variations with one id, the first counts."""
    seen: set[str] = set()
    for family in (family for family in ORDER if family in map(family_of, chosen)):
        for variation in _of_family(call, family):
            yield from (smaller for smaller in variation.smaller if smaller.id in chosen)
            if variation.id not in seen and (family in chosen or variation.id in chosen):
                seen.add(variation.id)
                yield variation


def combined(call: Call, ids: Sequence[str]) -> Variation | None:
    return chained(parts) if (parts := one_after_another(call, ids)) else None


def one_after_another(call: Call, ids: Sequence[str]) -> list[Variation]:
    """Each change is made to what the one before has left. One that no longer fits is left out.

    An option that changes nothing has a second turn after the sizes, since `ceil_mode` only matters at an odd one.
    """
    parts: dict[str, Variation] = {}
    ordered = sorted(ids, key=_turn)
    early = [variation_id for variation_id in ordered if family_of(variation_id) in BEFORE_VALUES]
    options = [variation_id for variation_id in early if family_of(variation_id) == "option"] if len(early) > 1 else []
    for variation_id in (each for each in (*early, *options, *ordered[len(early) :]) if each not in parts):
        part = next(variations_of(call, [variation_id]), None)
        if part and (made := if_possible(part.make)):
            call = made
            parts[variation_id] = part._replace(make=partial(lambda made: made, made))
    return [*parts.values()]


def _turn(variation_id: str) -> tuple[int, int]:
    """A longer axis crops the others, and a new axis renumbers them."""
    is_first, is_last = variation_id.startswith(("size.wider", "size.length")), variation_id.endswith("_axes")
    return ORDER.index(family_of(variation_id)), is_last - is_first


def chained(parts: Sequence[Variation]) -> Variation:
    """Each was generated from the call that the one before it makes."""
    # A kernel that has taken a rank alone must take it in any layout. With other settings it may not.
    only_layouts = len(parts) > 1 and all(family_of(part.id) == "layout" for part in parts[1:])
    return parts[-1]._replace(
        id="+".join(part.id for part in parts),
        name=" and ".join(part.name for part in parts),
        keeps_answer=all(part.keeps_answer for part in parts),
        is_exact=all(part.is_exact for part in parts if family_of(part.id) == "value"),
        may_be_refused=any(part.may_be_refused and (bool(part.guess) or not only_layouts) for part in parts),
    )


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
