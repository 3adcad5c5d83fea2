"""`check_training` on a Hugging Face Trainer alone."""

import copy

import pytest
import torch
import transformers

from peat_lightning import PeatError, assert_training, check_training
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
