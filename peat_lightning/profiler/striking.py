"""What the kernels of some phases give when they are struck. Training and playback share it."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from peat_lightning.budgets.answer import answer
from peat_lightning.faults.precision import PRECISIONS
from peat_lightning.faults.strike import Strike
from peat_lightning.flags import full_fp32
from peat_lightning.ops.call import Call, Results
from peat_lightning.ops.running import run, under_autocast


def run_phases(call: Call, phases: Collection[str], *, in_any_order: bool = False) -> Results:
    """`in_any_order` lets sums be rounded otherwise than torch's function would."""
    operands, results = call.produced_by(phases) if call.grad_outputs else [], None
    if in_any_order and call.autocast is None:
        wanted = [*([call.op.output] if "fwd" in phases else []), *(operand.gradient for operand in operands)]
        with torch.no_grad(), under_autocast(call.input.device, None):
            results = call.op.shortcut(call, wanted)
    return of_phases(call, results or run(call, operands), phases)


def of_phases(call: Call, results: Results, phases: Collection[str]) -> Results:
    """The floating results that a fault in these phases changes."""
    left_out = {o.gradient for o in call.operands if o.phase not in phases or not o.strikable}
    return {
        name: result
        for name, result in results.items()
        if result is not None and name not in left_out and call.phase_of(name) in phases and result.is_floating_point()
    }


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
    with full_fp32(call.input.device):
        return {name: rounded(result) for name, result in run_phases(call.to(torch.float32), phases).items()}


def run_struck(call: Call, strikes: Sequence[Strike], phases: Collection[str]) -> Results:
    """Corruptions apply in their order, then any precision errors."""
    call = corrupted(call, strikes)
    precisions = list(dict.fromkeys(strike.error for strike in strikes if strike.is_precision))
    return run_in_precision(call, precisions, phases) if precisions else run_phases(call, phases)
