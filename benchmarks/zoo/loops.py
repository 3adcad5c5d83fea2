"""Training loops for `check_training`. One loop has a switch for each feature, and for each way to get it wrong."""

import io
from contextlib import nullcontext
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

WORDS, WIDTH, LENGTH = 50, 32, 12


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.attention = nn.LayerNorm(WIDTH), nn.MultiheadAttention(WIDTH, 4, 0.1, batch_first=True)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        normed, hidden = self.norm(x), torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=x.device).triu(1)
        x = x + self.attention(normed, normed, normed, attn_mask=hidden, need_weights=False)[0]
        return x + F.dropout(self.down(self.up(x).relu()), 0.1)


class Writer(nn.Module):
    def __init__(self, tied=False, checkpointing=None):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(WORDS, WIDTH), nn.ModuleList([Block(), Block()])
        self.head, self.checkpointing = nn.Linear(WIDTH, WORDS, bias=False), checkpointing
        nn.init.normal_(self.embed.weight, std=0.3)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x) if self.checkpointing is None else checkpoint(block, x, use_reentrant=self.checkpointing)
        return self.head(x)


def sentences(seed, count=32):
    """Each has another number of labels."""
    generator = torch.Generator().manual_seed(seed)
    tokens, lengths = torch.randint(WORDS, (count, LENGTH + 1), generator=generator), torch.arange(count) * 7 % 11 + 2
    return TensorDataset(tokens[:, :-1], tokens[:, 1:].masked_fill(torch.arange(LENGTH) >= lengths[:, None], -100))


def summed_loss(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="sum")


class Loop(NamedTuple):
    seed: int = 0
    autocast: torch.dtype | None = None
    weights: torch.dtype = torch.float32
    batch: int = 8
    accumulate: int = 1
    samples: int = 32
    #: `tokens` is right. `late` sums, and divides the gradients. The others are wrong.
    divide: str = "tokens"
    optimizer: str = "adamw"
    lr: float = 1e-2
    decay: float = 0.01
    clip: float | None = 1.0
    scaler: bool = False
    tied: bool = False
    checkpointing: bool | None = None
    frozen: str = "nothing"
    lora: bool = False
    compiled: bool = False
    resume_at: int | None = None
    #: `ddp`, `by hand`, `fsdp2`, `tensor`, `zero1` or `zero2`.
    parallel: str | None = None
    bug: str | None = None

    def __call__(self):
        ranks = self._join()
        torch.manual_seed(self.seed + (dist.get_rank() if self.bug == "own seeds" else 0))
        (model, optimizers, schedule), scaler = self._built(), torch.amp.GradScaler("cpu", enabled=self.scaler)
        data = sentences(self.seed, self.samples)
        sampler = DistributedSampler(data) if ranks > 1 and self.bug != "no sampler" else None
        batches = list(DataLoader(data, self.batch // self.accumulate // ranks, sampler is None, sampler))
        for step, start in enumerate(range(0, len(batches), self.accumulate)):
            if step == self.resume_at:
                model, optimizers, schedule = self._resumed(model, optimizers, schedule)
            window = batches[start : start + self.accumulate]
            count = sum((labels != -100).sum() for _, labels in window)
            dist.all_reduce(count) if ranks > 1 else None
            for index, batch in enumerate(window):
                self._micro_batch(model, batch, count / ranks, scaler, is_last=index == len(window) - 1)
            if not (self.bug == "last window lost" and len(window) < self.accumulate):
                self._step(model, optimizers, scaler, count / ranks)
            for _ in window if self.bug == "schedule by micro-batch" else [step]:
                schedule.step()

    def _join(self):
        if self.parallel and not dist.is_initialized():
            dist.init_process_group("gloo")
        return dist.get_world_size() if self.parallel not in (None, "tensor") else 1

    def _built(self):
        model = Writer(self.tied, self.checkpointing).to(self.weights)
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(not name.startswith(self.frozen))
        if self.lora:
            import peft

            config = peft.LoraConfig(r=4, lora_dropout=0.1, target_modules=["up", "down"], init_lora_weights=False)
            model = peft.get_peft_model(model, config)
        model = self._spread(model)
        named = [(n, p) for n, p in model.named_parameters() if not (self.bug == "forgotten" and "head" in n)]
        trained = [parameter for _, parameter in named if parameter.requires_grad]
        options = {"lr": self.lr, "weight_decay": self.decay}
        optimizers = {
            "adamw": lambda: [torch.optim.AdamW(trained, **options)],
            "fused": lambda: [torch.optim.AdamW(trained, **options, fused=True)],
            "foreach": lambda: [torch.optim.AdamW(trained, **options, foreach=True)],
            "sgd": lambda: [torch.optim.SGD(trained, momentum=0.9, **options)],
            "two": lambda: [torch.optim.AdamW(trained[:5], **options), torch.optim.SGD(trained[5:], **options)],
        }[self.optimizer]()
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizers[0], lambda step: 0.8**step)
        if self.parallel in ("zero1", "zero2"):
            model = self._in_deepspeed(model, optimizers[0])
        return torch.compile(model, backend="aot_eager") if self.compiled else model, optimizers, schedule

    def _spread(self, model):
        if self.parallel == "ddp":
            return nn.parallel.DistributedDataParallel(model)
        if self.parallel in ("fsdp2", "tensor"):
            from torch.distributed.fsdp import fully_shard
            from torch.distributed.tensor import parallel

            mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
            for part in [*model.blocks, model] if self.parallel == "fsdp2" else ():
                fully_shard(part, mesh=mesh)
            for block in model.blocks if self.parallel == "tensor" else ():
                parallel.parallelize_module(
                    block, mesh, {"up": parallel.ColwiseParallel(), "down": parallel.RowwiseParallel()}
                )
        return model

    def _in_deepspeed(self, model, optimizer):
        import deepspeed

        config = {"train_batch_size": self.batch, "gradient_accumulation_steps": self.accumulate}
        config |= {"zero_optimization": {"stage": int(self.parallel[-1])}, "gradient_clipping": self.clip or 0}
        return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    def _resumed(self, *before):
        saved, (model, optimizers, schedule) = io.BytesIO(), self._built()
        torch.save([own.state_dict() for own in (before[0], before[1][0], before[2])], saved)
        states = torch.load(io.BytesIO(saved.getvalue()))
        if self.bug == "no optimizer state":
            states[1]["state"] = {}
        for own, state in zip((model, optimizers[0], schedule), states, strict=True):
            own.load_state_dict(state)
        return model, optimizers, schedule

    def _micro_batch(self, model, batch, count, scaler, is_last):
        tokens, labels = batch
        model.zero_grad() if self.bug == "cleared each time" else None
        is_quiet = self.parallel == "ddp" and (not is_last or self.bug == "never synchronised")
        with model.no_sync() if is_quiet else nullcontext():
            with torch.autocast("cpu", self.autocast, enabled=self.autocast is not None):
                loss = summed_loss(model(tokens), labels)
            own, parts = (labels != -100).sum(), self.accumulate
            loss = loss / {"tokens": count, "late": 1, "means": own * parts, "not by parts": count / parts}[self.divide]
            loss = loss / dist.get_world_size() if self.bug == "divided by the ranks" else loss
            if self.parallel in ("zero1", "zero2"):
                model.backward(loss * parts)
                model.step()
            else:
                scaler.scale(loss).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.05) if self.bug == "clipped each time" else None

    def _step(self, model, optimizers, scaler, count):
        if self.parallel in ("zero1", "zero2"):
            return
        for optimizer in optimizers if self.clip and self.bug != "clipped while scaled" else ():
            scaler.unscale_(optimizer)
        for gradient in (parameter.grad for parameter in model.parameters() if parameter.grad is not None):
            gradient.div_(count) if self.divide == "late" else None
            if self.parallel == "by hand":
                dist.all_reduce(gradient)
                gradient.div_(1 if self.bug == "summed over the ranks" else dist.get_world_size())
        nn.utils.clip_grad_norm_(model.parameters(), self.clip) if self.clip else None
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
        model.zero_grad() if self.bug != "never cleared" else None


class Images(NamedTuple):
    seed: int = 0
    autocast: torch.dtype | None = None
    accumulate: int = 1
    norm: str = "group"
    checkpointing: bool = False
    channels_last: bool = False
    contrastive: bool = False
    centred: bool = False

    def __call__(self):
        torch.manual_seed(self.seed)
        norm = nn.BatchNorm2d(8) if self.norm == "batch" else nn.GroupNorm(2, 8)
        body = nn.Sequential(nn.Conv2d(3, 8, 3), norm, nn.ReLU(True), nn.Conv2d(8, 8, 3), nn.ReLU(), nn.MaxPool2d(2))
        head = nn.Linear(8 * 4 * 4, 10)
        body.to(memory_format=torch.channels_last if self.channels_last else torch.contiguous_format)
        optimizer = torch.optim.SGD([*body.parameters(), *head.parameters()], 0.05, momentum=0.9)
        for images, classes in zip(torch.randn(4, 16, 3, 12, 12), torch.randint(10, (4, 16)), strict=True):
            for x, y in zip(images.chunk(self.accumulate), classes.chunk(self.accumulate), strict=True):
                with torch.autocast("cpu", self.autocast, enabled=self.autocast is not None):
                    features = checkpoint(body, x, use_reentrant=False) if self.checkpointing else body(x)
                    output = head((features - features.mean(0) * self.centred).flatten(1)).float()
                scores, y = (output @ output.T * 0.3, torch.arange(len(y))) if self.contrastive else (output, y)
                (F.cross_entropy(scores, y) / self.accumulate).backward()
            optimizer.step()
            optimizer.zero_grad()


def evenly(seed):
    tokens, labels = sentences(seed).tensors
    return TensorDataset(tokens, labels.clamp(min=0))


def plainly_on_even_rows(seed, autocast):
    torch.manual_seed(seed)
    model = Writer()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for tokens, labels in DataLoader(evenly(seed), 8):
        with torch.autocast("cpu", autocast, enabled=autocast is not None):
            (summed_loss(model(tokens), labels) / labels.numel()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
        optimizer.zero_grad()


def in_lightning(seed, autocast, ranks=1):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Writer()

        def training_step(self, batch):
            return summed_loss(self.net(batch[0]), batch[1]) / batch[1].numel()

        def validation_step(self, batch):
            self.net(batch[0])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-2)

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    options = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.3, "precision": "bf16-mixed" if autocast else 32}
    trainer = lightning.Trainer(accelerator="cpu", devices=ranks, max_epochs=9, **options, **quiet)
    trainer.fit(Module(), DataLoader(evenly(seed), 4 // ranks, shuffle=True), DataLoader(evenly(seed), 8))


def in_accelerate(seed, autocast):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=4, mixed_precision="bf16" if autocast else "no")
    model, loader = Writer(), DataLoader(evenly(seed), 2, shuffle=True)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 1e-2), loader)
    for tokens, labels in loader:
        with accelerator.accumulate(model):
            accelerator.backward(summed_loss(model(tokens), labels) / labels.numel())
            accelerator.clip_grad_norm_(model.parameters(), 0.3) if accelerator.sync_gradients else None
            optimizer.step()
            optimizer.zero_grad()
