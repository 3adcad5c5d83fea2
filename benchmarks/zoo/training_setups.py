"""Pairs of training set-ups. Each is made from a seed and from autocast's dtype, or None."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from zoo.loops import Images, Loop, in_accelerate, in_lightning, plainly_on_even_rows


class Setup(NamedTuple):
    candidate: Callable
    reference: Callable
    processes: int = 1
    #: The kind of its first finding, and words of its verdict.
    kind: str | None = None
    words: str = ""

    def sides(self, seed=0, autocast=None):
        return {"candidate": self.candidate(seed, autocast), "reference": self.reference(seed, autocast)}


def pair(both=None, kind=None, words="", loop=Loop, **own):
    """`both` holds the switches that the reference has too."""
    candidate, reference = (partial(loop, **(both or {}) | switches) for switches in (own, {}))
    return Setup(candidate, reference, 2 if own.get("parallel") else 1, kind, words)


def in_a_trainer(train, ranks=1, **options):
    return Setup(partial(partial, train, **options), partial(partial, plainly_on_even_rows), ranks)


def in_fp16(**switches):
    return lambda seed, autocast: Loop(seed, torch.float16, scaler=True, **switches)


CORRECT = {
    "accumulation": pair(accumulate=4),
    "a short last window": pair({"samples": 20}, accumulate=4),
    "divided after the backward passes": pair(accumulate=2, divide="late"),
    "divided late, and never clipped": pair({"clip": None}, accumulate=2, divide="late"),
    "checkpointing": pair(checkpointing=False, accumulate=2),
    "reentrant checkpointing": pair(checkpointing=True),
    "fused AdamW": pair(optimizer="fused", accumulate=2),
    "SGD with momentum": pair({"optimizer": "sgd"}, accumulate=8),
    "two optimizers": pair({"optimizer": "two"}, accumulate=2),
    "tied and frozen weights": pair({"tied": True, "frozen": "blocks.0"}, accumulate=2),
    "bf16 weights": pair({"weights": torch.bfloat16}, accumulate=4, optimizer="foreach"),
    "FP16 with a loss scaler": Setup(in_fp16(accumulate=2, optimizer="fused", clip=None), in_fp16(clip=None)),
    "LoRA": pair({"lora": True}, accumulate=2),
    "resuming": pair(resume_at=2),
    "torch.compile": pair(compiled=True, accumulate=2),
    "a CNN in channels-last": pair(loop=Images, accumulate=4, channels_last=True),
    "BatchNorm in channels-last": pair({"norm": "batch"}, loop=Images, channels_last=True),
    "Lightning": in_a_trainer(in_lightning),
    "Accelerate": in_a_trainer(in_accelerate),
    "DDP": pair(parallel="ddp", accumulate=2),
    "an all-reduce by hand": pair({"clip": None}, parallel="by hand"),
    "FSDP2": pair(parallel="fsdp2", accumulate=2),
    "tensor parallelism": pair({"clip": None}, parallel="tensor"),
    "Lightning's DDP": in_a_trainer(partial(in_lightning, ranks=2), 2),
    "ZeRO 1": pair(parallel="zero1", accumulate=2),
    "ZeRO 2": pair({"clip": 0.2}, parallel="zero2", accumulate=2),
}
WRONG = {
    "not divided": pair(None, "factor", "your accumulation count", accumulate=4, divide="not by parts"),
    "a mean of means": pair(None, "mean_of_means", "labels count", accumulate=8, divide="means"),
    "clipped while scaled": Setup(in_fp16(bug="clipped while scaled"), in_fp16(), 1, "factor", "the loss scale"),
    "never cleared": pair(None, "stale_gradient", "step 1", bug="never cleared"),
    "cleared each time": pair(None, "lost_gradient", "only the last", accumulate=2, bug="cleared each time"),
    "clipped each time": pair(None, "clipping", "each micro-batch", accumulate=2, bug="clipped each time"),
    "another clipping": pair({"clip": 0.2}, "clipping", "becomes 0.1", clip=0.1),
    "frozen": pair(None, "no_gradient", "'head.weight'", frozen="head"),
    "reentrant after a frozen layer": pair({"frozen": "embed"}, "no_gradient", "blocks", checkpointing=True),
    "not in the optimizer": pair(None, "no_update", "the optimizer does not hold it", bug="forgotten"),
    "a broken tie": pair({"tied": True}, "tie", "'embed.weight'", tied=False),
    "another rate": pair(None, "learning_rate", "0.0101 here", lr=0.0101),
    "a schedule by micro-batch": pair(None, "schedule", "step 1", accumulate=2, bug="schedule by micro-batch"),
    "no decay, below rounding": pair({"lr": 1e-6}, "weight_decay", "0 here and 0.01", decay=0.0),
    "lost optimizer state": pair(None, "optimizer_state", "step 2", resume_at=2, bug="no optimizer state"),
    "a lost last window": pair({"samples": 20}, "no_update", "short last", accumulate=4, bug="last window lost"),
    "BatchNorm": pair({"norm": "batch"}, "depends_on_split", "BatchNorm", Images, accumulate=4),
    "a contrastive loss": pair({"contrastive": True}, "depends_on_split", "contrastive", Images, accumulate=4),
    "a mean over the batch": pair({"centred": True}, "samples_interact", "influence", Images, accumulate=4),
    "BatchNorm updated twice": pair({"norm": "batch"}, "buffer", "running_mean", Images, checkpointing=True),
    "never synchronised": pair(None, "ranks_disagree", "no_sync", parallel="ddp", bug="never synchronised"),
    "ranks with their own seeds": pair(None, "ranks_disagree", "from the start", parallel="by hand", bug="own seeds"),
    "summed over the ranks": pair(None, "factor", "number of ranks", parallel="by hand", bug="summed over the ranks"),
    "FSDP2 divided again": pair(None, "factor", "0.500", parallel="fsdp2", bug="divided by the ranks"),
    "ZeRO 2 with a mean of means": pair(None, "mean_of_means", "", parallel="zero2", accumulate=4, divide="means"),
    "ZeRO 1 with another clipping": pair({"clip": 0.2}, "clipping", "", parallel="zero1", clip=0.1),
}
