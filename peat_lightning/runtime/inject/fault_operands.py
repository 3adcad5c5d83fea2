"""Which of an op's operands a `Fault` means."""

import re

from peat_lightning.faults.strike import RESULT
from peat_lightning.ops.call import GRAD_OUTPUT, Call, is_grad_output
from peat_lightning.ops.function import FunctionOp
from peat_lightning.ops.op import BuiltinOp, Op
from peat_lightning.ops.registry import ModuleWithReference
from peat_lightning.runtime.intercept.layers import Target
from peat_lightning.runtime.intercept.recognition import Layer
from peat_lightning.support.messages import PeatError, listing

_FOR_ANY_OP = ("activation", "weight", GRAD_OUTPUT, RESULT)


def resolve_operand(op: Op, call: Call | None, phase: str, operand: str | None) -> str:
    """`activation` is the first input, and `weight` the first parameter. Only a built-in op needs no call."""
    if isinstance(op, BuiltinOp):
        sites, operands = op.sites(), list(op.declared)
    else:
        assert call is not None
        sites, operands = op.sites(call), call.operands
    valid = [name for site_phase, name in sites if site_phase == phase]
    valid += [RESULT] * bool(valid and RESULT not in valid)
    inputs, weights = ([o.name for o in operands if o.phase == kind] for kind in ("input_grad", "weight_grad"))
    if operand is None:
        # A gradient always depends on dO, and in a linear function on no input.
        reads_inputs = call is None or (isinstance(op, ModuleWithReference) and len(op.inputs) > 1)
        is_lone = phase == "input_grad" and not reads_inputs
        wanted = [*(["weight"] if phase != "weight_grad" else []), *([] if is_lone else inputs[:1]), *valid[:1]]
    else:
        wanted = [operand, *{"activation": inputs[:1], "weight": weights[:1]}.get(operand, [])]
    may_have_it = call and (not call.grad_outputs or call.get(operand) is not None)
    if is_grad_output(operand) and GRAD_OUTPUT in valid and may_have_it:
        return wanted[0]  # which outputs there are shows only after the call
    if found := next((name for name in wanted if name in valid), None):
        return found
    remedy = f"choose from {listing(valid, most=12)}" if valid else "it has no such phase"
    raise PeatError(f"phase={phase!r} of {op.name} does not read operand={operand or 'activation'!r}; {remedy}")


def check_operand_name(target: Target, operand: str | None) -> None:
    """What can be told of a registered op's operand before its first call, and so before anything is overwritten."""
    op = target.op
    if operand is None or not isinstance(op, FunctionOp) or op.signature is None:
        return
    parameters = op.signature.parameters.values()
    if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters):
        state_names = list(target.module.state_dict()) if isinstance(target, Layer) else []
        known = [*(parameter.name for parameter in parameters if parameter.name != "self"), *state_names, *_FOR_ANY_OP]
        if operand not in known and re.split(r"[.\[]", operand)[0] not in known:
            raise PeatError(f"{op.name} does not read operand={operand!r}; choose from {listing(known, most=12)}")
