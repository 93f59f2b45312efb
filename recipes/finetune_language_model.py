"""Fine-tunes a pretrained language model on Python's reference manual.

python recipes/finetune_language_model.py [--model distilbert/distilgpt2] [--steps 50] [--length 256]
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

import lowmem

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on the hub, or a folder")
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--length", type=int, default=256, help="tokens in each passage")
parser.add_argument("--out", type=Path, default=Path("runs/language-model"))
options = parser.parse_args()

torch.manual_seed(0)
tokenizer, model = (
    AutoTokenizer.from_pretrained(options.model),
    AutoModelForCausalLM.from_pretrained(options.model),
)
# Topics quote each other, so each paragraph is taken once, and none is in both parts.
text = "\n\n".join(
    dict.fromkeys(" ".join(part.split()) for each in topics.values() for part in each.split("\n\n"))
)
tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
passages = [{"input_ids": ids, "labels": ids} for ids in tokens.unfold(0, options.length, options.length)]

trainer = lowmem.Trainer(
    model,
    [lowmem.CheckpointBlocks(), lowmem.ChunkedLoss(), lowmem.OffloadOptimizer()],
    train_data=DataLoader(passages[8:], batch_size=4, shuffle=True),
    val_data=DataLoader(passages[:8], batch_size=4),
    optimizer=torch.optim.AdamW(model.parameters(), lr=5e-5),
    max_grad_norm=1.0,
)
before = trainer.evaluate()["loss"]
trainer.fit(max_steps=options.steps)
after = trainer.evaluate()["loss"]
lowmem.save_weights(model, options.out / "model.safetensors")
print(f"Perplexity on held-out text: {math.exp(before):.1f} before, {math.exp(after):.1f} after")
