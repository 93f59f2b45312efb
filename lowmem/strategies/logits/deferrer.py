"""Makes the output layers return stand-ins."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lowmem._torch.autograd import active_pack_hook, in_custom_function, in_function_transform
from lowmem._torch.compiling import never_compiled
from lowmem._torch.modes import FakeTensor
from lowmem._torch.tensors import is_weight
from lowmem.base.nested import map_tensors
from lowmem.chunked_update.row_linear import weight_by_rows
from lowmem.core import deferred
from lowmem.model.compiling import GraphBreaks, stops_compiling
from lowmem.strategies.logits.family import Family, Origin, entered_a_checkpoint
from lowmem.strategies.logits.formula import Arithmetic, Formula, rows_per_chunk
from lowmem.strategies.logits.no_saving import COPIES_IN_PLAIN_BACKWARD, LogitsSavings
from lowmem.strategies.logits.nodes import DeferredLinear
from lowmem.strategies.logits.stand_in import DeferredLogits

_PRODUCTS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)


class Deferrer:
    def __init__(
        self,
        no_saving: LogitsSavings,
        chunk_size: int | None,
        table: torch.Size | None,
        tied: set[Tensor],
        graph_breaks: GraphBreaks,
    ) -> None:
        self.graph_breaks, self._tied = graph_breaks, tied
        self._no_saving, self._chunk_size, self._table = no_saving, chunk_size, table
        self._without_graph: list[Family] | None = None  # Of the outermost forward, while there is one.

    @stops_compiling
    def around_forward(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        families = self._without_graph = []
        products = _InPlaceOfTableProducts(self._linear, self._table) if self._table else nullcontext()
        try:
            with self._no_saving.watching_forward(), products:
                output = call(*args, **kwargs)
        finally:
            self._without_graph = None
        if deferred.are_expected() or all(family.has_loss for family in families):
            return output
        # With neither a graph nor a loss, the logits are what the caller came for.
        for family in families:
            if family.members and not (family.has_loss or family.is_taken_in):
                family.turn_real(cause=None)
        return map_tensors(
            lambda x: x.computed() if isinstance(x, DeferredLogits) and x._family.is_real else x, output
        )

    @never_compiled
    def run_head(
        self, row_layer: nn.Module | None, call: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """`row_layer` is the layer itself if another strategy forms its weight's gradient in row chunks."""
        by_rows = None if row_layer is None else weight_by_rows(row_layer)
        # A subclass, a parametrization or another strategy may have its own way to the product.
        with _InPlaceOfLinear(partial(self._linear, by_rows=by_rows)):
            return call(*args, **kwargs)

    def _linear(
        self, input: Tensor, weight: Tensor, bias: Tensor | None = None, *, by_rows: Tensor | None = None
    ) -> Tensor:
        """With a graph, nothing but the arguments may decide, or a recomputation could decide otherwise."""
        hidden, weight, bias = deferred.computed((input, weight, bias))
        product = partial(F.linear, hidden, weight, bias)
        training = torch.is_grad_enabled()  # Even if all is frozen: an adapter may still be added.
        is_inference = not training and self._without_graph is None and not deferred.are_expected()
        if is_inference or in_custom_function() or _is_transformed():
            return product()
        if (reason := self._why_not(hidden, weight, bias, by_rows is weight)) is not None:
            if training:
                self._no_saving.never_deferred(reason)
            return product()
        formula = _formula(hidden, weight, bias, self._rows_per_chunk(hidden, weight))
        on_real = partial(self._no_saving.computed, formula.classes) if training else None
        family = Family(hidden, weight, bias, on_real)
        if training:
            self._no_saving.deferred(formula)
        elif self._without_graph is not None:
            self._without_graph.append(family)
        return DeferredLogits.of(family, formula, Origin(None, product, hidden.device))

    def _why_not(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, by_rows: bool) -> str | None:
        if not _is_ordinary(hidden, weight, bias):
            return (
                "the output layer is not a product of ordinary float tensors, so it runs whole. Leave that "
                "layer unquantized, or remove the strategy."
            )
        rows = math.prod(hidden.shape[:-1])
        if len(weight) == 1 or rows <= self._rows_per_chunk(hidden, weight):
            return (
                f"the logits have only {rows:,} rows of {len(weight):,} classes, which fit in one chunk. It "
                "is meant for a large output layer. Give a smaller chunk_size, or remove the strategy."
            )
        if by_rows and weight not in self._tied and COPIES_IN_PLAIN_BACKWARD * rows < weight.shape[1]:
            return (
                "chunks need the output layer's whole gradient, which is larger than its logits, and which "
                "another strategy forms a few rows at a time. So it runs unchunked. Remove the strategy."
            )
        return None

    def _rows_per_chunk(self, hidden: Tensor, weight: Tensor) -> int:
        return rows_per_chunk(self._chunk_size, math.prod(hidden.shape[:-1]), len(weight))


class _InPlaceOfLinear(TorchFunctionMode):
    def __init__(self, linear: Callable[..., Tensor]) -> None:
        super().__init__()
        self._linear = linear

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._linear if func is F.linear else func)(*args, **(kwargs or {}))


class _InPlaceOfTableProducts(TorchFunctionMode):
    """For a head that is no module: `F.linear(x, embedding.weight)` or `x @ embedding.weight.T`."""

    def __init__(self, linear: Callable[..., Tensor], table: torch.Size) -> None:
        super().__init__()
        self._linear, self._table, self._pack_hook = linear, table, active_pack_hook()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_product = (func is F.linear or func in _PRODUCTS) and len(args) > 1 and "out" not in kwargs
        is_product = is_product and isinstance(args[1], Tensor)
        # A recomputation would not pass through here.
        if is_product and is_weight(args[1]) and not entered_a_checkpoint(self._pack_hook):
            if func is F.linear and args[1].shape == self._table:
                return self._linear(*args, **kwargs)
            if func is not F.linear and args[1].shape == self._table[::-1]:
                return self._linear(args[0], args[1].T)
        return func(*args, **kwargs)


def _formula(hidden: Tensor, weight: Tensor, bias: Tensor | None, chunk_size: int) -> Formula:
    with torch.no_grad():  # It shows what autocast would do, and raises what the whole product would.
        dtype = F.linear(hidden[:0], weight[:1], None if bias is None else bias[:1]).dtype
    through_fp16 = torch.float16 in (dtype, hidden.dtype, weight.dtype)
    arithmetic = Arithmetic(chunk_size, dtype, hidden.requires_grad, through_fp16)
    marked = DeferredLinear.apply(hidden, weight, bias)
    formula = Formula(marked, weight, bias, hidden.ndim - 1, len(weight), dtype, arithmetic)
    return formula if torch.is_grad_enabled() else formula.detached()


def _is_ordinary(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return (
        all(
            type(each) in (Tensor, nn.Parameter, FakeTensor)
            and each.layout == torch.strided
            and each.is_floating_point()
            and not each.is_nested
            for each in (hidden, weight, bias)
            if each is not None
        )
        and weight.ndim == 2
        and weight.numel() > 0
        and (bias is None or bias.shape == weight.shape[:1])
    )


def _is_transformed() -> bool:
    """By torch.func, forward-mode differentiation or a trace, none of which knows a stand-in."""
    return in_function_transform() or torch.jit.is_tracing()
