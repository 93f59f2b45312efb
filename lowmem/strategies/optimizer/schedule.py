"""Reads from a loss's graph when each weight may be updated."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from torch import Tensor

from lowmem._torch.autograd import Node, saved_argument, sequence_number
from lowmem._torch.hooks import has_gradient_hooks
from lowmem._torch.saved_tensors import saved_by
from lowmem.base import graph
from lowmem.base.tensors import storage_of
from lowmem.chunked_update.row_linear import is_row_linear
from lowmem.errors import ConflictError
from lowmem.saved_tensors.slots import SavedSlot
from lowmem.strategies.savings_check import LARGEST_GRAPH_SHARE


@dataclass
class Schedule:
    """Attributes:
    order: The weights that get a gradient, as backward will complete them.
    late: Those that must wait for its end: it reads them apart from their gradient, or that is sparse.
    linear: For a weight whose only use is one linear layer, that layer's node.
    at_once: Whether one compiled graph makes most of the gradients.
    """

    order: list[Tensor] = field(default_factory=list)
    late: set[Tensor] = field(default_factory=set)
    linear: dict[Tensor, Node] = field(default_factory=dict)
    at_once: bool = False


def read_schedule(loss: Tensor | None, weights: Sequence[Tensor]) -> Schedule:
    if loss is None or loss.grad_fn is None:
        return Schedule()
    sharing = defaultdict(list)
    for weight in weights:
        sharing[storage_of(weight)].append(weight)
    # Two parameters over one block of memory change each other.
    late = {weight for each in sharing.values() if len(each) > 1 and _overlap(each) for weight in each}
    users: defaultdict[Tensor, list[Node]] = defaultdict(list)
    for node in graph.upstream(loss.grad_fn):
        if graph.kind(node) == "CheckpointFunction":
            raise ConflictError(
                "StepInBackward() cannot tell when a gradient is complete under a reentrant checkpoint, "
                "which hides its part of the graph. Pass use_reentrant=False, or use CheckpointBlocks()."
            )
        for parent in graph.inputs(node):
            if hasattr(parent, "variable"):
                users[parent.variable].append(node)
                if saved_argument(node, "sparse"):
                    late.add(parent.variable)
        for saved in saved_by(node):
            if (constant := _constant_in(saved)) is not None:
                late.update(sharing.get(storage_of(constant), ()))
    used = [weight for weight in weights if weight in users]
    order = sorted(used, key=lambda weight: -min(sequence_number(node) for node in users[weight]))
    linear = {
        weight: users[weight][0]
        for weight in used
        if len(users[weight]) == 1
        and _is_weight_of(users[weight][0], weight)
        and not has_gradient_hooks(weight)
    }
    return Schedule(order, late, linear, _mostly_from_one_graph({weight: users[weight] for weight in used}))


def _mostly_from_one_graph(users: dict[Tensor, list[Node]]) -> bool:
    values: Counter[Node] = Counter()
    for weight, nodes in users.items():
        values.update(dict.fromkeys(filter(graph.is_compiled, nodes), weight.numel()))
    return max(values.values(), default=0) > LARGEST_GRAPH_SHARE * sum(weight.numel() for weight in users)


def _constant_in(saved: Any) -> Tensor | None:
    """A saved tensor that has no gradient, so that nothing makes a weight beneath it wait for its reader."""
    held = saved.data
    if isinstance(held, SavedSlot):
        return held.tensor if held.is_constant else None
    return held if isinstance(held, Tensor) and not held.requires_grad and saved.unpack_hook is None else None


def _is_weight_of(node: Node, weight: Tensor) -> bool:
    return is_row_linear(node) and getattr(node.next_functions[1][0], "variable", None) is weight


def _overlap(weights: list[Tensor]) -> bool:
    spans = sorted((int(each.storage_offset()), each.numel()) for each in weights)
    return any(start + size > following for (start, size), (following, _) in pairwise(spans))
