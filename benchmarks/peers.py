"""Other ways to inject faults and to dump tensors, as Lightning callbacks.

The two libraries are no dependencies of ours. Their rows appear once they are installed:

    pip install pytorchfi mindstudio-probe
"""

import json
import random

import torch
from lightning import Callback
from torch import nn


def paper_layers(model):
    kinds = nn.Conv2d | nn.Linear | nn.BatchNorm2d
    return [module for module in model.modules() if isinstance(module, kinds) or "LayerNorm" in type(module).__name__]


class TorchSave(Callback):
    """Forward hooks, clones and `torch.save` of each (A, W, dO)."""

    def __init__(self, folder):
        self.folder = folder

    def on_train_batch_start(self, trainer, module, *_):
        self.samples = []

        def keep(layer, inputs, output):
            self.samples.append(sample := {"A": inputs[0].detach().clone(), "W": layer.weight.detach().clone()})
            if output.requires_grad:
                output.register_hook(lambda gradient: sample.update(dO=gradient.clone()))

        self.hooks = [layer.register_forward_hook(keep) for layer in paper_layers(module)]

    def on_train_batch_end(self, trainer, *_):
        for hook in self.hooks:
            hook.remove()
        self.folder.mkdir(exist_ok=True)
        torch.save(self.samples, self.folder / f"{trainer.global_step}.pt")
        self.samples = []


class PyTorchFI(Callback):
    """A random value in one element of the first convolution's output, forward only."""

    def __init__(self):
        from pytorchfi.core import fault_injection

        self.build, self.injector = fault_injection, None

    def on_train_batch_start(self, trainer, module, batch, index):
        if self.injector is None:
            shape = list(batch[0].shape)
            module.model.eval()  # it sizes the layers on one example, which BatchNorm cannot train on
            self.injector = self.build(
                module.model, shape[0], input_shape=shape[1:], layer_types=[nn.Conv2d], use_cuda=batch[0].is_cuda
            )
            place = {key: [0] for key in ("batch", "layer_num", "dim1", "dim2", "dim3")}
            self.struck = self.injector.declare_neuron_fi(**place, value=[random.random()])
            self.struck.train()
            module.model.train()
            for twin, own in zip(self.struck.modules(), module.model.modules(), strict=True):
                twin._parameters = own._parameters  # its copy of the model must be the one that is trained
        self.injector.reset_current_layer()
        self.own, module.model = module.model, self.struck

    def on_train_batch_end(self, trainer, module, *_):
        module.model = self.own


class MindStudioProbe(Callback):
    """Its dump of every module's tensors, forward and backward."""

    def __init__(self, folder):
        from msprobe.pytorch import PrecisionDebugger

        folder.mkdir(exist_ok=True)
        settings = {"scope": [], "list": [], "data_mode": ["all"], "summary_mode": "statistics"}
        config = {"task": "tensor", "dump_path": str(folder), "rank": [], "step": [], "level": "L0", "tensor": settings}
        (folder / "config.json").write_text(json.dumps(config))
        self.debugger = PrecisionDebugger(config_path=str(folder / "config.json"))

    def on_train_batch_start(self, trainer, module, *_):
        self.debugger.start(model=module.model)

    def on_train_batch_end(self, *_):
        self.debugger.stop()
        self.debugger.step()
