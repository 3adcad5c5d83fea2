"""Every kind of layer is recorded as what it computes, and struck in one result only."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from harness import Spy, examples, replay_gradients, same_bits, seeded, top10
from layers import IMAGE, LAYERS, TOKENS
from peat_lightning import Fault, PEATCallback, PlaybackRecorder, Recording
from peat_lightning.support.messages import PeatWarning


def spy(harness, name, *callbacks):
    _, build, shape = LAYERS[name]
    net = seeded(lambda: Spy(build(), shape))
    for parameter in net.layer.parameters():
        nn.init.normal_(parameter)
    harness.fit(*callbacks, net=net, data=examples(shape), steps=1)
    return {key: tensors[0] for key, tensors in net.seen.items()} | dict(net.layer.named_buffers())


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_recorded_as_what_it_computes(lightning, tmp_path, name):
    peat = PEATCallback()
    seen = spy(lightning, name, PlaybackRecorder(tmp_path / "recording"), peat)
    assert same_bits(seen, spy(lightning, name))
    (sample,) = Recording(tmp_path / "recording").samples()
    assert sample.op == LAYERS[name][0]
    output, grad_input, *grad_weight = replay_gradients(sample)
    torch.testing.assert_close(output, seen["O"])
    if grad_input.shape == seen["dA"].shape:  # otherwise it is the padded input's
        torch.testing.assert_close(grad_input, seen["dA"])
    if "dW" in seen:
        torch.testing.assert_close(grad_weight[0].T if "gpt2" in name else grad_weight[0], seen["dW"])
    top = peat.profile.query("output == 'O'").set_index("error")["top10"]
    assert 0 < top["fp64"] < 1e-5 < top["fp16"] < 0.1


@pytest.mark.parametrize("name", LAYERS)
def test_each_phase_changes_only_its_own_result(lightning, name):
    clean = spy(lightning, name)
    sites = [("fwd", "activation", "O"), ("input_grad", "grad_output", "dA")]
    if "W" in clean:
        sites += [("fwd", "weight", "O"), ("input_grad", "weight", "dA"), ("weight_grad", "activation", "dW")]
    for phase, operand, output in sites:
        peat = PEATCallback(Fault("rz", phase=phase, operand=operand, num_pos=3))
        faulty = spy(lightning, name, peat)
        assert [key for key in clean if not torch.equal(clean[key], faulty[key])] == [output]
        if output != "dA" or not any(mode in name for mode in ("conv1d", "reflect", "replicate")):
            (logged,) = peat.profile.query("error == 'rz'")["top10"]
            assert logged == pytest.approx(top10(faulty[output] - clean[output]), rel=1e-3)


class NormThenActivation(nn.BatchNorm2d):
    def forward(self, x):
        return F.relu(super().forward(x), inplace=True)


class WithAdapter(nn.Linear):
    def __init__(self):
        super().__init__(5, 5)
        self.adapter = nn.Linear(5, 5)

    def forward(self, x):
        return 2 * super().forward(x) + self.adapter(x)


def test_a_subclass_is_recorded_at_the_kernel_that_it_calls(lightning, tmp_path):
    net = seeded(lambda: Spy(nn.Sequential(NormThenActivation(4), WithAdapter()), IMAGE))
    gradients = {}
    for name, parameter in net.named_parameters():
        parameter.register_hook(lambda gradient, name=name: gradients.update({f"net.{name}": gradient.clone()}))
    lightning.fit(PlaybackRecorder(tmp_path / "recording"), net=net, data=examples(IMAGE), steps=1)
    samples = list(Recording(tmp_path / "recording").samples())
    assert [sample.layer for sample in samples] == ["net.layer.0", "net.layer.1", "net.layer.1.adapter"]
    for sample in samples:
        torch.testing.assert_close(replay_gradients(sample)[2], gradients[f"{sample.layer}.weight"])


class ShiftedRMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(8)), 1e-6

    def forward(self, x):
        return (2 + self.weight) * x / (x.pow(2).mean(-1, keepdim=True).sqrt() + self.eps)


class NotLinear(nn.Linear):
    def forward(self, x):
        return x @ self.weight.tanh().T


@pytest.mark.parametrize(
    ("odd", "reason"), [(ShiftedRMSNorm, "none of the known"), (lambda: NotLinear(8, 8), "not call")]
)
def test_an_impostor_is_skipped_by_name(lightning, tmp_path, odd, reason):
    net = Spy(nn.Sequential(odd(), nn.Linear(8, 2)), TOKENS)
    with pytest.warns(PeatWarning, match=f"'net.layer.0'.*{reason}"):
        lightning.fit(PlaybackRecorder(tmp_path / "recording"), net=net, data=examples(TOKENS), steps=1)
    assert Recording(tmp_path / "recording").layers == ["net.layer.1"]
