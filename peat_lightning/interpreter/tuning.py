"""Chooses for Triton's autotuners, on any device, since a GPU may pick any of their configurations."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

from triton.compiler.errors import CompileTimeAssertionFailure
from triton.runtime.autotuner import Autotuner
from triton.runtime.errors import OutOfResources, PTXASError

from peat_lightning.interpreter.executing import is_on_a_gpu
from peat_lightning.interpreter.launches import Launches, Rejected
from peat_lightning.interpreter.pretence import timed_once

#: An autotuner passes over a configuration that raises one of these.
_UNFIT = (CompileTimeAssertionFailure, OutOfResources, PTXASError)


def tuning(launches: Launches) -> AbstractContextManager[object]:
    own_run = Autotuner.run

    def run(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        pruned = list(tuner.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs)
        configs = _distinct(pruned, tuner.arg_names, on_gpu=is_on_a_gpu([*args, *kwargs.values()]))
        launches.configs = max(launches.configs, list(configs), key=len)
        launches.would_tune |= len(pruned) > 1
        first = launches.launch.config % len(configs)
        ordered = [*configs.values()][first:] + [*configs.values()][:first]
        # Two trials show what a thousand would.
        trials = [other for other in pruned if other is not ordered[0]][:1] if launches.launch.tuning else []
        return _first_fit(ordered, lambda config: _run_with(own_run, tuner, [config, *trials], args, kwargs))

    return patch.object(Autotuner, "run", run)


def _distinct(configs: list[Any], arguments: list[str], *, on_gpu: bool) -> dict[str, Any]:
    """Under their descriptions. Warps and stages mean nothing to the interpreter."""
    found: dict[str, Any] = {}
    for config in configs:
        settings = (f"{name}={value!r}" for name, value in config.all_kwargs().items() if on_gpu or name in arguments)
        hook = [f"pre_hook={getattr(config.pre_hook, '__name__', 'given')}"] if config.pre_hook else []
        found.setdefault(", ".join([*settings, *hook]), config)
    return found


def _first_fit(configs: list[Any], run: Callable[[Any], Any]) -> Any:
    for config in configs[:-1]:
        try:
            return run(config)
        except (*_UNFIT, Rejected) as error:
            if isinstance(error, Rejected) and not isinstance(error.__cause__, _UNFIT):
                raise
    return run(configs[-1])


def _run_with(run: Callable[..., Any], tuner: Any, configs: list[Any], args: Any, kwargs: Any) -> Any:
    """The autotuner's own code runs, with its hooks, and is left knowing nothing of it."""
    before = dict(vars(tuner))
    vars(tuner).update(configs=configs, cache={}, cache_results=False, do_bench=timed_once)
    vars(tuner).update(early_config_prune=None, perf_model=None)
    try:
        return run(tuner, *args, **kwargs)
    finally:
        vars(tuner).clear()
        vars(tuner).update(before, nargs=None, best_config=configs[0])
