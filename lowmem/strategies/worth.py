"""Judges from a first forward whether a strategy that shrinks activations can be worth its while."""

from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lowmem.core import graph
from lowmem.core.batches import tensors_in
from lowmem.core.errors import warn
from lowmem.core.sizes import format_size
from lowmem.core.strategy import Context, Strategy, Wrapper
from lowmem.core.tensors import is_weight, size_in_bytes, storage_of

_WORTHWHILE_SHARE = 0.05
_NOTICEABLE_BYTES = 8 * 2**20


def weights_and_state(context: Context) -> int:
    settings = context.optimizer.defaults if context.optimizer is not None else {}
    moments = 2 if "betas" in settings else int(bool(settings.get("momentum")))
    weights = context.model.parameters()
    return sum(size_in_bytes(weight) * (2 + moments if weight.requires_grad else 1) for weight in weights)


def weights_dominate(freed: int, context: Context) -> str | None:
    fixed = weights_and_state(context)
    if freed >= _WORTHWHILE_SHARE * (fixed + freed):
        return None
    return (
        f"it frees {format_size(max(freed, 0))} of activations, while weights, gradients and optimizer state "
        f"take {format_size(fixed)}. Where weights dominate, use Half(torch.bfloat16) or an optimizer with "
        "less state."
    )


def warn_of_no_saving(strategy: Strategy, reason: str) -> None:
    warn(f"{strategy!r} saves next to nothing: {reason}")


def judged_once(strategy: Strategy, context: Context, freed: Callable[[int, int], int | None]) -> Wrapper:
    """A forward wrapper. `freed` is given the bytes kept for backward: activations, and cast weights."""
    judged = False

    def forward(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        nonlocal judged
        output = call(*args, **kwargs)
        if not judged and torch.is_grad_enabled() and not torch.compiler.is_compiling():
            judged = True
            kept = (
                _kept_for_backward(output, context)
                if weights_and_state(context) >= _NOTICEABLE_BYTES
                else None
            )
            saving = freed(*kept) if kept else None
            if saving is not None and (reason := weights_dominate(saving, context)):
                warn_of_no_saving(strategy, reason)
        return output

    return forward


def _kept_for_backward(output: Any, context: Context) -> tuple[int, int] | None:
    """None where hooks, such as a checkpoint's, hide what is kept."""
    tensors = list(tensors_in(output))
    roots = [tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None]
    for node in {node for root in roots for node in graph.upstream(root)}:
        for name in _saved_names(type(node)):  # type: ignore[arg-type]
            saved = getattr(node, name)
            for each in saved if isinstance(saved, tuple) else [saved]:
                if each is not None and each.unpack_hook is not None:
                    return None
                if each is not None and isinstance(each.data, Tensor):
                    tensors.append(each.data)
    weights = list(context.model.parameters())
    own = {storage_of(weight) for weight in weights}
    uncast = Counter(tuple(sorted(weight.shape)) for weight in weights)
    sizes = [0, 0]
    for storage, tensor in {storage_of(tensor): tensor for tensor in tensors}.items():
        if storage is not None and storage not in own and not is_weight(tensor):
            shape = tuple(sorted(tensor.shape))
            is_cast_weight = tensor.element_size() == 2 and uncast[shape] > 0
            uncast[shape] -= is_cast_weight
            sizes[is_cast_weight] += storage.nbytes()
    return (sizes[0], sizes[1]) if roots else None


@cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]
