"""Trains a transformers decoder on one long sequence, where there is no batch left to split.

python recipes/long_context.py [--small] [--budget 256MiB]
"""

import argparse

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import lowmem

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--small", action="store_true")
parser.add_argument("--budget", help="by default, a fifth of the plain peak")
options = parser.parse_args()
length, width, layers = (2048, 64, 2) if options.small else (8192, 256, 4)
config = LlamaConfig(
    vocab_size=4096,
    hidden_size=width,
    intermediate_size=4 * width,
    num_hidden_layers=layers,
    num_attention_heads=width // 64,
    max_position_embeddings=length,
    use_cache=False,  # Training has no use for a key-value cache.
)


def train(name: str, budget: int | str | None) -> int:
    torch.manual_seed(0)
    with lowmem.measure() as memory:
        tokens = torch.randint(config.vocab_size, (1, length))
        trainer = lowmem.Trainer(LlamaForCausalLM(config), budget=budget, progress=False)
        history = trainer.fit([{"input_ids": tokens, "labels": tokens}], max_steps=2)
    print(f"{name:<9} loss {history.losses[-1]:.4f}  peak {memory.peak_bytes / 2**20:.0f} MiB")
    if trainer.added_strategies:
        print("Added:", trainer.added_strategies)
    return memory.peak_bytes


print(f"One sequence of {length:,} tokens")
plain_peak = train("Plain", None)
train("Budgeted", options.budget or plain_peak // 5)
