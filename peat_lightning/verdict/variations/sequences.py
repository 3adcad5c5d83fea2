"""The same call, in the orders and modes that training and evaluation put it in."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from peat_lightning.ops.call import Call
from peat_lightning.support.tensors import is_real, like, same_bits, uniform_noise
from peat_lightning.verdict.case import Breach
from peat_lightning.verdict.judge.measure import measure
from peat_lightning.verdict.run import KernelRun, overwritten
from peat_lightning.verdict.variations.variation import Pairing, Variation, accepted, free_tensors, groups, varied

INTERLEAVED, REFILLED = "sequence.interleaved", "sequence.refilled"


def sequences(call: Call) -> Iterator[Variation]:
    name = "two forward passes before the backward passes"
    yield Variation(INTERLEAVED, name, partial(_with_a_second, call), keeps_answer=True, procedure=_interleaved)
    name = "tensors changed in place since the last call"
    yield Variation(REFILLED, name, lambda: _with_a_second(varied(other_values(call))), procedure=_refilled)
    if not call.grad_outputs:
        return
    yield Variation(
        "sequence.no_grad", "no_grad", lambda: call.but(grad_outputs={}), keeps_answer=True, pairing=Pairing.HIDING
    )
    name = "a second backward pass"
    yield Variation("sequence.second_backward", name, lambda: call, keeps_answer=True, procedure=_backward_twice)
    wanted = {operand.argument for operand in call.differentiable}
    named = groups(call, lambda name, _: name in wanted)
    for index, (label, members) in enumerate(named.items()) if len(named) > 1 else ():
        make, pairing = partial(_frozen, call, members), Pairing.HIDING if index < 3 else Pairing.RANDOM
        yield Variation(f"sequence.frozen[{label}]", f"a frozen {label}", make, keeps_answer=True, pairing=pairing)
    for label, members in named.items() if len(named) > 2 else ():
        make = partial(_frozen, call, wanted - {*members})
        yield Variation(f"sequence.alone[{label}]", f"a gradient for {label} alone", make, keeps_answer=True)
    for name in list(call.grad_outputs)[:4] if len(call.grad_outputs) > 1 else ():
        make = partial(call.but, grad_outputs={name: call.grad_outputs[name]})
        yield Variation(f"sequence.only[{name}]", f"only {name} used", make, pairing=Pairing.HIDING)


def other_values(call: Call) -> Call:
    """In the same tensors' layouts. A tensor that may have a structure is only scaled."""
    free = free_tensors(call)
    changed = {n: t for n, t in call.tensors.items() if is_real(t) and t.numel() > 1 and (n in free or not free)}
    factors = {n: 0.7 + 0.5 * uniform_noise(t.shape, t.device) if n in free else 0.5 for n, t in changed.items()}
    return call.replace({name: like((t * factors[name]).to(t.dtype), t) for name, t in changed.items()})


def _with_a_second(call: Call) -> Call:
    accepted(other_values(call))
    return call


def _interleaved(attempt: KernelRun, another: Callable[[Call], KernelRun]) -> None:
    """As two layers with one kernel run. Scratch space that they share is written over before it is read."""
    second = another(other_values(attempt.call))
    attempt.forward()
    second.forward()
    for name in overwritten(attempt.returned, attempt.outcome.results):
        attempt.outcome.results[name] = attempt.returned[name].clone()
    second.backward()
    attempt.backward()


def _refilled(attempt: KernelRun, another: Callable[[Call], KernelRun]) -> None:
    """As after an optimizer's step. A cached copy of a weight is stale."""
    call = attempt.call
    attempt.refill(other_values(call))
    try:
        attempt.forward()
        attempt.backward()
    finally:  # if it raises, those values' results must not be judged as this call's
        attempt.refill(call)
    attempt.forward()
    attempt.backward()


def _backward_twice(attempt: KernelRun, another: Callable[[Call], KernelRun]) -> None:
    """Few loops keep the graph, and many good kernels use up what they saved. So this only ever gives a note."""
    attempt.forward()
    try:
        attempt.backward(retain_graph=True)
    except RuntimeError as error:  # torch.compile gives its saved buffers away
        if "retain_graph" not in str(error):
            raise
        return
    first, breaches = dict(attempt.outcome.results), list(attempt.outcome.breaches)
    try:
        attempt.backward()
        changed = {n: t for n, t in attempt.outcome.results.items() if n in first and not same_bits(t, first[n])}
        wrong = [name for name, result in changed.items() if measure(result, name, attempt.expected).is_fault]
        problem = wrong and f"a second backward pass through the same graph gives another {wrong[0]}"
    except Exception:
        attempt.is_in_backward = False
        problem = "a second backward pass through the same graph raises"
    notes = [Breach("second_backward", "input_grad", None, problem)] if problem else []
    attempt.outcome.results, attempt.returned, attempt.outcome.breaches = first, {}, [*breaches, *notes]


def _frozen(call: Call, names: Sequence[str] | set[str]) -> Call:
    return call.but(constants=call.constants | {*names})


VARIES = {"sequence": sequences}
