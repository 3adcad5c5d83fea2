"""The paper's runtime campaign: RV and RZ, at 1, 3 and 5 positions, for 25, 50 and 75% of a run, on the first block.

Any other flag goes to the recipe. Run the same command again to go on after an interruption.
"""

import argparse
import json
import os
from collections.abc import Iterator, Sequence
from importlib import import_module
from itertools import count, islice, product
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from peat_lightning.recipes import options, sweep_figures

from peat_lightning import Fault, Window, campaign, correlations

ERRORS, POSITIONS, PERCENTAGES = ("rv", "rz"), (1, 3, 5), (25, 50, 75)
GOLDEN, MIN_CLEAN_RUNS = "golden", 3
_OWN_FLAGS = ("--seed", "--fault", "--num-pos", "--window", "--golden", "--layers", "--observe", "--overwrite")


class Trial(NamedTuple):
    seed: int
    error: str | None = None
    num_pos: int = 0
    percent: int = 0

    def folder(self, out: Path) -> Path:
        return out / f"seed{self.seed}" / (f"{self.error}-{self.num_pos}-{self.percent}" if self.error else GOLDEN)

    def fault(self, layers: str) -> Fault:
        return Fault(
            str(self.error), layers=layers, num_pos=self.num_pos, window=Window.fraction(0, self.percent / 100)
        )

    def metrics(self, out: Path) -> dict[str, float]:
        return json.loads((self.folder(out) / "metrics.json").read_text())


def trials(seeds: Sequence[int]) -> Iterator[Trial]:
    """The clean runs come first. Seeds are added to them until their spread means something."""
    spare = (seed for seed in count() if seed not in seeds)
    yield from map(Trial, [*seeds, *islice(spare, max(MIN_CLEAN_RUNS - len(seeds), 0))])
    yield from (Trial(*values) for values in product(seeds, ERRORS, POSITIONS, PERCENTAGES))


def train(recipe: Any, flags: list[str], folder: Path, callbacks: list[Any], seed: int) -> dict[str, float]:
    """The recipe's own callbacks record the run, and measure its drift. The given ones strike it."""
    flags = [
        *flags,
        "--out",
        str(folder),
        "--seed",
        str(seed),
        "--observe",
        recipe.first_block(recipe.parse([*flags, "--overwrite"])),
    ]
    recipe.main(flags if folder.name == GOLDEN else [*flags, "--golden", str(folder.with_name(GOLDEN))], callbacks)
    return json.loads((folder / "metrics.json").read_text())


def by_campaign(recipe: Any, flags: list[str], seeds: Sequence[int], out: Path) -> dict[Path, str]:
    """The outcome of the run in each folder."""
    block = recipe.first_block(recipe.parse([*flags, "--overwrite"]))
    faults = {trial.folder(out).name: trial.fault(block) for trial in trials(seeds) if trial.error}
    table = campaign(
        lambda callbacks, seed: train(recipe, flags, callbacks[0].folder, callbacks, seed), faults, out, seeds=seeds
    )
    return {out / f"seed{row.seed}" / row.name: row.outcome for row in table.itertuples()}


def summarise(everything: Sequence[Trial], out: Path, outcomes: dict[Path, str]) -> None:
    clean = pd.DataFrame([trial.metrics(out) for trial in everything if not trial.error])
    rows, curves, spearman = [], [], []
    for trial in (trial for trial in everything if trial.error):
        if outcomes[trial.folder(out)] == "crashed":
            rows.append({**trial._asdict(), "outcome": "crashed"})
            continue
        run, golden = trial.metrics(out), Trial(trial.seed).metrics(out)
        forward = pd.read_csv(next(trial.folder(out).rglob("peat_profile.csv"))).query("output == 'O'")
        profile = forward.query("error == 'drift'")
        drift = profile.groupby("step")["top10"].agg(lambda layers: layers.max(skipna=False))
        changes = {f"{name} - golden": run[name] - golden[name] for name in run}
        drifts = {"peak drift": drift.max(skipna=False), "last drift": drift.iloc[-1]}
        rows.append({**trial._asdict(), **drifts, **run, **changes, "outcome": outcomes[trial.folder(out)]})
        curves.append(forward.assign(series=forward["error"], **trial._asdict()))
        spearman.append(correlations(profile).assign(**trial._asdict()))
    table = pd.DataFrame(rows)
    table.to_csv(out / "sweep.csv", index=False)
    sweep_figures.drift(pd.concat(curves)).savefig(out / "figure10.png", dpi=110)
    sweep_figures.spearman(pd.concat(spearman)).savefig(out / "figure16.png", dpi=110)
    print("\n" + table.to_string(index=False, float_format="{:.3g}".format))
    print(
        f"\n{len(clean)} clean seeds: " + ", ".join(f"{n} {clean[n].mean():.3f} ± {clean[n].std():.3f}" for n in clean)
    )
    print(f"Saved in {out}: sweep.csv, figure10.png, figure16.png")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("recipe", choices=["resnet", "t5", "llama"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="each gets all 18 faults (default: 0)")
    parser.add_argument("--out", type=Path, default=Path("runs/sweep"), help="default: %(default)s")
    args, flags = parser.parse_known_args(argv)
    if taken := [flag for flag in flags if flag.partition("=")[0] in _OWN_FLAGS]:
        parser.error(f"the sweep sets {taken[0]} itself; drop it")
    recipe = import_module(f"peat_lightning.recipes.{args.recipe}")
    options.claim(args.out, "sweep.json", [args.recipe, *flags])
    seeds = list(dict.fromkeys(args.seeds))
    outcomes = by_campaign(recipe, flags, seeds, args.out)
    if os.environ.get("RANK", "0") == "0":
        summarise(list(trials(seeds)), args.out, outcomes)


if __name__ == "__main__":
    options.run(main)
