"""The three promises that every set-up must keep, checked against hooks that know nothing of PEAT."""

from collections import defaultdict

import pytest
from torch.distributed.tensor import DTensor

from harness import replay_gradients, same_bits, top10
from peat_lightning import Fault, PEATCallback, PlaybackRecorder, Recording, Window


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def state_of(fitted):
    return {name: whole(tensor) for name, tensor in fitted.state.items()}


def first_outputs(layer):
    outputs = []
    layer.register_forward_hook(lambda module, inputs, output: outputs.append(output.detach().clone()))
    return outputs


def check_promises(fit, build, folder, *, struck, scored_step=0, tolerance=1e-4, gradients=True, ranks=None, rank=0):
    """`fit(net, *callbacks)` trains. `struck` names a layer of `build()`, which is called once in a forward pass."""
    net = build()
    clean_outputs = first_outputs(net.get_submodule(struck))
    clean = state_of(fit(net))

    net, seen = build(), defaultdict(list)
    for name, parameter in net.named_parameters(remove_duplicate=False) if gradients else ():
        if parameter.requires_grad:
            parameter.register_hook(lambda gradient, name=name: seen[name].append(gradient.clone()))
    observer = PEATCallback(every=2, ranks=ranks)
    assert same_bits(state_of(fit(net, PlaybackRecorder(folder, every=2, ranks=ranks), observer)), clean)

    samples = [s for s in Recording(folder).samples(steps=scored_step) if s.rank == rank]
    assert {sample.layer for sample in samples} == set(observer.profile["layer"])

    net = build()
    outputs = first_outputs(net.get_submodule(struck))
    callback = PEATCallback(Fault("rv", layers=struck, num_pos=2, window=Window.steps(0, 1)), ranks=ranks)
    fit(net, callback)
    injected = top10(outputs[0].double() - clean_outputs[0].double())
    assert injected > 0
    assert callback.profile.query("error == 'rv'")["top10"].item() == pytest.approx(injected, rel=tolerance)
    return samples, seen


def assert_replays_to(samples, parameters_gradient, tolerance=1e-4):
    """The samples of one weight, whose dW add up to what autograd gave it."""
    total = sum(replay_gradients(sample)[2].double() for sample in samples)
    error, size = float((total - parameters_gradient).norm()), float(parameters_gradient.double().norm())
    assert error <= tolerance * size, (error, size)
    assert parameters_gradient.any()
