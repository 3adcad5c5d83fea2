"""Two ops of a user's own, from registration to verdict: SwiGLU and cross-entropy.

Importing this module registers both. Run it to record a small model and judge a right and a wrong kernel for each.
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from peat_lightning import check_kernel, register_op


class SwiGLU(nn.Module):
    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return F.silu(gate) * up


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return gate * torch.sigmoid(gate) * up


def cross_entropy(input: Tensor, target: Tensor, ignore_index: int) -> Tensor:
    return F.cross_entropy(input, target, ignore_index=ignore_index)


register_op(SwiGLU, swiglu)
register_op(nn.CrossEntropyLoss, cross_entropy)


def fused_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return (F.silu(gate.float()) * up.float()).to(gate.dtype)


def swiglu_missing_a_term(gate: Tensor, up: Tensor) -> Tensor:
    """Its backward pass treats the sigmoid as a constant."""
    return (gate.float() * torch.sigmoid(gate.float()).detach() * up.float()).to(gate.dtype)


def _summed_loss(input: Tensor, target: Tensor, ignore_index: int) -> Tensor:
    logits, counted = input.float(), target != ignore_index
    chosen = logits.gather(1, target.where(counted, 0)[:, None])[:, 0]
    return (logits.logsumexp(1) - chosen).where(counted, 0).sum()


def fused_cross_entropy(input: Tensor, target: Tensor, ignore_index: int) -> Tensor:
    return _summed_loss(input, target, ignore_index) / (target != ignore_index).sum()


def cross_entropy_over_all_rows(input: Tensor, target: Tensor, ignore_index: int) -> Tensor:
    """The ignored rows are counted in the mean."""
    return _summed_loss(input, target, ignore_index) / len(target)


def record(folder: Path) -> None:
    import lightning as L  # here, so that `peat --import` of this module needs no trainer

    from peat_lightning import PlaybackRecorder

    class Model(L.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.gate, self.up, self.down = nn.Linear(32, 64), nn.Linear(32, 64), nn.Linear(64, 8)
            self.activation, self.loss = SwiGLU(), nn.CrossEntropyLoss()

        def training_step(self, batch: list[Tensor]) -> Tensor:
            (x,) = batch
            labels = x[:, :8].argmax(1).where(x[:, 8] < 1, -100)
            return self.loss(self.down(self.activation(self.gate(x), self.up(x))), labels)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.Adam(self.parameters(), lr=0.01)

    L.seed_everything(0)
    recorder = PlaybackRecorder(folder, op=["swiglu", "cross_entropy"], overwrite=True)
    trainer = L.Trainer(max_epochs=1, callbacks=[recorder], logger=False, enable_checkpointing=False, devices=1)
    trainer.fit(Model(), DataLoader(TensorDataset(torch.randn(2560, 32)), batch_size=64))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/custom-ops"), help="default: %(default)s")
    record(recording := parser.parse_args().out / "recording")
    kernels: dict[Callable[..., Tensor], str] = {
        fused_swiglu: "swiglu",
        swiglu_missing_a_term: "swiglu",
        fused_cross_entropy: "cross_entropy",
        cross_entropy_over_all_rows: "cross_entropy",
    }
    for kernel, op in kernels.items():
        print(f"\n{kernel.__name__}:\n{check_kernel(kernel, recording, op=op, dtype='bfloat16')}")


if __name__ == "__main__":
    main()
