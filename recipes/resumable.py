"""A `DataLoader` and a callback with which Lightning resumes exactly, inside an epoch too."""

import random
from collections.abc import Iterator
from typing import Any

import lightning as L
import numpy as np
import torch
from torch.utils.data import DataLoader


class ResumableLoader(DataLoader):
    """Lightning saves the state of a loader that has one, but not that of the random generators.

    So this one seeds them before each batch, from its place in the data. The order, the augmentation and the dropout
    then depend only on that place. After a resume it loads the epoch's earlier batches again, and drops them.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.place = {"seed": torch.initial_seed(), "epoch": 0, "done": 0}

    def state_dict(self) -> dict[str, int]:
        return dict(self.place)

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.place = dict(state)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if self.place["done"] >= len(self):
            self.place.update(epoch=self.place["epoch"] + 1, done=0)
        self._seed(0)  # for the order, and for the workers
        batches = super().__iter__()
        for number in range(1, len(self) + 1):
            self._seed(number)
            batch = next(batches)
            if number > self.place["done"]:
                self.place["done"] = number
                yield batch

    def _seed(self, number: int) -> None:
        rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
        seed = int(np.random.SeedSequence([self.place["seed"], self.place["epoch"], number, rank]).generate_state(1)[0])
        for set_seed in (random.seed, np.random.seed, torch.manual_seed):
            set_seed(seed)


class KeepPlace(L.Callback):
    """Lightning does not restore a loader that was set up early, as it is for `estimated_stepping_batches`."""

    def __init__(self) -> None:
        self._place: dict[str, int] | None = None

    def on_save_checkpoint(self, trainer: Any, module: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        if trainer.train_dataloader is not None:
            checkpoint["place"] = trainer.train_dataloader.state_dict()

    def on_load_checkpoint(self, trainer: Any, module: L.LightningModule, checkpoint: dict[str, Any]) -> None:
        self._place = checkpoint.get("place")

    def on_train_start(self, trainer: Any, module: L.LightningModule) -> None:
        if self._place:
            trainer.train_dataloader.load_state_dict(self._place)
        self._place = None
