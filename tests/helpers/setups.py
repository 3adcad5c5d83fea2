"""Ways to set training up, each of which has broken a callback."""

from typing import NamedTuple

import peft
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

from harness import (
    LightningModel,
    Net,
    Stream,
    examples,
)


class Checkpointed(Net):
    reentrant = False

    def forward(self, x):
        return self.head(checkpoint(self.block, self.features(x), use_reentrant=self.reentrant).flatten(1))


class Reentrant(Checkpointed):
    reentrant = True


class CalledTwice(Net):
    def forward(self, x):
        features = self.features(x)
        return self.head((self.block(features) * self.block(features.flip(1))).flatten(1))


class Keywords(Net):
    def forward(self, x):
        return self.head(input=self.block[1:](self.block[0](input=self.features(x))).flatten(1))


class ChannelsLast(Net):
    def features(self, x):
        return super().features(x.contiguous(memory_format=torch.channels_last))


class Tied(Net):
    def __init__(self):
        super().__init__()
        self.twin = nn.Linear(16, 12)
        self.twin.weight = self.block[0].weight

    def forward(self, x):
        features = self.features(x)
        return self.head((self.block(features) * self.twin(features)).flatten(1))


def changed(change, build=Net):
    def make():
        net = build()
        return change(net) or net

    return make


def with_lora(net):
    peft.inject_adapter_in_model(peft.LoraConfig(r=4, target_modules=["block.0"], init_lora_weights=False), net)


def parametrized(net):
    parametrizations.spectral_norm(net.head)  # it has state, which moves at each reading of the weight
    parametrizations.weight_norm(net.conv)


def compiled(net):
    net.block.compile(backend="aot_eager", fullgraph=True)


def frozen(net):
    net.conv.requires_grad_(False)
    net.bn.requires_grad_(False)


class ManualOptimization(LightningModel):
    def __init__(self, *args):
        super().__init__(*args)
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.manual_backward(self.loss(self.net(batch["x"]), batch["labels"]))
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        parameters = list(self.parameters())
        return [torch.optim.SGD(parameters[:4], lr=self.lr), torch.optim.Adam(parameters[4:])]


class SetUp(NamedTuple):
    build: object = Net
    options: dict = {}
    struck: str = "block.0"
    #: The parameter whose gradient is checked, and the layers that use it.
    parameter: str = "block.0.weight"
    users: tuple = ("block.0",)
    tolerance: float = 1e-4


SETUPS = {
    "plain": SetUp(),
    "bf16 mixed": SetUp(options={"precision": "bf16-mixed"}),
    "true bf16": SetUp(options={"precision": "bf16-true"}),
    "accumulation": SetUp(options={"accumulate": 2}),
    "checkpointing": SetUp(Checkpointed),
    "reentrant checkpointing": SetUp(Reentrant),
    "torch.compile": SetUp(changed(compiled), struck="head"),
    "LoRA": SetUp(
        changed(with_lora), {}, "block.0.base_layer", "block.0.lora_A.default.weight", ("block.0.lora_A.default",)
    ),
    "frozen weights": SetUp(changed(frozen), struck="conv"),
    "tied weights": SetUp(Tied, users=("block.0", "twin")),
    "parametrized weights": SetUp(changed(parametrized), struck="head"),
    "a layer called twice": SetUp(CalledTwice, struck="head"),
    "keyword inputs": SetUp(Keywords),
    "channels-last": SetUp(
        changed(lambda net: net.to(memory_format=torch.channels_last), ChannelsLast),
        {},
        "conv",
        "conv.weight",
        ("conv",),
    ),
    "iterable data": SetUp(options={"data": Stream(examples()), "steps": 6}),
    "manual optimization": SetUp(options={"module": ManualOptimization}),
}
