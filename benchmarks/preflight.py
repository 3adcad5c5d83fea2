"""`peat preflight` and baselines: time, size, memory and old releases. Each part prints a table.

The parts on SmolLM2 download it, and read CoNLL-2003 from `--data`.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
import psutil

from tables import show

ROOT = Path(__file__).parents[1]
TRAINER, SHARDED = ROOT / "benchmarks/zoo/trainer_script.py", ROOT / "benchmarks/zoo/sharded_script.py"
SMOL = "HuggingFaceTB/SmolLM2-135M"
#: What the two releases of transformers need to be imported.
OF_THEIR_TIME = (
    "tokenizers==0.20.3",
    "huggingface_hub==0.26.2",
    "accelerate==1.0.1",
    "datasets==3.1.0",
    "peft==0.13.2",
)


def peat(*words):
    start = time.monotonic()
    ran = subprocess.run(
        [sys.executable, "-m", "peat_lightning", *map(str, words), "--json"], capture_output=True, text=True
    )
    found = json.loads(ran.stdout) if ran.stdout else {"status": ran.stderr}
    findings = [own for verdict in found.get("checks", {"": found}).values() for own in verdict.get("findings", ())]
    words = [own["message"] for own in findings if own["severity"] != "note"][:1] + found.get("hints", [])[-1:]
    return {"status": found["status"], "seconds": round(time.monotonic() - start), "words": "; ".join(words)}


def times(options):
    yield {
        "script": "a tiny loop",
        **peat("preflight", f"{ROOT}/examples/resuming.py --out {{folder}}", "--again=--resume"),
    }
    yield {"script": "a tiny Trainer", **peat("preflight", TRAINER)}
    yield {"script": "SmolLM2-135M", **peat("preflight", f"{TRAINER} --model {SMOL}")}


def recipes(options):
    conll = f"--data {options.data}/conll2003 --batch-size 4 --observe *.0"
    flags = {
        "resnet": f"--data {options.data}/cifar10 --observe fc",
        "t5": conll.replace("*.0", "*block.0"),
        "llama": conll.replace("*.0", "*layers.0") + f" --model {SMOL}",
    }
    for name, own in flags.items():
        for processes in (1, 2):
            command = f"torchrun --standalone --nproc-per-node {processes} -m peat_lightning.recipes.{name} {own}"
            more = ["--shrink"] * (name != "resnet")
            yield {
                "recipe": name,
                "ranks": processes,
                **peat("preflight", f"{command} --limit 512 --save-every 99 --resume", *more),
            }


def baselines(options):
    for name, script in (("tiny", TRAINER), ("SmolLM2-135M", f"{TRAINER} --model {SMOL}")):
        saved = peat("check-training", script, "--save-baseline", "a.peat")
        yield {"model": name, "what": f"saved in {Path('a.peat').stat().st_size / 1e6:.2f} MB", **saved}
        changes = {
            "eager attention": f"{script} --attention eager",
            "one thread": f"OMP_NUM_THREADS=1 python {script}",
            "other instructions": f"ATEN_CPU_CAPABILITY=default MKL_ENABLE_INSTRUCTIONS=SSE4_2 python {script}",
            "two ranks": f"torchrun --standalone --nproc-per-node 2 {script} --accumulate 2",
            "another epsilon": f"{script} --epsilon 3e-6",
        }
        for what, command in changes.items():
            yield {"model": name, "what": what, **peat("check-training", command, "--reference", "a.peat")}


def releases(options):
    for release, flag in (("4.45.2", "--save-baseline"), ("4.45.2", "--reference"), ("4.46.3", "--reference")):
        if not Path(release).exists():
            install = ["install", "-q", "--no-deps", "--target", release, f"transformers=={release}", *OF_THEIR_TIME]
            subprocess.run([sys.executable, "-m", "pip", *install], check=True)
        yield {
            "release": release,
            "flag": flag,
            **peat("check-training", f"PYTHONPATH={release} python {TRAINER}", flag, "a.peat"),
        }


def largest_process(words):
    """In MB: the most that any process of the command held."""
    most, process = 0, psutil.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        for own in process.children(recursive=True):
            try:
                if "RANK=" in Path(f"/proc/{own.pid}/environ").read_text():
                    lines = Path(f"/proc/{own.pid}/status").read_text().splitlines()
                    most = max(most, *(int(line.split()[1]) for line in lines if line.startswith("VmHWM")), 0)
            except OSError:
                continue
        time.sleep(0.05)
    return {"MB": most // 1024, "exit code": process.returncode}


def memory(options):
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "131072"  # or what glibc keeps after a free would count
    command = f"torchrun --standalone --nproc-per-node 4 {SHARDED}"
    yield {
        "run": "training",
        **largest_process([str(Path(sys.executable).with_name("torchrun")), *command.split()[1:]]),
    }
    check = [sys.executable, "-m", "peat_lightning", "check-training", command, "--steps", "2"]
    yield {"run": "by sketches", **largest_process([*check, "--save-baseline", "a.peat"])}
    yield {"run": "against one process", **largest_process([*check, "--reference", str(SHARDED)])}


def main():
    parts = {part.__name__: part for part in (times, recipes, baselines, releases, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--data", type=lambda text: Path(text).resolve(), default=os.environ.get("PEAT_DATA", "."))
    options = parser.parse_args()
    for name in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            show({name: pd.DataFrame(parts[name](options))}, as_json=False)


if __name__ == "__main__":
    main()
