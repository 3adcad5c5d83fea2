"""One layer of each kind, with the shape of its input."""

from torch import nn
from transformers.models.cohere.modeling_cohere import CohereLayerNorm
from transformers.models.falcon.modeling_falcon import FalconLinear
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm
from transformers.pytorch_utils import Conv1D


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
