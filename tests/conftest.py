import gc
import inspect
import logging
import math
import os
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import standin
from harness import TRAINERS, EveryOp, Harness, examples, seeded
from paths import HELPERS
from peat_lightning import Guard, PlaybackRecorder, check_kernel, playback
from peat_lightning.checks.kernel.clock import Clock
from peat_lightning.checks.kernel.search import Search
from peat_lightning.checks.training.launching.servers import serving
from peat_lightning.ops.registry import OPS
from peat_lightning.support.flags import read_flags

DEFAULT_SECONDS, MOST_CASES = inspect.signature(check_kernel).parameters["seconds"].default, 300

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)
_paths = [str(HELPERS / "child_processes"), os.environ.get("PYTHONPATH")]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _paths))
for name in ("lightning.pytorch", "pytorch_lightning"):
    logging.getLogger(name).setLevel(logging.ERROR)


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the tests' tensors lie and their trainers train")


def pytest_configure(config):
    Harness.device = standin.provide(config.getoption("device"))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with torch.device(Harness.device) if Harness.device != "cpu" else nullcontext():  # for the modules' own tensors
        return (yield)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("accelerator") and Harness.device == "cpu":
        pytest.skip("needs --device standin, or a real one")
    if item.get_closest_marker("cpu_only") and Harness.device != "cpu":
        pytest.skip("is about the CPU")


@pytest.fixture(autouse=True)
def device(request):
    """A test's tensors are made there. Those marked `accelerator` place their own, as most users do."""
    is_default = Harness.device != "cpu" and not request.node.get_closest_marker("accelerator")
    with torch.device(Harness.device) if is_default else nullcontext():
        yield Harness.device
    assert Harness.device != standin.NAME or not standin.revive(), "a device-side assert was tripped"


@pytest.fixture(autouse=True)
def nothing_left_behind():
    def switches():
        return read_flags(), torch.are_deterministic_algorithms_enabled(), torch.is_grad_enabled()

    before = switches()
    yield
    # The trainers collect garbage in each run, which would walk all that was ever imported.
    gc.collect()
    gc.freeze()
    assert switches() == before


@pytest.fixture(autouse=True)
def few_random_cases(request, monkeypatch):
    """Most tests are about something else, and all of the combinations would double their time."""
    if not request.node.get_closest_marker("whole_search"):
        monkeypatch.setattr("peat_lightning.checks.kernel.search.RANDOM_CASES", 2)


@pytest.fixture(autouse=True)
def counted_cases(monkeypatch):
    """At the default of `seconds`, a search ends at a count of cases. So what it covers does not depend on the load."""
    create, tried, counts = Clock.__init__, Search.tried, {}

    def without_time_limit(clock, seconds):
        create(clock, math.inf if seconds == DEFAULT_SECONDS else seconds)
        counts[clock] = MOST_CASES if seconds == DEFAULT_SECONDS else math.inf

    def counted(search, variation, cut_off):
        counts[search._clock] -= 1
        return tried(search, variation, cut_off) if counts[search._clock] >= 0 else [search._untried(variation)]

    monkeypatch.setattr(Clock, "__init__", without_time_limit)
    monkeypatch.setattr(Search, "tried", counted)


@pytest.fixture(scope="session", autouse=True)
def servers():
    """All checks share the processes that import torch and the trainers."""
    with serving():
        yield


@pytest.fixture(params=TRAINERS)
def trainer(request, tmp_path):
    return Harness(request.param, tmp_path)


@pytest.fixture(params=["lightning", "transformers"])
def either(request, tmp_path):
    """One trainer for each adapter."""
    return Harness(request.param, tmp_path)


@pytest.fixture(params=["lightning", "transformers", "loop"])
def any_trainer(request, tmp_path):
    return Harness(request.param, tmp_path)


@pytest.fixture
def guard(tmp_path):
    return Guard(tmp_path / "guard")


@pytest.fixture
def lightning(tmp_path):
    return Harness("lightning", tmp_path)


@pytest.fixture
def restored_registry():
    before = dict(OPS)
    yield
    OPS.clear()
    OPS.update(before)


@pytest.fixture
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def data():
    if not os.environ.get("PEAT_DATA"):
        pytest.skip("set PEAT_DATA to the folder of real data")
    return Path(os.environ["PEAT_DATA"])


@pytest.fixture(scope="session")
def golden(tmp_path_factory):
    """A clean run of the test network, recorded at each of its 8 steps."""
    folder = tmp_path_factory.mktemp("golden")
    Harness("lightning", folder).fit(PlaybackRecorder(folder / "recording"))
    return folder / "recording"


@pytest.fixture(scope="session")
def profile(golden):
    return playback(golden)


@pytest.fixture(scope="session")
def every_op(tmp_path_factory):
    """Four steps of a network with one layer of each op, at sizes that have sums of some length."""
    folder = tmp_path_factory.mktemp("every_op")
    recorder = PlaybackRecorder(folder / "recording", every=2)
    Harness("lightning", folder).fit(recorder, net=seeded(EveryOp), data=examples((4, 12, 12)))
    return folder / "recording"


@pytest.fixture(scope="session")
def fused_ops(tmp_path_factory):
    """Attention with grouped heads, SwiGLU and cross-entropy, in a tiny Llama over 160 tokens."""
    import transformers

    import long_context

    folder = tmp_path_factory.mktemp("fused_ops") / "recording"
    sizes = {"hidden_size": 64, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, vocab_size=99, num_labels=9, initializer_range=0.15)
    model = seeded(lambda: transformers.LlamaForTokenClassification(config))
    tokens = torch.randint(99, (2, 160))
    long_context.record(model, [(row, (row % 9).where(row > 20, -100)) for row in tokens], folder)
    return folder
