"""The same call, in the orders and modes that training and evaluation put it in."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from peat_lightning.ops.call import Call
from peat_lightning.support.tensors import like, same_bits
from peat_lightning.verdict.crashes import Breach
from peat_lightning.verdict.measure import measure
from peat_lightning.verdict.trial import Attempt
from peat_lightning.verdict.variations.variation import Judged, Variation, free_tensors, groups, is_real, noise, varied

INTERLEAVED = "two forward passes before the backward passes"
REFILLED = "tensors changed in place since the last call"
NO_GRAD = "no_grad"


def sequences(call: Call) -> Iterator[Variation]:
    yield Variation(INTERLEAVED, lambda: call, Judged.AS_BEFORE, interleaved)
    yield Variation(REFILLED, lambda: varied(other_values(call)), procedure=refilled)
    if not call.grad_outputs:
        return
    yield Variation(NO_GRAD, lambda: call.but(grad_outputs={}), Judged.AS_BEFORE)
    yield Variation("a second backward pass", lambda: call, Judged.AS_BEFORE, _backward_twice)
    wanted = {operand.argument for operand in call.differentiable}
    named = groups(call, lambda name, _: name in wanted)
    for label, members in named.items() if len(named) > 1 else ():
        yield Variation(f"a frozen {label}", partial(_frozen, call, members), Judged.AS_BEFORE)
    for label, members in named.items() if len(named) > 2 else ():
        yield Variation(f"a gradient for {label} alone", partial(_frozen, call, wanted - {*members}), Judged.AS_BEFORE)
    for name in list(call.grad_outputs)[:4] if len(call.grad_outputs) > 1 else ():
        yield Variation(f"only {name} used", partial(call.but, grad_outputs={name: call.grad_outputs[name]}))


def other_values(call: Call) -> Call:
    """In the same tensors' layouts. A tensor that may have a structure is only scaled."""
    free = free_tensors(call)
    changed = {
        name: t for name, t in call.tensors.items() if is_real(t) and t.numel() > 1 and (name in free or not free)
    }
    factors = {n: 0.7 + 0.5 * noise(t.shape, t.device) if n in free else 0.5 for n, t in changed.items()}
    return call.replace({name: like((t * factors[name]).to(t.dtype), t) for name, t in changed.items()})


def interleaved(attempt: Attempt, another: Callable[[Call], Attempt]) -> None:
    """As two layers with one kernel run. Scratch space that they share is written over before it is read."""
    second = another(other_values(attempt.call))
    attempt.forward()
    second.forward()
    if overwritten := attempt.trial.overwritten():
        attempt.trial.results[overwritten[0]] = attempt.trial.returned[overwritten[0]].clone()
    second.backward()
    attempt.backward()


def refilled(attempt: Attempt, another: Callable[[Call], Attempt]) -> None:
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


def _backward_twice(attempt: Attempt, another: Callable[[Call], Attempt]) -> None:
    """Few loops keep the graph, and many good kernels use up what they saved. So this only ever gives a note."""
    attempt.forward()
    try:
        attempt.backward(retain_graph=True)
    except RuntimeError as error:  # torch.compile gives its saved buffers away
        if "retain_graph" not in str(error):
            raise
        return
    first, breaches = dict(attempt.trial.results), list(attempt.trial.breaches)
    try:
        attempt.backward()
        changed = {n: t for n, t in attempt.trial.results.items() if n in first and not same_bits(t, first[n])}
        wrong = [name for name, result in changed.items() if measure(result, name, attempt.reference).excess]
        problem = wrong and f"a second backward pass through the same graph gives another {wrong[0]}"
    except RuntimeError:
        problem = "a second backward pass through the same graph raises"
    notes = [Breach("second_backward", "input_grad", None, problem)] if problem else []
    attempt.trial.results, attempt.trial.returned, attempt.trial.breaches = first, {}, [*breaches, *notes]


def _frozen(call: Call, names: Sequence[str] | set[str]) -> Call:
    return call.but(constants=call.constants | {*names})
