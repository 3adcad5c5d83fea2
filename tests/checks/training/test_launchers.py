"""A training command as it is typed, with each real launcher on gloo."""

import importlib.util
import json
import os
import shutil
import signal
import site
import socket
import subprocess
import sys
import time
import venv
from pathlib import Path

import psutil
import pytest

from command import peat
from paths import HELPERS

pytestmark = pytest.mark.cpu_only
SCRIPT = HELPERS / "launched_loop.py"
#: Starts its tasks as Slurm's does, with nothing but Slurm's variables.
SRUN = """#!/bin/sh
shift
for task in 0 1; do SLURM_PROCID=$task SLURM_LOCALID=$task SLURM_STEP_NUM_TASKS=2 SLURM_JOB_ID=7 "$@" & done
wait
"""
STARTS_ITS_RANKS = """
from torch.distributed.run import main
main(["--standalone", "--nproc-per-node", "2", "train.py"])
"""
FABRIC = "import lightning\nlightning.Fabric(accelerator='cpu', devices=2).launch()\n" + SCRIPT.read_text().replace(
    '    dist.init_process_group("gloo", rank=rank, world_size=ranks)\n', ""
)


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    path = tmp_path_factory.mktemp("baseline") / "train.peat"
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(path.parent)
        assert peat("check-training", SCRIPT, "--save-baseline", path).code == 0
    return path


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """Afterwards it has the same files, and no process is left in it."""
    (folder := tmp_path / "project").mkdir()
    monkeypatch.chdir(folder)
    files = {"train.py": SCRIPT.read_text(), "model.pt": "old", "starts.py": STARTS_ITS_RANKS, "fabric_.py": FABRIC}
    files["cpu.yaml"] = "distributed_type: MULTI_GPU\nnum_processes: 2\nmain_process_port: 0\n"
    for name, text in files.items():
        Path(name).write_text(text)
    yield folder
    assert {path.name: path.read_text() for path in folder.iterdir() if path.name != "__pycache__"} == files
    assert [own.cmdline() for own in psutil.process_iter() if _is_ours(own, folder)] == []


def _is_ours(process, folder):
    try:
        return ("PEAT_SERVING" in process.environ() and process.cwd() == str(folder)) or (
            "train.py" in process.cmdline() and process.cwd() == str(folder)
        )
    except psutil.Error:
        return False


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def checked(command, baseline, *flags):
    ran = peat("check-training", command, "--reference", baseline, "--json", *flags)
    assert ran.code in (0, 1), ran
    return json.loads(ran.out)


@pytest.mark.parametrize(
    ("command", "ranks"),
    [
        ("python -m train", 1),
        ("torchrun --standalone --nproc-per-node 2 train.py", 2),
        *(
            pytest.param(command, 2, marks=pytest.mark.slow)
            for command in ("accelerate launch --config_file cpu.yaml train.py", "starts.py", "fabric_.py")
        ),
        pytest.param(
            "deepspeed --num_gpus 2 train.py",
            2,
            marks=[pytest.mark.slow, pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs it")],
        ),
    ],
)
def test_each_launcher_starts_its_ranks(command, ranks, baseline):
    verdict = checked(command, baseline)
    assert (verdict["status"], "with DDP" in str(verdict), "on 2 ranks" in verdict["title"]) == (
        "pass",
        *[ranks > 1] * 2,
    )


def test_another_environment_needs_no_install_and_gets_its_variables(baseline, tmp_path):
    """It has torch and what that needs, and none of ours."""
    venv.create(home := tmp_path / "env", symlinks=True)
    (packages,) = home.glob("lib/*/site-packages")
    lacking = ("peat", "__editable__", "msgspec", "xxhash", "rich", "lazy_loader", "cloudpickle", "transformers")
    for path in Path(site.getsitepackages()[0]).iterdir():
        if not path.name.startswith(lacking):
            (packages / path.name).symlink_to(path)
    verdict = checked(f"FACTOR=3 PYTHONPATH= {home}/bin/python -u train.py", baseline)
    assert "3.000 times the baseline's" in verdict["findings"][0]["message"]


@pytest.mark.slow
def test_tasks_that_know_only_slurms_variables(baseline, tmp_path):
    (srun := tmp_path / "srun").write_text(SRUN)
    srun.chmod(0o755)
    command = f"MASTER_ADDR=127.0.0.1 MASTER_PORT={free_port()} {srun} -n2 {sys.executable} train.py"
    assert checked(command, baseline)["title"].endswith("on 2 ranks")


@pytest.mark.slow
def test_two_nodes_meet_in_a_shared_folder_and_both_get_the_verdict(baseline):
    command = (
        f"torchrun --nnodes 2 --master-addr 127.0.0.1 --master-port {free_port()} --node-rank {{}} train.py --factor 2"
    )
    words = [sys.executable, "-m", "peat_lightning", "check-training", "--reference", baseline]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    nodes = [
        subprocess.Popen([*words, command.format(node)], stdout=subprocess.PIPE, text=True, env=environment)
        for node in (1, 0)
    ]
    outputs = [node.communicate(timeout=300)[0] for node in nodes]
    assert ([node.returncode for node in nodes], outputs[0]) == ([1, 1], outputs[1])
    assert "2.000 times the baseline's, which is the number of ranks" in outputs[0]


@pytest.mark.slow
def test_a_check_that_is_ended_from_outside_leaves_nothing(project, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    words = [sys.executable, "-m", "peat_lightning", "preflight", "A=1 python train.py"]
    check = subprocess.Popen(words, env=os.environ | {"TMPDIR": str(scratch)})
    while not any(scratch.glob("peat-*/files/differs")) and check.poll() is None:
        time.sleep(0.01)
    check.send_signal(signal.SIGTERM)
    assert (check.wait(60), [*scratch.glob("*peat-*")]) == (128 + signal.SIGTERM, [])


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("python train.py > model.pt", "needs a shell"),
        ("rm model.pt && python train.py", "needs a shell"),
        (f"{shutil.which('bash')} train.sh", "no Python program"),
        ("python -I train.py", "could run unwatched"),
        ("python -u -E train.py", "could run unwatched"),
        ("torchrun --no-python train.py", "could run unwatched"),
        ("torchrun nowhere.py", "'nowhere.py' is not a file"),
        ("/no/such/python train.py", "not a program"),
        ("A=1", "the command is empty"),
        ("python", "names no Python script"),
        ("train.py 'open", "quote it as a shell would"),
    ],
)
def test_what_could_run_out_of_sight_is_refused(command, words):
    ran = peat("preflight", command)
    assert (ran.code, words in ran.err) == (2, True), ran


def test_a_launcher_that_refuses_its_flags_is_quoted():
    ran = peat("preflight", "torchrun --nproc-per-node many train.py")
    assert (ran.code, "many" in ran.err, "ended before its script began" in ran.err) == (2, True, True), ran


def test_a_script_that_refuses_its_flags_is_quoted():
    ran = peat("preflight", "train.py --no-such-flag")
    assert (ran.code, "unrecognized arguments: --no-such-flag" in ran.out) == (1, True), ran
