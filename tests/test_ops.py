"""Every kind of layer is recorded as what it computes, and struck in one result only."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.models.cohere.modeling_cohere import CohereLayerNorm
from transformers.models.falcon.modeling_falcon import FalconLinear
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm
from transformers.pytorch_utils import Conv1D

from harness import Spy, examples, replay_gradients, same_bits, seeded, top10
from peat_lightning import Fault, PEATCallback, PlaybackRecorder, Recording
from peat_lightning.support.messages import PeatWarning


class FrozenBatchNorm(nn.BatchNorm2d):
    def train(self, mode=True):
        return super().train(False)


def frozen_batch_norm():
    layer = FrozenBatchNorm(4).eval()
    layer.running_mean.normal_()
    layer.running_var.uniform_(0.5, 2)
    return layer


IMAGE, TOKENS = (4, 5, 5), (3, 8)
LAYERS = {
    "linear": ("linear", lambda: nn.Linear(8, 5), TOKENS),
    "linear without bias": ("linear", lambda: nn.Linear(8, 5, bias=False), (8,)),
    "gpt2": ("linear", lambda: Conv1D(5, 8), TOKENS),
    "gpt2 square": ("linear", lambda: Conv1D(8, 8), TOKENS),
    "falcon": ("linear", lambda: FalconLinear(8, 5), TOKENS),
    "conv1d": ("conv1d", lambda: nn.Conv1d(3, 4, 3, stride=2, padding=1, padding_mode="circular"), TOKENS),
    "conv2d grouped": ("conv2d", lambda: nn.Conv2d(4, 6, 2, groups=2, dilation=2, bias=False), IMAGE),
    "conv2d same": ("conv2d", lambda: nn.Conv2d(4, 2, 3, padding="same"), IMAGE),
    "conv2d reflect": ("conv2d", lambda: nn.Conv2d(4, 2, 3, padding=1, padding_mode="reflect"), IMAGE),
    "conv3d replicate": ("conv3d", lambda: nn.Conv3d(2, 2, 2, padding=1, padding_mode="replicate"), (2, 3, 3, 3)),
    "batch_norm": ("batch_norm", lambda: nn.BatchNorm2d(4), IMAGE),
    "batch_norm cumulative": ("batch_norm", lambda: nn.BatchNorm1d(3, momentum=None), TOKENS),
    "batch_norm frozen": ("batch_norm", frozen_batch_norm, IMAGE),
    "batch_norm bare": ("batch_norm", lambda: nn.BatchNorm2d(4, affine=False, track_running_stats=False), IMAGE),
    "layer_norm": ("layer_norm", lambda: nn.LayerNorm((3, 8)), TOKENS),
    "layer_norm bare": ("layer_norm", lambda: nn.LayerNorm(8, elementwise_affine=False), TOKENS),
    "cohere": ("layer_norm", lambda: CohereLayerNorm(8), TOKENS),
    "rms_norm": ("rms_norm", lambda: nn.RMSNorm(8), TOKENS),
    "rms_norm bare": ("rms_norm", lambda: nn.RMSNorm(8, elementwise_affine=False), TOKENS),
    "t5": ("rms_norm", lambda: T5LayerNorm(8), TOKENS),
    "llama": ("rms_norm", lambda: LlamaRMSNorm(8, eps=0.1), TOKENS),
    "gemma": ("rms_norm", lambda: GemmaRMSNorm(8), TOKENS),
    "group_norm": ("group_norm", lambda: nn.GroupNorm(2, 4), IMAGE),
    "group_norm bare": ("group_norm", lambda: nn.GroupNorm(2, 4, affine=False), IMAGE),
}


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
