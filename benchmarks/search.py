"""Which public bugs does the search find from a unit test's plain inputs, and do their correct twins pass?"""

import argparse
import sys
import time

import pandas as pd

import standin
from judging import tensors
from peat_lightning import check_kernel
from tables import show
from zoo.further_reports import FURTHER
from zoo.later_reports import LATER
from zoo.public_bugs import PUBLIC
from zoo.triggers import SEARCHED

SETS = {"public": PUBLIC, "searched": SEARCHED, "further": FURTHER, "later": LATER}


def row_for(name, bug, device):
    def checked(kernel, inputs, **options):
        args = inputs()
        backward = any(tensor.requires_grad for tensor in tensors(args))
        return check_kernel(kernel, reference=bug.reference, args=args, device=device, backward=backward, **options)

    start, wrong = time.perf_counter(), checked(bug.wrong, bug.plain)
    seconds, twins = time.perf_counter() - start, [checked(bug.right, own) for own in {bug.plain, bug.trigger} - {None}]
    for twin in (twin for twin in twins if not twin):
        print(f"the twin of {name}: {twin}", file=sys.stderr, flush=True)
    return {
        "bug": name,
        "no search": checked(bug.wrong, bug.plain, vary=False).status,
        "trigger given": checked(bug.wrong, bug.trigger, vary=False).status if bug.trigger else "",
        "search": wrong.status,
        "shown by": "" if wrong else wrong.findings[0].variation_id,
        "twin passes": all(twins),
        "seconds": round(seconds, 1),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--only", nargs="+", default=[""], help="words in the bugs' names")
    parser.add_argument("--device", default="cpu", type=standin.provide)
    options = parser.parse_args()
    tables = {
        own: [
            row_for(name, bug, options.device) for name, bug in SETS[own].items() if any(map(name.count, options.only))
        ]
        for own in options.sets
    }
    show({name: pd.DataFrame(rows) for name, rows in tables.items() if rows}, as_json=False)


if __name__ == "__main__":
    main()
