"""Train or fine-tune ResNet, or another of the paper's CNNs, on CIFAR with Lightning and PEAT."""

import argparse
import os
from collections.abc import Sequence
from typing import Any

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from peat_lightning.recipes import cnns, data, options
from peat_lightning.recipes.resumable import KeepPlace, ResumableLoader
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision.transforms import v2


class Classifier(L.LightningModule):
    def __init__(self, model: nn.Module, lr: float) -> None:
        super().__init__()
        self.model, self.lr = model, lr

    def step(self, batch: list[Tensor], split: str) -> Tensor:
        images, labels = batch
        logits = self.model(images)
        loss, accuracy = F.cross_entropy(logits, labels), (logits.argmax(1) == labels).float().mean()
        self.log_dict({f"{split}_loss": loss, f"{split}_accuracy": accuracy}, prog_bar=True, sync_dist=split == "val")
        return loss

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return self.step(batch, "train")

    def validation_step(self, batch: list[Tensor]) -> None:
        self.step(batch, "val")

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.lr)
        steps = int(self.trainer.estimated_stepping_batches)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def loaders(args: argparse.Namespace) -> tuple[DataLoader, DataLoader, int]:
    default = "uoft-cs/cifar100" if args.model == "mobilenet_v2" else "uoft-cs/cifar10"  # as in the paper
    training, validation = data.load_splits(args.data or default, seed=0)
    image, label = data.column(training, ("img", "image")), data.column(training, ("label", "fine_label"))
    size = args.image_size or (64 if args.weights else 32)
    prepare = [
        v2.RGB(),
        v2.Resize((size, size)),
        v2.ToImage(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]

    def loader(split: Any, *, train: bool) -> DataLoader:
        transform = v2.Compose([*prepare, v2.RandomHorizontalFlip()] if train else prepare)
        if args.limit and args.limit < len(split):
            split = split.shuffle(seed=0).select(range(args.limit))

        def collate(rows: list[dict[str, Any]]) -> tuple[Tensor, Tensor]:
            return torch.stack([transform(row[image]) for row in rows]), torch.tensor([row[label] for row in rows])

        lone_last = train and len(split) % args.batch_size == 1  # BatchNorm cannot train on one example
        return (ResumableLoader if train else DataLoader)(
            split, args.batch_size, shuffle=train, collate_fn=collate, drop_last=lone_last
        )

    classes = getattr(training.features[label], "num_classes", None) or max(training[label]) + 1
    return loader(training, train=True), loader(validation, train=False), classes


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = options.parser(__doc__, model="resnet18", epochs=10, batch_size=32, lr=1e-3)
    parser.add_argument("--weights", help="fine-tune from DEFAULT (torchvision's), a hub id or a file")
    parser.add_argument("--image-size", type=options.positive, help="default: 32, or 64 with --weights")
    args = options.parse(parser, argv)
    if args.model not in cnns.FIRST_BLOCKS:
        parser.error(f"--model {args.model!r} is not known; choose from {', '.join(cnns.FIRST_BLOCKS)}")
    return args


def first_block(args: argparse.Namespace) -> str:
    return cnns.FIRST_BLOCKS[args.model]


def main(argv: Sequence[str] | None = None, more_callbacks: Sequence[Any] = ()) -> None:
    args = parse(argv)
    callbacks = [*options.callbacks(args, first_block(args)), *more_callbacks]
    if args.save_every:
        saving = ModelCheckpoint(args.out, "last", every_n_train_steps=args.save_every, enable_version_counter=False)
        callbacks.append(saving)
    L.seed_everything(args.seed)
    training, validation, classes = loaders(args)
    trainer = L.Trainer(
        callbacks=[*callbacks, KeepPlace()],
        logger=TensorBoardLogger(args.out, name="logs", default_hp_metric=False),
        max_epochs=args.epochs,
        precision=args.precision,
        devices=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),  # as torchrun says
        log_every_n_steps=min(10, len(training)),
        enable_checkpointing=bool(args.save_every),
    )
    module = Classifier(cnns.build(args.model, classes, args.weights), args.lr)
    trainer.fit(module, training, validation, ckpt_path=args.checkpoint)
    metrics = {name: trainer.callback_metrics[f"val_{name}"].item() for name in ("loss", "accuracy")}
    if trainer.is_global_zero:
        options.report(args.out, metrics)


if __name__ == "__main__":
    options.run(main)
