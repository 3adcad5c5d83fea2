"""Trains one network in any of the real trainers or in a plain loop, and notes what autograd computed."""

import os
from collections import defaultdict
from dataclasses import dataclass
from importlib.metadata import version
from itertools import count, islice
from pathlib import Path

import lightning.pytorch
import pytest
import pytorch_lightning
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from peat_lightning import attach

NEEDS_TORCH_2_9 = pytest.mark.skipif(torch.__version__ < "2.9", reason="needs torch 2.9")
HAS_TRANSFORMERS_5 = int(version("transformers").split(".")[0]) >= 5
TRAINERS = ["lightning", "pytorch_lightning", "transformers", "loop"]
BATCH = 4
STEPS_PER_EPOCH = 4


class Net(nn.Module):
    """Has every trap in small: in-place ops on views, dropout, running statistics."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 4, 3, padding=1)
        self.bn = nn.BatchNorm2d(4)
        self.block = nn.Sequential(nn.Linear(16, 12), nn.ReLU(inplace=True), nn.Dropout(0.3), nn.LayerNorm(12))
        self.head = nn.Linear(48, 3)

    def features(self, x):
        return F.relu(self.bn(self.conv(x)), inplace=True).flatten(2)

    def forward(self, x):
        return self.head(self.block(self.features(x)).flatten(1))


class EveryOp(nn.Module):
    def __init__(self):
        super().__init__()
        self.image = nn.Sequential(
            nn.Conv2d(4, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU(), nn.GroupNorm(4, 16)
        )
        self.tokens = nn.Sequential(nn.Linear(144, 96), nn.LayerNorm(96), nn.GELU(), nn.RMSNorm(96, eps=1e-6))
        self.head = nn.Linear(96, 3)

    def forward(self, x):
        tokens = self.tokens(self.image(x).flatten(2))
        return self.head((tokens * torch.linspace(0, 0.2, tokens.shape[1], device=x.device)[:, None]).sum(1))


NET_LAYERS = ["net.conv", "net.bn", "net.block.0", "net.block.3", "net.head"]


def seeded(build, seed=0):
    torch.manual_seed(seed)
    return build()


def examples(shape=(2, 4, 4), size=BATCH * STEPS_PER_EPOCH, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return [{"x": torch.randn(shape, generator=generator), "labels": torch.tensor(index % 3)} for index in range(size)]


class Stream(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


class Spy(nn.Module):
    """Holds one layer, and notes its A, W, O, dO, dA, dW and dB in each training call."""

    def __init__(self, layer, shape):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(shape) + 0.5)
        self.layer = layer
        self.seen = defaultdict(list)
        for name, key in (("weight", "dW"), ("bias", "dB")):
            if (parameter := getattr(layer, name, None)) is not None:
                parameter.register_hook(self._note(key))

    def _note(self, key):
        def note(tensor):
            self.seen[key].append(tensor.detach().clone())

        return note

    def forward(self, x):
        x = x * self.gain
        output = self.layer(x).clone()
        if torch.is_grad_enabled():
            self._note("A")(x)
            self._note("O")(output)
            if getattr(self.layer, "weight", None) is not None:
                self._note("W")(self.layer.weight)
            x.register_hook(self._note("dA"))
            output.register_hook(self._note("dO"))
        # Linear in O, so that dO is the same whatever a fault does to O.
        mix = torch.randn(output[0].numel(), 3, generator=torch.Generator().manual_seed(5))
        return output.flatten(1).float() @ mix.to(output.device)


def linear_loss(logits, labels):
    return F.nll_loss(logits.float(), labels)


def cross_entropy(logits, labels):
    return F.cross_entropy(logits.float(), labels)


class _LightningSteps:
    def __init__(self, net, loss, lr):
        super().__init__()
        self.net, self.loss, self.lr = net, loss, lr

    def training_step(self, batch, index):
        loss = self.loss(self.net(batch["x"]), batch["labels"])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", self.loss(self.net(batch["x"]), batch["labels"]), batch_size=BATCH)

    def configure_optimizers(self):
        return torch.optim.SGD([p for p in self.parameters() if p.requires_grad], lr=self.lr, momentum=0.9)


class LightningModel(_LightningSteps, lightning.pytorch.LightningModule):
    pass


class OldLightningModel(_LightningSteps, pytorch_lightning.LightningModule):
    pass


class HuggingFaceModel(nn.Module):
    def __init__(self, net, loss):
        super().__init__()
        self.net, self.loss = net, loss

    def forward(self, x, labels):
        logits = self.net(x.to(next(self.parameters()).dtype))
        return {"loss": self.loss(logits, labels), "logits": logits}


def cpu_scaler():
    """It starts too high, so the first step overflows, as it does in real runs."""
    return torch.amp.GradScaler("cpu", init_scale=2.0**22, backoff_factor=2.0**-12)


@dataclass
class Fitted:
    net: nn.Module
    trainer: object
    folder: Path

    @property
    def state(self):
        return self.net.state_dict()

    def checkpoint(self, step):
        return str(next(self.folder.rglob(f"checkpoint-{step}*")))


class Harness:
    #: Set by `--device`.
    device = "cpu"

    def __init__(self, kind, folder):
        self.kind, self.folder = kind, folder
        self._runs = count()

    def fit(self, *callbacks, net=None, data=None, folder=None, lr=0.05, **options):
        """Options: epochs, steps, accumulate, precision, validate, tensorboard, save_every, resume, extra."""
        net = seeded(Net) if net is None else net
        folder = folder or self.folder / f"run{next(self._runs)}"
        loss = linear_loss if isinstance(net, Spy) else cross_entropy
        others = {"transformers": self._fit_hugging_face, "loop": self._fit_loop}
        fit = others.get(self.kind, self._fit_lightning)
        torch.manual_seed(2)
        trainer = fit(list(callbacks), net, loss, examples() if data is None else data, folder, lr, **options)
        return Fitted(net, trainer, folder)

    def _fit_lightning(
        self,
        callbacks,
        net,
        loss,
        data,
        folder,
        lr,
        *,
        epochs=2,
        steps=None,
        accumulate=1,
        precision=None,
        validate=False,
        tensorboard=False,
        save_every=None,
        resume=None,
        extra=(),
        module=None,
    ):
        package = lightning.pytorch if self.kind == "lightning" else pytorch_lightning
        if save_every:
            saver = package.callbacks.ModelCheckpoint(
                folder,
                "checkpoint-{step}",
                every_n_train_steps=save_every,
                save_top_k=-1,
                auto_insert_metric_name=False,
            )
            callbacks = [*callbacks, saver]
        settings = {
            "max_epochs": -1 if steps else epochs,
            "max_steps": steps or -1,
            "logger": package.loggers.TensorBoardLogger(folder) if tensorboard else False,
            "accelerator": "cpu",
            "precision": precision,
        }
        if self.device != "cpu":
            accelerator, strategy = package.accelerators.CPUAccelerator(), package.strategies.SingleDeviceStrategy
            settings |= {"accelerator": accelerator, "strategy": strategy(self.device)}
            # Lightning knows no such accelerator, and would move the model back to the CPU in the end.
            accelerator.setup_device, settings["strategy"].teardown = lambda device: None, lambda: None
        if precision == "16-mixed":  # on a CPU, Lightning would fall back to bf16
            plugin = package.plugins.MixedPrecision(precision, "cpu", scaler=cpu_scaler())
            settings |= {"precision": None, "plugins": [plugin]}
        trainer = package.Trainer(
            callbacks=callbacks,
            default_root_dir=folder,
            accumulate_grad_batches=accumulate,
            log_every_n_steps=1,
            limit_val_batches=1.0 if validate else 0,
            enable_checkpointing=bool(save_every),
            enable_progress_bar=False,
            enable_model_summary=False,
            **settings | dict(extra),
        )
        model = (module or (LightningModel if self.kind == "lightning" else OldLightningModel))(net, loss, lr)
        loader = DataLoader(data, batch_size=BATCH)
        trainer.fit(model, loader, loader if validate else None, ckpt_path=resume)
        return trainer

    def _fit_hugging_face(
        self,
        callbacks,
        net,
        loss,
        data,
        folder,
        lr,
        *,
        epochs=2,
        steps=None,
        accumulate=1,
        precision=None,
        validate=False,
        tensorboard=False,
        save_every=None,
        resume=None,
        extra=(),
    ):
        import transformers

        settings = {"use_cpu": self.device == "cpu", "bf16": precision == "bf16-mixed"}
        os.environ.update({"ACCELERATE_TORCH_DEVICE": self.device} if self.device != "cpu" else {})
        arguments = transformers.TrainingArguments(
            output_dir=str(folder),
            num_train_epochs=epochs,
            max_steps=steps or -1,
            per_device_train_batch_size=BATCH,
            gradient_accumulation_steps=accumulate,
            learning_rate=lr,
            lr_scheduler_type="constant",
            optim="sgd",
            logging_steps=1,
            eval_strategy="epoch" if validate else "no",
            save_strategy="steps" if save_every else "no",
            save_steps=save_every or 500,
            report_to="tensorboard" if tensorboard else "none",
            disable_tqdm=True,
            dataloader_pin_memory=False,
            **settings | dict(extra),
        )
        model = HuggingFaceModel(net.bfloat16() if precision == "bf16-true" else net, loss)
        trainer = transformers.Trainer(
            model, arguments, train_dataset=data, eval_dataset=data if validate else None, callbacks=callbacks
        )
        if precision == "16-mixed":  # accelerate makes a scaler only for a GPU
            trainer.accelerator.scaler, trainer.accelerator.native_amp = cpu_scaler(), True
            model.forward = torch.autocast("cpu", torch.float16)(model.forward)
        trainer.remove_callback(transformers.PrinterCallback)
        os.environ.pop("ACCELERATE_MIXED_PRECISION", None)  # transformers 4 leaves it for the next run
        trainer.train(resume_from_checkpoint=resume)
        return trainer

    def _fit_loop(
        self, callbacks, net, loss, data, folder, lr, *, epochs=2, steps=None, validate=False, tensorboard=False
    ):
        def micro_batch(batch):
            (value := model(**batch)["loss"]).backward()
            return value

        model, loader = HuggingFaceModel(net, loss).to(self.device), DataLoader(data, batch_size=BATCH)
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=lr, momentum=0.9)
        total, done = steps or epochs * len(loader), 0
        counts = {"total_steps": total, "steps_per_epoch": len(loader)}
        with attach(model, callbacks, optimizer=optimizer, log_dir=folder, **counts) as run:
            while done < total:
                model.train()
                for batch in islice(loader, total - done):
                    optimizer.zero_grad()
                    value = run.call(micro_batch, on_device(batch))
                    optimizer.step()
                    run.log(train_loss=value)
                    done += 1
                model.eval()
                for batch in loader if validate else ():
                    with torch.no_grad():
                        model(**on_device(batch))
        return run


def on_device(batch):
    return {name: tensor.to(Harness.device) for name, tensor in batch.items()}


def same_bits(first, second):
    """For two state dicts."""
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def footprint(model):
    """Everything that a callback could leave on a model."""
    return {
        name: (
            type(module),
            sorted(key for key in vars(module) if key != "_is_hf_initialized"),
            [len(value) for key, value in sorted(vars(module).items()) if "hooks" in key and isinstance(value, dict)],
            [
                (id(p), len(p._backward_hooks or ()), p.untyped_storage().resizable())
                for p in module.parameters(recurse=False)
            ],
        )
        for name, module in model.named_modules()
    }


def _is_golden(events, folder):
    return events.parent.name == "golden" and events.parent != folder


def scalars(folder):
    """The scalars of the one TensorBoard run under `folder`, as {tag: {step: value}}."""
    (run,) = {path.parent for path in Path(folder).rglob("events.out.tfevents.*") if not _is_golden(path, folder)}
    events = EventAccumulator(str(run), size_guidance={"scalars": 0}).Reload()
    return {tag: {event.step: event.value for event in events.Scalars(tag)} for tag in events.Tags()["scalars"]}


def top10(error):
    values = error.double().abs().flatten().sort(descending=True).values
    return values[: -(-len(values) // 10)].mean().item()


def replay_gradients(sample):
    """O, dA and dW of a sample, with torch alone."""
    args = [arg.clone() if isinstance(arg, torch.Tensor) else arg for arg in sample.args]
    weight = args[{"batch_norm": 3, "layer_norm": 2, "rms_norm": 2, "group_norm": 2}.get(sample.op, 1)]
    leaves = [tensor.requires_grad_() for tensor in (args[0], weight) if tensor is not None]
    with torch.autocast("cpu", sample.autocast, enabled=sample.autocast is not None):
        output = getattr(F, sample.op)(*args, **sample.kwargs)
    return output.detach(), *torch.autograd.grad(output, leaves, sample.grad_output.to(output.dtype))
