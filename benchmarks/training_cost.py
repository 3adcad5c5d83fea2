"""`check_training` on SmolLM2-135M with real text, with accumulation and checkpointing: its verdict, time and memory.

The unit is the three judged steps of the Trainer itself, and their peak memory. `--trl` checks TRL's `SFTTrainer`.
"""

import argparse
import os
import resource
import tempfile
import time
from pathlib import Path

import datasets
import torch
import transformers

from peat_lightning import check_training

MODEL = "HuggingFaceTB/SmolLM2-135M"


def built(options):
    words = [
        line.split()[0] for line in (options.data / "conll2003/train.txt").read_text().splitlines() if line.strip()
    ]
    texts = [" ".join(words[200 * row :][: options.words - row * 7 % 20]) for row in range(64)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "gradient_checkpointing": True}
    settings |= {"max_steps": 3, "save_strategy": "no", "use_cpu": not torch.cuda.is_available(), "bf16": options.bf16}
    if options.trl:
        import trl

        arguments, data = trl.SFTConfig(tempfile.mkdtemp(), **settings), datasets.Dataset.from_dict({"text": texts})
        return trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer)
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    arguments = transformers.TrainingArguments(tempfile.mkdtemp(), **settings)
    return transformers.Trainer(model, arguments, collator, list(map(tokenizer, texts)))


def measured(work):
    """In a child, so that each has a peak of its own."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        start = time.perf_counter()
        print(work(), flush=True)
        os.write(
            writing, f"{time.perf_counter() - start} {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss}".encode()
        )
        os._exit(0)
    os.close(writing)
    os.waitpid(child, 0)
    return [float(own) for own in os.read(reading, 100).split()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("PEAT_DATA"), help="holds conll2003/")
    parser.add_argument("--words", type=int, default=50)
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--trl", action="store_true")
    trainer = built(parser.parse_args())
    (seconds, memory), (check, peak) = measured(trainer.train), measured(lambda: check_training(trainer))
    print(f"training: {seconds:.0f} s and {memory / 2**20:.1f} GiB")
    print(
        f"the check: {check / seconds:.1f} times as long (target 8), in {peak / memory:.2f} times the memory (target 2)"
    )


if __name__ == "__main__":
    main()
