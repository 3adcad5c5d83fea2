"""`check_training` on a function that runs Lightning's Trainer, with no reference."""

from types import SimpleNamespace

import lightning
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import EarlyStopping, EMAWeightAveraging
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from command import peat
from paths import HELPERS
from peat_lightning import assert_training, check_training
from small_training import Classifier, fit, loader, trainer
from zoo.loops import Writer, evenly

pytestmark = pytest.mark.cpu_only


def accumulating(module, data=None, **options):
    return lambda: fit(module(), data, accumulate_grad_batches=4, **options)


def test_a_healthy_run_with_all_that_is_usual():
    class Scheduled(Classifier):
        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters())
            schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, self.trainer.estimated_stepping_batches)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def train():
        callbacks = [EarlyStopping("val_loss"), EMAWeightAveraging(decay=0.9)]
        options = {"accumulate_grad_batches": 4, "gradient_clip_val": 0.1, "callbacks": callbacks}
        fit(Scheduled(nn.Dropout(0.1)), loader(4, shuffle=True, num_workers=1), **options)

    assert assert_training(train).coverage.judged == 3


@pytest.mark.slow
@pytest.mark.parametrize("samples", [60, 12])
def test_the_short_last_window_is_divided_by_the_full_count(samples):
    """pytorch-lightning#19987. An epoch may have no full window at all."""
    train = accumulating(Classifier, loader(4, samples))
    verdict = check_training(train)
    assert (verdict.status, verdict.waivers, "0.750 times" in str(verdict)) == ("fail", ("short_window",), True), str(
        verdict
    )
    assert_training(train, allow="short_window")


class Language(lightning.LightningModule):
    def __init__(self, reduction):
        super().__init__()
        self.net, self.reduction = Writer(), reduction

    def training_step(self, batch):
        loss = F.cross_entropy(self.net(batch[0]).flatten(0, 1), batch[1].flatten(), reduction=self.reduction)
        return loss.mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


@pytest.mark.slow
def test_a_mean_over_each_micro_batchs_labels():
    def train(reduction):
        return lambda: trainer(accumulate_grad_batches=4).fit(Language(reduction), DataLoader(evenly(0), 2))

    verdict = check_training(train("mean"))
    assert (verdict.findings[0].kind, verdict.waivers) == ("mean_of_means", ("uneven_labels",))
    assert "num_items_in_batch" not in str(verdict)
    assert_training(train("mean"), allow="uneven_labels")
    assert assert_training(train("none")).coverage.variations == ("uneven label counts",)


def test_a_loss_that_cannot_ignore_a_label_is_not_given_one():
    class OneHot(Language):
        def training_step(self, batch):
            return F.mse_loss(self.net(batch[0]), F.one_hot(batch[1], 50).float())

    verdict = assert_training(lambda: trainer(accumulate_grad_batches=4).fit(OneHot(""), DataLoader(evenly(0), 2)))
    assert "uneven label counts (this Trainer could not be given that)" in verdict.coverage.left_out


class Dividing(Classifier):
    def training_step(self, batch):
        return super().training_step(batch) / self.trainer.accumulate_grad_batches


@pytest.mark.slow
def test_batch_norm_has_a_waiver_and_the_rest_is_judged():
    train = accumulating(lambda: Classifier(nn.BatchNorm1d(16)), loader(4))
    verdict = check_training(train)
    assert (verdict.findings[0].kind, verdict.waivers) == ("depends_on_split", ("batch_norm",))
    assert_training(train, allow="batch_norm")
    verdict = check_training(accumulating(lambda: Dividing(nn.BatchNorm1d(16)), loader(4)))
    assert ("divided twice" in str(verdict), verdict.waivers) == (True, ())


def test_mixup_is_named():
    class Mixing(Classifier):
        def training_step(self, batch):
            (x, y), share, order = batch, torch.rand(()), torch.randperm(len(batch[0]))
            output = self.net(share * x + (1 - share) * x[order])
            return share * self.loss(output, y) + (1 - share) * self.loss(output, y[order])

    verdict = check_training(accumulating(Mixing, loader(4)))
    assert (verdict.status, "mixup" in verdict.findings[0].message) == ("inconclusive", True)


def test_the_plain_run_has_no_checkpointing():
    class Reentrant(Classifier):
        def training_step(self, batch):
            return self.loss(self.net[2](checkpoint(self.net[:2], batch[0], use_reentrant=True)), batch[1])

    assert check_training(lambda: fit(Reentrant())).findings[0].kind == "no_gradient"


def test_a_trainer_and_a_module_that_were_built_outside_stay_as_they_were():
    built, module = trainer(accumulate_grad_batches=2, max_epochs=1), Classifier()
    weights = [parameter.clone() for parameter in module.parameters()]
    assert_training(lambda: built.fit(module, loader()))
    assert (built.global_step, built.accumulate_grad_batches, module._trainer) == (0, 2, None)
    assert all(map(torch.equal, weights, module.parameters()))
    built.fit(module, loader())
    assert built.global_step == 4


def test_a_run_that_is_its_own_plain_run_says_so():
    assert "it is its own plain run" in str(assert_training(lambda: fit(Classifier())))


@pytest.mark.slow
@pytest.mark.parametrize(("module", "status"), [(Classifier, "pass"), (Dividing, "fail")])
def test_its_own_ranks(module, status):
    verdict = check_training(lambda: fit(module(), loader(4), devices=2, strategy="ddp", accumulate_grad_batches=2))
    assert (verdict.status, "on 2 ranks" in verdict.title, "with DDP" in str(verdict)) == (status, True, True), str(
        verdict
    )


@pytest.mark.slow
def test_a_script_needs_no_reference(tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import lightning\nfrom small_training import *\nfit(Classifier(), loader(4, 60), accumulate_grad_batches=4)"
    )
    (tmp_path / "small_training.py").symlink_to(HELPERS / "small_training.py")
    ran = peat("check-training", script)
    assert (ran.code, "short window" in ran.out) == (1, True), ran


def test_the_module_still_sees_its_own_loader():
    class WithPrior(Classifier):
        def training_step(self, batch):
            data = self.trainer.train_dataloader
            assert data.batch_size == 4
            return super().training_step(batch) + self.net[0].weight.square().sum() / len(data.dataset)

    assert_training(accumulating(WithPrior, loader(4)))


def test_batches_of_a_class_of_their_own():
    class Named(Classifier):
        def training_step(self, batch):
            return super().training_step((batch.inputs, batch.classes))

    batches = [SimpleNamespace(inputs=inputs, classes=classes) for inputs, classes in loader(4)]
    assert_training(accumulating(Named, DataLoader(batches, batch_size=None)))


def test_a_search_for_the_rate_is_not_taken_for_the_fit():
    def train():
        Tuner(trainer()).lr_find(Classifier(), loader(), attr_name="dump_patches")
        accumulating(Classifier, loader(4, 60))()

    assert "leave it out" in str(verdict := check_training(train))
    assert verdict.status == "inconclusive"
