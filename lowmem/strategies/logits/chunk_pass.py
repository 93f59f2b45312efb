"""One pass over the chunks: the values of a row-wise function of the logits, and its gradients."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from lowmem.strategies.checkpoint.slots import Held
from lowmem.strategies.logits.formula import Arithmetic, Formula

# Given a chunk of logits, the same rows of the target, and the operands. Gives a result for each row.
Finish = Callable[[Tensor, Any, Sequence[Tensor]], Tensor]

_MOST_SUMS_IN_16_BITS = 16
_BLOCKS_OF_CLASSES = 16


class PassTensors(NamedTuple):
    """The tensors of a pass, or their gradients.

    `hidden` is (rows, features), `weight` is (classes, features), and `target` is (rows, ...).
    """

    hidden: Any
    weight: Any
    bias: Any
    target: Any
    operands: Sequence[Any]

    @classmethod
    def of(cls, flat: Sequence[Any]) -> "PassTensors":
        return cls(flat[0], flat[1], flat[2], flat[3], flat[4:])

    @property
    def flat(self) -> tuple[Any, ...]:
        return (self.hidden, self.weight, self.bias, self.target, *self.operands)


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
    def forward(ctx: Any, anchor: Tensor, factors: list[Any]) -> Tensor:
        return F.linear(*factors)


@dataclass(frozen=True)
class ChunkPass:
    """One pass over the chunks of logits, which applies `finish` to each."""

    arithmetic: Arithmetic
    finish: Finish

    def values(self, inputs: PassTensors) -> Tensor:
        """The result for each row. In grad mode it has a graph, which keeps what plain training would."""
        with without_autocast_or_hooks(inputs.hidden.device):
            weight, bias = self._cast(inputs.weight), self._cast(inputs.bias)
            values = []
            for rows in self._chunks(inputs):
                hidden, extra = self._features(inputs, rows)
                values.append(self._rest(F.linear(hidden, weight, bias), extra, inputs, rows))
            return torch.cat(values)

    def gradients(
        self, inputs: PassTensors, wanted: PassTensors, upstream: Tensor
    ) -> tuple[Tensor | None, PassTensors]:
        """`upstream` is the values' gradient. If one number serves all rows, they are returned too."""
        if torch.is_grad_enabled():
            return None, self._differentiable_gradients(inputs, wanted, upstream)
        chunks, values = self._chunks(inputs), []
        operands = [
            each.detach().requires_grad_(wants)
            for each, wants in zip(inputs.operands, wanted.operands, strict=True)
        ]
        learned = [each for each in operands if each.requires_grad]
        totals = [torch.zeros_like(each, dtype=_wide(each.dtype)) for each in learned]
        sums = _Sums(inputs, wanted, len(chunks))
        with without_autocast_or_hooks(inputs.hidden.device):
            weight, bias = self._cast(inputs.weight), self._cast(inputs.bias)
            anchor = torch.empty(0, requires_grad=True)
            for rows in chunks:
                hidden, extra = self._features(inputs, rows)
                extra = extra.detach().requires_grad_()
                with torch.enable_grad():
                    logits = _Product.apply(anchor, [hidden, weight, bias])
                    sought = [get_gradient_edge(each) for each in (logits, extra, *learned)]
                    value = self._rest(logits, extra, inputs._replace(operands=operands), rows)
                    del logits
                seed = (upstream[rows] if upstream.ndim else upstream.expand(value.shape)).to(value.dtype)
                of_logits, of_extra, *of_operands = torch.autograd.grad(
                    value, sought, seed, allow_unused=True
                )
                sums.add(rows, of_logits, of_extra, hidden, weight)
                for total, gradient in zip(totals, of_operands, strict=True):
                    total += gradient
                if not upstream.ndim:
                    values.append(value.detach())
                del value, of_logits
        del weight
        remaining = iter(totals)
        placed = [next(remaining).to(each.dtype) if each.requires_grad else None for each in operands]
        return torch.cat(values) if values else None, PassTensors(*sums.result(), None, placed)

    def _differentiable_gradients(
        self, inputs: PassTensors, wanted: PassTensors, upstream: Tensor
    ) -> PassTensors:
        # Aliases, or a tied weight's gradient would be sought through the whole model too.
        aliases = [None if each is None else each.view_as(each) for each in inputs.flat]
        values = self.values(PassTensors.of(aliases))
        sought: list[Any] = [each for each, wants in zip(aliases, wanted.flat, strict=True) if wants]
        seed = upstream.to(values.dtype).expand(values.shape)
        found = iter(torch.autograd.grad(values, sought, seed, create_graph=True))
        return PassTensors.of([next(found) if wants else None for wants in wanted.flat])

    def _chunks(self, inputs: PassTensors) -> list[slice]:
        size = self.arithmetic.chunk_size
        return [slice(start, start + size) for start in range(0, max(1, len(inputs.hidden)), size)]

    def _cast(self, tensor: Tensor | None) -> Any:
        return None if tensor is None else tensor.to(self.arithmetic.product_dtype)

    def _features(self, inputs: PassTensors, rows: slice) -> tuple[Tensor, Tensor]:
        """These rows' input to the output layer, and their extra features."""
        width = inputs.weight.shape[1]
        return self._cast(inputs.hidden[rows, :width]), inputs.hidden[rows, width:]

    def _rest(self, logits: Tensor, extra: Tensor, inputs: PassTensors, rows: slice) -> Tensor:
        for step in self.arithmetic.steps:
            logits = step(logits, extra, inputs.operands)
        return self.finish(logits, None if inputs.target is None else inputs.target[rows], inputs.operands)


class _Sums:
    """The output layer's backward, added up in place: autograd would make a weight's gradient per chunk."""

    def __init__(self, inputs: PassTensors, wanted: PassTensors, chunks: int) -> None:
        self._inputs = inputs
        weight, bias = inputs.weight, inputs.bias
        dtype = weight.dtype if chunks <= _MOST_SUMS_IN_16_BITS else _wide(weight.dtype)
        self._hidden = inputs.hidden.new_empty(inputs.hidden.shape) if wanted.hidden else None
        self._weight = weight.new_zeros(weight.shape, dtype=dtype) if wanted.weight else None
        self._bias = bias.new_zeros(bias.shape, dtype=_wide(bias.dtype)) if wanted.bias else None

    def add(
        self, rows: slice, of_logits: Tensor, of_extra: Tensor | None, hidden: Tensor, weight: Tensor
    ) -> None:
        if self._hidden is not None:
            self._hidden[rows, : weight.shape[1]] = of_logits @ weight
            self._hidden[rows, weight.shape[1] :] = 0 if of_extra is None else of_extra
        if self._bias is not None:
            self._bias += of_logits.sum(0)
        if self._weight is not None and self._weight.dtype == of_logits.dtype:
            self._weight.addmm_(of_logits.T, hidden)
        elif self._weight is not None:
            blocks = zip(
                *(each.chunk(_BLOCKS_OF_CLASSES) for each in (self._weight, of_logits.T)), strict=True
            )
            for total, part in blocks:
                total += part @ hidden

    def result(self) -> tuple[Any, Any, Any]:
        weight = None if self._weight is None else self._weight.to(self._inputs.weight.dtype)
        bias = None if self._bias is None else self._bias.to(self._inputs.bias.dtype)
        return self._hidden, weight, bias


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def fused_kernel_serves(formula: Formula, target: Tensor, label_smoothing: float) -> bool:
    """Whether this is a bare cross-entropy in full precision, whose gradient is known without autograd."""
    dtypes = {formula.hidden.dtype, formula.weight.dtype, formula.arithmetic.product_dtype}
    return (
        dtypes in ({torch.float32}, {torch.float64})
        and target.dtype == torch.int64
        and not (formula.arithmetic.steps or label_smoothing)
    )


def read_labels(
    target: Tensor, ignore_index: int, class_weights: Sequence[Tensor], dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """Whether each row is ignored, a valid label for it, and its share of the loss. Each is (rows, 1)."""
    is_ignored = (target == ignore_index)[:, None]
    labels = target[:, None].masked_fill(is_ignored, 0)
    shares = class_weights[0][labels] if class_weights else torch.ones_like(labels, dtype=dtype)
    return is_ignored, labels, shares.masked_fill(is_ignored, 0)


def fused_sum_and_gradients(
    ignore_index: int, chunk_size: int, inputs: PassTensors, wanted: PassTensors
) -> tuple[Tensor, PassTensors]:
    """The summed loss and its gradients. Class weights, if there are any, are the one operand.

    It needs one buffer of logits where autograd needs three, and passes over it half as often.
    """
    hidden, weight, bias, target, class_weights = inputs
    is_ignored, labels, shares = read_labels(target, ignore_index, class_weights, hidden.dtype)
    picked = torch.empty_like(shares)
    of_hidden = hidden.new_empty(hidden.shape) if wanted.hidden else None
    of_weight = weight.new_empty(weight.shape) if wanted.weight else None
    of_bias = torch.zeros_like(bias) if wanted.bias else None
    with without_autocast_or_hooks(hidden.device):
        for start in range(0, max(1, len(hidden)), chunk_size):
            rows = slice(start, start + chunk_size)
            values = F.linear(hidden[rows], weight, bias)
            torch.log_softmax(values, 1, out=values)
            picked[rows] = values.gather(1, labels[rows])
            # These are the logits' gradients but for each row's share, which goes to the smaller factor.
            values.exp_().scatter_(1, labels[rows], picked[rows].expm1())
            if of_hidden is not None:
                torch.mul(values @ weight, shares[rows], out=of_hidden[rows])
            if of_weight is not None:
                of_weight.addmm_(values.T, hidden[rows] * shares[rows], beta=int(start > 0))
            if of_bias is not None:
                of_bias.addmv_(values.T, shares[rows, 0])
            del values
    loss = -(picked.masked_fill_(is_ignored, 0) * shares).sum()
    return loss, PassTensors(of_hidden, of_weight, of_bias, None, [None] * len(class_weights))
