"""A clean and a faulty run of a small residual net on scikit-learn's digits. Needs no network and no GPU."""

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

from peat_lightning import Fault, PEATCallback, PlaybackRecorder, Window

EPOCHS = 12
FAULT = Fault("rv", layers="layer1", num_pos=5, window=Window.epochs(3, 8))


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


def train(out: Path, name: str, callbacks: list[L.Callback]) -> dict[str, float]:
    L.seed_everything(0, verbose=False)  # drift means something only if both runs see the same batches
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
    forward = peat.profile.query("output == 'O'")
    worst = forward.pivot_table(index="epoch", columns="error", values="top10", aggfunc="max")
    table = worst[["fp64", "fp16", "rv", "drift"]].set_axis(["FP32 rounding", "FP16", "the fault", "drift"], axis=1)
    print(f"\n{FAULT}\n\nError in the struck layers' outputs (mean of the top 10%, worst layer):\n")
    print(table.to_string(float_format="{:.1e}".format, na_rep="-"))
    print(f"\nThe fault's error was {worst['rv'].median() / worst['fp16'].median():,.0f} times that of FP16.")
    print(f"At the end the outputs still differ from the clean run's by {worst['drift'].iloc[-1]:.2f}.")
    print(f"Validation accuracy: {clean['val_accuracy']:.1%} clean, {faulty['val_accuracy']:.1%} faulty.")
    print(f"Validation loss:     {clean['val_loss']:.3f} clean, {faulty['val_loss']:.3f} faulty.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, help="a new folder for the logs and the recording (default: under runs/)")
    fresh = (Path("runs", f"quickstart{f'-{index}' if index > 1 else ''}") for index in count(1))
    out = parser.parse_args().out or next(folder for folder in fresh if not folder.exists())
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")

    clean = train(out, "clean", [PlaybackRecorder(out / "recording"), PEATCallback(layers="layer1")])
    peat = PEATCallback(FAULT, golden=out / "recording")
    faulty = train(out, "faulty", [peat])

    summarise(peat, clean, faulty)
    tensorboard = Path(sys.executable).with_name("tensorboard")
    print(f"\nSee both runs, and open the Custom Scalars tab:\n\n    {tensorboard} --logdir {shlex.quote(str(out))}")


if __name__ == "__main__":
    main()
