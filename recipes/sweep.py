"""The paper's runtime campaign: RV and RZ, at 1, 3 and 5 positions, for 25, 50 and 75% of a run, on the first block.

Any other flag goes to the recipe. Run the same command again to go on after an interruption.
"""

import argparse
import json
import math
import shutil
from collections.abc import Iterator, Sequence
from importlib import import_module
from itertools import count, islice, product
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from peat_lightning.recipes import options, sweep_figures

from peat_lightning import correlations

ERRORS, POSITIONS, PERCENTAGES = ("rv", "rz"), (1, 3, 5), (25, 50, 75)
MIN_CLEAN_RUNS = 3
#: How many standard deviations of the clean seeds a run may fall behind its golden one.
TOLERATED_DEVIATIONS = 3
_OWN_FLAGS = ("--seed", "--fault", "--num-pos", "--window", "--golden", "--layers", "--observe", "--overwrite")


class Trial(NamedTuple):
    seed: int
    error: str | None = None
    num_pos: int = 0
    percent: int = 0

    def folder(self, out: Path) -> Path:
        return out / f"seed{self.seed}" / (f"{self.error}-{self.num_pos}-{self.percent}" if self.error else "golden")

    def metrics(self, out: Path) -> dict[str, float]:
        return json.loads((self.folder(out) / "metrics.json").read_text())


def trials(seeds: Sequence[int]) -> Iterator[Trial]:
    """The clean runs come first. Seeds are added to them until their spread means something."""
    spare = (seed for seed in count() if seed not in seeds)
    yield from map(Trial, [*seeds, *islice(spare, max(MIN_CLEAN_RUNS - len(seeds), 0))])
    yield from (Trial(*values) for values in product(seeds, ERRORS, POSITIONS, PERCENTAGES))


def train(recipe: Any, flags: list[str], trial: Trial, out: Path) -> None:
    folder = trial.folder(out)
    if folder.exists():  # an interrupted run starts again
        shutil.rmtree(folder)
    flags = [*flags, "--out", str(folder), "--seed", str(trial.seed)]
    flags += ["--observe", recipe.first_block(recipe.parse(flags))]
    if trial.error:
        flags += ["--fault", trial.error, "--num-pos", str(trial.num_pos)]
        flags += ["--window", f"fraction:0:{trial.percent / 100}", "--golden", str(Trial(trial.seed).folder(out))]
    recipe.main(flags)


def outcome(run: dict[str, float], golden: dict[str, float], clean: pd.DataFrame) -> str:
    tolerance = TOLERATED_DEVIATIONS * clean.std()
    behind = run["loss"] - golden["loss"] > tolerance["loss"] or any(
        golden[name] - run[name] > tolerance[name] for name in run if name != "loss"
    )
    if not math.isfinite(run["loss"]) or (behind and run["loss"] > 2 * clean["loss"].max()):
        return "diverged"
    return "degraded" if behind else "masked"


def summarise(everything: Sequence[Trial], out: Path) -> None:
    clean = pd.DataFrame([trial.metrics(out) for trial in everything if not trial.error])
    rows, curves, spearman = [], [], []
    for trial in (trial for trial in everything if trial.error):
        run, golden = trial.metrics(out), Trial(trial.seed).metrics(out)
        forward = pd.read_csv(next(trial.folder(out).rglob("peat_profile.csv"))).query("output == 'O'")
        profile = forward.query("error == 'drift'")
        drift = profile.groupby("step")["top10"].agg(lambda layers: layers.max(skipna=False))
        changes = {f"{name} - golden": run[name] - golden[name] for name in run}
        drifts = {"peak drift": drift.max(skipna=False), "last drift": drift.iloc[-1]}
        rows.append({**trial._asdict(), **drifts, **run, **changes, "outcome": outcome(run, golden, clean)})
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


def claim(out: Path, settings: list[str]) -> None:
    """A folder belongs to one recipe with one set of flags, so that a resumed sweep never mixes two."""
    note = out / "sweep.json"
    if note.exists() and (earlier := json.loads(note.read_text())) != settings and any(out.glob("*/*/metrics.json")):
        raise ValueError(f"{out} holds a sweep with other settings ({' '.join(earlier)}); choose another --out")
    if not note.exists() and any(out.glob("seed*")):
        raise ValueError(f"{out} holds seed folders that no sweep made; choose another --out")
    out.mkdir(parents=True, exist_ok=True)
    note.write_text(json.dumps(settings))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("recipe", choices=["resnet", "t5", "llama"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="each gets all 18 faults (default: 0)")
    parser.add_argument("--out", type=Path, default=Path("runs/sweep"), help="default: %(default)s")
    args, flags = parser.parse_known_args(argv)
    if taken := [flag for flag in flags if flag.partition("=")[0] in _OWN_FLAGS]:
        parser.error(f"the sweep sets {taken[0]} itself; drop it")
    recipe = import_module(f"peat_lightning.recipes.{args.recipe}")
    claim(args.out, [args.recipe, *flags])
    everything = list(trials(list(dict.fromkeys(args.seeds))))
    for number, trial in enumerate(everything, start=1):
        finished = (trial.folder(args.out) / "metrics.json").exists()
        print(f"[{number}/{len(everything)}] {trial.folder(args.out)}{' is finished' if finished else ''}", flush=True)
        if not finished:
            train(recipe, flags, trial, args.out)
    summarise(everything, args.out)


if __name__ == "__main__":
    options.run(main)
