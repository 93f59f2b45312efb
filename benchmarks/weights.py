"""Offloaded weights on a GPU: LoRA on Llama-3-8B's shape in 1 GiB, and how well copies overlap kernels.

python -m benchmarks.weights [--quick] [--parts folder overlap] [--layers 32] [--directory FOLDER]

The part `folder` writes 15 GiB of random weights to the disk, and deletes them afterwards.
"""

import argparse
import json
import resource
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

import lowmem
from benchmarks import harness, rates
from benchmarks.workloads import Workload, chain

GIB = 2**30
MOST_RESIDENT_BYTES = 4 * GIB


def meta_llama(layers: int, width: int, inner_width: int, dtype: torch.dtype) -> nn.Module:
    from transformers import AutoModelForCausalLM, LlamaConfig

    sizes = {"hidden_size": width, "intermediate_size": inner_width, "vocab_size": 128_256}
    heads = {"num_attention_heads": width // 128, "num_key_value_heads": max(1, width // 512)}
    config = LlamaConfig(num_hidden_layers=layers, use_cache=False, dtype=dtype, **sizes, **heads)
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config)


def write_shards(layouts: dict[str, Tensor], folder: Path) -> dict[str, Any]:
    """Each tensor is a shard. Drawing billions of numbers is slow, so the matrices repeat one block."""
    torch.manual_seed(0)
    block, shards = 0.02 * torch.randn(1_000_003), {}  # A prime length keeps the rows unlike.
    for number, (name, layout) in enumerate(layouts.items(), 1):
        source = (block.roll(number) if layout.ndim > 1 else torch.ones(1)).to(layout.dtype)
        values = source.repeat(-(-layout.numel() // len(source)))[: layout.numel()]
        shards[name] = f"model-{number:05}-of-{len(layouts):05}.safetensors"
        save_file({name: values.view(layout.shape)}, folder / shards[name])
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    return {"weight_bytes": sum(each.nbytes for each in layouts.values())}


def from_a_folder(options: argparse.Namespace) -> dict[str, Any]:
    """The resident peak is the whole process's, so this must run first, and another process must write."""
    from peft import LoraConfig, get_peft_model

    sizes, tokens, budget = (options.layers, 4096, 14_336), 512, GIB
    if options.quick:
        sizes, tokens, budget = (2, 256, 512), 8, GIB // 10
    model = meta_llama(*sizes, harness.sixteen_bits(options.device))
    with tempfile.TemporaryDirectory(dir=options.directory) as folder:
        written = harness.in_own_process(write_shards, model.state_dict(), Path(folder))
        torch.manual_seed(0)
        ids = torch.randint(model.config.vocab_size, (1, tokens))
        with lowmem.measure(options.device) as memory:
            lowmem.load_weights(model, folder)
            model = get_peft_model(model, LoraConfig(r=8, target_modules=["q_proj", "v_proj"]))
            optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 1e-4)
            trainer = lowmem.Trainer(model, optimizer=optimizer, budget=budget, device=options.device)
            history = trainer.fit([{"input_ids": ids, "labels": ids}], max_steps=2)
    return {
        **written,
        "layers": sizes[0],
        "budget": budget,
        "peak_bytes": memory.peak_bytes,
        "resident_bytes": 2**10 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
        "losses": list(history.losses),
        "strategies": repr(trainer.added_strategies),
    }


class Case(NamedTuple):
    """A chain of equal blocks. A frozen one trains only its norms."""

    depth: int
    width: int
    samples: int
    is_frozen: bool

    def job(self, device: torch.device) -> Workload:
        job = chain(self.depth, self.width, self.samples, nn.LayerNorm)
        for block in job.model:
            block[0].requires_grad_(not self.is_frozen)
        job.batch = tuple(each.to(device) for each in job.batch)  # So that only the strategies use the link.
        return job


# The names hold for an RTX 4090. A faster card needs more samples to reach the balance.
CASES = {
    "Frozen, bound by transfers": Case(16, 1024, 256, True),
    "Frozen, near the balance": Case(16, 1024, 1536, True),
    "Frozen, bound by compute": Case(16, 1024, 3072, True),
    "Trained": Case(8, 2048, 512, False),
}
QUICK_CASES = {"Frozen": Case(8, 256, 8, True), "Trained": Case(4, 256, 8, False)}


class Traffic(TorchDispatchMode):
    """Counts the bytes that are copied to the GPU and from it."""

    def __init__(self) -> None:
        super().__init__()
        self.bytes: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(each is not Tensor for each in types):
            return NotImplemented  # An offloaded weight then runs the operator, and its copies come here.
        result = func(*args, **(kwargs or {}))
        source = {torch.ops.aten.copy_.default: 1, torch.ops.aten._to_copy.default: 0}.get(func)
        if source is not None and isinstance(args[source], Tensor) and args[source].device != result.device:
            self.bytes[result.device.type] += result.nbytes
        return result


def steady_step(case: Case, device: torch.device, streams: bool) -> tuple[float, int]:
    """Its seconds, and the bytes of its busier direction. Counting is slow, so it takes a step of its own."""
    # With few samples, a checkpoint would have next to nothing to free.
    strategies = [lowmem.CheckpointBlocks()] if case.samples >= case.width else []
    strategies += [] if case.is_frozen else [lowmem.StepInBackward(), lowmem.OffloadOptimizer()]
    strategies += [lowmem.OffloadWeights()] if streams else []
    job, traffic = case.job(device), Traffic()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with lowmem.apply(job.model, strategies, device=device, **job.options) as runner:
        for _ in range(1 + streams):  # The second step shows which weight follows a step's last.
            runner.step(job.batch)
        # Waiting for the device here would give the first weights of the step time to arrive for free.
        start.record()
        runner.step(job.batch)
        end.record()
        end.synchronize()
        if streams:
            with traffic:
                runner.step(job.batch)
    return start.elapsed_time(end) / 1e3, max(traffic.bytes["cuda"], traffic.bytes["cpu"])


def overlap(options: argparse.Namespace) -> dict[str, Any]:
    pinned = torch.empty(2**26, dtype=torch.uint8, pin_memory=True)
    copy = partial(torch.empty_like(pinned, device=options.device).copy_, pinned, non_blocking=True)
    link, results = pinned.nbytes / rates.seconds_for(copy, 4), {}
    for name, case in (QUICK_CASES if options.quick else CASES).items():
        compute, _ = steady_step(case, options.device, streams=False)
        step, moved = steady_step(case, options.device, streams=True)
        seconds = {"compute": compute, "transfers": moved / link, "step": step}
        results[name] = {**seconds, "moved_bytes": moved, "ratio": step / max(compute, moved / link)}
    return results


def describe_folder(result: dict[str, Any]) -> str:
    sizes = (result[each] for each in ("weight_bytes", "budget", "peak_bytes", "resident_bytes"))
    row = [str(result["layers"]), *(f"{size / harness.MIB:,.0f} MiB" for size in sizes)]
    table = harness.table(["Layers", "Weights", "Budget", "Peak on the device", "Resident peak"], [row])
    return f"{table}\n\nLosses: {result['losses']}\n\nThe budget added {result['strategies']}"


def describe_overlap(results: dict[str, Any]) -> str:
    times = ("compute", "transfers", "step")
    rows = [
        [name, *(f"{1e3 * row[each]:.1f} ms" for each in times), f"{row['ratio']:.2f}x"]
        for name, row in results.items()
    ]
    return harness.table(["", *map(str.capitalize, times), "Step against the longer"], rows)


PARTS = {"folder": (from_a_folder, describe_folder), "overlap": (overlap, describe_overlap)}


def main() -> int:
    parser = harness.parser_for(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--layers", type=int, default=32, help="each takes 416 MiB of the disk")
    parser.add_argument("--directory", help="write the weights inside this folder")
    options = parser.parse_args()
    if options.device.type != "cuda":
        parser.error("this measures a CUDA card and its link to the host, and the device is not one")
    results, texts = {}, []
    for name, (measure, describe) in PARTS.items():
        if name in options.parts:
            with torch.cuda.device(options.device):
                results[name] = measure(options)
            texts.append(describe(results[name]))
    harness.save("weights", options, results, "\n\n".join(texts))
    if not (folder := results.get("folder")):
        return 0
    return folder["peak_bytes"] > folder["budget"] or folder["resident_bytes"] > MOST_RESIDENT_BYTES


if __name__ == "__main__":
    raise SystemExit(main())
