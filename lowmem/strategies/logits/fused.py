"""A bare cross-entropy after one output layer, with its gradients written out."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lowmem.strategies.logits.chunk_pass import without_autocast_or_hooks
from lowmem.strategies.logits.formula import Formula


class HeadTensors(NamedTuple):
    """The tensors of such a loss, or their gradients.

    `hidden` is (rows, features), `weight` is (classes, features), `target` is (rows,), and `class_weights`
    holds one tensor or none.
    """

    hidden: Any
    weight: Any
    bias: Any
    target: Any
    class_weights: Sequence[Any]


def on_flat_tensors(
    kernel: Callable[[HeadTensors, HeadTensors], tuple[Tensor, HeadTensors]],
    factors: int,
    tensors: Sequence[Tensor],
    wanted: Sequence[bool],
) -> tuple[Tensor, list[Any]]:
    """Run a kernel on a formula's tensors: the product's `factors`, the labels, and any class weights."""

    def named(flat: Sequence[Any]) -> HeadTensors:
        return HeadTensors(
            flat[0], flat[1], flat[2] if factors > 2 else None, flat[factors], flat[factors + 1 :]
        )

    inputs = named(tensors)
    loss, gradients = kernel(inputs._replace(target=inputs.target[:, 0]), named(wanted))
    return loss, [*gradients[:factors], None, *gradients.class_weights]


def fused_kernel_serves(formula: Formula, target: Tensor, label_smoothing: float) -> bool:
    """Whether this is a bare cross-entropy in full precision, whose gradient is known without autograd."""
    dtypes = {formula.hidden.dtype, formula.weight.dtype, formula.dtype}
    return (
        dtypes in ({torch.float32}, {torch.float64})
        and target.dtype == torch.int64
        and len(formula.arithmetic.steps) == 1
        and not label_smoothing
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
    ignore_index: int, chunk_size: int, inputs: HeadTensors, wanted: HeadTensors
) -> tuple[Tensor, HeadTensors]:
    """The summed loss and its gradients.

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
    return loss, HeadTensors(of_hidden, of_weight, of_bias, None, [None] * len(class_weights))
