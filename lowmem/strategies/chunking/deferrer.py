"""Makes the output layers return stand-ins, and warns where that saves nothing."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode

from lowmem.core import deferred
from lowmem.core.batches import map_tensors
from lowmem.core.strategy import Context, Strategy
from lowmem.strategies.chunking.family import Family, Origin
from lowmem.strategies.chunking.formula import Arithmetic, Formula, rows_per_chunk
from lowmem.strategies.chunking.nodes import DeferredLinear
from lowmem.strategies.chunking.stand_in import DeferredLogits, in_custom_function
from lowmem.strategies.recompute.checkpointer import never_compiled
from lowmem.strategies.worth import warn_of_no_saving, weights_dominate

_COPIES_IN_PLAIN_BACKWARD = 3  # The log-probabilities, their gradient, and the logits' gradient.


class Deferrer:
    def __init__(
        self, strategy: Strategy, context: Context, chunk_size: int | None, heads: list[nn.Linear]
    ) -> None:
        self._strategy, self._context, self._chunk_size = strategy, context, chunk_size
        self._widest = max(head.out_features for head in heads)
        self._without_graph: list[Family] | None = None  # Of the outermost forward, while there is one.
        self._freed_bytes: int | None = None  # None until an output layer runs in training.
        self._why_whole = ""
        self._training_forwards = 0
        self._warned = False

    @never_compiled
    def around_forward(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        families = self._without_graph = []
        try:
            output = call(*args, **kwargs)
        finally:
            self._without_graph = None
        if torch.is_grad_enabled() and (self._context.in_step or self._context.model.training):
            self._judge()
        if deferred.are_expected() or all(family.has_loss for family in families):
            return output
        # With neither a graph nor a loss, the logits are what the caller came for.
        for family in families:
            if not family.has_loss and family.members:
                family.turn_real(cause=None)
        return map_tensors(
            lambda x: x.computed() if isinstance(x, DeferredLogits) and x._family.is_real else x, output
        )

    @never_compiled
    def run_head(self, head: nn.Linear, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # With a graph, nothing but the call itself may decide, or a recomputation could decide otherwise.
        if (not torch.is_grad_enabled() and self._without_graph is None) or _is_transformed():
            return call(*args, **kwargs)
        # A subclass, a parametrization or another strategy may have its own way to the product.
        with _InPlaceOfLinear(partial(self._linear, head.out_features == self._widest)):
            return call(*args, **kwargs)

    def _linear(self, is_widest: bool, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        hidden, weight, bias = deferred.computed((input, weight, bias))
        product = partial(F.linear, hidden, weight, bias)
        tensors = [each for each in (hidden, weight, bias) if each is not None]
        training = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
        if training:
            self._freed_bytes = self._freed_bytes or 0
        if not _is_ordinary(hidden, weight, bias):
            self._why_whole = (
                "the output layer is not a product of ordinary float tensors, so it runs whole. Leave that "
                "layer unquantized, or remove the strategy."
            )
            return product()
        rows, classes = math.prod(hidden.shape[:-1]), len(weight)
        chunk_size = rows_per_chunk(self._chunk_size, rows, classes)
        if rows <= chunk_size or classes == 1:
            self._why_whole = (
                f"the logits have only {rows:,} rows of {classes:,} classes, which fit in one chunk. It is "
                "meant for a large output layer. Give a smaller chunk_size, or remove the strategy."
            )
            return product()
        formula = _formula(hidden, weight, bias, chunk_size)
        family = Family(hidden, weight, bias, self._turned_real if training and is_widest else lambda _: None)
        if training:
            saved = _COPIES_IN_PLAIN_BACKWARD * (rows - chunk_size) * classes * max(4, formula.dtype.itemsize)
            self._freed_bytes = (self._freed_bytes or 0) + saved
        elif self._without_graph is not None:
            self._without_graph.append(family)
        elif not deferred.are_expected():
            return product()
        return DeferredLogits.of(family, formula, Origin(None, product, hidden.device))

    def _judge(self) -> None:
        self._training_forwards += 1
        if self._freed_bytes is None:
            if self._training_forwards == 2:  # After the first, the loss function could still call it.
                self._warn(
                    "the nn.Linear that it took for the output layer did not run in training. Compute the "
                    "logits by calling the model's last nn.Linear, or remove the strategy."
                )
        elif self._training_forwards == 1:
            freed = self._freed_bytes
            self._warn(weights_dominate(freed, self._context) if freed else self._why_whole)

    def _turned_real(self, cause: str) -> None:
        self._warn(
            f"the logits go into `{cause}`, which cannot be done in chunks, so they are computed whole. "
            "Pass them to cross_entropy with no more than reshapes, slices and element-wise changes in "
            "between, or remove the strategy."
        )

    def _warn(self, reason: str | None) -> None:
        if reason and not self._warned:
            self._warned = True
            warn_of_no_saving(self._strategy, reason)


class _InPlaceOfLinear(TorchFunctionMode):
    def __init__(self, linear: Callable[..., Tensor]) -> None:
        super().__init__()
        self._linear = linear

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        replaced = func is F.linear and not in_custom_function()
        return (self._linear if replaced else func)(*args, **(kwargs or {}))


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
    in_dual_level = torch.autograd.forward_ad._current_level >= 0
    return torch._C._are_functorch_transforms_active() or in_dual_level or torch.jit.is_tracing()
