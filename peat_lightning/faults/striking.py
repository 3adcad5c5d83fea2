"""What the kernels of some phases give when they are struck. Training and playback share it."""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from peat_lightning.budgets.answer import answer
from peat_lightning.faults.strike import RESULT, Strike
from peat_lightning.ops.call import Call, Results
from peat_lightning.ops.running import run
from peat_lightning.support.flags import full_fp32
from peat_lightning.support.precisions import PRECISIONS


def run_phases(call: Call, phases: Collection[str]) -> Results:
    return of_phases(call, run(call, call.produced_by(phases)), phases)


def of_phases(call: Call, results: Results, phases: Collection[str]) -> Results:
    """The floating results that a fault in these phases changes."""
    left_out = {o.gradient for o in call.operands if o.phase not in phases or not o.strikable}
    names = (name for name in results if name not in left_out and call.phase_of(name) in phases)
    return {name: results[name] for name in names if results[name] is not None and results[name].is_floating_point()}


def corrupted(call: Call, strikes: Sequence[Strike]) -> Call:
    for strike in strikes:
        if (tensor := call.get(strike.operand)) is not None:
            call = call.set(strike.operand, strike.corrupt(tensor))
    return call


def run_in_precision(call: Call, errors: Sequence[str], phases: Collection[str]) -> Results:
    """Operands and results are rounded, and the arithmetic between is FP32, as on a tensor core."""
    narrowing = [error for error in errors if error != "fp64"]

    def rounded(tensor: Tensor) -> Tensor:
        for error in narrowing:
            tensor = PRECISIONS[error].round(tensor)
        return tensor

    operands = [operand.argument for operand in call.operands if call[operand.argument].is_floating_point()]
    call = call.replace({name: call.op.rounded(name, call[name], rounded) for name in operands if narrowing})
    call = call.but(grad_outputs={name: rounded(tensor) for name, tensor in call.grad_outputs.items()})
    if errors[-1] == "fp64":
        return of_phases(call, answer(call, call.produced_by(phases)), phases)
    with full_fp32(call.device):
        return {name: rounded(result) for name, result in run_phases(call.to(torch.float32), phases).items()}


def run_struck(call: Call, strikes: Sequence[Strike], phases: Collection[str]) -> Results:
    """Corruptions of operands apply in their order, then any precision errors, and then corruptions of results."""
    call = corrupted(call, strikes)
    precisions = list(dict.fromkeys(strike.error for strike in strikes if strike.is_precision))
    results = run_in_precision(call, precisions, phases) if precisions else run_phases(call, phases)
    return with_struck_results(call, results, strikes)


def is_on_result(strike: Strike, call: Call) -> bool:
    """A function may have an argument of that name."""
    return strike.operand == RESULT and call.get(RESULT) is None


def struck_result(call: Call, phase: str, results: Collection[str]) -> str | None:
    """Of several results, it is the first output, or the first gradient that training asked for."""
    asked = sorted(call.produced_by([phase]), key=lambda operand: operand.argument not in call.requires_grad)
    names = [o.gradient for o in asked] if phase != "fwd" else [n for n in results if call.phase_of(n) == phase]
    return next((name for name in names if name in results), None)


def with_struck_results(call: Call, results: Results, strikes: Sequence[Strike], like: Mapping = {}) -> Results:
    """An element is struck in the dtype that it has in `like`. All others keep their digits."""
    results = dict(results)
    for strike in strikes:
        if is_on_result(strike, call) and (name := struck_result(call, strike.phase, results)):
            narrow = results[name].to((like or results)[name].dtype)
            struck = strike.corrupt(narrow)
            results[name] = struck if narrow is results[name] else results[name].where(struck == narrow, struck)
    return results
