"""What a GPU decides by itself about a Triton launch: the configuration, the tuning and the order of programs."""

from collections.abc import Iterator
from functools import partial

from peat_lightning.interpreter.launches import Launch
from peat_lightning.ops.call import Call
from peat_lightning.verdict.variations.variation import Pairing, Variation

TUNING, REVERSED = "launch.tuning", "launch.reversed"
#: This many configurations also meet other sizes and layouts.
_MOST_PAIRED = 8


def launches(call: Call) -> Iterator[Variation]:
    def variation(key: str, name: str, launch: Launch, pairing: Pairing = Pairing.ALONE) -> Variation:
        return Variation(key, name, partial(call.but, launch=launch), keeps_answer=True, pairing=pairing)

    if (seen := call.known.launches) is None:
        return
    if seen.would_tune:
        yield variation(
            TUNING, "a first call, in which the autotuner times its configurations", call.launch._replace(tuning=True)
        )
    for index, config in list(enumerate(seen.configs))[1:]:
        pairing = Pairing.PARTNER if index <= _MOST_PAIRED else Pairing.RANDOM
        yield variation(
            f"launch.config={index}", f"the autotuner's {config}", call.launch._replace(config=index), pairing
        )
    if seen.count:
        yield variation(
            REVERSED, "the grid's programs in reverse order", call.launch._replace(reverse=True), Pairing.PARTNER
        )


VARIES = {"launch": launches}
