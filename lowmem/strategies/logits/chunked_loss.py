"""ChunkedLoss, which makes the output layers return stand-ins for their logits."""

import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lowmem._torch.autograd import active_pack_hook, in_custom_function, in_function_transform
from lowmem._torch.compiling import never_compiled
from lowmem._torch.modes import FakeTensor
from lowmem._torch.tensors import is_streamed, is_weight
from lowmem.base.nested import map_tensors, tensors_in
from lowmem.chunked_update.row_linear import InPlaceOfLinear, weight_by_rows
from lowmem.core import deferred
from lowmem.core.strategy import Context, Hooks, InternalHooks, Nesting, Strategy
from lowmem.errors import ConfigError, explains_positions, require_count
from lowmem.model.compiling import GraphBreaks, stops_compiling
from lowmem.strategies.logits.arithmetic import Arithmetic, EarlyGradients, Product, RowStep, rows_per_chunk
from lowmem.strategies.logits.deferred_logits import DeferredLogits
from lowmem.strategies.logits.family import Family, Origin, entered_a_checkpoint
from lowmem.strategies.logits.formula import Formula
from lowmem.strategies.logits.functions import DeferredLinear
from lowmem.strategies.logits.heads import find_heads, find_table, find_teachers, is_distributed
from lowmem.strategies.savings_check import SavingsCheck

_PRODUCTS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)
_TO_STAY_COMPILED = "To have both, give lowmem the result of torch.compile(model), or compile each block."
_COPIES_IN_PLAIN_BACKWARD = 3  # The log-probabilities, their gradient, and the logits' gradient.


@explains_positions
@dataclass(frozen=True, repr=False)
class ChunkedLoss(Strategy):
    """Runs the output layer and the loss in chunks, so that the logits never exist whole. Exact.

    The output layer returns a stand-in for its logits, and so does a teacher's. Any use that cannot be
    done in chunks computes the real ones, with a warning.

    Args:
        chunk_size: How many rows of logits (tokens or samples) exist at once. By default an eighth
            of them, from 128 to 1,024, or more where that would make over 256 chunks, or ones of less
            than 1 MiB in fp32.
    """

    _nesting = Nesting.LOGITS
    chunk_size: int | None = None

    def __post_init__(self) -> None:
        require_count("chunk_size", self.chunk_size)

    def hooks(self, context: Context) -> Hooks:
        heads = find_heads(context.model)
        table = find_table(context.model, heads)
        if not heads and table is None:
            raise ConfigError(
                f"{self!r} found no nn.Linear in {type(context.model).__name__}, so there is no output layer "
                "to run in chunks. Compute the logits with an nn.Linear, which may share an embedding's "
                "weight, or remove the strategy."
            )
        teachers = {each: find_heads(each) for each in find_teachers(context)}
        tables = {table, *(find_table(*each) for each in teachers.items())}
        layers = _OutputLayers(self, context, heads, set(filter(None, tables)))
        of_teachers = {head: layers.run_teachers_head for each in teachers.values() for head in each}
        return InternalHooks(
            around_forward=layers.around_forward,
            output_layers=of_teachers | dict.fromkeys(heads, layers.run_head),
            on_exit=layers.graph_breaks.reset,
        )


class _LogitsSavings:
    """Counts the bytes of logits that were never computed in training, and notes why others were.

    Only the widest layer matters, since the others may be wrong guesses.
    """

    def __init__(self, strategy: Strategy, context: Context, heads: list[nn.Linear]) -> None:
        self._check = SavingsCheck(strategy, context)
        self._widest = max((head.out_features for head in heads), default=0)
        self._freed_bytes = 0
        self._why_never_deferred: str | None = None
        self._why_computed: dict[int, str] = {}  # By the number of classes.
        self._forwards = 0
        self._in_forward = False

    def deferred(self, formula: Formula) -> None:
        self._widest = max(self._widest, formula.classes)
        logits = (formula.rows - formula.arithmetic.chunk_size) * formula.classes
        self._freed_bytes += _COPIES_IN_PLAIN_BACKWARD * logits * max(4, formula.dtype.itemsize)

    def never_deferred(self, reason: str) -> None:
        self._why_never_deferred = reason

    def computed(self, classes: int, cause: str) -> None:
        self._why_computed[classes] = (
            f"an output of {classes:,} classes, which it took for the logits, goes into `{cause}`. That "
            "cannot be done in chunks, so it is computed whole. Use only reshapes, slices, element-wise "
            "operations, and losses or sums over the classes on the logits, or remove the strategy."
        )
        if not self._in_forward:
            self._warn(self._why_computed.get(self._widest))

    @contextmanager
    def watching_forward(self) -> Iterator[None]:
        self._in_forward = True
        try:
            yield
        finally:
            self._in_forward = False
        self._warn(self._why_computed.get(self._widest))
        if torch.is_grad_enabled() and self._check.in_training:
            self._forwards += 1
            self._judge()

    def _judge(self) -> None:
        if self._forwards == 1 and self._freed_bytes:
            self._warn(self._check.weights_dominate(self._freed_bytes))
        elif self._forwards == 1:
            self._warn(self._why_never_deferred)
        elif self._forwards == 2 and not self._freed_bytes:  # After the first, the loss could still run it.
            self._warn(
                "the layer that it took for the output layer did not run in training, or has a kernel of its "
                "own, as a quantized one does. Compute the logits by calling a plain nn.Linear, or remove "
                "the strategy."
            )

    def _warn(self, reason: str | None) -> None:
        if reason:
            self._check.conclude(reason)


class _OutputLayers:
    """Replaces the product of each output layer with a stand-in, where that can save memory."""

    def __init__(
        self, strategy: ChunkedLoss, context: Context, heads: list[nn.Linear], tables: set[torch.Size]
    ) -> None:
        self._chunk_size, self._context, self._tables = strategy.chunk_size, context, tables
        self._savings = _LogitsSavings(strategy, context, heads)
        self.graph_breaks = GraphBreaks(strategy, context.model, _TO_STAY_COMPILED)
        owners = Counter(weight for _, weight in context.model.named_parameters(remove_duplicate=False))
        self._tied: set[Tensor] = {weight for weight, count in owners.items() if count > 1}
        self._early_gradients: EarlyGradients = weakref.WeakValueDictionary()
        self._without_graph: list[Family] | None = None  # Those of the outermost forward, while it runs.

    @stops_compiling
    def around_forward(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        families = self._without_graph = []
        products = _InPlaceOfTableProducts(self._linear, self._tables) if self._tables else nullcontext()
        try:
            with self._savings.watching_forward(), products:
                output = call(*args, **kwargs)
        finally:
            self._without_graph = None
        # A frozen model's logits can be computed at any time, so it may be the teacher in someone's loop.
        if deferred.are_expected() or not families or _is_settled(self._context.model):
            return output
        # With neither a graph nor a loss, the logits are what the caller came for. In training it has a loss.
        returned = tensors_in(output) if torch.is_grad_enabled() else ()
        for_a_loss = {each for x in returned if isinstance(x, DeferredLogits) for each in x.family.lineage}
        for family in [each for first in families for each in (first, *first.followers)]:
            if family.members and not (family.has_loss or family.has_graph or family in for_a_loss):
                family.materialize(cause=None)
        return map_tensors(
            lambda x: x.computed() if isinstance(x, DeferredLogits) and x.family.is_materialized else x,
            output,
        )

    @never_compiled
    def run_head(
        self, row_layer: nn.Module | None, call: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """`row_layer` is the layer itself if another strategy forms its weight's gradient in row chunks."""
        by_rows = None if row_layer is None else weight_by_rows(row_layer)
        # A subclass, a parametrization or another strategy may have its own way to the product.
        with InPlaceOfLinear(partial(self._linear, by_rows=by_rows)):
            return call(*args, **kwargs)

    @never_compiled
    def run_teachers_head(
        self, _: nn.Module | None, call: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Outside the job's own steps, and wherever it learns, a teacher runs as usual."""

        def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
            learns = any(each is not None and each.requires_grad for each in (input, weight, bias))
            if learns and torch.is_grad_enabled():
                return F.linear(input, weight, bias)
            with torch.no_grad():
                return self._linear(input, weight, bias, in_step=self._context.in_step)

        with InPlaceOfLinear(linear):
            return call(*args, **kwargs)

    def _linear(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        by_rows: Tensor | None = None,
        in_step: bool = False,
    ) -> Tensor:
        """The logits (..., classes) of `input` (..., features), or a stand-in for them.

        With a graph, only the arguments may decide which, or a recomputation could decide otherwise.
        """
        hidden, weight, bias = deferred.computed((input, weight, bias))
        training = torch.is_grad_enabled()  # Even if all is frozen: an adapter may still be added.
        is_for_a_loss = in_step or self._without_graph is not None or deferred.are_expected()
        # A recomputation runs outside the forward, and must do as the checkpoint did.
        is_inference = not training and (not is_for_a_loss or entered_a_checkpoint(None))
        if not (training or is_inference) and _is_ordinary(hidden, weight, bias):
            # The caller may give the parameters other memory, as when it swaps in their average.
            weight, bias = map_tensors(Tensor.detach, (weight, bias))
        product = partial(F.linear, hidden, weight, bias)
        if is_inference or in_custom_function() or in_function_transform() or torch.jit.is_tracing():
            return product()
        if (reason := self._why_not(hidden, weight, bias, by_rows is weight)) is not None:
            if training:
                self._savings.never_deferred(reason)
            return product()
        formula = _formula(hidden, weight, bias, self._rows_per_chunk(hidden, weight), self._early_gradients)
        on_real = partial(self._savings.computed, formula.classes) if training else None
        family = Family.of_layer(hidden, weight, bias, on_real)
        if training:
            self._savings.deferred(formula)
        elif self._without_graph is not None:
            self._without_graph.append(family)
        return DeferredLogits.of(family, formula, Origin([], product, hidden.device))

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
        if by_rows and weight not in self._tied and _COPIES_IN_PLAIN_BACKWARD * rows < weight.shape[1]:
            return (
                "chunks need the output layer's whole gradient, which is larger than its logits, and which "
                "another strategy forms a few rows at a time. So it runs unchunked. Remove the strategy."
            )
        return None

    def _rows_per_chunk(self, hidden: Tensor, weight: Tensor) -> int:
        return rows_per_chunk(self._chunk_size, math.prod(hidden.shape[:-1]), len(weight))


class _InPlaceOfTableProducts(TorchFunctionMode):
    """Catches a head that is no module: `F.linear(x, embedding.weight)` or `x @ embedding.weight.T`."""

    def __init__(self, linear: Callable[..., Tensor], tables: set[torch.Size]) -> None:
        super().__init__()
        self._linear, self._tables, self._pack_hook = linear, tables, active_pack_hook()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_product = (func is F.linear or func in _PRODUCTS) and len(args) > 1 and "out" not in kwargs
        is_product = is_product and isinstance(args[1], Tensor)
        # A recomputation would not pass through here.
        if is_product and is_weight(args[1]) and not entered_a_checkpoint(self._pack_hook):
            if func is F.linear and args[1].shape in self._tables:
                return self._linear(*args, **kwargs)
            if func is not F.linear and args[1].shape[::-1] in self._tables:
                return self._linear(args[0], args[1].T)
        return func(*args, **kwargs)


def _formula(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, chunk_size: int, early_gradients: EarlyGradients
) -> Formula:
    with torch.no_grad():  # It shows what autocast would do, and raises what the whole product would.
        dtype = F.linear(hidden[:0], weight[:1], None if bias is None else bias[:1]).dtype
    through_fp16 = torch.float16 in (dtype, hidden.dtype, weight.dtype)
    tensors = (DeferredLinear.apply(hidden, weight, bias), weight, *([] if bias is None else [bias]))
    step = RowStep(Product(dtype, hidden.requires_grad, early_gradients), tuple(range(len(tensors))))
    arithmetic = Arithmetic((step,), frozenset([0]), chunk_size, through_fp16, is_bare=True)
    formula = Formula(tensors, arithmetic, hidden.ndim - 1, len(weight), dtype)
    return formula if torch.is_grad_enabled() else formula.detached()


def _is_settled(model: nn.Module) -> bool:
    """Whether no update will change its weights, and nothing will free them."""
    return not (any(each.requires_grad for each in model.parameters()) or is_distributed(model))


def _is_ordinary(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return (
        all(
            (type(each) in (Tensor, nn.Parameter, FakeTensor) or is_streamed(each))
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
