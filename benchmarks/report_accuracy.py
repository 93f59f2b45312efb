"""How close `profile` and `estimate` come to a metered `Trainer.fit`, and how their cost grows with depth.

python -m benchmarks.report_accuracy [--quick] [--models resnet18 ...] [--device cuda] [--out FOLDER]
"""

import time
import warnings
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

import lowmem
from benchmarks import harness
from benchmarks.workloads import MICRO_BATCH, WORKLOADS, Workload, chain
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


def errors(
    build: Callable[[], Workload], strategies: list[lowmem.Strategy], device: torch.device
) -> list[float]:
    metered, job = harness.peak_of(partial(harness.lowmem_loop, strategies), build, device), build()
    return [
        report_on(job.model, job.batch, strategies, device=device, **job.options).peak_bytes / metered - 1
        for report_on in (lowmem.profile, lowmem.estimate)
    ]


def main() -> None:
    parser = harness.parser_for(__doc__)
    parser.add_argument("--models", nargs="+", choices=BUILDERS, default=list(BUILDERS))
    options = parser.parse_args()
    warnings.simplefilter("ignore", lowmem.LowmemWarning)
    results = {}
    for name in options.models:
        sets = [*SETS.values(), [GradientAccumulation(micro_batch_size=MICRO_BATCH.get(name, 1))]]
        results[name] = [
            errors(partial(BUILDERS[name], options.quick), each, options.device) for each in sets
        ]
    lines = [[name, *(f"{a:+.1%} / {b:+.1%}" for a, b in row)] for name, row in results.items()]
    text = harness.table(["profile / estimate", *SETS, "Accumulation"], lines) + "\n"
    for depth in (100, 1000):
        with torch.device("meta"):
            job = chain(depth, 512, 64)
        start = time.perf_counter()
        lowmem.estimate(job.model, job.batch, loss_fn=job.loss_fn, device=options.device)
        text += f"\nAn estimate of {depth:,} layers took {time.perf_counter() - start:.1f} s."
    harness.save("report-accuracy", options, results, text)


if __name__ == "__main__":
    main()
