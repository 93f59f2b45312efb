"""Has Adam step a row chunk with torch's fused kernel, since a GPU would otherwise wait for launches."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, optim

from lowmem._torch.modes import has_values
from lowmem.base.devices import kind_of
from lowmem.chunked_update.known_optimizers import known_class


def can_fuse(optimizer: optim.Optimizer, device: torch.device) -> bool:
    """Whether torch would choose this optimizer's kernels by itself, and has a fused one."""
    return (
        kind_of(device) == "cuda"
        and known_class(optimizer) in (optim.Adam, optim.AdamW)
        and all(map(_leaves_the_choice, optimizer.param_groups))
    )


def _leaves_the_choice(group: dict[str, Any]) -> bool:
    return (
        group["fused"] is group["foreach"] is None
        and not (group["capturable"] or group["differentiable"])
        and not any(isinstance(each, Tensor) for each in (group["lr"], *group["betas"]))
    )


@contextmanager
def fused(optimizer: optim.Optimizer, state: Mapping[Tensor, dict[str, Any]]) -> Iterator[None]:
    """Around one step. The kernel reads its counters on the device, and the state keeps them on the host."""
    groups = [
        group
        for group in optimizer.param_groups
        if group["params"] and all(_suits(param, state[param]) for param in group["params"])
    ]
    counters = {param: state[param].get("step") for group in groups for param in group["params"]}
    alike: defaultdict[tuple[float, torch.device], list[Tensor]] = defaultdict(list)
    for param, counter in counters.items():
        if counter is not None:
            alike[float(counter) if has_values(counter) else 0.0, param.device].append(param)
    try:
        for (count, device), params in alike.items():
            copies = torch.full([len(params)], count, dtype=torch.float32, device=device)
            for param, copy in zip(params, copies.unbind(), strict=True):
                state[param]["step"] = copy
        for group in groups:
            group["fused"] = True
        yield
    finally:
        for group in groups:
            group["fused"] = None
        for param, counter in counters.items():
            if state[param]:
                state[param]["step"] = torch.tensor(0.0, device="cpu") if counter is None else counter
    for param in counters:
        state[param]["step"] += 1


def _suits(param: Tensor, state: dict[str, Any]) -> bool:
    """In 16 bits, the fused kernel rounds less often, and so would train otherwise than a plain loop."""
    moments = [value for name, value in state.items() if name != "step" and isinstance(value, Tensor)]
    return getattr(state.get("step"), "is_cpu", not state) and all(
        each is not None
        and (each.dtype, each.layout, each.device) == (torch.float32, torch.strided, param.device)
        and each.is_contiguous()
        and each.stride() == param.stride()
        for each in (param, param.grad, *moments)
    )
