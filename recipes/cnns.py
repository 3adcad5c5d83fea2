"""The paper's eight CNNs, from scratch or with pretrained weights."""

from pathlib import Path

import torch
import torchvision
from safetensors.torch import load_file
from torch import Tensor, nn
from torchvision.ops import Conv2dNormActivation

#: Each model's first block, which the paper's runtime faults strike.
FIRST_BLOCKS = {
    **dict.fromkeys(("resnet18", "resnet34", "resnet50", "resnet101", "resnet152"), "layer1.0"),
    **dict.fromkeys(("efficientnet_b0", "mobilenet_v1", "mobilenet_v2"), "features.1"),
}


class MobileNetV1(nn.Module):
    """Howard et al., arXiv 1704.04861. torchvision does not have it."""

    def __init__(self, num_classes: int) -> None:
        super().__init__()
        stages = [(64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), *[(512, 1)] * 5, (1024, 2), (1024, 1)]
        self.features, channels = nn.Sequential(Conv2dNormActivation(3, 32, stride=2)), 32
        for width, stride in stages:
            depthwise = Conv2dNormActivation(channels, channels, stride=stride, groups=channels)
            self.features.append(nn.Sequential(depthwise, Conv2dNormActivation(channels, width, kernel_size=1)))
            channels = width
        self.classifier = nn.Linear(channels, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(self.features(images).mean((2, 3)))


def build(name: str, num_classes: int, weights: str | None = None) -> nn.Module:
    if name == "mobilenet_v1":
        model: nn.Module = MobileNetV1(num_classes)
    else:
        model = torchvision.models.get_model(name, num_classes=num_classes)
    if weights:
        _load_backbone(model, _fetch(name, weights), weights)
    return model


def _fetch(name: str, weights: str) -> dict[str, Tensor]:
    try:
        if weights == "DEFAULT" or weights.startswith("IMAGENET1K_V"):
            return torchvision.models.get_model_weights(name)[weights].get_state_dict(check_hash=True)
        path = Path(weights)
        if not path.exists() and path.suffix not in (".safetensors", ".pt", ".pth", ".bin"):
            from huggingface_hub import hf_hub_download

            path = Path(hf_hub_download(weights, "model.safetensors"))
        return load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # three libraries' errors, with one remedy
        raise ValueError(
            f"--weights {weights!r} could not be loaded ({' '.join(str(error).split())[:200]}); "
            "give DEFAULT for torchvision's, a hub id such as timm/resnet18.a1_in1k, or a state dict's file"
        ) from error


def _load_backbone(model: nn.Module, state: dict[str, Tensor], source: str) -> None:
    """Everything must fit but the classifier, which is left as it is if the classes differ."""
    expected = model.state_dict()
    classifier = list(expected)[-2:]
    fitting = {key: value for key, value in state.items() if key in expected and value.shape == expected[key].shape}
    wrong = [key for key in {**expected, **state} if key not in (*fitting, *classifier) and "num_batches" not in key]
    if wrong:
        raise ValueError(
            f"--weights {source!r} does not fit this --model: {len(wrong)} tensors differ, such as {wrong[0]!r}"
        )
    model.load_state_dict(fitting, strict=False)
