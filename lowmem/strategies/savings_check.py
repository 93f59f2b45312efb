"""Judges from a first forward whether a strategy that shrinks activations can be worth its while."""

from collections import Counter
from collections.abc import Callable, Sized
from typing import Any

import torch
from torch import Tensor

from lowmem._torch.saved_tensors import is_spent, saved_by
from lowmem._torch.tensors import is_weight
from lowmem.base import graph
from lowmem.base.devices import device_of
from lowmem.base.findings import NoSaving, warn
from lowmem.base.nested import tensors_in
from lowmem.base.sizes import format_size
from lowmem.base.tensors import size_in_bytes, storage_of
from lowmem.core.strategy import Context, Strategy
from lowmem.model.patching import Wrapper

_WORTHWHILE_SHARE = 0.05
_NOTICEABLE_BYTES = 8 * 2**20
LARGEST_GRAPH_SHARE = 0.75  # Nothing is freed inside a compiled graph, so one that holds more sets the peak.
_NO_STATE = "this optimizer keeps no state of the weights' size. Remove the strategy."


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
        f"take {format_size(fixed)}. Where weights dominate, use StepInBackward(), OffloadOptimizer() "
        "or Half(torch.bfloat16)."
    )


def judged_once(
    strategy: Strategy,
    context: Context,
    freed: Callable[[int, int], int | None],
    unless_in: torch.dtype | None = None,
) -> Wrapper:
    """A forward wrapper for a strategy that narrows activations, unless the model is in that dtype already.

    `freed` is given the bytes kept for backward: activations, and cast weights.
    """
    judged = False

    def forward(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        nonlocal judged
        output = call(*args, **kwargs)
        if not judged and torch.is_grad_enabled() and not torch.compiler.is_compiling():
            judged = True
            if {weight.dtype for weight in context.model.parameters()} == {unless_in}:
                warn(NoSaving(strategy, f"the model is in {unless_in} already. Remove the strategy."))
                return output
            if unless_in is not None and torch.is_autocast_enabled(device_of(context.model).type):
                warn(NoSaving(strategy, "the loop runs under autocast already. Remove one of the two."))
                return output
            kept = (
                _kept_for_backward(output, context)
                if weights_and_state(context) >= _NOTICEABLE_BYTES
                else None
            )
            saving = freed(*kept) if kept else None
            if saving is not None and (reason := weights_dominate(saving, context)):
                warn(NoSaving(strategy, reason))
        return output

    return forward


def judged_by_activations(strategy: Strategy, context: Context, what: str, copies: int = 1) -> Wrapper:
    """A forward wrapper for a strategy that lowers no peak that activations set.

    It frees at most `what`, which is `copies` times as large as the trained weights.
    """
    judged = False

    def forward(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        nonlocal judged
        output = call(*args, **kwargs)
        if not judged and context.in_step and torch.is_grad_enabled() and not torch.compiler.is_compiling():
            judged = True
            activations = sum(_kept_for_backward(output, context) or ())
            freed = copies * sum(
                size_in_bytes(each) for each in context.model.parameters() if each.requires_grad
            )
            if activations >= _NOTICEABLE_BYTES and freed < _WORTHWHILE_SHARE * activations:
                warn(
                    NoSaving(
                        strategy,
                        f"it frees {format_size(freed)} of {what}, while activations take "
                        f"{format_size(activations)}. Where activations dominate, use "
                        "CheckpointSequential().",
                    )
                )
        return output

    return forward


def judged_by_state(strategy: Strategy, context: Context, moments: Sized | None) -> Wrapper | None:
    """For a strategy that frees optimizer state. `moments` is None where that state is unknown."""
    if moments is None:
        return None
    if not len(moments):
        return warning_in_first_step(strategy, context, _NO_STATE)
    return judged_by_activations(strategy, context, "optimizer state", len(moments))


def warning_in_first_step(strategy: Strategy, context: Context, reason: str) -> Wrapper:
    """A forward wrapper for a strategy that is known from the start to save nothing."""
    warned = False

    def forward(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        nonlocal warned
        if not warned and (context.in_step or (context.model.training and torch.is_grad_enabled())):
            warned = True
            warn(NoSaving(strategy, reason))
        return call(*args, **kwargs)

    return forward


def _kept_for_backward(output: Any, context: Context) -> tuple[int, int] | None:
    """None where hooks, such as a checkpoint's, hide what is kept, or a backward has freed it."""
    tensors = list(tensors_in(output))
    roots = [tensor.grad_fn for tensor in tensors if tensor.grad_fn is not None]
    for node in {node for root in roots for node in graph.upstream(root)}:
        if is_spent(node):
            return None
        for saved in saved_by(node):
            if saved.unpack_hook is not None:
                return None
            if isinstance(saved.data, Tensor):
                tensors.append(saved.data)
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
