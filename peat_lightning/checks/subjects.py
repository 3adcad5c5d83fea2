"""The calls that a check judges, as the kernel receives them: in its dtypes, on its device, with their strides."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from numbers import Complex, Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from peat_lightning.budgets.allowance import Allowance
from peat_lightning.budgets.choice import expect, require_memory_for
from peat_lightning.budgets.expected import Expected
from peat_lightning.budgets.memory_limit import TooLarge
from peat_lightning.budgets.taped.tape import Unreplayable
from peat_lightning.checks.options import Options
from peat_lightning.ops.call import Call, Operand, Results
from peat_lightning.ops.dry_run import DryRun, drawn_gradients, dry_run, loss_scaled, output_dtype
from peat_lightning.ops.function import FunctionOp, as_function, call_module, module_signature, name_of, plain_function
from peat_lightning.ops.op import OUTPUT, BuiltinOp, Op
from peat_lightning.ops.running import current_autocast, run
from peat_lightning.ops.trees import named_leaves, named_tensors
from peat_lightning.recording.stored_call import StoredCall
from peat_lightning.support.flags import full_fp32
from peat_lightning.support.messages import PeatError, listing, one_line
from peat_lightning.support.tensors import like
from peat_lightning.support.work import replaying
from peat_lightning.verdict.case import Case, Run
from peat_lightning.verdict.findings import Label


@dataclass(frozen=True, eq=False)
class Subject:
    """Its call is made on demand, since keeping every one would take a recording's size in memory."""

    load: Callable[[], Call]
    #: Where a recorded call lies.
    stored: StoredCall | None = None
    is_one_of_several: bool = False

    def label(self, index: int) -> Label:
        if self.stored:
            return Label(index, self.stored.layer, self.stored.step.step)
        return Label(index, example=index + 1 if self.is_one_of_several else None)

    def case(self, index: int, run: Run, allowance: Allowance) -> Case:
        columns = self.stored.place if self.stored else {}
        label = self.label(index)
        return Case(self.load, run, allowance, label, expect=self.expect, columns=columns, in_fp32=self._in_fp32)

    def expect(self, call: Call, allowance: Allowance) -> Expected:
        try:
            with replaying(self.stored or "the reference"):
                if self.stored:  # example arguments were asked about before their first run
                    require_memory_for(call)
                return expect(call, allowance)
        except (Unreplayable, TooLarge) as error:
            raise type(error)(f"{error} (in {self.stored.layer!r})" if self.stored else str(error)) from None

    def _in_fp32(self, call: Call) -> Results:
        if not self.stored or call.op is not self.stored.op:
            return {}
        with full_fp32(call.device), replaying(self.stored):
            return run(call.to(torch.float32))


_MOST_NUMBERS = 16


class ReferenceOp(FunctionOp):
    """A user's reference, as an op that lives for one check."""

    output, keeps_patches = "output", True

    def __init__(self, reference: Callable[..., Any]) -> None:
        function = plain_function(as_function(reference, "reference"))
        self.module = function if isinstance(function, nn.Module) else None
        if self.module is None:
            super().__init__(name_of(reference), function)
        else:
            super().__init__(name_of(reference), call_module, module_signature(type(self.module)))

    def bind(self, /, *args: Any, **kwargs: Any) -> Call:
        return super().bind(*args, **kwargs) if self.module is None else super().bind(self.module, *args, **kwargs)

    def outputs_in(self, returned: Any, call: Call) -> Results:
        """A Python number is judged as a tensor of one element. Many of them are judged as one vector."""
        leaves = named_leaves(returned, self.output)
        numbers = {name: leaf for name, leaf in leaves.items() if isinstance(leaf, Complex | np.bool_)}
        scalars = {name: _as_tensor(number, call) for name, number in numbers.items()}
        if len(scalars) > _MOST_NUMBERS:
            scalars = {f"the numbers in {self.output}": torch.stack([*scalars.values()])}
        return {name: leaf for name, leaf in leaves.items() if isinstance(leaf, Tensor)} | scalars

    def gradient_name(self, argument: str) -> str:
        return f"grad of {argument}"


def _as_tensor(number: Any, call: Call) -> Tensor:
    if isinstance(number, Integral | np.bool_) and abs(int(number)) < 2**63:
        return torch.full((), int(number), dtype=torch.int64, device=call.device)
    dtype = torch.float64 if torch.float64 in call.dtypes else torch.float32
    if not isinstance(number, Real):
        return torch.full((), complex(number), dtype=dtype.to_complex(), device=call.device)
    number = float(number) if not abs(float(number)) > torch.finfo(dtype).max else math.copysign(math.inf, number)
    return torch.full((), number, dtype=dtype, device=call.device)


def from_examples(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], options: Options) -> list[Subject]:
    """A list of tuples is several examples, unless the reference takes those tuples as its arguments."""
    try:
        return [from_example(op, args, kwargs, options)]
    except PeatError:
        if not (isinstance(args, list) and args and all(isinstance(example, tuple) for example in args)):
            raise
    return [replace(from_example(op, example, kwargs, options), is_one_of_several=len(args) > 1) for example in args]


def from_example(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], options: Options) -> Subject:
    call = _bound(op, args, kwargs).as_asked()
    call = call.map(partial(_detached, device=options.device, is_placed=device_of(args, kwargs).type != "cpu"))
    call = call.but(autocast=None if options.dtype else current_autocast(options.device))
    if isinstance(op, BuiltinOp) and call.input.itemsize == 1:
        raise PeatError(f"op={op.name!r} has no place for the scales of a {call.input.dtype} input; pass reference=")
    if isinstance(op, BuiltinOp):
        call = _in_dtypes(call.but(autocast=None), options, op.cast_by(call.autocast, options.device.type))
    elif options.dtype or options.param_dtype:
        call = _in_dtypes(call, options, None)
    with _explained(call):
        require_memory_for(call)
    ran = _dry_run(call, options.backward)
    _require_something_to_judge(call, ran, options)
    call = drawn_gradients(call, ran)
    call = loss_scaled(call, {name: tensor.dtype for name, tensor in call.grad_outputs.items()}, only_down=True)
    return Subject(lambda: call)


def from_recording(stored: StoredCall, options: Options, reference: ReferenceOp | None = None) -> Subject:
    def load() -> Call:
        call = _as_received(stored, options)
        call = call if reference is None else _under_reference(call, reference)
        if not (options.backward and call.grad_outputs):
            return call.but(grad_outputs={}, loss_scale=1.0)
        if isinstance(call.op, BuiltinOp):
            return loss_scaled(call, dict.fromkeys(call.grad_outputs, call.input.dtype))
        outputs = _dry_run(call, backward=False).outputs
        if any(name not in outputs or outputs[name].shape != t.shape for name, t in call.grad_outputs.items()):
            raise PeatError(f"the reference does not return what {stored} did; it must compute the recorded op")
        return loss_scaled(call, {name: output_dtype(call, output) for name, output in outputs.items()})

    return Subject(load, stored)


def as_trained(stored: StoredCall, options: Options) -> Call:
    """With the very dO, and only the gradients, that training had."""
    return _as_received(stored, options).as_asked()


def _as_received(stored: StoredCall, options: Options) -> Call:
    """A built-in op gets what autocast gave it. Any other op runs under autocast, as it did."""
    with replaying(stored):
        call = stored.op.replayable(stored.load(options.device))
        is_cast = isinstance(call.op, BuiltinOp) or options.dtype
        return _in_dtypes(call.but(autocast=None) if is_cast else call, options, stored.cast)


def _dry_run(call: Call, backward: bool) -> DryRun:
    with _explained(call):
        return dry_run(call, backward=backward)


@contextmanager
def _explained(call: Call) -> Iterator[None]:
    try:
        yield
    except TooLarge:
        raise
    except Exception as error:
        problem = f"the reference raises on {call.describe()} ({one_line(error)[:300]})"
        raise PeatError(f"{problem}; fix the reference or its arguments") from error


def _bound(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
    if not isinstance(args, tuple | list):
        raise PeatError(f"args is a {type(args).__name__}; give a tuple of arguments, such as (x,)")
    if not isinstance(kwargs, Mapping):
        raise PeatError(f"kwargs is a {type(kwargs).__name__}; give a dict of arguments by name")
    known = op.signature if isinstance(op, FunctionOp) else None
    receiver = (None,) if isinstance(op, ReferenceOp) and op.module is not None else ()
    try:
        if known:
            known.bind(*receiver, *args, **kwargs)
        elif isinstance(op, BuiltinOp) and (len(args) > len(op.arguments) or kwargs.keys() - op.arguments.keys()):
            raise TypeError(f"it takes {listing(op.arguments, most=12)}")
        call = op.bind(*args, **kwargs)
    except TypeError as error:
        raise PeatError(f"the arguments do not fit the reference, {op.name}: {error}; fix args or kwargs") from None
    if not call.tensors:
        raise PeatError("the arguments hold no tensor; give example tensors in args or kwargs")
    return call


def device_of(*trees: object) -> torch.device:
    """The first accelerator that any of their tensors lies on. A module among `trees` counts with its own."""
    held = [[*tree.parameters(), *tree.buffers()] if isinstance(tree, nn.Module) else tree for tree in trees]
    tensors = named_tensors([dict(tree) if isinstance(tree, Mapping) else tree for tree in held], "").values()
    return next((t.device for t in tensors if t.device.type not in ("cpu", "meta")), torch.device("cpu"))


def _detached(tensor: Tensor, device: torch.device, is_placed: bool) -> Tensor:
    """No copy is needed, since every run makes its own."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        raise PeatError(f"an argument is a {'meta' if tensor.is_meta else 'sparse or nested'} tensor; give a dense one")
    device = device_for(tensor, device, is_placed)
    return tensor.detach() if tensor.device == device and not tensor.is_inference() else like(tensor.to(device), tensor)


def device_for(tensor: Tensor, device: torch.device, is_placed: bool) -> torch.device:
    """In a call that `is_placed` on an accelerator, what lies on the CPU is there on purpose, as `lengths` are.

    So is a scalar, such as an optimizer's count of steps.
    """
    return tensor.device if tensor.is_cpu and (is_placed or tensor.dim() == 0) else device


def _in_dtypes(call: Call, options: Options, cast: torch.dtype | None) -> Call:
    state = call.op.state if isinstance(call.op, BuiltinOp) else ()
    parameters = {*state, *(operand.argument for operand in call.operands if operand.phase == "weight_grad")}

    def in_dtype(name: str, tensor: Tensor) -> Tensor:
        given_dtype = torch.float32 if tensor.dtype == torch.float64 else tensor.dtype
        dtype = (options.param_dtype if name in parameters else None) or options.dtype or cast or given_dtype
        return tensor if dtype == tensor.dtype else like(call.op.rounded(name, tensor, lambda t: t.to(dtype)), tensor)

    floating = {name: t for name, t in call.tensors.items() if t.is_floating_point() and t.element_size() > 1}
    return call.replace({name: in_dtype(name, tensor) for name, tensor in floating.items()})


def _under_reference(call: Call, reference: ReferenceOp) -> Call:
    """The recorded call's tensors keep their roles, under the names of the reference's arguments."""
    roles: dict[int, Operand] = {id(call[operand.argument]): operand for operand in call.differentiable}
    bound = _bound(reference, call.args, call.kwargs)
    bound_roles = {name: roles[id(tensor)] for name, tensor in bound.tensors.items() if id(tensor) in roles}
    weights = {name for name, role in bound_roles.items() if role.phase == "weight_grad"}
    # The reference may itself stand in for an op that is not registered, whose outputs were recorded as `O`.
    gradients = {reference.output + name.removeprefix(OUTPUT): t for name, t in call.grad_outputs.items()}
    bound = bound.but(requires_grad=bound.requires_grad | {*bound_roles}, parameters=bound.parameters | weights)
    bound = bound.but(grad_outputs=gradients, loss_scale=call.loss_scale, autocast=call.autocast)
    return bound.map(Tensor.detach).as_asked()


def _require_something_to_judge(call: Call, ran: DryRun, options: Options) -> None:
    if not ran.outputs and not ran.updated:
        kind = "None" if ran.returned is None else f"a {type(ran.returned).__name__}"
        raise PeatError(f"the reference returns no tensor, only {kind}, and changes no argument; return the results")
    if options.backward and not ran.differentiable and not ran.updated:
        cause = "no output of the reference has a gradient" if call.differentiable else "no tensor requires a gradient"
        raise PeatError(f"{cause}; set requires_grad=True, or pass backward=False to judge the forward pass alone")
