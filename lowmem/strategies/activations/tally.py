"""Counts what a packer freed in the first forward, to warn where that is next to nothing."""

import math
from typing import Any

from lowmem._torch.autograd import Node, in_backward
from lowmem._torch.saved_tensors import is_spent, saved_by
from lowmem.base import graph
from lowmem.base.nested import tensors_in
from lowmem.base.sizes import format_size
from lowmem.core.strategy import Context, Strategy
from lowmem.saved_tensors.slots import SavedSlot
from lowmem.strategies.savings_check import (
    LARGEST_GRAPH_SHARE,
    WORTHWHILE_SHARE,
    SavingsCheck,
)


class PackedBytes:
    """Args:
    advice: Why activations that the packer saw stayed as large as they were, and what to do.
    """

    def __init__(self, strategy: Strategy, context: Context, advice: str) -> None:
        self._check, self._advice = SavingsCheck(strategy, context), advice
        self.seen = self.kept = 0
        self.around_forward = self._check.after_first_forward(
            lambda output: _in_one_compiled_graph(output) or self._complaint(),
            is_due=lambda: (self.seen or self._check.in_training) and not in_backward(),
        )

    def _complaint(self) -> str | None:
        if not self.seen:
            return (
                "no activation reached it in this forward. They are tiny, or the model holds on to them, or "
                "other saved-tensor hooks, such as save_on_cpu or a checkpoint around the model, took them "
                "first. Remove those, or this strategy."
            )
        freed = self.seen - self.kept
        if freed < WORTHWHILE_SHARE * self.seen:
            return f"it frees {format_size(freed)} of {format_size(self.seen)}. {self._advice}"
        return self._check.weights_dominate(freed)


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
