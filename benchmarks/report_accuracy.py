"""How close `profile` and `estimate` come to a metered `Trainer.fit`, and how their cost grows with depth.

python -m benchmarks.report_accuracy [--quick]
"""

import argparse
import gc
import time
import warnings
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

import lowmem
from benchmarks.workloads import WORKLOADS, Workload
from lowmem import Autocast, CheckpointBlocks, CheckpointSequential, GradientAccumulation, Half

SETS: dict[str, list[lowmem.Strategy]] = {
    "plain": [],
    "Sequential": [CheckpointSequential()],
    "Blocks + Autocast": [CheckpointBlocks(), Autocast()],
    "Half": [Half(torch.bfloat16)],
}


def vision(name: str, quick: bool) -> Workload:
    from torchvision.models import get_model

    model, samples = get_model(name), 2 if quick else 8
    batch = torch.randn(samples, 3, 224, 224), torch.randint(1000, (samples,))
    return Workload(model, batch, torch.optim.AdamW(model.parameters()), F.cross_entropy)


def text(name: str, quick: bool) -> Workload:
    import peft
    import transformers as hf

    size = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4, "num_attention_heads": 4}
    if name == "t5":
        config = hf.T5Config(vocab_size=8000, d_model=256, d_ff=1024, num_layers=2, decoder_start_token_id=0)
        model = hf.T5ForConditionalGeneration(config)
    elif name == "bert":
        model = hf.BertForMaskedLM(hf.BertConfig(vocab_size=8000, **size))
    else:
        model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=8000, **size))
    if name == "llama_lora":
        model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
    ids = torch.randint(8000, (4, 128 if quick else 512))
    return Workload(model, {"input_ids": ids, "labels": ids}, torch.optim.AdamW(model.parameters()))


BUILDERS: dict[str, Callable[[bool], Workload]] = {
    **WORKLOADS,
    **{
        name: partial(vision, name)
        for name in ("mobilenet_v3_large", "densenet121", "convnext_tiny", "vit_b_32")
    },
    **{name: partial(text, name) for name in ("bert", "t5", "llama", "llama_lora")},
}


def errors(build: Callable[[], Workload], strategies: list[lowmem.Strategy]) -> tuple[float, float]:
    gc.collect()
    with lowmem.measure() as memory:
        job = build()
        options = {"loss_fn": job.loss_fn, "optimizer": job.optimizer}
        lowmem.Trainer(job.model, strategies, progress=False, **options).fit([job.batch], max_steps=2)
    job = build()
    options["optimizer"] = job.optimizer
    profiled, estimated = (
        run(job.model, job.batch, strategies, **options) for run in (lowmem.profile, lowmem.estimate)
    )
    return profiled.peak_bytes / memory.peak_bytes - 1, estimated.peak_bytes / memory.peak_bytes - 1


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--quick", action="store_true", help="small sizes")
    parser.add_argument("--models", nargs="+", choices=BUILDERS, default=list(BUILDERS))
    options = parser.parse_args()
    warnings.simplefilter("ignore", lowmem.LowmemWarning)
    print(f"{'profile / estimate':20}" + "".join(f"{name:>19}" for name in [*SETS, "Accumulation"]))
    for name in options.models:
        pieces = [
            GradientAccumulation(
                micro_batch_size={"deep_mlp": 1000, "resnet18": 16, "wide_heads": 25}.get(name, 1)
            )
        ]
        row = [errors(partial(BUILDERS[name], options.quick), each) for each in [*SETS.values(), pieces]]
        print(f"{name:20}" + "".join(f"{a:+11.1%} /{b:+6.1%}" for a, b in row), flush=True)
    for depth in (100, 1000):
        with torch.device("meta"):
            model = nn.Sequential(*(nn.Sequential(nn.Linear(512, 512), nn.ReLU()) for _ in range(depth)))
            batch = torch.empty(64, 512), torch.empty(64, 512)
        start = time.perf_counter()
        lowmem.estimate(model, batch, loss_fn=F.mse_loss)
        print(f"estimate of {depth:,} layers: {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    main()
