"""Records attention, SwiGLU and cross-entropy in a Llama that tags entities in long, unpadded sequences."""

import lightning as L
import torch
import transformers
from peat_lightning.recipes import ner
from peat_lightning.recipes.custom_ops import SwiGLU
from torch import nn

from peat_lightning import PlaybackRecorder

OPS = ["scaled_dot_product_attention", "swiglu", "cross_entropy"]


class GatedMLP(nn.Module):
    """Llama's MLP, with its activation as a module."""

    def __init__(self, mlp):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj, self.act = mlp.gate_proj, mlp.up_proj, mlp.down_proj, SwiGLU()

    def forward(self, x):
        return self.down_proj(self.act(self.gate_proj(x), self.up_proj(x)))


class Tagger(L.LightningModule):
    def __init__(self, model):
        super().__init__()
        for layer in model.model.layers:
            layer.mlp = GatedMLP(layer.mlp)
        self.model, self.loss = model.train(), nn.CrossEntropyLoss()

    def training_step(self, batch):
        tokens, labels = batch
        return self.loss(self.model(tokens[None], use_cache=False).logits[0], labels)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-4)


def record(model, batches, folder, layers=None):
    recorder = PlaybackRecorder(folder, layers=layers, op=OPS, every=1, overwrite=True)
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = L.Trainer(max_epochs=1, devices=1, callbacks=[recorder], **quiet)
    trainer.fit(Tagger(model), torch.utils.data.DataLoader(batches, batch_size=None))


def record_smollm2(data, folder, length=512, steps=3):
    sentences, _ = ner.load_sentences(data and str(data))
    labels = sorted({tag for _, tags in sentences for tag in tags})
    tokenizer = transformers.AutoTokenizer.from_pretrained(ner.OPEN_MODEL)
    encoded = ner.encode(sentences[: 60 * steps], tokenizer, labels, last=True, max_length=length)
    tokens, tags = (torch.tensor([item for row in encoded for item in row[key]]) for key in ("input_ids", "labels"))
    L.seed_everything(0)
    model = transformers.AutoModelForTokenClassification.from_pretrained(
        ner.OPEN_MODEL, num_labels=len(labels), dtype=torch.float32
    )
    record(model, list(zip(tokens.split(length), tags.split(length), strict=True))[:steps], folder)
