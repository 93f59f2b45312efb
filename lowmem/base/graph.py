"""Small readers of the autograd graph, which is the one place that shows how any loss was reduced."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

Node = Any  # torch.autograd.graph.Node, whose `_saved_*` attributes differ from one kind to the next.

_LAYERS = ("convolution", "embedding", "linear", "rnn", "attention", "batchnorm", "layernorm")


def kind(node: Node) -> str:
    """`Mean` for `MeanBackward0`."""
    return node.name().rsplit("::", 1)[-1].split("Backward")[0]


def inputs(node: Node) -> list[Node]:
    """The nodes of the operands that need a gradient."""
    return [parent for parent, _ in node.next_functions if parent is not None]


def shape(node: Node) -> tuple[int, ...]:
    """The shape of the tensor that the node's operation produced."""
    return tuple(node._input_metadata[0].shape)


def is_layer(node: Node) -> bool:
    name = kind(node).lower()
    return name.endswith(("mm", "mv")) or any(word in name for word in _LAYERS)


def is_compiled(node: Node) -> bool:
    """Whether it stands for a whole graph of torch.compile."""
    return kind(node) == "CompiledFunction"


def upstream(node: Node, stop: Callable[[Node], bool] = lambda _: False) -> Iterator[Node]:
    """`node` and all that it depends on, without passing a node where `stop` holds."""
    pending, seen = [node], {node}
    while pending:
        current = pending.pop()
        yield current
        if not stop(current):
            fresh = [parent for parent in dict.fromkeys(inputs(current)) if parent not in seen]
            seen.update(fresh)
            pending += fresh


def from_data(node: Node) -> bool:
    """Whether this came through a layer, as activations do, and not straight from the weights."""
    return any(map(is_layer, upstream(node)))


def from_one_sample(node: Node) -> bool:
    """Whether this was picked out of a layer's output by its first dimension, as a loop over samples does."""
    nodes = upstream(node, stop=is_layer)
    return any(kind(each) in ("Select", "Unbind") and each._saved_dim == 0 for each in nodes)


def uses(loss: Tensor, operation: str) -> bool:
    """Whether the loss, after the model's last layers, runs this operation."""
    nodes = upstream(loss.grad_fn, stop=is_layer) if loss.grad_fn else ()
    return any(kind(node) == operation for node in nodes)
