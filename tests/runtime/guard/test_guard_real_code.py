"""Libraries whose steps keep state of their own end bit for bit as they would without the guard."""

import copy
import random

import lightning as L
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from harness import same_bits, seeded
from peat_lightning import Guard, attach

pytestmark = [pytest.mark.slow, pytest.mark.cpu_only]
STEPS = 40


def in_a_loop(model, callbacks, micro_batch, batches, after_step=lambda: None):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    with attach(model, callbacks, optimizer=optimizer) as run:
        for batch in batches:
            run.call(micro_batch, batch)
            optimizer.step()
            optimizer.zero_grad()
            after_step()


def vector_quantize(callbacks, folder):
    from vector_quantize_pytorch import VectorQuantize

    quantizer = VectorQuantize(dim=256, codebook_size=512, kmeans_init=True, threshold_ema_dead_code=2)
    model = nn.ModuleDict({"encoder": nn.Linear(32, 256), "quantizer": quantizer, "decoder": nn.Linear(256, 32)})

    def micro_batch(x):
        codes, _, commitment = model.quantizer(model.encoder(x))
        ((model.decoder(codes) - x).square().mean() + commitment).backward()

    in_a_loop(model, callbacks, micro_batch, torch.randn(STEPS, 8, 128, 32))
    return model


def lightly_moco(callbacks, folder):
    from lightly.loss import NTXentLoss
    from lightly.models.modules import MoCoProjectionHead
    from lightly.models.utils import batch_shuffle, batch_unshuffle, deactivate_requires_grad, update_momentum

    class MoCo(L.LightningModule):
        def __init__(self):
            super().__init__()
            backbone = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
            self.query = nn.Sequential(*backbone, MoCoProjectionHead(8, 32, 16))
            self.key, self.criterion = copy.deepcopy(self.query), NTXentLoss(memory_bank_size=(64, 16))
            deactivate_requires_grad(self.key)

        def training_step(self, batch, index):
            update_momentum(self.query, self.key, m=0.9)
            shuffled, order = batch_shuffle(batch + 0.1 * torch.randn_like(batch))
            return self.criterion(self.query(batch), batch_unshuffle(self.key(shuffled), order).detach())

        def configure_optimizers(self):
            return torch.optim.SGD(self.query.parameters(), lr=0.03, momentum=0.9)

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = L.Trainer(accelerator="cpu", max_steps=STEPS, accumulate_grad_batches=2, callbacks=callbacks, **quiet)
    trainer.fit(model := MoCo(), DataLoader(torch.randn(128, 3, 8, 8), 8, shuffle=True))
    model.register_buffer("bank", model.criterion.memory_bank.bank)
    return model


def timm_with_mixup_and_an_ema(callbacks, folder):
    import timm.loss

    model = timm.create_model("resnet10t", num_classes=5, drop_path_rate=0.1, channels=(8, 8, 16, 16))
    mixup, ema = timm.data.Mixup(0.8, 1.0, num_classes=5), timm.utils.ModelEmaV3(model, decay=0.9)

    def micro_batch(batch):
        images, targets = mixup(*batch)
        timm.loss.SoftTargetCrossEntropy()(model(images), targets).backward()

    batches = zip(torch.randn(STEPS, 8, 3, 32, 32), torch.randint(5, (STEPS, 8)), strict=True)
    in_a_loop(model, callbacks, micro_batch, batches, lambda: ema.update(model))
    return nn.ModuleList([model, ema])


def trl_grpo(callbacks, folder):
    import datasets
    import tokenizers
    import transformers
    import trl

    words = ["<pad>", "<eos>", *"abcdefghij"]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<eos>")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=12, eos_token_id=1, **sizes))
    steps = {"max_steps": STEPS, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    sampling = {"num_generations": 4, "num_iterations": 2, "max_completion_length": 6}
    settings = trl.GRPOConfig(
        folder, use_cpu=True, bf16=False, report_to=[], save_strategy="no", learning_rate=1e-3, **steps, **sampling
    )
    trl.GRPOTrainer(
        model,
        lambda completions, **_: [text.count("a") + random.random() for text in completions],
        settings,
        datasets.Dataset.from_dict({"prompt": [f"{a} {b}" for a in "abcd" for b in "efgh"]}),
        processing_class=tokenizer,
        callbacks=callbacks,
    ).train()
    return model


@pytest.mark.parametrize("train", [vector_quantize, lightly_moco, timm_with_mixup_and_an_ema, trl_grpo])
def test_real_code_is_bit_identical(train, tmp_path, monkeypatch):
    monkeypatch.setenv("LIGHTLY_DID_VERSION_CHECK", "True")  # it would ask a server for its latest version

    def state(*callbacks):
        random.seed(0)
        np.random.seed(0)
        return seeded(lambda: train(list(callbacks), tmp_path)).state_dict()

    guard = Guard(tmp_path / "guard", audit_every=1)
    assert same_bits(state(guard), state())
    assert (guard.counts.audited, guard.counts.replayed, set(guard.incidents["cause"]) - {"data"}) == (STEPS, 0, set())
