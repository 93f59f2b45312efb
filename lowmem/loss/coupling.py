"""Recognises losses in which one sample's part depends on the other samples."""

from lowmem._torch.autograd import Node, output_shape, saved_argument
from lowmem.base import graph
from lowmem.loss.denominators import Term

_REDUCTIONS = ("Sum", "Mean", "Var", "Std", "VarMean", "StdMean", "Logsumexp", "Amax", "Amin")


def couples_samples(term: Term, samples: int) -> bool:
    """Whether the term compares samples in pairs (contrastive) or pools them before its end (Dice)."""
    if term.node is None:
        return False
    nodes = graph.upstream(term.node, stop=graph.is_layer)
    return any(
        _pairs_samples(node, samples) or (node is not term.node and _pools_samples(node, samples))
        for node in nodes
    )


def may_pair_samples(term: Term, samples: int) -> bool:
    """Whether it has as many classes as samples, and no trained weights stand for those classes."""
    operands = graph.inputs(term.node) if term.node is not None else []
    if not any(output_shape(operand) in ((samples,) * 2, (2 * samples,) * 2) for operand in operands):
        return False
    layers = filter(graph.is_layer, graph.upstream(term.node, stop=graph.is_layer))
    return any(all(map(graph.from_data, graph.inputs(layer))) for layer in layers)


def _pairs_samples(node: Node, samples: int) -> bool:
    operands = graph.inputs(node)
    if graph.kind(node) == "Pdist":
        return True
    if len(operands) != 2 or output_shape(node)[:2] not in ((samples,) * 2, (2 * samples,) * 2):
        return False
    # The second form is an outer operation written by broadcasting, as in z[:, None] * z[None].
    is_product = graph.kind(node) in ("Mm", "Cdist", "EuclideanDist")
    if not (is_product or (samples > 1 and all(map(_is_spread, operands)))):
        return False
    return all(map(graph.from_data, operands))


def _is_spread(node: Node) -> bool:
    nodes = graph.upstream(node, stop=graph.is_layer)
    return 1 in output_shape(node)[:2] or any(graph.kind(each) == "Expand" for each in nodes)


def _pools_samples(node: Node, samples: int) -> bool:
    if graph.kind(node) not in _REDUCTIONS or samples == 1:
        return False
    operand = graph.inputs(node)[0]
    shape, dims = output_shape(operand), saved_argument(node, "dim")
    over_first = not dims or 0 in dims
    if not (shape and shape[0] % samples == 0 and over_first):
        return False
    return graph.from_data(operand) and not graph.from_one_sample(operand)
