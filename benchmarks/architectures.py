"""Trains each transformers language and vision-language architecture with lowmem and with a plain loop.

Each model is shrunk and freshly built, and the loss uses its hidden states.

python -m benchmarks.architectures [--quick] [--only causal/llama vision/ ...] [--budget min] [--out FOLDER]
"""

import warnings
from collections import Counter
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import lowmem
from benchmarks import harness, tiny_transformers
from benchmarks.differential import EQUAL, REFUSED, WARNED

QUICK = ["causal/llama", "vision/llava"]


def ways(budget: str) -> dict[str, dict[str, Any]]:
    """Return Trainer's arguments for each way to train. The way that has none calls `profile` first."""
    return {
        "After `profile`": {},
        "`CheckpointSequential()`": {"strategies": [lowmem.CheckpointSequential()]},
        f'`budget="{budget}"`': {"budget": budget},
    }


def hidden_states(output: Any) -> list[Tensor]:
    return [state for name, states in output.items() if name.endswith("hidden_states") for state in states]


def forward(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    output = model(**batch, output_hidden_states=True)
    return output.loss + sum(state.square().mean() for state in hidden_states(output))


def trained(name: str, batch: dict[str, Tensor], way: dict[str, Any] | None) -> dict[str, Tensor]:
    """Return what one step changed, and what a later call gives. With no `way`, it uses a plain loop."""
    model = tiny_transformers.build(name)
    before = {key: weight.detach().clone() for key, weight in model.named_parameters()}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    if way is None:
        forward(model, batch).backward()
        optimizer.step()
    else:
        options = {"forward_fn": forward, "optimizer": optimizer, "device": "cpu"}
        if not way:
            lowmem.profile(model, batch, **options)
        lowmem.Trainer(model, progress=False, **options, **way).fit([batch])
    later = model(**batch, output_hidden_states=True)
    return {
        "update": torch.cat([(each - before[key]).flatten() for key, each in model.named_parameters()]),
        "later loss": later.loss,
        "later hidden states": torch.tensor(float(len(hidden_states(later)))),
    }


def outcome(name: str, batch: dict[str, Tensor], way: dict[str, Any], expected: dict[str, Tensor]) -> str:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", ".*(saves next to nothing|saves nothing)")
        try:
            found = trained(name, batch, way)
        except Exception as error:
            print(f"{name}, {way}: {error!r:.300}", flush=True)
            return REFUSED if isinstance(error, lowmem.LowmemError) else "another error"
    if all((found[key] - value).norm() <= 1e-3 * value.norm() for key, value in expected.items()):
        return EQUAL
    print(f"{name}, {way}: it differs.", flush=True)
    has_warned = any(each.category is lowmem.LowmemWarning for each in caught)
    return WARNED if has_warned and "budget" not in way else "silently different"


def first_working_batch(name: str) -> dict[str, Tensor]:
    model, failure = tiny_transformers.build(name), None
    for batch in tiny_transformers.batches_to_try(model):
        try:
            forward(model, batch)
        except Exception as error:
            failure = error
        else:
            return batch
    raise ValueError(f"No batch works: {failure!r}")


def check(name: str, budget: str) -> dict[str, Any]:
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"):
            batch = first_working_batch(name)
            expected = trained(name, batch, None)
        if not all(each.isfinite().all() for each in expected.values()):
            raise ValueError("The plain step is not finite.")
    except Exception as error:
        return {"skipped": f"{error!r:.200}"}
    outcomes = {label: outcome(name, batch, way, expected) for label, way in ways(budget).items()}
    return {"has_images": "pixel_values" in batch, "outcomes": outcomes}


def main() -> int:
    parser = harness.parser_for(__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="the architectures whose names start so")
    parser.add_argument("--budget", default="8GiB", help='"min" tries many more plans, and is far slower')
    options = parser.parse_args()
    options.device, results = torch.device("cpu"), {}
    chosen = [name for name in tiny_transformers.names() if name.startswith(tuple(options.only))]
    for name in QUICK if options.quick else chosen:
        results[name] = harness.in_own_process(
            check, name, options.budget, preload=["transformers.modeling_utils"]
        )
        if "error" in results[name]:  # Its process died, which lowmem may have caused.
            results[name] |= {"has_images": False, "outcomes": dict.fromkeys(ways(options.budget), "killed")}
        print(name, results[name], flush=True)
    ran = [each for each in results.values() if "outcomes" in each]
    counts = {label: Counter(each["outcomes"][label] for each in ran) for label in ways(options.budget)}
    kinds = sorted({kind for each in counts.values() for kind in each})
    rows = [[label, *(str(each[kind]) for kind in kinds)] for label, each in counts.items()]
    summary = (
        f"{len(ran)} of {len(results)} architectures could be shrunk and run in a plain loop, "
        f"{sum(each['has_images'] for each in ran)} of them with images."
    )
    harness.save("architectures", options, results, f"{summary}\n\n{harness.table(['', *kinds], rows)}")
    return not {EQUAL, WARNED, REFUSED}.issuperset(kinds)


if __name__ == "__main__":
    raise SystemExit(main())
