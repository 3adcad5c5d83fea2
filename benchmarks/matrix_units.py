"""The verdict on simulated matrix units: each must pass, or name the waiver with which it does."""

import argparse
import sys
from functools import partial
from itertools import product

import pandas as pd
import torch
import torch.nn.functional as F

from peat_lightning import check_kernel
from tables import show
from zoo import matrix_units as units

CASES = [*units.UNITS, ("A100", "3xtf32"), ("H100", "3xtf32")]
#: Sums that cancel, sums that grow, and operands that FP16 holds as subnormals.
DATA = {
    "normal": torch.randn,
    "positive": lambda *shape: torch.rand(shape) / 2,
    "small": lambda *shape: torch.randn(shape) * torch.logspace(-6, 0, shape[0])[:, None],
}


def checks(device, operands, length, data):
    """By the derived budget and by the replayed one. FP8 has one scale for a row, and one for each 128 terms."""
    x, weight = DATA[data](20, length), DATA[data](16, length)
    if operands != "fp8":
        args = [t.to(units.DTYPES[operands]).requires_grad_() for t in (x, weight)]
        check = partial(check_kernel, units.linear_on(device, operands), args=args, vary=False)
        return partial(check, op="linear"), partial(check, reference=lambda x, weight: F.linear(x, weight))
    dtype = units.instruction(device, operands).a_type
    check = partial(check_kernel, units.scaled_product_on(device), reference=units.scaled_product, backward=False)
    blocked = ([*units.quantised(x, size, dtype), *units.quantised(weight, size, dtype)] for size in (length, 128))
    return [partial(check, args=args, vary=False) for args in blocked]


def outcome(check):
    """The status, the waivers that the verdict names, and the share of the budget that is used with them."""
    first = check()
    last = first if first.status == "pass" or not first.waivers else check(allow=first.waivers)
    if last.status != "pass":
        print(last, file=sys.stderr)
    return first.status, first.waivers, last.coverage.budget_used if last.status == "pass" else None


def row_for(device, operands, lengths):
    found = [outcome(check) for case in product(lengths, DATA) for check in checks(device, operands, *case)]
    statuses, waivers, used = zip(*found, strict=True)
    return {
        "unit": f"{device} {operands}",
        **{status: statuses.count(status) for status in ("pass", "imprecise", "fail", "inconclusive")},
        "waivers named": ", ".join(dict.fromkeys(waiver for own in waivers for waiver in own)),
        "pass with them": f"{len(used) - used.count(None)} of {len(used)}",
        "most used": f"{max(share or 0 for share in used):.0%}",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", nargs="+", type=int, default=[256, 4096, 32768], help="of the forward sums")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    torch.manual_seed(options.seed)
    show({"Matrix units": pd.DataFrame(row_for(*case, options.lengths) for case in CASES)}, as_json=options.json)


if __name__ == "__main__":
    main()
