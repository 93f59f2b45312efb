"""Trains LoRA adapters for a language model that fits no memory. Its weights stream from its own files.

python recipes/model_from_folder.py FOLDER [--budget 1GiB] [--steps 10]
python recipes/model_from_folder.py --small

FOLDER comes from `save_pretrained` or `huggingface_hub.snapshot_download`, and is never written to.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader

import lowmem

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
source = parser.add_mutually_exclusive_group(required=True)
source.add_argument("folder", nargs="?", type=Path, help="with a config, weights and a tokenizer")
source.add_argument("--small", action="store_true", help="write a small random Llama, and train that")
parser.add_argument("--budget", default="1GiB")
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--out", type=Path, default=Path("runs/from-folder"))
options = parser.parse_args()
folder, budget, steps, length = options.folder, options.budget, options.steps, 512

torch.manual_seed(0)
if options.small:
    folder, budget, steps, length = options.out / "random-llama", "96MiB", 2, 16
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 2, "vocab_size": 384}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes)).save_pretrained(folder)
    transformers.ByT5Tokenizer().save_pretrained(folder)

tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
tokens = torch.tensor(tokenizer(topics["specialnames"], verbose=False)["input_ids"])
passages = [{"input_ids": ids, "labels": ids} for ids in tokens.unfold(0, length, length)]

with lowmem.measure() as memory:
    with torch.device("meta"):  # The model has shapes and dtypes, but no values.
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    lowmem.load_weights(model, folder)  # This maps the files, and reads only the smallest weights.
    model = get_peft_model(model, LoraConfig(r=8))
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=2e-4)
    trainer = lowmem.Trainer(model, optimizer=optimizer, budget=budget)
    history = trainer.fit(DataLoader(passages, shuffle=True), max_steps=steps)
model.save_pretrained(options.out)  # Only the adapters.

weights = sum(weight.nbytes for weight in model.parameters())
print("Losses:", *(f"{loss:.4f}" for loss in history.losses))
print(f"Peak {memory.peak_bytes / 2**20:.0f} MiB, for {weights / 2**20:.0f} MiB of weights")
