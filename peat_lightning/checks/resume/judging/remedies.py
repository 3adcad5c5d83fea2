"""What to do about each loss, in each trainer. Where a trainer should have kept it by itself, there is no advice."""

from peat_lightning.checks.resume.judging.losses import OF_CHANCE, Kind
from peat_lightning.checks.resume.trace import ACCELERATE, Option, ProcessTrace
from peat_lightning.checks.training.trace import HUGGING_FACE, LIGHTNING

_LOADER = "use ResumableLoader and the callback KeepPlace, which are in peat_lightning.recipes.resumable"
_ANYWHERE = {
    Kind.DATA: "build the data alike in each process: seed its split and its noise, and sort what comes from a set",
    Kind.BUFFERS: "register none with persistent=False, load the whole state_dict, and save each rank's own",
    Kind.MODES: "set requires_grad and the mode from the step or the epoch, and not once as it goes by",
    Kind.DTYPE: "load_state_dict casts it to the weight's dtype, so copy it from the checkpoint again after that",
}
_IN_A_LOOP = {
    Kind.RESTART: "load the latest checkpoint if there is one",
    Kind.WEIGHTS: "save model.state_dict(), and load it with strict=True",
    Kind.OPTIMIZER: "save optimizer.state_dict(), and load it into an optimizer with the same order of parameters",
    Kind.SCHEDULE: "save scheduler.state_dict() after its step, and load it and the optimizer's once both are built",
    Kind.SETTINGS: "set it from the step before each update, also before the first one after a resume",
    Kind.SCALE: "save scaler.state_dict() after scaler.update(), and load it",
    Kind.AVERAGE: "save it with the checkpoint, and load it",
    Kind.COUNTER: "if the step reads that, save it with the checkpoint, and load it",
    Kind.ORDER: "seed each epoch's order from its number, as DistributedSampler.set_epoch does",
    Kind.PLACE: "seed each epoch's order from its number, save how many of its batches are done, and skip those",
    Kind.RANDOM: "save each rank's generators, and restore them just before the next draw; or seed them from the step",
    Kind.REPLAY: "save the generator that draws the batches, and restore it; or seed it from the step",
    Kind.SHUFFLE: "seed each epoch's order from its number, or else each batch's draw from the step",
    Kind.WINDOW: "save only just after an optimizer's step",
    Kind.LENGTH: "save the step with the checkpoint, and count on from it",
}
_STATE = "use accelerator.save_state and load_state, after accelerator.prepare has been given it"
_REGISTER = "give accelerator.register_for_checkpointing an object with it in its state_dict"
_IN_LIGHTNING_STATE = "save it in on_save_checkpoint, and load it in on_load_checkpoint"
_IN_HUGGING_FACE_STATE = "write it into the checkpoint in a callback's on_save, and read it in on_train_begin"
_REMEDIES = {
    "": _IN_A_LOOP,
    ACCELERATE: _IN_A_LOOP
    | dict.fromkeys((Kind.OPTIMIZER, Kind.SCHEDULE), _STATE)
    | dict.fromkeys((Kind.AVERAGE, Kind.COUNTER), _REGISTER)
    | dict.fromkeys(
        (Kind.ORDER, Kind.PLACE, Kind.SHUFFLE),
        "set use_seedable_sampler=True, call loader.set_epoch(epoch), and use skip_first_batches inside an epoch",
    ),
    LIGHTNING: dict.fromkeys((Kind.ORDER, Kind.PLACE, Kind.REPLAY, *OF_CHANCE), _LOADER)
    | {Kind.WINDOW: "save by every_n_train_steps, or make val_check_interval a multiple of accumulate_grad_batches"}
    | dict.fromkeys((Kind.AVERAGE, Kind.COUNTER), _IN_LIGHTNING_STATE),
    HUGGING_FACE: dict.fromkeys((Kind.AVERAGE, Kind.COUNTER), _IN_HUGGING_FACE_STATE)
    | {Kind.RANDOM: "seed each sample's noise with a generator of its own, from its index"},
}
_OF_A_CHECKPOINT = (Kind.OPTIMIZER, Kind.SCHEDULE, Kind.SCALE, Kind.RANDOM)


def remedy_for(kind: Kind, life: ProcessTrace) -> str | None:
    trainer = life.setup.trainer
    if Option.NO_CHECKPOINT in life.options:
        argument = "trainer.fit(..., ckpt_path=" if trainer == LIGHTNING else "trainer.train(resume_from_checkpoint="
        return f"resume with {argument}path)"
    if Option.SAVES_ONLY_THE_MODEL in life.options and kind in _OF_A_CHECKPOINT:
        return "set save_only_model=False"
    if Option.IGNORES_THE_DATA in life.options and kind in (Kind.PLACE, Kind.LENGTH, Kind.RANDOM):
        return "set ignore_data_skip=False"
    if trainer == HUGGING_FACE and kind is Kind.RANDOM and not any(fetch.draws for fetch in life.fetches):
        # An evaluation's loader draws a seed after the checkpoint of an epoch's last step.
        return "give eval_strategy and save_strategy one value" if Option.EVALUATES_LATER in life.options else None
    return _REMEDIES[trainer].get(kind) or _ANYWHERE.get(kind)
