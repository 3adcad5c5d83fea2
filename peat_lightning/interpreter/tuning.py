"""Chooses for Triton's autotuners, on any device, since a GPU may pick any of their configurations."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest.mock import patch

from triton.runtime.autotuner import Autotuner

from peat_lightning.interpreter.executing import is_on_a_gpu
from peat_lightning.interpreter.fake_cuda import timed_once
from peat_lightning.interpreter.launches import Builds, Launches
from peat_lightning.interpreter.targets import SKIPPED, cause_of


def tuning(launches: Launches) -> AbstractContextManager[object]:
    separate_run = Autotuner.run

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
        before = len(launches.builds or ())
        result = _first_fit(ordered, lambda config: _run_with(separate_run, tuner, [config, *trials], args, kwargs))
        if launches.builds and len(launches.builds) > before:
            for config in pruned if launches.every_config else ():
                tuner.fn.run(*args, **kwargs | config.all_kwargs() | {"warmup": True})
            builds = {build.key: build for launch in launches.builds[before:] for build in launch.each}
            launches.builds[before:] = [Builds([*builds.values()], len(pruned) > 1 and not launches.every_config)]
        return result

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
        except Exception as error:
            if cause_of(error) not in SKIPPED:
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
