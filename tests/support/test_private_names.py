"""What we assume of each private name of another library. After an upgrade, a failure here says what has changed."""

import ast
import inspect
import multiprocessing
import os
import re
import subprocess
import sys
import threading
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name
from types import SimpleNamespace

import lightning
import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import peat_lightning
from peat_lightning import PEATCallback, PeatError
from peat_lightning.support import private_names
from peat_lightning.support import torch_names as names

ASSUMED = set()
aten = torch.ops.aten


def assumes(private):
    ASSUMED.update(private.split())
    return lambda test: test


def private_names_in_the_source():
    used, ours = set(), set()
    for file in Path(peat_lightning.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                ours.add(node.name)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                ours.update([node.id] * (file.name != "torch_names.py"))
            elif isinstance(node, ast.Attribute):
                is_ours = isinstance(node.ctx, ast.Store) and getattr(node.value, "id", "") in ("self", "owner")
                (ours if is_ours else used).add(node.attr)
            elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.]+", str(node.value)):
                used.update(str(node.value).split("."))
            elif isinstance(node, ast.ImportFrom):
                used.update([*node.module.split("."), *(alias.name for alias in node.names)])
    return {name for name in used - ours if re.fullmatch(r"_[A-Za-z]\w*", name)}


#: The documented methods of a named tuple, parts of words, and marks of our own.
NOT_PRIVATE = """_replace _asdict _fields _max _var _eps _ids _rank _profile _rn _impl _get_ _set_ _enabled _sdp
    _sdp_enabled _checkpointing _into_tensor _foreach_ _dir_fd _peat_wrappers _peat_callbacks_left_out _pytest
    _cudnn_allow_tf32 _decompositions"""


def test_each_private_name_has_a_test():
    assert private_names_in_the_source() - ASSUMED - {*NOT_PRIVATE.split()} == set()


def test_each_name_that_is_looked_up_is_there():
    assert len(private_names.NEEDED) > 30
    assert all(resolve_name(path) is not None for path in private_names.NEEDED)


WITHOUT = """
import pkgutil, sys, warnings, torch
from peat_lightning.support import private_names

def resolve(path, real=pkgutil.resolve_name):
    return real("torch.renamed" if sys.argv[1] in path else path)

private_names.resolve_name = resolve
import peat_lightning as peat
for module in pkgutil.walk_packages(peat.__path__, "peat_lightning."):
    if "recipes" not in module.name and not module.name.endswith(("__main__", "startup")):
        __import__(module.name)
if sys.argv[1]:
    print(peat.check_kernel(torch.exp, reference=torch.exp, args=[torch.rand(9).requires_grad_()], vary=False).status)
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    try:
        with peat.attach(model, peat.Guard("guard"), optimizer=optimizer) as run:
            run.call(lambda: model(torch.ones(2)).sum().backward())
            optimizer.step()
    except peat.PeatError as error:
        print(error)
"""


@pytest.mark.parametrize("missing", ["", "_clip_grads_with_norm_"], ids=["all", "one"])
def test_a_missing_name_stops_only_the_feature_that_needs_it(missing, tmp_path):
    ran = subprocess.run([sys.executable, "-c", WITHOUT, missing], capture_output=True, text=True, cwd=tmp_path)
    assert ran.returncode == 0, ran.stderr
    if missing:
        assert ran.stdout.startswith("pass\n")
        assert (
            "has no torch.nn.utils.clip_grad._clip_grads_with_norm_, which the guard needs" in ran.stdout + ran.stderr
        )


WITH_A_BUG = """
class RunningSum(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x).cumsum(0)

def train(callback):
    with peat.attach(model, callback, optimizer=torch.optim.SGD(model.parameters(), 0.1)):
        raise SystemExit("it began to train")

model = RunningSum(4, 4)
for work in (lambda: peat.check_model(model, args=(torch.randn(4, 4),)), lambda: train(peat.Guard("guard"))):
    try:
        print(work())
    except peat.PeatError as error:
        print(error)
"""


def test_a_missing_name_gives_no_verdict_and_no_half_guarded_run(tmp_path):
    program = WITHOUT.partition("for module in")[0] + WITH_A_BUG
    ran = subprocess.run([sys.executable, "-c", program, "DispatchMode"], capture_output=True, text=True, cwd=tmp_path)
    assert ["has no torch.utils._python_dispatch.TorchDispatchMode" in line for line in ran.stdout.splitlines()] == [
        True
    ] * 2, ran


def test_a_trainer_that_lacks_a_name_is_refused_before_its_first_step(lightning, monkeypatch):
    monkeypatch.setattr("peat_lightning.trainers.lightning._PRIVATE_NAMES", ["fit_loop._renamed"])
    with pytest.raises(PeatError, match=r"lightning \S+ has no Trainer.fit_loop._renamed, which a callback needs"):
        lightning.fit(PEATCallback())


@assumes("_C _autograd _get_sequence_nr _sequence_nr _current_graph_task_id _current_autograd_node _backward_hooks")
def test_autograd_numbers_its_nodes_and_tells_which_one_runs():
    x, seen, number = torch.ones(2, requires_grad=True), [], names.next_node_number()
    y = x.sqrt()
    assert names.node_number(y.grad_fn) == number == names.next_node_number() - 1
    y.grad_fn.register_hook(lambda *_: seen.append((names.in_backward_pass(), names.running_node_name())))
    x.register_hook(lambda _: seen.append("hook"))
    names.copy_gradient_hooks(x, twin := torch.ones(2, requires_grad=True))
    (y.sum(), twin.sum())[0].backward()
    twin.sum().backward()
    assert (seen, names.in_backward_pass()) == ([(True, "sqrt"), "hook", "hook"], False)


@assumes("_is_fwd_grad_enabled _are_functorch_transforms_active")
def test_torch_tells_of_an_autograd_function_and_of_a_transform():
    class Asks(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x + names.in_autograd_function())

    assert (Asks.apply(torch.zeros(())), names.in_autograd_function()) == (1, False)
    assert (torch.vmap(lambda x: x + names.in_function_transform())(torch.zeros(1)), names.in_function_transform()) == (
        1,
        False,
    )


@assumes("_base _version _cdata _neg_view _foreach_norm")
def test_a_tensor_knows_its_base_its_version_and_its_storage():
    base = torch.tensor([3.0, 4.0])
    view, version = base[:1], names.version_of(base)
    assert names.base_of(view) is base
    assert names.storage_address(view) == names.storage_address(base) != names.storage_address(base.clone())
    assert (names.negated_view(view), names.norms_of([base])[0]) == (-3, 5)
    view.add_(1)
    assert names.version_of(base) == version + 1
    assert names.generator_address(torch.default_generator) != names.generator_address(torch.Generator())


@assumes("_ops _schema _op_dk _python_dispatch _disable_current_modes _should_skip_dynamo _decomp _pytree")
def test_a_dispatch_mode_sees_each_op_with_its_schema():
    x = torch.ones(2)
    with names.OpLog() as log:
        x.add_(1)
        with names.unwatched():
            x.mul_(2)
    ((op, *_),) = log.calls
    assert isinstance(op, names.OpOverload)
    assert (names.name_of(op), names.written_parameters(op)) == ("add_", [(0, "self")])
    assert names.arguments_of(op, (x, 1), {})["alpha"] == 1
    assert torch.equal(names.call_generic_kernel(aten.clone.default, x), x)
    assert aten.silu.default in names.torch_decompositions([aten.silu])
    assert names.tree_unflatten(*names.tree_flatten({"a": [1, (2,)]})) == {"a": [1, (2,)]}


@assumes("_dispatch_keyset_full_after _destroy")
def test_a_kernel_can_be_put_before_the_devices_and_removed():
    library, seen = torch.library.Library("aten", "IMPL"), []

    def kernel(keys, x):
        seen.append(x)
        return names.run_device_kernel(aten.sinh.default, keys, x)

    library.impl("sinh", kernel, names.LAST_KEY, with_keyset=True)
    try:
        assert torch.zeros(()).sinh() == 0
    finally:
        names.remove_kernels(library)
    assert (torch.zeros(()).sinh(), len(seen)) == (0, 1)


@assumes(
    """_dispatch_key_for_device _dispatch_has_kernel_for_dispatch_key _DisableAutocast _set_deterministic_algorithms
    _functorch _is_vmap_fallback_enabled _set_vmap_fallback_enabled"""
)
def test_the_switches_do_what_the_public_ones_do():
    assert (names.is_on_autocast_list("linear", "cpu"), names.is_on_autocast_list("sinh", "cpu")) == (True, False)
    with torch.autocast("cpu"), names.without_autocast():
        assert (torch.eye(2) @ torch.eye(2)).dtype == torch.float32
    names.set_deterministic(True, warn_only=False)
    is_on = torch.are_deterministic_algorithms_enabled()
    names.set_deterministic(False, warn_only=False)
    assert (is_on, names.read_cudnn_tf32()) == (True, torch.backends.cudnn.allow_tf32)
    with names.using_libraries(mkldnn=False):
        assert not torch.backends.mkldnn.enabled
    with names.without_vmap_fallback(), pytest.raises(RuntimeError, match="fallback"):
        torch.vmap(torch.histc)(torch.ones(2, 2))


@assumes("_get_current_function_mode _pop_mode_temporarily")
def test_a_function_mode_can_be_left_for_a_while():
    class Counts(torch.overrides.TorchFunctionMode):
        calls = 0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.calls += 1
            return function(*args, **kwargs or {})

    with Counts() as mode:
        with names.without_function_modes(Counts):
            torch.ones(1)
        torch.ones(1)
    assert mode.calls == 1


@assumes("_nn _BatchNorm _call_impl _parameters _buffers _modules _non_persistent_buffers_set _global_forward_hooks")
def test_a_module_keeps_its_tensors_in_tables_and_its_call_goes_through_one_method():
    model, seen = nn.Sequential(norm := nn.BatchNorm1d(2)), []
    norm.register_buffer("unsaved", torch.ones(1), persistent=False)
    assert (names.LINEAR is F.linear, names.is_batch_norm(norm), norm._non_persistent_buffers_set) == (
        True,
        True,
        {"unsaved"},
    )
    assert [[*table][:1] for table in (*names.tables_of(norm)[:2], names.tables_of(model)[2])] == [
        ["weight"],
        ["running_mean"],
        ["0"],
    ]
    with nn.modules.module.register_module_forward_hook(lambda *_: seen.append([*names.running_modules()])):
        assert len(names.GLOBAL_FORWARD_HOOKS) == 1
        model(torch.randn(4, 2))
    assert seen[0] == [norm, model]


@assumes(
    """_dynamo _orig_mod _compiled_call_impl _torchdynamo_orig_callable _torchdynamo_disable _checkpoint_wrapped_module
    _checkpoint_without_reentrant_generator"""
)
def test_wrappers_leave_their_marks():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    layer = nn.Linear(2, 2)
    wrapped = torch.compile(checkpoint_wrapper(layer), backend="eager")
    assert [names.plain_name(name) for name, _ in wrapped.named_parameters()] == ["weight", "bias"]
    assert (names.is_compiled_module(wrapped), names.is_compiled_module(layer)) == (True, False)
    layer.compile(backend="eager")
    assert names.compiler_of(layer)[0] is layer
    marked = (wrap(lambda x: x) for wrap in (torch.compile, torch.compiler.disable))
    assert [*map(names.is_compiled_function, marked)] == [True, False]
    assert inspect.isgeneratorfunction(getattr(*names.CHECKPOINT_GENERATOR))


@assumes(
    """_clip_grads_with_norm_ _get_total_norm _optimizer_step_post_hooks _global_optimizer_post_hooks _unscale_grads_
    _scale _growth_tracker _schedulers"""
)
def test_a_clip_a_step_and_an_unscale_go_through_the_names_that_we_watch(monkeypatch):
    weight, seen = nn.Parameter(torch.ones(1)), []
    optimizer, scaler = torch.optim.SGD([weight], 0.1), torch.amp.GradScaler("cpu", init_scale=4)
    scaler.scale(weight.sum()).backward()
    names.unscale_again(scaler, optimizer)
    assert (weight.grad, scaler.state_dict()["_growth_tracker"]) == (1, 0)
    for owner, name in (names.TOTAL_NORM, names.CLIPPING):
        monkeypatch.setattr(owner, name, lambda *_, name=name: seen.append(name))
    nn.utils.clip_grad_norm_([weight], 1.0)
    optimizer.register_step_post_hook(hook := lambda *_: seen.append(names.stepping_optimizers()))
    optimizer.step()
    assert seen == ["_get_total_norm", "_clip_grads_with_norm_", [optimizer]]
    assert hook in names.hooks_after_step(optimizer)
    inner = torch.optim.lr_scheduler.ConstantLR(optimizer)
    assert [*torch.optim.lr_scheduler.ChainedScheduler([inner])._schedulers] == [inner]


@assumes(
    """_utils _BaseDataLoaderIter _get_iterator _next_index _index_sampler _num_yielded _dataset _collate_fn _send_idx
    _rcvd_idx _in_order"""
)
@pytest.mark.parametrize("workers", [0, 1])
def test_a_loaders_iterator_counts_its_batches(workers):
    loader = DataLoader(data := [*range(8)], batch_size=2, num_workers=workers)
    next(iterator := getattr(loader, names.GET_ITERATOR)())
    assert isinstance(iterator, names.LoaderIterator)
    assert (names.sources_of(iterator), names.sampler_of(iterator)) == ((data, loader.collate_fn), loader.batch_sampler)
    assert (names.batches_given(iterator), names.task_received(iterator), names.delivers_in_order(iterator)) == (
        1,
        0,
        True,
    )
    assert getattr(iterator, names.NEXT_INDEX)()[0] == 2 * (names.task_being_sent(iterator) or 1)
    assert workers or isinstance(iterator._dataset_fetcher, names.FETCHERS[0])


@assumes("_join_config _comm_hooks _get_fsdp_state _state_ctx _fsdp_param_group _fsdp_param_groups")
def test_ddp_and_fsdp2_keep_their_switches_where_we_look():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        ddp = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
        assert (names.is_joining(ddp), names.has_stateful_hook(ddp)) == (False, False)
        ddp.register_comm_hook({"errors": 0}, lambda state, bucket: None)
        assert names.has_stateful_hook(ddp)
        sharded = fully_shard(nn.Linear(2, 2), mesh=init_device_mesh("cpu", (1,)))
        sharded.set_requires_gradient_sync(False)
        assert {name: getattr(owner, name) for owner, name in names.sync_switches(sharded)}["reduce_grads"] is False
    finally:
        dist.destroy_process_group()


OPS = """_to_copy _softmax _log_softmax _safe_softmax _softmax_backward_data _efficientzerotensor _index_put_impl_
    _scaled_mm _grouped_mm _unsafe_view _embedding_bag _embedding_bag_forward_only _prelu_kernel _assert_async"""


@assumes(OPS)
def test_the_ops_that_we_treat_apart_still_have_those_names():
    assert [name for name in OPS.split() if not hasattr(aten, name)] == []


@assumes(
    "_exit _getframe _current_frames _config _io _worker _wait_for_tstate_lock _NormalAccessor "
    "_datasource _file_openers"
)
def test_pythons_and_numpys_names():
    assert sys._getframe() is sys._current_frames()[threading.get_ident()]
    assert (callable(os._exit), import_module("_io").open) == (True, open)
    assert "authkey" in multiprocessing.current_process()._config
    assert inspect.isfunction(import_module("concurrent.futures.thread")._worker)
    assert hasattr(threading.Thread, "_wait_for_tstate_lock") == (sys.version_info < (3, 13))
    assert hasattr(import_module("pathlib"), "_NormalAccessor") == (sys.version_info < (3, 11))
    assert np.lib._datasource._file_openers._file_openers[None] is open


@assumes(
    """_logger_connector _callback_metrics _should_accumulate _batches_that_stepped _results _forward_cache _defaults
    _compiler_ctx _current_fx_name _make_closure _zero_grad_fn _combined_loader _data_source _accelerator_connector"""
)
def test_lightning_keeps_a_steps_state_where_we_look(lightning):
    seen = SimpleNamespace()

    def look(trainer, module, outputs, batch, index):
        loop = trainer.fit_loop
        (metric,) = loop.epoch_loop._results.values()
        assert (loop.epoch_loop._batches_that_stepped, loop._should_accumulate()) == (index // 2, index % 2 == 0)
        assert (metric._forward_cache, [*metric._defaults]) == (2 * outputs["loss"], ["value", "cumulated_batch_size"])
        assert (module._current_fx_name, module._compiler_ctx) == ("on_train_batch_end", None)
        assert loop._combined_loader.iterables is loop._data_source.instance
        closure = loop.epoch_loop.automatic_optimization._make_closure({}, trainer.optimizers[0], 0)
        seen.zero_grad = closure._zero_grad_fn

    callback = import_module("lightning.pytorch.callbacks").LambdaCallback(on_train_batch_end=look)
    trainer = lightning.fit(callback, accumulate=2, epochs=1).trainer
    assert (callable(seen.zero_grad), [*trainer._logger_connector._callback_metrics]) == (True, ["train_loss"])
    assert trainer._accelerator_connector.use_distributed_sampler


@assumes("_every_n_epochs _every_n_train_steps _train_time_interval _FabricModule _strategy")
def test_lightnings_checkpoints_and_fabrics_wrappers():
    saver = lightning.pytorch.callbacks.ModelCheckpoint(every_n_train_steps=3)
    assert (saver._every_n_train_steps, saver._every_n_epochs, saver._train_time_interval) == (3, 0, None)
    fabric, model = lightning.Fabric(accelerator="cpu"), nn.Linear(2, 2)
    model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters(), 0.1))
    assert (type(model).__name__, optimizer._strategy) == ("_FabricModule", fabric.strategy)


@assumes("_train_batch_size _tr_loss _n_gpu _prepare_inputs _shared_state")
def test_hugging_faces_trainer_keeps_its_sizes_and_its_loss_where_we_look(tmp_path):
    from accelerate import PartialState

    from harness import BATCH, Harness

    trainer = Harness("transformers", tmp_path).fit(steps=1, extra={"logging_strategy": "no"}).trainer
    assert (trainer._train_batch_size, trainer.args._n_gpu) == (BATCH, 0)
    assert float(trainer._tr_loss) == pytest.approx(trainer.state.log_history[-1]["train_loss"])
    assert trainer._prepare_inputs({"x": 1}) == {"x": 1}
    assert vars(PartialState()) is PartialState._shared_state


#: Functions that we call or stand in for, each with the first of the parameters that we pass it.
FUNCTIONS = {
    "lightning.pytorch.loops._FitLoop.run": "self",
    "lightning.pytorch.loops._TrainingEpochLoop.advance": "self data_fetcher",
    "lightning.pytorch.loops.fit_loop._process_dataloader": "trainer trainer_fn stage dataloader",
    "lightning.pytorch.callbacks.ModelCheckpoint._save_checkpoint": "self trainer filepath",
    "lightning.pytorch.trainer.connectors.callback_connector._CallbackConnector._attach_model_callbacks": "self",
    "transformers.Trainer._save_checkpoint": "self model trial",
    "transformers.Trainer._get_num_items_in_batch": "self batch_samples device",
    "transformers.Trainer._run_epoch": "self",
    "transformers.Trainer._evaluate": "self",
    "transformers.Trainer._maybe_log_save_evaluate": "self",
    "transformers.Trainer._finalize_training": "self",
    "transformers.PreTrainedModel._from_config": "config",
    "torch._check_with": "error_type cond",
    "torch._assert": "condition",
    "torch.distributed.pipelining.stage._PipelineStageBase.forward_one_chunk": "self",
    "torch.distributed.pipelining.stage.PipelineStage._prepare_forward_infra": "self",
    "triton.runtime.interpreter._get_np_dtype": "tt_dtype",
    "triton.runtime.interpreter._patch_lang": "fn",
    "triton.runtime.interpreter._implicit_cvt": "arg",
    "triton.runtime.interpreter.GridExecutor._init_args_hst": "self args_dev kwargs",
    "triton.runtime.interpreter.GridExecutor._restore_args_dev": "self args_dev args_hst kwargs kwargs_hst",
    "triton.runtime.jit.JITFunction._pack_args": "self backend kwargs bound_args specialization options",
}
#: Names that we only look for, each with a module that must still set it.
MARKS = {
    "_attn_implementation": "transformers.configuration_utils",
    "_original_forward": "accelerate.accelerator",
    "_buffered_inputs": "trl.trainer.grpo_trainer",
    "_forward_module": "lightning.fabric.wrappers",
    "_tracking_service": "mlflow.tracking.fluent",
    "_singleton": "wandb.sdk.wandb_setup",
    "_packed_params": "torch.ao.nn.quantized.modules.linear",
    "_qualified_op_name": "torch._ops",
    "_fsdp_flattened": "torch.distributed.fsdp._common_utils",
    "_fsdp_wrapped_module": "torch.distributed.fsdp._common_utils",
    "_c10d_functional": "torch.distributed._functional_collectives",
    "_dtensor": "torch.distributed.tensor._collective_utils",
    "_take_model_step": "deepspeed.runtime.engine",
    "_hp_mapping": "deepspeed.utils.mixed_precision_linkage",
    "_z3_optimizer": "deepspeed.runtime.zero.stage3",
}


@assumes(" ".join(FUNCTIONS).replace(".", " "))
@pytest.mark.parametrize("path", FUNCTIONS)
def test_a_function_takes_the_arguments_that_we_pass(path):
    pytest.importorskip(path.partition(".")[0])
    wanted = FUNCTIONS[path].split()
    assert [*inspect.signature(resolve_name(path)).parameters][: len(wanted)] == wanted


@assumes(" ".join(MARKS))
@pytest.mark.parametrize("name", MARKS)
def test_a_mark_is_still_set(name):
    """The source is read, since some of these libraries patch torch as they are imported."""
    package, *inside = MARKS[name].split(".")
    if (spec := import_module("importlib.util").find_spec(package)) is None:
        pytest.skip(f"needs {package}")
    assert re.search(rf"\b{name}\b", Path(spec.origin).parent.joinpath(*inside).with_suffix(".py").read_text())


@assumes("_LangPatchScope _changes _MISSING _active _sum_combine _prod_combine _elementwise_max _elementwise_min")
def test_tritons_interpreter_lists_its_patches():
    triton, interpreter = (pytest.importorskip(name) for name in ("triton", "triton.runtime.interpreter"))
    scope, owner = interpreter._LangPatchScope(), SimpleNamespace()
    scope.set_attr(owner, "name", 1)
    assert scope._changes == [(owner, "name", interpreter._MISSING)]
    scope.restore()
    assert (vars(owner), hasattr(triton.runtime.driver, "_active")) == ({}, True)
    combiners = ("_sum_combine", "_prod_combine", "_elementwise_max", "_elementwise_min")
    assert [getattr(triton.language.standard, name).fn.__code__.co_argcount for name in combiners] == [2] * 4
