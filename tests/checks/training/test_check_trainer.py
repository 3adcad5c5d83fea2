"""`check_training` on a Hugging Face Trainer alone."""

import copy
import functools

import pytest
import torch
import transformers

from peat_lightning import PeatError, assert_training, check_training
from zoo.heirs import HEIRS
from zoo.hugging_face import packing, padded, trainer_of

pytestmark = pytest.mark.cpu_only
LLAMA = "LlamaForCausalLM"


def test_the_users_trainer_model_folder_and_loggers_stay_untouched(tmp_path):
    events = []

    class Listening(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            events.append("step")

    settings = {"gradient_checkpointing": True, "save_steps": 1, "logging_steps": 1, "warmup_steps": 1, "max_steps": 2}
    trainer = trainer_of(LLAMA, folder=tmp_path, **settings)
    trainer.add_callback(Listening())
    weights, arguments = copy.deepcopy(trainer.model.state_dict()), trainer.args.to_dict()
    verdict = assert_training(trainer)
    assert verdict.coverage.variations == ("uneven label counts", "a short last window")
    assert "'Listening' would do" in str(verdict)
    assert (events, list(tmp_path.iterdir()), trainer.optimizer, trainer.args.to_dict()) == ([], [], None, arguments)
    torch.testing.assert_close(trainer.model.state_dict(), weights, rtol=0, atol=0)
    assert trainer.train().global_step == len(events) == 2


def test_a_loss_that_ignores_the_count_is_a_factor():
    trainer = trainer_of(LLAMA)
    trainer.compute_loss_func = lambda outputs, labels, num_items_in_batch: outputs.logits[:, 0].square().mean()
    assert "every gradient is 4.000 times the reference's, which is your accumulation count" in str(
        check_training(trainer)
    )


def test_a_mean_of_means_shows_on_even_rows_too():
    trainer = trainer_of(LLAMA)
    trainer.train_dataset = [{key: value[:5] for key, value in row.items()} for row in trainer.train_dataset]
    trainer.model_accepts_loss_kwargs = False
    verdict = check_training(trainer)
    assert (verdict.findings[0].kind, verdict.findings[0].step) == ("mean_of_means", 1)
    assert "step 1 was given uneven label counts" in str(verdict)


def test_a_short_last_window_is_tried():
    trainer = trainer_of(LLAMA)

    def loss(outputs, labels, num_items_in_batch):
        return (
            outputs.logits[:, 0].square().sum() / 8
            if len(labels) == 2
            else outputs.logits[:, 0].square().sum() / len(labels)
        )

    trainer.compute_loss_func = loss
    verdict = check_training(trainer)
    assert (verdict.findings[0].step, "a short window of 2 that is divided by 4" in str(verdict)) == (2, True)


def test_a_collator_that_draws_is_no_false_alarm():
    def masking(rows):
        batch = padded(rows)
        return batch | {"labels": batch["labels"].where(torch.rand(batch["labels"].shape) < 0.7, -100)}

    assert_training(trainer_of(LLAMA, masking, bf16=True))


@pytest.mark.slow
def test_packed_documents_must_not_see_each_other():
    def without_positions(rows):
        return {key: value for key, value in packing(False)(rows).items() if key != "position_ids"}

    assert_training(trainer_of(LLAMA, packing(False)))
    verdict = check_training(trainer_of(LLAMA, without_positions))
    assert (verdict.status, "packed documents attend to each other" in verdict.findings[0].message) == ("fail", True)


def test_lora():
    peft, trainer = pytest.importorskip("peft"), trainer_of(LLAMA)
    model = peft.get_peft_model(trainer.model, peft.LoraConfig(task_type="CAUSAL_LM", r=2, lora_dropout=0.1))
    assert (
        assert_training(transformers.Trainer(model, trainer.args, padded, trainer.train_dataset)).coverage.layers == 8
    )


def test_a_built_trainer_cannot_be_launched():
    with pytest.raises(PeatError, match="pass a function that builds and trains it"):
        check_training(trainer_of(LLAMA), processes=2)


def test_a_forward_that_closes_over_the_model_runs_the_copy():
    trainer = trainer_of(LLAMA)
    forward = trainer.model.forward
    trainer.model.forward = functools.wraps(forward)(lambda **inputs: forward(**inputs))
    assert_training(trainer)
    assert all(parameter.grad is None for parameter in trainer.model.parameters())


@pytest.mark.slow
def test_a_trainer_that_a_function_closes_over_or_builds():
    trainer = trainer_of(LLAMA)
    assert_training(lambda: trainer.train())
    assert (trainer.optimizer, trainer.state.global_step) == (None, 0)
    verdict = check_training(lambda: trainer_of("BertForSequenceClassification").train())
    assert "which is your accumulation count" in str(verdict)


@pytest.mark.slow
def test_a_pass_says_whether_packing_was_probed():
    def train(with_mask):
        return lambda: trainer_of(LLAMA, packing(with_mask), gradient_accumulation_steps=1, max_steps=3).train()

    assert "packing was not probed" in str(assert_training(trainer_of(LLAMA), steps=1))
    assert "packed documents do not see each other" in str(assert_training(train(False), reference=train(False)))
    assert "packed documents see each other" in str(assert_training(train(True), reference=train(True)))


def test_several_gpus_do_not_become_data_parallel():
    trainer = trainer_of(LLAMA)
    trainer.args._n_gpu = 2
    assert_training(trainer, steps=1)
    assert trainer.args.n_gpu == 2


#: What a plain measurement says of those that do not pass. `benchmarks/heirs_sweep.py` makes it.
FAILING = {
    **dict.fromkeys(("GOLD", "IWOPD"), "factor"),
    **dict.fromkeys(("DPO with sft", "CPO", "ORPO"), "mean_of_means"),
    **dict.fromkeys(("KTO", "SentenceTransformer, in-batch negatives"), "depends_on_split"),
}
QUICK = ("GRPO", "DPO with sft", "SentenceTransformer, by cosine")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in HEIRS])
def test_the_trainers_of_trl_and_of_sentence_transformers(name):
    verdict = check_training(HEIRS[name]())
    expected = ("fail", [FAILING[name]]) if name in FAILING else ("pass", [])
    assert (verdict.status, [own.kind for own in verdict.findings[:1] if own.severity != "note"]) == expected, str(
        verdict
    )


def test_callbacks_that_need_an_evaluation_or_the_real_loader():
    class Sizing(transformers.TrainerCallback):
        def on_train_begin(self, *_, train_dataloader, **__):
            assert train_dataloader.total_batch_size == 2

    def train():
        trainer = trainer_of(LLAMA, metric_for_best_model="loss")
        trainer.args.eval_strategy, trainer.eval_dataset = "steps", trainer.train_dataset
        trainer.add_callback(transformers.EarlyStoppingCallback())
        trainer.add_callback(Sizing())
        trainer.train()

    assert_training(train)


@pytest.mark.slow
def test_a_subclass_with_its_own_loss_gets_advice_that_works_there():
    class Own(transformers.Trainer):
        def compute_loss(self, model, inputs, *_, **__):
            return model(inputs["input_ids"]).logits[:, 0].square().mean()

    (trainer := trainer_of(LLAMA)).__class__ = Own
    assert "compute_loss_func" not in str(verdict := check_training(trainer))
    assert "model_accepts_loss_kwargs = False" in str(verdict)
    trainer.model_accepts_loss_kwargs = False
    assert_training(trainer)
