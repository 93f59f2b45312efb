"""Small readers of the autograd graph, which is the one place that shows how any loss was reduced."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from lowmem._torch.autograd import Node, custom_function_of, output_shape, saved_argument

# The kinds of node that multiply activations by weights, normalise them, or look them up.
_LAYERS = {
    *("Mm", "Addmm", "Bmm", "Addbmm", "Baddbmm", "Mv", "Addmv", "GroupedMm", "ForeachMm"),
    *("SparseAddmm", "SparseSampledAddmm", "Linear", "MkldnnLinear", "Trilinear"),
    *("Convolution", "ConvolutionOverrideable", "MpsConvolution", "MpsConvolutionTranspose"),
    *("Embedding", "EmbeddingBag", "CudnnRnn", "MiopenRnn", "MkldnnRnnLayer", "NativeLayerNorm"),
    *("NativeBatchNorm", "NativeBatchNormLegit", "NativeBatchNormLegitNoTraining"),
    *("CudnnBatchNorm", "MiopenBatchNorm", "BatchNormWithUpdate", "BatchNormNoUpdate"),
    *(f"ScaledDotProduct{each}Attention" for each in ("Cudnn", "Efficient", "Flash")),
    *("ScaledDotProductFlashAttentionForCpu", "ScaledDotProductFusedAttentionOverrideable"),
}


class LayerFunction(torch.autograd.Function):
    """The base of lowmem's Functions that stand in the graph for one layer or several."""


def kind(node: Node) -> str:
    """`Mean` for `MeanBackward0`."""
    return node.name().rsplit("::", 1)[-1].split("Backward")[0]


def inputs(node: Node) -> list[Node]:
    """The nodes of the operands that need a gradient."""
    return [parent for parent, _ in node.next_functions if parent is not None]


def is_layer(node: Node) -> bool:
    if (function := custom_function_of(node)) is None:
        return kind(node) in _LAYERS
    return issubclass(function, LayerFunction) or (not is_compiled(node) and _applies_a_parameter(node))


def _applies_a_parameter(node: Node) -> bool:
    """A Function that only transforms or penalises a parameter gives its shape or a scalar."""
    shapes = [output_shape(parent) for parent in inputs(node) if hasattr(parent, "variable")]
    return bool(shapes) and output_shape(node) not in ((), *shapes)


def is_compiled(node: Node) -> bool:
    """Whether it stands for a whole graph of torch.compile."""
    return kind(node) == "CompiledFunction"


def upstream(*roots: Node | None, stop: Callable[[Node], bool] = lambda _: False) -> Iterator[Node]:
    """The roots and all that they depend on, each once, without passing a node where `stop` holds."""
    pending = [root for root in dict.fromkeys(roots) if root is not None]
    seen = set(pending)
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
    return any(kind(each) in ("Select", "Unbind") and saved_argument(each, "dim") == 0 for each in nodes)


def uses(loss: Tensor, operation: str) -> bool:
    """Whether the loss, after the model's last layers, runs this operation."""
    return any(kind(node) == operation for node in upstream(loss.grad_fn, stop=is_layer))
