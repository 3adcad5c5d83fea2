import json
import re
import shutil
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
import transformers
from peat_lightning.recipes import campaign, check_model, cnns, llama, ner, quickstart, resnet, sweep, t5
from safetensors.torch import save_file

import tiny
from harness import HAS_TRANSFORMERS_5, scalars
from peat_lightning import Recording, error_ranges, playback
from peat_lightning.campaigns.outcomes import OUTCOMES
from peat_lightning.runtime.intercept.layers import ModelLayers

pytest.importorskip("datasets")

#: Table I, but for MobileNetV2: the paper's 115 matches a CIFAR variant with shortcut convolutions.
CNN_LAYERS = {
    "efficientnet_b0": 131, "resnet18": 41, "resnet34": 73, "resnet50": 107, "resnet101": 209, "resnet152": 311,
    "mobilenet_v1": 55, "mobilenet_v2": 105,
}  # fmt: skip
TRANSFORMERS = {
    "t5-small": (50, lambda: transformers.T5Config()),
    "t5-large": (194, lambda: transformers.T5Config(d_model=1024, d_ff=4096, num_layers=24, num_heads=16)),
    "t5-3b": (194, lambda: transformers.T5Config(d_model=1024, d_kv=128, d_ff=16384, num_layers=24, num_heads=32)),
    "llama-3.2-1b": (
        146,
        lambda: transformers.LlamaConfig(
            hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, num_key_value_heads=8, vocab_size=128256
        ),
    ),
    "phi-1.5": (170, lambda: transformers.PhiConfig()),
}


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return tiny.write_images(tmp_path_factory.mktemp("cifar10"))


def run(recipe, out, *flags):
    recipe.main([*map(str, flags), "--out", str(out)])
    return json.loads((out / "metrics.json").read_text())


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_transformers_have_the_layers_of_table_1(name):
    count, config = TRANSFORMERS[name]
    with torch.device("meta"):
        model = transformers.AutoModelForTokenClassification.from_config(config())
    assert len(ModelLayers(model).choose(None, None)) == count


@pytest.mark.parametrize("name", CNN_LAYERS)
def test_each_cnn_trains_with_a_fault_and_plays_back(images, tmp_path, name):
    with torch.device("meta"):
        assert len(ModelLayers(cnns.build(name, 10)).choose(None, None)) == CNN_LAYERS[name]
    block = cnns.FIRST_BLOCKS[name]
    flags = ["--model", name, "--data", images, "--epochs", 1, "--batch-size", 4, "--observe", block, "--fault", "rz"]
    assert set(run(resnet, tmp_path, *flags)) == {"loss", "accuracy"}
    with pytest.warns(UserWarning, match="not a clean baseline"):
        profile = playback(tmp_path / "recording")
    assert set(profile["step"]) == {0, 1}
    assert ("squeeze_excitation" in set(error_ranges(profile)["op"])) == (name == "efficientnet_b0")


def test_fine_tuning_loads_all_but_the_classifier(tmp_path):
    weights = cnns.build("mobilenet_v1", 1000).state_dict()
    save_file(weights, tmp_path / "w.safetensors")
    torch.save(weights, tmp_path / "w.pth")
    for file in ("w.safetensors", "w.pth"):
        model = cnns.build("mobilenet_v1", 10, str(tmp_path / file))
        assert torch.equal(model.features[3][1][0].weight, weights["features.3.1.0.weight"])
    with pytest.raises(ValueError, match="does not fit"):
        cnns.build("resnet18", 10, str(tmp_path / "w.pth"))


def test_cifar100s_layout_and_mixed_precision(tmp_path):
    data = tiny.write_images(tmp_path / "data", "fine_label", classes=100)
    run(resnet, tmp_path / "out", "--data", data, "--epochs", 1, "--limit", 2, "--precision", "bf16", "--observe", "fc")
    (sample,) = Recording(tmp_path / "out/recording").samples()
    assert (sample.args[1].shape, sample.autocast) == ((100, 512), torch.bfloat16)


@pytest.mark.parametrize(("recipe", "kind"), [(t5, "t5"), (llama, "llama"), (llama, "phi")])
def test_each_transformer_learns_and_plays_back(tmp_path, recipe, kind):
    data = tiny.write_ner_tables(tmp_path / "data") if kind == "t5" else tiny.write_conll(tmp_path / "one.txt")
    flags = ["--model", tiny.write_model(tmp_path / "model", kind), "--data", data, "--batch-size", 4, "--lr", 0.02]
    flags += ["--epochs", 5, "--observe-every", 10, *(["--from-scratch"] if kind == "phi" else [])]
    assert run(recipe, tmp_path / "clean", *flags)["f1"] > 0.9
    assert {sample.args[0].dtype for sample in Recording(tmp_path / "clean/recording").samples()} == {torch.float32}
    blocks = error_ranges(playback(tmp_path / "clean/recording", errors="fp16"), by="block").query("layers == 2")
    assert blocks["position"].nunique() == {"t5": 8, "llama": 9, "phi": 7}[kind]
    run(recipe, tmp_path / "rv", *flags, "--fault", "rv", "--window", "fraction:0:0.5", "--golden", tmp_path / "clean")
    assert {"eval/f1", "train/loss", "peat_ops/linear/drift/O/top10_worst"} <= set(scalars(tmp_path / "rv"))


def test_a_causal_model_is_read_at_a_words_last_sub_token():
    sentence, labels = [(["Anna", "Paris", "sees"], ["B-PER", "B-LOC", "O"])], ["O", "B-PER", "B-LOC"]
    first, last = (ner.encode(sentence, tiny.tokenizer(), labels, last=last, max_length=9)[0] for last in (False, True))
    assert (first["labels"], last["labels"]) == ([1, 2, -100, 0], [1, -100, 2, 0])


def test_with_no_network_the_error_names_the_data_flag(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path)
    for recipe in (resnet, t5):
        with pytest.raises(ValueError, match="pass --data"):
            run(recipe, tmp_path)


def test_a_gated_model_is_explained():
    error = OSError("cannot load")
    error.__cause__ = Exception()
    error.__cause__.response = SimpleNamespace(status_code=401)
    assert "gated" in (message := ner.explain_load_failure("meta-llama/Llama-3.2-1B", error))
    assert "--model HuggingFaceTB/SmolLM2-135M" in message


@pytest.mark.slow
def test_a_sweep_resumes_and_reports(tmp_path, capsys):
    flags = [
        "t5",
        "--model",
        tiny.write_model(tmp_path / "model", "t5"),
        "--data",
        tiny.write_conll(tmp_path / "a.txt"),
    ]
    flags = [
        *map(str, flags),
        "--epochs",
        "1",
        "--batch-size",
        "6",
        "--observe-every",
        "3",
        "--out",
        str(tmp_path / "out"),
    ]
    sweep.main(flags)
    first = pd.read_csv(tmp_path / "out/sweep.csv")
    assert len(first) == 18
    assert (first["last drift"] > 0).all()
    assert set(first["outcome"]) <= set(OUTCOMES) - {"masked", "not_fired", "crashed"}
    (tmp_path / "out/seed0/rz-3-50/run.json").unlink()
    shutil.rmtree(tmp_path / "out/seed0/rz-5-75")
    capsys.readouterr()
    sweep.main(flags)
    assert capsys.readouterr().out.count("Validation:") == 2
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "out/sweep.csv"), first)
    assert {"figure10.png", "figure16.png"} <= {path.name for path in (tmp_path / "out").iterdir()}
    with pytest.raises(ValueError, match="other settings"):
        sweep.main([*flags, "--lr", "1"])


@pytest.mark.slow
def test_the_demo_shows_a_hurt_run_and_then_a_caught_bug(tmp_path, monkeypatch, capsys, caplog):
    caplog.set_level("INFO", "peat_lightning")  # so that it is put back
    monkeypatch.setattr(quickstart, "EPOCHS", 7)
    monkeypatch.setattr("sys.argv", ["quickstart", "--out", str(tmp_path)])
    quickstart.main()
    printed = capsys.readouterr().out
    clean, faulty = map(float, re.search(r"accuracy: (.*)% clean, (.*)% faulty", printed).groups())
    assert clean > faulty + 15
    assert (f"Validation accuracy: {clean:.1f}%\n" in printed, "a short window of 1" in printed) == (True, True)
    assert re.search(r"assert_close passes.*\nIMPRECISE .*E\[x\^2\] - E\[x\]\^2.*\nPASS ", printed, re.DOTALL)
    assert printed.rstrip().endswith(f"tensorboard --logdir {tmp_path}")


def test_resnet18_on_cifar10(data, tmp_path):
    run(
        resnet,
        tmp_path,
        "--data",
        data / "cifar10",
        "--limit",
        32,
        "--batch-size",
        16,
        "--epochs",
        1,
        "--observe-every",
        2,
    )
    assert len(Recording(tmp_path / "recording").layers) == 41
    fp16 = pd.read_csv(next(tmp_path.rglob("peat_profile.csv"))).query("error == 'fp16' and output == 'O'")
    assert fp16["relative"].between(1e2, 1e5).all()


@pytest.mark.slow
def test_t5_small_on_the_german_file(data, tmp_path):
    flags = ["--data", data / "german", "--limit", 8, "--batch-size", 4, "--epochs", 1, "--observe-every", 2]
    assert run(t5, tmp_path, *flags, "--fault", "rv")["loss"] < 10
    assert len(Recording(tmp_path / "recording").layers) == 50


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_a_model_is_checked_by_name(tmp_path, capsys, kind):
    if kind == "t5" and not HAS_TRANSFORMERS_5:
        pytest.skip("needs transformers 5")
    tiny.write_model(tmp_path / "model", kind)
    with pytest.raises(SystemExit, match=r"^0$"):
        check_model.main([str(tmp_path / "model"), "sdpa", "--tokens", "12", "--report", str(tmp_path / "r.html")])
    assert capsys.readouterr().out.startswith("PASS")
    assert "Budget used along the model" in (tmp_path / "r.html").read_text()


def test_the_campaign_recipe_runs_and_reports(tmp_path, capsys):
    campaign.main(
        [
            "--data",
            str(tiny.write_images(tmp_path / "data")),
            "--faults",
            "6",
            "--steps",
            "4",
            "--workers",
            "1",
            "--out",
            str(tmp_path),
        ]
    )
    table = pd.read_csv(tmp_path / "campaign.csv")
    assert (len(table), "not_fired" in set(table["outcome"])) == (6, False)
    assert (tmp_path / "rates.png").exists()
