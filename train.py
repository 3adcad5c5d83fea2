import torch
import transformers

settings = transformers.TrainingArguments(
    "out", per_device_train_batch_size=2, gradient_accumulation_steps=2, bf16=True, tf32=True, optim="paged_adamw_8bit"
)
model = transformers.AutoModelForCausalLM.from_pretrained("llama-70b", attn_implementation="flash_attention_2")
rows = torch.randint(500, (32, 8), generator=torch.Generator().manual_seed(0))
transformers.Trainer(model, settings, train_dataset=[{"input_ids": row, "labels": row} for row in rows]).train()
