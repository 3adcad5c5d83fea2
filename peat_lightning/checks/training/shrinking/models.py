"""Stands in for `from_pretrained`. It builds a small model, or refuses one that cannot fit before it is downloaded."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import psutil
import torch

from peat_lightning.checks.training.shrinking.configs import MARK, shrunk
from peat_lightning.checks.training.sizes import memory_shortage
from peat_lightning.checks.training.trace import Ending
from peat_lightning.step.patching import replaced
from peat_lightning.support.messages import one_line

_OF_THE_HUB = ("cache_dir", "force_download", "local_files_only", "token", "revision", "subfolder", "proxies")
_OF_THE_MODEL = ("dtype", "torch_dtype", "attn_implementation")
_QUANTIZING = ("quantization_config", "load_in_4bit", "load_in_8bit")
#: A model whose layers have fewer elements than this is not worth counting.
_SMALL = 2 * 10**8


@contextmanager
def standing_in(module: Any, ending: Ending, refuse: Callable[[str], NoReturn], *, shrinks: bool) -> Iterator[None]:
    base = module.PreTrainedModel
    load, build = (vars(base)[name].__func__ for name in ("from_pretrained", "_from_config"))
    depth = 0

    def from_pretrained(kind: Any, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        config = _config_of(kind, pretrained_model_name_or_path, kwargs)
        if config is None or getattr(config, MARK, False):  # the run has saved this one itself
            return load(kind, pretrained_model_name_or_path, *args, **kwargs)
        if not shrinks:
            if lack := _memory_shortage(kind, config, kwargs):
                refuse(lack)
            return load(kind, pretrained_model_name_or_path, *args, **kwargs)
        if any(map(kwargs.get, _QUANTIZING)) or vars(config).get("quantization_config"):
            ending.not_run.append("quantization (a shrunk model has none)")
        if sys.modules["transformers"].__version__.startswith("4.") and not (
            kwargs.get("dtype") or kwargs.get("torch_dtype")
        ):
            kwargs["torch_dtype"] = torch.get_default_dtype()  # later releases take the checkpoint's own
        config.name_or_path = str(pretrained_model_name_or_path)
        with torch.random.fork_rng([]), torch.device("cpu"):
            torch.default_generator.manual_seed(0)  # as a checkpoint is the same in every process
            model = from_config(kind, config, **{name: kwargs[name] for name in _OF_THE_MODEL if name in kwargs}).eval()
        lists = dict.fromkeys(("missing_keys", "unexpected_keys", "mismatched_keys", "error_msgs"), ())
        return (model, lists) if kwargs.get("output_loading_info") else model

    def from_config(kind: Any, config: Any, **kwargs: Any) -> Any:
        nonlocal depth
        if not shrinks or depth or getattr(config, MARK, False):  # a model builds its own parts so too
            return build(kind, config, **kwargs)
        small, kwargs = shrunk(config), {name: value for name, value in kwargs.items() if value not in ("auto", None)}
        vars(small).pop("quantization_config", None)
        attention = str(kwargs.get("attn_implementation") or config._attn_implementation)
        if "flash" in attention and not torch.accelerator.is_available():
            ending.not_run.append(f"{attention} (it needs a GPU, so the default attention ran)")
            small._attn_implementation = kwargs["attn_implementation"] = None
        depth += 1
        try:
            before, after = _elements(kind, config), _elements(kind, small)
            if after - small.get_text_config().to_dict().get("vocab_size", 0) * 2**10 > _SMALL:
                raise ValueError(f"it still has {after:,} parameters")
            model = build(kind, small, **kwargs)
        except Exception as error:
            refuse(
                f"--shrink does not know how to make this {kind.__name__} small ({one_line(error)[:200]}); leave it out"
            )
        finally:
            depth -= 1
        ending.shrunk.append(f"{kind.__name__} was shrunk from {before:,} to {after:,} random parameters")
        return model

    with (
        replaced(base, "from_pretrained", classmethod(from_pretrained)),
        replaced(base, "_from_config", classmethod(from_config)),
    ):
        yield


def _config_of(kind: Any, name: Any, kwargs: dict[str, Any]) -> Any:
    """None if it cannot be read. The real call then says why."""
    if hasattr(given := kwargs.get("config"), "model_type"):
        return given
    with suppress(Exception):
        config = kind.config_class.from_pretrained(
            given or name, **{key: kwargs[key] for key in _OF_THE_HUB if key in kwargs}
        )
        for key in (key for key in kwargs if hasattr(config, key) and key not in (*_OF_THE_MODEL, *_QUANTIZING)):
            setattr(config, key, kwargs[key])
        return config
    return None


def _elements(kind: Any, config: Any) -> int:
    config = type(config).from_dict(config.to_dict())
    config._attn_implementation = "eager"
    with torch.random.fork_rng([]), torch.device("meta"):
        return sum(parameter.numel() for parameter in kind(config).parameters())


def _memory_shortage(kind: Any, config: Any, kwargs: dict[str, Any]) -> str | None:
    """Only a lone machine's memory is known, and a model that is quantized or offloaded may need far less."""
    is_spared = any(map(kwargs.get, (*_QUANTIZING, "device_map"))) or vars(config).get("quantization_config")
    with suppress(Exception):
        text = config.get_text_config()
        if (
            not (is_spared or torch.accelerator.is_available())
            and text.num_hidden_layers * text.hidden_size**2 > _SMALL
        ):
            return memory_shortage(2 * _elements(kind, config), psutil.virtual_memory().total, 1, "its weights")
    return None
