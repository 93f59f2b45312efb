"""Cross-entropy for a streamed output layer, in chunks of classes.

In chunks of rows, the whole weight would travel to the device twice for each chunk. Here it travels twice in
all: once for each row's normalizer, and once for the gradients.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from lowmem.storage.by_rows import is_large, row_chunks
from lowmem.storage.streamed import on_device
from lowmem.strategies.logits.arithmetic import Arithmetic
from lowmem.strategies.logits.chunk_pass import without_autocast_or_hooks
from lowmem.strategies.logits.formula import Formula
from lowmem.strategies.logits.fused import HeadTensors, read_labels


def serves(formula: Formula, target: Tensor, label_smoothing: float) -> bool:
    """Whether this is a bare cross-entropy in at least fp32, after a large streamed weight."""
    return (
        is_large(formula.weight)
        and formula.weight.is_contiguous()
        and formula.dtype in (torch.float32, torch.float64)
        and target.dtype == torch.int64
        and formula.arithmetic.is_bare
        and not label_smoothing
    )


def sum_and_gradients(
    ignore_index: int, arithmetic: Arithmetic, dtype: torch.dtype, inputs: HeadTensors, wanted: HeadTensors
) -> tuple[Tensor, HeadTensors]:
    """The summed loss and its gradients. `dtype` is that of the loss."""
    weight, bias, narrow = inputs.weight, inputs.bias, arithmetic.products[0][0].dtype
    is_ignored, labels, shares = read_labels(inputs.target, ignore_index, inputs.class_weights, dtype)
    chunks = row_chunks(weight, 0, at_once=1 + wanted.weight)
    # A tile has as many logits as a chunk of rows would.
    height = max(1, arithmetic.chunk_size * len(weight) // chunks[0].stop)
    tiles = [slice(start, start + height) for start in range(0, len(labels), height)]
    hidden = inputs.hidden.to(narrow)

    def visits(order: list[slice]) -> Iterator[tuple[slice, Tensor, Tensor | None, Tensor, Tensor]]:
        """Some classes, their weight and bias, each label's place among them, and whether it is there."""
        for classes in order:
            places = (labels - classes.start).clamp_(0, classes.stop - classes.start - 1)
            of_bias = None if bias is None else on_device(bias[classes]).to(narrow)
            yield (
                classes,
                on_device(weight[classes]).to(narrow),
                of_bias,
                places,
                places + classes.start == labels,
            )

    normalizer = torch.full_like(shares, -torch.inf, dtype=dtype)
    picked = torch.full_like(normalizer, torch.nan)  # A label beyond the classes then spoils the loss.
    of_hidden = torch.zeros_like(hidden, dtype=dtype) if wanted.hidden else None
    of_weight = torch.empty_like(weight) if wanted.weight else None
    of_bias = torch.zeros(len(weight), dtype=dtype, device=hidden.device) if wanted.bias else None
    with without_autocast_or_hooks(hidden.device):
        for _, part, shift, places, is_here in visits(chunks):
            for rows in tiles:
                values = F.linear(hidden[rows], part, shift).to(dtype)
                picked[rows] = values.gather(1, places[rows]).where(is_here[rows], picked[rows])
                normalizer[rows] = normalizer[rows].logaddexp(_logsumexp_in_place(values))
                del values
            del part
        # In the same order, the window could not tell the end of this pass from that of the first.
        for classes, part, shift, places, is_here in visits(chunks[::-1]):
            total = None
            for rows in tiles:
                values = F.linear(hidden[rows], part, shift).to(dtype).sub_(normalizer[rows]).exp_()
                values.scatter_add_(1, places[rows], -is_here[rows].to(dtype))
                values = values.mul_(shares[rows]).to(narrow)
                if of_hidden is not None:
                    of_hidden[rows] += values @ part
                if of_weight is not None:
                    product = (values.T @ hidden[rows]).to(dtype)
                    total = product if total is None else total.add_(product)
                if of_bias is not None:
                    of_bias[classes] += values.sum(0, dtype=dtype)
                del values
            if of_weight is not None:
                of_weight[classes].store(total.to(weight.dtype))  # type: ignore[attr-defined, union-attr]
            del part, total
    loss = ((normalizer - picked).masked_fill_(is_ignored, 0) * shares).sum()
    return loss, HeadTensors(
        None if of_hidden is None else of_hidden.to(inputs.hidden.dtype),
        of_weight,
        None if of_bias is None else of_bias.to(bias.dtype),
        None,
        [None] * len(inputs.class_weights),
    )


def _logsumexp_in_place(values: Tensor) -> Tensor:
    """torch's own takes a temporary as large as the values."""
    largest = values.amax(1, keepdim=True).nan_to_num_(neginf=0.0)
    return values.sub_(largest).exp_().sum(1, keepdim=True).log_().add_(largest)
