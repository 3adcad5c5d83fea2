"""No run of a check reaches an experiment tracker, or a model hub."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from peat_lightning.step.outside_patches import everywhere, once_imported
from peat_lightning.step.patching import around, replaced_item

_OFFLINE = {
    **dict.fromkeys(("WANDB_MODE", "COMET_MODE", "SWANLAB_MODE"), "disabled"),
    **dict.fromkeys(("CLEARML_OFFLINE_MODE", "DVCLIVE_TEST"), "1"),
    "NEPTUNE_MODE": "debug",
    "MLFLOW_ALLOW_FILE_STORE": "true",
}
_UPLOADS = ("create_commit", "upload_file", "upload_folder", "upload_large_folder", "create_branch", "create_tag")


@contextmanager
def without_trackers(scratch: Path) -> Iterator[None]:
    """The user's code may name a mode or a server itself, which counts for more than a variable."""
    with ExitStack() as inside:
        for name, value in _OFFLINE.items():
            inside.enter_context(replaced_item(os.environ, name, value))
        inside.enter_context(once_imported("wandb", _without_wandb))
        inside.enter_context(once_imported("mlflow.tracking._tracking_service.registry", partial(_mlflow_in, scratch)))
        inside.enter_context(once_imported("huggingface_hub.hf_api", _without_uploads))
        yield


@contextmanager
def _without_wandb(module: Any) -> Iterator[None]:
    """It reads its mode once for each process, and the user's own run may follow the check."""
    with ExitStack() as inside:
        inside.enter_context(replaced_item(vars(module.sdk.wandb_setup), "_singleton", None))
        for name in ("run", "log", "config", "summary"):
            inside.enter_context(replaced_item(vars(module), name, getattr(module, name)))
        inside.enter_context(everywhere({module.init: _disabled}))
        yield


def _disabled(start: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return start(*args, **kwargs | {"mode": "disabled"})


def _mlflow_in(scratch: Path, module: Any) -> Any:
    def get_store(get: Callable[..., Any], registry: Any, *_: Any, **__: Any) -> Any:
        return get(registry, (scratch / "mlruns").as_uri())

    return around(module.TrackingStoreRegistry, "get_store", get_store)


@contextmanager
def _without_uploads(module: Any) -> Iterator[None]:
    def create(_: Any, *args: Any, **kwargs: Any) -> Any:
        name = kwargs.get("repo_id") or next(argument for argument in args if isinstance(argument, str))
        return module.RepoUrl(name)

    wrappers = {name: lambda *_, **__: None for name in _UPLOADS if hasattr(module, name)} | {"create_repo": create}
    with ExitStack() as inside:
        inside.enter_context(everywhere({getattr(module, name): wrapper for name, wrapper in wrappers.items()}))
        for name, wrapper in wrappers.items():
            inside.enter_context(around(module.HfApi, name, wrapper))
        yield
