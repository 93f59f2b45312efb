"""Counts what a packer freed in the first forward, to warn where that is next to nothing."""

import math
from collections.abc import Callable
from typing import Any

import torch

from lowmem._torch.autograd import Node, in_backward
from lowmem._torch.saved_tensors import is_spent, saved_by
from lowmem.base import graph
from lowmem.base.findings import NoSaving, warn
from lowmem.base.nested import tensors_in
from lowmem.base.sizes import format_size
from lowmem.core.strategy import Context, Strategy
from lowmem.saved_tensors.slots import SavedSlot
from lowmem.strategies.savings_check import LARGEST_GRAPH_SHARE, weights_dominate

_WORTHWHILE_SHARE = 0.05


class PackedBytes:
    """Args:
    advice: Why activations that the packer saw stayed as large as they were, and what to do.
    """

    def __init__(self, strategy: Strategy, context: Context, advice: str) -> None:
        self._strategy, self._context, self._advice = strategy, context, advice
        self._judged = False
        self.seen = self.kept = 0

    def around_forward(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        output = call(*args, **kwargs)
        # An eval-mode call may have run under NoGrad, which is no fault of this strategy.
        trains = self.seen or self._context.in_step or self._context.model.training
        if not self._judged and trains and torch.is_grad_enabled() and not in_backward():
            self._judged = True
            if complaint := _in_one_compiled_graph(output) or self._complaint():
                warn(NoSaving(self._strategy, complaint))
        return output

    def _complaint(self) -> str | None:
        if not self.seen:
            return (
                "no activation reached it in this forward. They are tiny, or the model holds on to them, or "
                "other saved-tensor hooks, such as save_on_cpu or a checkpoint around the model, took them "
                "first. Remove those, or this strategy."
            )
        freed = self.seen - self.kept
        if freed < _WORTHWHILE_SHARE * self.seen:
            return f"it frees {format_size(freed)} of {format_size(self.seen)}. {self._advice}"
        return weights_dominate(freed, self._context)


def _in_one_compiled_graph(output: Any) -> str | None:
    roots = [tensor.grad_fn for tensor in tensors_in(output) if tensor.grad_fn is not None]
    nodes = {node for root in roots for node in graph.upstream(root) if not is_spent(node)}
    compiled = [node for node in nodes if graph.is_compiled(node)]
    if not compiled or max(map(_values_kept, compiled)) <= LARGEST_GRAPH_SHARE * sum(
        map(_values_kept, nodes)
    ):
        return None
    return (
        "most activations belong to one compiled graph, which holds them all until its forward ends, and "
        "takes them all back when its backward begins. Compile each block in place of the model."
    )


def _values_kept(node: Node) -> int:
    slots = (getattr(saved, "data", None) for saved in saved_by(node))
    return sum(
        math.prod(slot.shape) for slot in slots if isinstance(slot, SavedSlot) and slot.use is not None
    )
