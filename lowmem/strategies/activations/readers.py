"""What each operation's backward does with a tensor that it saved. One that is not listed needs it all."""

import math
from collections.abc import Sequence
from itertools import pairwise

from lowmem.saved_tensors.packing import Use

_POOLS = ("AvgPool{}D", "AdaptiveAvgPool{}D", "MaxPool{}DWithIndices", "AdaptiveMaxPool{}D")
_SHAPE_OF_SELF = {
    *(pool.format(dims) for pool in (*_POOLS, "FractionalMaxPool{}D") for dims in (2, 3)),
    *(f"{mode}Pad{dims}D" for mode in ("Reflection", "Replication") for dims in (1, 2, 3)),
    *("Gather", "NllLoss", "NllLoss2D"),
}
BATCH_NORMS = ("NativeBatchNorm", "NativeBatchNormLegit", "CudnnBatchNorm", "MiopenBatchNorm")
# Backward is linear in these, so rounding without bias gives gradients without bias.
_LINEAR = {"Mm", "Addmm", "Bmm", "Baddbmm", "Mv", "Addmv", "Matmul", "Linear", "Convolution", "Mul"}
# It is smooth and bounded in these, which leaves a bias of the order of the rounding's square.
_SMOOTH = {"Gelu", "Silu", "Mish", "Softplus", "Glu", "Tanh", "Sigmoid", "Softmax", "SafeSoftmax"}
_SMOOTH |= {"Elu", "Celu", "Hardswish"}
_NORMS = {"NativeLayerNorm", "NativeGroupNorm", "FusedRmsNorm", *BATCH_NORMS}


def reads_only_shape(use: Use) -> bool:
    operation = use.operation
    if use.name == "input" and operation.kind == "Convolution":
        return not operation.needs_grad[1]
    if use.name == "input" and operation.kind in BATCH_NORMS:
        return not (operation.settings["training"] or operation.needs_grad[1])
    return use.name == "self" and operation.kind in _SHAPE_OF_SELF


def ignores_strides(use: Use) -> bool:
    """Pooling gives its gradient the layout of its input, which is the default one if it has no strides."""
    in_order = all(outer >= inner for outer, inner in pairwise(use.stride))
    return use.operation.kind in _SHAPE_OF_SELF and in_order and (len(use.shape) < 3 or use.stride[1] > 1)


def bears_rounding(use: Use) -> bool:
    """False where backward compares, divides by or exponentiates the values, or might."""
    kind = use.operation.kind
    if kind.startswith("ScaledDotProduct"):
        return use.name in ("value", "output")
    if kind == "Pow":
        return use.operation.settings.get("exponent") in (2, 3)
    return kind in _LINEAR or kind in _SMOOTH or (kind in _NORMS and use.name == "input")


def cover(uses: Sequence[Use], length: int) -> bool:
    """Whether they read the whole storage. A part that none reads may hold anything, and spoil a range."""
    sizes: dict[int, int] = {}
    for use in uses:
        size = math.prod(size for size, stride in zip(use.shape, use.stride, strict=True) if stride)
        sizes[use.offset] = max(size, sizes.get(use.offset, 0))
    return sum(sizes.values()) >= length
