"""torch's own chunked cross-entropy, which works in one buffer where autograd needs three."""

import torch
import torch.nn.functional as F
from torch import Tensor

from lowmem._torch.modes import is_fake
from lowmem.strategies.logits.formula import Formula
from lowmem.strategies.logits.passes import Inputs, on_its_own


def serves(formula: Formula, target: Tensor, label_smoothing: float) -> bool:
    """With smoothing it computes whole logits, and in 16 bits it makes fp32 copies of the weight."""
    dtypes = {formula.hidden.dtype, formula.weight.dtype, formula.arithmetic.product_dtype}
    return (
        hasattr(F, "linear_cross_entropy")
        and hasattr(torch.nn, "LinearCrossEntropyOptions")
        and dtypes in ({torch.float32}, {torch.float64})
        and target.dtype == torch.int64
        and not (formula.arithmetic.steps or label_smoothing)
    )


def sum_and_gradients(
    ignore_index: int, chunk_size: int, inputs: Inputs, wanted: Inputs
) -> tuple[Tensor, Inputs]:
    """The summed loss and its gradients. Class weights, if there are any, are the one operand."""
    leaves = [
        None if each is None else each.detach().requires_grad_(wants)
        for each, wants in zip(inputs.flat, wanted.flat, strict=True)
    ]
    hidden, weight, bias, target, class_weights = Inputs.of(leaves)
    sought = [each for each in leaves if each is not None and each.requires_grad]
    with on_its_own(hidden.device), torch.enable_grad():
        loss = F.linear_cross_entropy(
            hidden,
            weight,
            target,
            linear_bias=bias,
            weight=class_weights[0] if class_weights else None,
            reduction="sum",
            ignore_index=ignore_index,
            options=torch.nn.LinearCrossEntropyOptions(batch_chunk_size=chunk_size),
        )
        if is_fake(hidden):  # A dry run cannot see the buffer inside the kernel.
            hidden.new_empty((min(chunk_size, len(hidden)), len(weight)))
        found = iter(torch.autograd.grad(loss, sought))
    return loss.detach(), Inputs.of([next(found) if wants else None for wants in wanted.flat])
