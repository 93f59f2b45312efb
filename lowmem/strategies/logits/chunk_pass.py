"""One pass over the chunks: the values of a row-wise function of logits, and its gradients."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from lowmem.strategies.checkpoint.slots import Held
from lowmem.strategies.logits.arithmetic import Arithmetic, Product, at_least_fp32

_MOST_SUMS_IN_16_BITS = 16
_BLOCKS_OF_CLASSES = 16


def unseen_by_hooks() -> AbstractContextManager[Any]:
    """Hide what is saved inside from a checkpoint's count, and from compression."""
    return saved_tensors_hooks(Held, Held.unpack)


@contextmanager
def without_autocast_or_hooks(device: torch.device) -> Iterator[None]:
    """Turn off the caller's autocast and saved-tensor hooks. Each step brings its own autocast."""
    casting = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    with torch.autocast(device.type, enabled=False) if casting else nullcontext(), unseen_by_hooks():
        yield


class _Product(torch.autograd.Function):
    """Starts a chunk's graph. As a leaf, its logits would be held until the gradient is done."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, factors: list[Tensor]) -> Tensor:
        return F.linear(*factors)


class ChunkPass:
    """One pass over the chunks. Of the tensors, those that go by row are matrices."""

    def __init__(self, arithmetic: Arithmetic, tensors: Sequence[Tensor]) -> None:
        self._arithmetic, self._tensors, size = arithmetic, tensors, arithmetic.chunk_size
        self._chunks = [slice(start, start + size) for start in range(0, max(1, len(tensors[0])), size)]
        self._cast: dict[tuple[int, torch.dtype], Tensor] = {}

    def values(self) -> Tensor:
        """The result for each row. In grad mode it has a graph, which keeps what plain training would."""

        def multiply(rows: slice, product: Product, inputs: tuple[int, ...]) -> Tensor:
            return F.linear(*self._factors(rows, product, inputs))

        with without_autocast_or_hooks(self._tensors[0].device):
            evaluate = self._arithmetic.evaluate
            return torch.cat([evaluate(self._cut(rows), partial(multiply, rows)) for rows in self._chunks])

    def gradients(self, wanted: Sequence[bool], upstream: Tensor) -> tuple[Tensor | None, list[Any]]:
        """`upstream` is the values' gradient. If one number serves all rows, they are returned too."""
        if torch.is_grad_enabled():
            return None, self._differentiable_gradients(wanted, upstream)
        sums, values = _Sums(self._arithmetic, self._tensors, wanted, len(self._chunks)), []
        with without_autocast_or_hooks(self._tensors[0].device):
            for rows in self._chunks:
                if upstream.ndim:
                    self._add_gradients(rows, sums, wanted, upstream[rows])
                else:
                    values.append(self._add_gradients(rows, sums, wanted, upstream))
        self._cast.clear()
        return torch.cat(values) if values else None, sums.result()

    def _add_gradients(self, rows: slice, sums: "_Sums", wanted: Sequence[bool], upstream: Tensor) -> Tensor:
        """Autograd runs from the chunk's values back to the products' outputs, and to the other operands."""
        tensors, anchor = self._cut(rows), torch.empty(0, requires_grad=True)
        edges, receivers = [], []
        steps = (step for step in self._arithmetic.steps if not isinstance(step.function, Product))
        for number in {number for step in steps for number in step.inputs if number >= 0}:
            tensors[number] = tensors[number].detach().requires_grad_(wanted[number])
            if wanted[number]:
                edges.append(get_gradient_edge(tensors[number]))
                receivers.append(partial(sums.add, rows, number))

        def multiply(product: Product, inputs: tuple[int, ...]) -> Tensor:
            with torch.no_grad():
                factors = self._factors(rows, product, inputs)
                if not any(wanted[number] for number in inputs):
                    return F.linear(*factors)
            logits = _Product.apply(anchor, factors)
            edges.append(get_gradient_edge(logits))
            receivers.append(partial(sums.add_product, rows, inputs, factors))
            return logits

        with torch.enable_grad():
            value = self._arithmetic.evaluate(tensors, multiply)
        if value.requires_grad:
            seed = upstream.expand(value.shape).to(value.dtype)
            found = torch.autograd.grad(value, edges, seed, allow_unused=True)
            for receive, gradient in zip(receivers, found, strict=True):
                if gradient is not None:
                    receive(gradient)
        return value.detach()

    def _differentiable_gradients(self, wanted: Sequence[bool], upstream: Tensor) -> list[Any]:
        # Aliases, or a tied weight's gradient would be sought through the whole model too.
        aliases = [each.view_as(each) for each in self._tensors]
        values = ChunkPass(self._arithmetic, aliases).values()
        sought = [each for each, wants in zip(aliases, wanted, strict=True) if wants]
        seed = upstream.to(values.dtype).expand(values.shape)
        found = iter(torch.autograd.grad(values, sought, seed, create_graph=True, allow_unused=True))
        return [next(found) if wants else None for wants in wanted]

    def _cut(self, rows: slice) -> list[Tensor]:
        by_row = self._arithmetic.by_row
        return [each[rows] if number in by_row else each for number, each in enumerate(self._tensors)]

    def _factors(self, rows: slice, product: Product, inputs: tuple[int, ...]) -> list[Tensor]:
        """A weight is cast once for the whole pass."""
        dtype = product.dtype
        for number in inputs[1:]:
            if (number, dtype) not in self._cast:
                self._cast[number, dtype] = self._tensors[number].to(dtype)
        return [self._tensors[inputs[0]][rows].to(dtype), *(self._cast[each, dtype] for each in inputs[1:])]


class _Sums:
    """The tensors' gradients, added up in place: autograd would make a weight's gradient per chunk."""

    def __init__(
        self, arithmetic: Arithmetic, tensors: Sequence[Tensor], wanted: Sequence[bool], chunks: int
    ) -> None:
        self._tensors, self._by_row = tensors, arithmetic.by_row
        weights = {inputs[1] for _, inputs in arithmetic.products}
        narrow = self._by_row | (weights if chunks <= _MOST_SUMS_IN_16_BITS else set())
        self._totals = {
            number: each.new_zeros(
                each.shape, dtype=each.dtype if number in narrow else at_least_fp32(each.dtype)
            )
            for number, each in enumerate(tensors)
            if wanted[number]
        }

    def add(self, rows: slice, number: int, gradient: Tensor) -> None:
        total = self._totals[number]
        (total[rows] if number in self._by_row else total).add_(gradient)

    def add_product(
        self, rows: slice, inputs: tuple[int, ...], factors: list[Tensor], of_logits: Tensor
    ) -> None:
        """An output layer's backward."""
        hidden, weight = factors[:2]
        if inputs[0] in self._totals:
            self.add(rows, inputs[0], of_logits @ weight)
        if len(inputs) > 2 and inputs[2] in self._totals:
            self.add(rows, inputs[2], of_logits.sum(0))
        if (total := self._totals.get(inputs[1])) is None:
            return
        if total.dtype == of_logits.dtype:
            total.addmm_(of_logits.T, hidden)
            return
        for block, part in zip(
            *(each.chunk(_BLOCKS_OF_CLASSES) for each in (total, of_logits.T)), strict=True
        ):
            block += part @ hidden

    def result(self) -> list[Any]:
        return [
            self._totals.pop(number).to(each.dtype) if number in self._totals else None
            for number, each in enumerate(self._tensors)
        ]
