"""Reads what a loss was divided by, so that micro-batches of a batch add up to the whole batch's loss.

A loss is read as a sum of terms with constant factors. Each term is a sum over some items (samples,
tokens, pixels) and has a denominator: their count, their class weights' total, or none at all.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from lowmem._torch.autograd import Node, output_shape, saved_argument
from lowmem._torch.modes import without_dispatch_modes
from lowmem.base import graph
from lowmem.base.nested import tensors_in

_LINEAR = {
    *("Add", "Sub", "Rsub", "Neg", "ToCopy", "Clone", "Alias", "Copy", "Stack", "Cat"),
    *("View", "UnsafeView", "ReshapeAlias", "Squeeze", "Unsqueeze", "NanToNum"),
}
_MEAN_REDUCTION = 1
_MARGIN_LOSSES = ("MultiMarginLoss", "MultilabelMarginLoss", "SoftMarginLoss")


@dataclass(frozen=True)
class Term:
    """One term of a loss.

    Attributes:
        node: The operation that reduces it to a scalar.
        denominator: What it was divided by.
        counted: Whether the denominator is known to grow with the batch. If not, it is a constant
            unless it is seen to change from one micro-batch to the next.
        items: How many numbers a plain sum added up.
        understood: False for an operation that is not a mean or a sum, such as a square root.
        standard: Whether it is one of torch's losses with nothing done to it, which leaves no doubt.
        beside_penalty: Whether the loss also has a term that depends on the weights alone.
        unread: Factors of the denominator that are still on a GPU. `denominator` leaves them out.
        divisions: The nodes that divide by those, and would make NaN of a gradient where one is 0.
        most: What those factors come to if no item is masked.
        divisor: The last thing that the user's own code divided it by.
    """

    node: Node
    denominator: float = 1.0
    counted: bool = False
    items: int = 0
    understood: bool = True
    standard: bool = False
    beside_penalty: bool = False
    unread: tuple[Tensor, ...] = ()
    divisions: tuple[Node, ...] = ()
    most: int = 1
    divisor: Tensor | float | None = None

    @property
    def is_guess(self) -> bool:
        """Whether a Python number that it was divided by could be either a constant or a count."""
        return 2 < self.denominator <= self.items

    def read(self) -> "Term":
        """This term with its whole denominator. That waits for the device if some of it is there."""
        return self.given(self.denominator * math.prod(abs(float(each)) for each in self.unread))

    def given(self, denominator: float) -> "Term":
        return replace(self, denominator=denominator, unread=(), divisions=(), most=1)

    def denominator_on(self, device: torch.device) -> Tensor:
        whole = torch.full((), self.denominator, dtype=torch.float64, device=device)
        for factor in self.unread:
            whole *= factor.detach().reshape(()).abs()
        return whole


def read_terms(loss: Tensor, micro_batch: Any, samples: int) -> list[Term]:
    return [term.read() for term in find_terms(loss, micro_batch, samples)]


def find_terms(loss: Tensor, micro_batch: Any, samples: int) -> list[Term]:
    """The terms that depend on the data. A penalty on the weights has no denominator to find."""
    reader = _TermReader(micro_batch, samples)
    terms = reader.terms(loss.grad_fn) if loss.grad_fn else []
    of_data = [term for term in terms if graph.from_data(term.node)] or terms if len(terms) > 1 else terms
    if len(of_data) < len(terms) or reader.saw_penalty:
        of_data = [replace(term, beside_penalty=True) for term in of_data]
    return of_data or [reader.unknown(None)]


def lead_term(terms: list[Term]) -> Term:
    """The one with the most items, such as tokens over sentences. A factor of 1/50 counts no 50 items."""
    return max(terms, key=lambda term: (term.counted and term.denominator > 0, term.denominator))


def form_of(loss: Tensor) -> frozenset[tuple[str, Any]]:
    """The kinds of operation after the model's last layers, which depend on no size and read no value."""
    return frozenset(
        (graph.kind(node), _variant(node)) for node in graph.upstream(loss.grad_fn, stop=graph.is_layer)
    )


def _variant(node: Node) -> Any:
    """It tells a mean from a sum, and dividing by a tensor's count from dividing by a number."""
    if graph.kind(node) != "Div" or output_shape(node):
        return saved_argument(node, "reduction")
    divisor = saved_argument(node, "other")
    with without_dispatch_modes():
        return not isinstance(divisor, Tensor) or (type(divisor) is Tensor and _is_python_number(divisor))


class _TermReader:
    """Walks back from a loss through its graph, and finds each term's denominator."""

    def __init__(self, micro_batch: Any, samples: int) -> None:
        self.samples = samples
        self.saw_penalty = False
        self.shared_scalars = [tensor for tensor in tensors_in(micro_batch) if tensor.ndim == 0]

    def unknown(self, node: Node) -> Term:
        return Term(node, self.samples, counted=True, understood=False)

    def terms(self, node: Node) -> list[Term]:
        # Not recursive: a loss summed in a loop over time steps is thousands of additions deep.
        reductions = [each for each in graph.upstream(node, stop=_reduces) if _reduces(each)]
        return [term for each in reductions for term in self._reduction(each)]

    def _reduction(self, node: Node) -> list[Term]:
        kind, operands = graph.kind(node), graph.inputs(node)
        if kind == "AccumulateGrad" or (len(operands) == 1 and graph.kind(operands[0]) == "AccumulateGrad"):
            self.saw_penalty |= saved_argument(node, "reduction") is None
            return [self._builtin_loss(node)] if saved_argument(node, "reduction") is not None else []
        if kind in ("Mul", "Div"):
            return self._scaled(node, kind)
        if kind == "Mean":
            return [Term(node, math.prod(output_shape(operands[0])), counted=True)]
        if kind in ("Sum", "Nansum"):
            return [self._sum(node, operands[0])]
        if saved_argument(node, "reduction") is not None:
            return [self._builtin_loss(node)]
        return [self.unknown(node)]

    def _builtin_loss(self, node: Node) -> Term:
        if (items := saved_argument(node, "items")) is not None:  # It is a plain sum, made in chunks.
            return Term(node, items=items)
        if saved_argument(node, "reduction") != _MEAN_REDUCTION:
            return Term(node, standard=True)
        shape = output_shape(graph.inputs(node)[0])
        if (total_weight := saved_argument(node, "total_weight")) is not None:
            # The operand has a row of classes, or of features, for each label.
            labels = math.prod(shape) // max(1, shape[min(1, len(shape) - 1)]) if shape else 1
            if total_weight.is_cuda and saved_argument(node, "weight") is not None:
                # Backward runs before the host knows that every class weight was 0, and would give 0/0.
                divisor, total_weight = total_weight.data, total_weight.clone()
                divisor.masked_fill_(divisor == 0, 1)
            return _counted_by(Term(node, standard=True), total_weight, labels)
        per_sample = graph.kind(node) in _MARGIN_LOSSES and len(shape) > 1
        return Term(node, shape[0] if per_sample else math.prod(shape), counted=True, standard=True)

    def _sum(self, node: Node, operand: Node) -> Term:
        for earlier in graph.upstream(operand, stop=lambda each: len(graph.inputs(each)) != 1):
            if graph.is_layer(earlier):
                break
            if graph.kind(earlier) == "Mean" and 0 in (saved_argument(earlier, "dim") or ()):
                return Term(
                    earlier, saved_argument(earlier, "self_sym_sizes")[0], counted=True
                )  # x.mean(0).sum()
        return Term(node, items=math.prod(output_shape(operand)))

    def _scaled(self, node: Node, kind: str) -> list[Term]:
        edges = [parent for parent, _ in node.next_functions]
        from_data = [edge for edge in edges if edge is not None]
        if len(from_data) > 1:  # A learned weight on a term is a constant factor too.
            from_data = [edge for edge in from_data if graph.from_data(edge)]
            if not from_data:
                return []
        if len(from_data) > 1 or (kind == "Div" and from_data[0] is not edges[0]):
            return [self.unknown(node)]
        terms = self.terms(from_data[0])
        if len(graph.inputs(node)) > 1:
            # Read now, since a fully masked micro-batch's backward would give the learned weight a NaN.
            return [replace(term.read(), standard=False) for term in terms]
        factor = saved_argument(node, "other" if from_data[0] is edges[0] else "self")
        if not isinstance(factor, Tensor):  # Only torch's own losses scale by a bare number.
            counted = {"denominator": factor, "counted": True} if kind == "Div" else {}
            return [replace(term, standard=True, items=0, **counted) for term in terms]
        if any(factor.untyped_storage() is scalar.untyped_storage() for scalar in self.shared_scalars):
            return terms  # It came with the batch, and is the same for each micro-batch.
        return [self._divided(replace(term, standard=False), factor, node) for term in terms]

    def _divided(self, term: Term, factor: Tensor, node: Node) -> Term:
        kind = graph.kind(node)
        # A dispatch mode cannot be handed the tensor that autograd keeps a Python number in.
        with without_dispatch_modes():
            is_number = type(factor) is Tensor and _is_python_number(factor)
            value = float(factor) if is_number else 0.0
        if kind == "Div" and not is_number:
            return _counted_by(
                replace(term, divisions=(*term.divisions, node), divisor=factor), factor, term.items
            )
        if not is_number:
            if term.counted:  # A factor on a mean changes nothing, so it need not be read.
                return term
            value = float(factor)
        divisor = value if kind == "Div" else 1 / value if value else 0.5
        count = round(divisor) if math.isfinite(divisor) else 0
        if kind == "Div" and not term.counted:
            term = replace(term, divisor=value)
        if term.counted or count < 1 or abs(divisor - count) > 1e-4 * count:
            return term
        # `.sum() / len(x)` and `.sum() / x.numel()` are most likely means.
        denominator = term.denominator * count
        return replace(
            term, denominator=denominator, counted=kind == "Div" and denominator in (self.samples, term.items)
        )


def _counted_by(term: Term, count: Tensor, most: int) -> Term:
    term = replace(term, counted=True, items=0, unread=(*term.unread, count), most=term.most * max(1, most))
    return term if count.is_cuda else term.read()


def _reduces(node: Node) -> bool:
    """False for an operation that only adds up or rearranges scalars."""
    kind = graph.kind(node)
    if kind in ("Mean", "Sum"):
        operand = graph.inputs(node)[0]
        of_scalars = graph.kind(operand) in ("Stack", "Cat") and all(
            math.prod(output_shape(part)) == 1 and not graph.from_one_sample(part)
            for part in graph.inputs(operand)
        )
        return not (output_shape(operand) == () or of_scalars)
    return kind not in _LINEAR


def _is_python_number(value: Tensor) -> bool:
    # Autograd saves a Python number as a tensor that, unlike a real one, yields in type promotion.
    narrow = torch.float16 if value.is_floating_point() else torch.int8
    return value.dtype != narrow and torch.result_type(value, torch.empty((), dtype=narrow)) == narrow
