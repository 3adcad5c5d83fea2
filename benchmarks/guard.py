"""What a `Guard` costs a clean run of the ResNet and T5 recipes, and what it says of pretrained T5-small in FP16.

The time inside the guard's own code is held against the rest of the same run. Its hooks and its audits count.
"""

import argparse
import contextlib
import os
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import pandas as pd
import torch
import transformers
from peat_lightning.recipes import resnet, t5

from peat_lightning import Guard, attach
from peat_lightning.runtime.guard.audit import Auditor
from peat_lightning.runtime.guard.history import FAR_OUT, GradientHistory
from peat_lightning.runtime.guard.passes import PassRecord, _Layers
from peat_lightning.runtime.guard.session import GuardSession
from peat_lightning.step.events import _Taps
from peat_lightning.step.samples import Samples
from tables import show
from timing import now

EPOCHS = 4
RECIPES = {"ResNet-18": (resnet, "cifar10"), "T5-small": (t5, "conll2003")}


#: Each way into the guard's code. A number is the place of an argument that leads back out, to the run's own work.
ENTRANCES = {
    GuardSession: dict.fromkeys(("plans", "before_backward", "before_update", "end_step")) | {"call": 1},
    PassRecord: {"before_backward": None},
    _Layers: {"after_forward": None},
    _Taps: {"on_step": None, "backward": 1, "total_norm": 1, "clip_by_norm": 1},
    Auditor: {"_compare": None},
    Samples: {"_take": 1},
}


class Clock:
    def __init__(self):
        self.inside, self.ticks = 0.0, []
        self._is_inside, self._since = False, now()

    def _switch(self, is_inside):
        moment, was_inside = now(), self._is_inside
        self.inside += (moment - self._since) * was_inside
        self._is_inside, self._since = is_inside, moment
        return was_inside

    def timed(self, function, exit_at=None, *, is_inside=True):
        def run(*args, **kwargs):
            if exit_at is not None:
                args = (*args[:exit_at], self.timed(args[exit_at], is_inside=False), *args[exit_at + 1 :])
            was_inside = self._switch(is_inside)
            try:
                return function(*args, **kwargs)
            finally:
                self._switch(was_inside)
                if getattr(function, "__name__", "") == "end_step":
                    self.ticks.append((self._since, self.inside))

        return run


def cost(name, options):
    (recipe, data), clock, folder = RECIPES[name], Clock(), Path(tempfile.mkdtemp())
    guard, sizes, how_far_out = Guard(folder / "guard"), [], GradientHistory.how_far_out
    flags = ["--data", str(options.data / data), "--out", str(folder / "run"), "--epochs", str(EPOCHS)]
    with contextlib.ExitStack() as inside:
        for owner, methods in ENTRANCES.items():
            for method, exit_at in methods.items():
                inside.enter_context(patch.object(owner, method, clock.timed(getattr(owner, method), exit_at)))
        inside.enter_context(
            patch.object(GradientHistory, "how_far_out", lambda *a: sizes.append(how_far_out(*a)) or sizes[-1])
        )
        inside.enter_context(patch("peat_lightning.recipes.options.callbacks", lambda *_, **__: [guard]))
        inside.enter_context(contextlib.redirect_stdout(sys.stderr))
        recipe.main([*flags, "--limit", str(options.steps * recipe.parse(flags).batch_size // EPOCHS)])
    counts, total = guard.counts, clock.ticks[-1][0] - clock.ticks[0][0]
    ours = clock.ticks[-1][1] - clock.ticks[0][1]
    return {"recipe": name, "steps": counts.steps, "audited": counts.audited, "replayed": counts.replayed} | {
        "incidents": len(guard.incidents),
        f"largest against all before it (lost at {FAR_OUT:g}x)": f"{max(sizes):.2f}x",
        "ms in a step": f"{1000 * ours / (counts.steps - 1):.1f}",
        "time (target 1.01x)": f"{total / (total - ours):.4f}x",
    }


def overflow_in_t5(name, loss_scale):
    """T5-small's activations reach half of FP16's range. Its gradients leave it under a fixed loss scale."""
    model, guard = transformers.AutoModelForSeq2SeqLM.from_pretrained(name).train(), Guard(tempfile.mkdtemp())
    tokenizer, optimizer = transformers.AutoTokenizer.from_pretrained(name), torch.optim.SGD(model.parameters())
    batch = tokenizer(
        ["translate English to German: The house is old."], text_target=["Es regnet."], return_tensors="pt"
    )

    def micro_batch(batch):
        with torch.autocast("cpu", torch.float16):
            loss = model(**batch).loss
        (loss * loss_scale).backward()

    with attach(model, guard, optimizer=optimizer) as run:
        run.call(micro_batch, batch)
        optimizer.step()
    return guard.incidents[["action", "message"]].assign(model=name, loss_scale=loss_scale)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("PEAT_DATA"), help="holds cifar10/ and conll2003/")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--parts", nargs="+", choices=[*RECIPES, "overflow"], default=[*RECIPES, "overflow"])
    options = parser.parse_args()
    rows = [cost(name, options) for name in RECIPES if name in options.parts]
    tables = {"A clean run": pd.DataFrame(rows)} if rows else {}
    if "overflow" in options.parts:
        runs = (("google-t5/t5-small", 2**16), ("google/flan-t5-small", 1))
        tables["In FP16"] = pd.concat([overflow_in_t5(*own) for own in runs])
    show(tables, as_json=False)


if __name__ == "__main__":
    main()
