"""A flipped bit ruins a run, and the guard saves it. A kernel and a training script hide bugs. It runs offline."""

import argparse
import logging
import shlex
import sys
import warnings
from itertools import count
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import TensorBoardLogger
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset, random_split

from peat_lightning import Fault, Guard, PEATCallback, PlaybackRecorder, Window, check_kernel
from peat_lightning.cli.main import app

EPOCHS = 12
#: The top bit of the exponent makes one activation about 1e37. The next BatchNorm scales it away, so that training goes
#: on as if nothing had happened. But that norm's running variance stays infinite, and evaluation divides by it.
FAULT = Fault(
    "bitflip", layers="layer1.conv1", operand="activation", index=(0, 0, 0, 0), bit=30, window=Window.steps(115, 116)
)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x + self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x))))))


class Digits(L.LightningModule):
    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.stem = nn.Conv2d(1, width, 3, padding=1)
        self.layer1, self.layer2 = Block(width), Block(width)
        self.head = nn.Linear(width * 4, 10)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(F.avg_pool2d(self.layer2(self.layer1(self.stem(images))), 4).flatten(1))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = F.cross_entropy(self(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch: list[Tensor]) -> None:
        logits = self(batch[0])
        self.log("val_loss", F.cross_entropy(logits, batch[1]))
        self.log("val_accuracy", (logits.argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.02, momentum=0.9)


def train(out: Path, name: str, callbacks: list[L.Callback], seed: int = 0) -> dict[str, float]:
    L.seed_everything(seed, verbose=False)  # drift means something only if both runs see the same batches
    digits = load_digits()
    data = TensorDataset(torch.tensor(digits.images[:, None] / 16).float(), torch.tensor(digits.target))
    training, validation = random_split(data, [0.8, 0.2])
    trainer = L.Trainer(
        max_epochs=EPOCHS,
        callbacks=callbacks,
        logger=TensorBoardLogger(out, name=name, version="", default_hp_metric=False),
        accelerator="cpu",
        log_every_n_steps=5,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )
    trainer.fit(Digits(), DataLoader(training, batch_size=64, shuffle=True), DataLoader(validation, batch_size=512))
    return {key: float(value) for key, value in trainer.callback_metrics.items()}


def summarise(peat: PEATCallback, clean: dict[str, float], faulty: dict[str, float]) -> None:
    for strike in peat.strikes.itertuples():
        print(f"At step {strike.step}, bit {strike.bit} of one {strike.operand} flipped in {strike.layer}: ", end="")
        print(f"{strike.old:.3g} became {strike.new:.3g}.")
    print(f"  Training loss:       {clean['train_loss']:.3f} clean, {faulty['train_loss']:.3f} faulty")
    print(f"  Validation accuracy: {clean['val_accuracy']:.1%} clean, {faulty['val_accuracy']:.1%} faulty")


def one_pass_layer_norm(x: Tensor, shape: tuple[int], weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """As many fused kernels have it, and as PyTorch's own once did."""
    mean = x.mean(-1, keepdim=True)
    variance = x.square().mean(-1, keepdim=True) - mean.square()
    return (x - mean) * (variance + eps).rsqrt() * weight + bias


def mended_layer_norm(x: Tensor, shape: tuple[int], weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    centred = x - x.mean(-1, keepdim=True)
    return centred * (centred.square().mean(-1, keepdim=True) + eps).rsqrt() * weight + bias


def catch_a_kernel_bug() -> None:
    torch.manual_seed(0)
    x, weight, bias = leaves = [torch.randn(shape, requires_grad=True) for shape in ((16, 768), 768, 768)]
    args, incoming = (x, (768,), weight, bias, 1e-5), torch.randn(16, 768)
    outputs = one_pass_layer_norm(*args), F.layer_norm(*args)
    torch.testing.assert_close(*((output, torch.autograd.grad(output, leaves, incoming)) for output in outputs))
    print("A LayerNorm takes its variance in one pass. torch.testing.assert_close passes its output and its gradients.")
    for name, kernel in (
        ("The same tensors", one_pass_layer_norm),
        ("With the mean taken out first", mended_layer_norm),
    ):
        print(f"\n{name}, in check_kernel:\n\n{check_kernel(kernel, op='layer_norm', args=args)}")


def catch_a_scripts_faults() -> None:
    command = f"python -m {__package__}.digits"
    print(f'$ peat preflight "{command}"\n', flush=True)
    app(["preflight", command.replace("python", shlex.quote(sys.executable))], standalone_mode=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="a new folder for the logs and the recording (default: under runs/)")
    fresh = (Path("runs", f"quickstart{f'-{index}' if index > 1 else ''}") for index in count(1))
    out = parser.parse_args().out or next(folder for folder in fresh if not folder.exists())
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")
    logging.getLogger("peat_lightning").setLevel(logging.WARNING)

    print("1. A fault in training. A small residual net learns scikit-learn's digits, three times.\n", flush=True)
    clean = train(out, "clean", [PlaybackRecorder(out / "recording"), PEATCallback(op="conv2d")])
    peat = PEATCallback(FAULT, op="conv2d", golden=out / "recording")
    faulty = train(out, "faulty", [peat])
    summarise(peat, clean, faulty)
    print("\nThe same flip, with a Guard among the callbacks:", flush=True)
    guarded = train(out, "guarded", [PEATCallback(FAULT, op="conv2d"), Guard(out / "guard")])
    print(f"  Validation accuracy: {guarded['val_accuracy']:.1%}")

    print("\n2. A bug in a kernel.\n")
    catch_a_kernel_bug()

    print("\n3. Two silent faults in an ordinary Lightning script.\n")
    catch_a_scripts_faults()

    tensorboard = Path(sys.executable).with_name("tensorboard")
    print(f"\nSee the three training runs:\n\n    {tensorboard} --logdir {shlex.quote(str(out))}")


if __name__ == "__main__":
    main()
