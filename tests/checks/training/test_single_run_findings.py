"""What one run shows with no reference, in both training checks."""

from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, get_worker_info

from peat_lightning import assert_training, check_resume, check_training
from small_training import Classifier, fit, small
from zoo.hugging_face import trainer_of
from zoo.resumes import Stream, X, Y, loop

pytestmark = [pytest.mark.cpu_only]


class Noisy(Dataset):
    def __init__(self, size=0.1):
        self.generator, self.size = np.random.default_rng(0), size

    def __len__(self):
        return 32

    def __getitem__(self, index):
        return X[index] + self.size * (torch.rand(8) + self.generator.random()), Y[index] % 3


def found(verdict):
    return {finding.kind: finding.severity for finding in verdict.findings}


def training(loader, *, ranks=False, build=small, held=nn.Module.parameters, sets_epoch=True):
    def train():
        dist.init_process_group("gloo") if ranks else None
        torch.manual_seed(0)
        model, data = nn.parallel.DistributedDataParallel(build()) if ranks else build(), loader()
        optimizer = torch.optim.SGD(held(model), 0.1)
        for epoch in range(3):
            data.sampler.set_epoch(epoch) if sets_epoch and hasattr(data.sampler, "set_epoch") else None
            for x, y in data:
                F.cross_entropy(model(x), y % 3).backward()
                optimizer.step()
                model.zero_grad()

    return train


def alone(train, **options):
    return check_training(train, reference=train, **options)


def test_workers_that_give_the_same_rows():
    def train(shares):
        rows = Stream([index for index in range(200) if Y[index] < 3], shares=shares)
        return lambda: fit(Classifier(), DataLoader(rows, 4, num_workers=2, worker_init_fn=lambda _: None), max_steps=6)

    assert found(check_training(train(False))) == {"same_samples": "fail"}
    assert found(check_training(train(True))) == {}


@pytest.mark.slow
def test_workers_that_draw_the_same_noise():
    def seed(_):
        get_worker_info().dataset.generator = np.random.default_rng(get_worker_info().seed)

    verdict = alone(train := training(lambda: DataLoader(Noisy(), 8, num_workers=2)))
    assert (found(verdict), "'the data set.generator'" in str(verdict)) == ({"same_noise": "fail"}, True), str(verdict)
    assert found(alone(train, allow=verdict.waivers)) == {"same_noise": "note"}
    assert found(alone(training(lambda: DataLoader(Noisy(), 8, num_workers=2, worker_init_fn=seed)))) == {}


def test_the_same_order_in_each_epoch():
    def loader():
        return DataLoader(rows := Noisy(0), 8, sampler=DistributedSampler(rows, 1, 0))

    verdict = alone(training(loader, sets_epoch=False))
    assert (found(verdict), "set_epoch" in str(verdict)) == ({"same_order": "fail"}, True)
    assert found(alone(training(loader))) == {}


def test_parameters_that_do_not_train():
    def build():
        (model := small()).unused = nn.Parameter(torch.ones(1))
        return model

    verdict = alone(
        training(
            lambda: DataLoader(Noisy(0), 8), build=build, held=lambda model: [model.unused, *model[2].parameters()]
        )
    )
    assert (verdict.status, found(verdict)) == ("pass", {"not_trained": "note"})
    assert "no optimizer holds '0.weight', '0.bias', and 'unused' never moved" in str(verdict)


def test_rows_with_no_label():
    trainer = trainer_of("LlamaForCausalLM")
    rows = enumerate(trainer.train_dataset)
    trainer.train_dataset = [
        row | {"labels": [-100] * len(row["labels"])} if index % 4 == 0 else row for index, row in rows
    ]
    assert found(assert_training(trainer)) == {"no_label": "note"}


@pytest.mark.slow
def test_ranks_that_see_the_same_samples_fail():
    whole = training(lambda: DataLoader(Noisy(0), 8))
    verdict = check_training(training(lambda: DataLoader(Noisy(0), 4), ranks=True), reference=whole, processes=2)
    assert (verdict.status, "every rank saw the same samples" in str(verdict)) == ("fail", True)
    assert found(
        check_training(lambda: fit(Classifier(), devices=2, strategy="ddp", use_distributed_sampler=False))
    ) == {"same_samples": "fail"}
    assert found(check_resume(partial(loop, ranks="ddp", lose=["share"]), processes=2)) == {"same_samples": "fail"}


@pytest.mark.slow
def test_random_augmentation_on_two_ranks_does_not_stop_a_verdict():
    def shared(size):
        return training(lambda: DataLoader(rows := Noisy(size), 4, sampler=DistributedSampler(rows)), ranks=True)

    whole = training(lambda: DataLoader(Noisy(), 8, shuffle=True))
    assert found(assert_training(shared(0.1), reference=whole, processes=2)) == {"same_noise": "note"}
    assert not check_training(shared(0.2), reference=whole, processes=2)


@pytest.mark.slow
def test_a_resume_check_says_the_same():
    assert found(check_resume(partial(loop, lose=["shuffle"]))) == {"same_order": "fail"}
    assert found(check_resume(partial(loop, lose=["workers"], streams=True, workers=2))) == {"same_samples": "fail"}
