"""Trains LoRA adapters for a chat model on Python's reference manual, in less memory than its weights take.

python recipes/lora_under_budget.py [--small] [--budget 256MiB] [--steps 50]
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import lowmem

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--small", action="store_true", help="two steps on short passages")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name, or a folder")
parser.add_argument("--budget", default="256MiB")
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--out", type=Path, default=Path("runs/lora"))
options = parser.parse_args()
steps, length = (2, 32) if options.small else (options.steps, 128)

# Topics quote each other, so each paragraph is taken once, and none is in both parts.
paragraphs = dict.fromkeys(" ".join(part.split()) for each in topics.values() for part in each.split("\n\n"))
tokenizer = AutoTokenizer.from_pretrained(options.model)
tokens = torch.tensor(tokenizer("\n\n".join(paragraphs), verbose=False)["input_ids"])
passages = [{"input_ids": ids, "labels": ids} for ids in tokens.unfold(0, length, length)]

torch.manual_seed(0)
model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)  # It stays on the CPU.
model = get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"]))
trainer = lowmem.Trainer(
    model,
    budget=options.budget,
    train_data=DataLoader(passages[4:], batch_size=2, shuffle=True),
    val_data=DataLoader(passages[:4], batch_size=2),
    optimizer=torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-3),
)
with lowmem.measure() as memory:
    before = trainer.evaluate()["loss"]
    trainer.fit(max_steps=steps)
    after = trainer.evaluate()["loss"]
model.save_pretrained(options.out)  # Only the adapters.

weights = sum(weight.nbytes for weight in model.parameters())
print("The budget added", ", ".join(type(each).__name__ for each in trainer.added_strategies) or "nothing")
print(f"Loss on held-out text: {before:.3f} before, {after:.3f} after")
print(f"Peak {memory.peak_bytes / 2**20:.0f} MiB, for {weights / 2**20:.0f} MiB of weights")
