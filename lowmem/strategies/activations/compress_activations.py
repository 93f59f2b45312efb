"""CompressActivations: stores each activation in the fewest bits that serve all its uses in backward."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from lowmem.base.tensors import size_in_bytes
from lowmem.core.strategy import Context, Hooks, InternalHooks, Nesting, Strategy, as_code
from lowmem.errors import ConfigError, explains_positions
from lowmem.model.blocks import BlockName
from lowmem.saved_tensors.block_packer import BlockPacker, checked_names
from lowmem.saved_tensors.packing import Keep, Restore, Use
from lowmem.strategies.activations import masks
from lowmem.strategies.activations.indices import pack_indices
from lowmem.strategies.activations.quantizer import BATCH_NORMS, Quantizer, grouping_for
from lowmem.strategies.savings_check import PackingCheck

_LOSSLESS_ADVICE = (
    "Backward reads the values of nearly all that this model keeps. Use OffloadActivations() or "
    "checkpointing, which are exact too, or round the values with CompressActivations(bits=8)."
)
_ROUNDING_ADVICE = (
    "The rest must stay exact: the inputs of checkpoints and custom autograd functions, and values that "
    "backward divides by or exponentiates. OffloadActivations() moves those too."
)
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
# These tables say what each operation's backward reads. An operation that is not listed needs exact values.
_POOLS = ("AvgPool{}D", "AdaptiveAvgPool{}D", "MaxPool{}DWithIndices", "AdaptiveMaxPool{}D")
_SHAPE_OF_SELF = {
    *(pool.format(dims) for pool in (*_POOLS, "FractionalMaxPool{}D") for dims in (2, 3)),
    *(f"{mode}Pad{dims}D" for mode in ("Reflection", "Replication") for dims in (1, 2, 3)),
    *("Gather", "NllLoss", "NllLoss2D"),
}
# Backward is linear in these, so rounding without bias gives gradients without bias.
_LINEAR = {"Mm", "Addmm", "Bmm", "Baddbmm", "Mv", "Addmv", "Matmul", "Linear", "Convolution", "Mul"}
# It is smooth and bounded in these, which leaves a bias of the order of the rounding's square.
_SMOOTH = {"Gelu", "Silu", "Mish", "Softplus", "Glu", "Tanh", "Sigmoid", "Softmax", "SafeSoftmax"}
_SMOOTH |= {"Elu", "Celu", "Hardswish"}
_NORMS = {"NativeLayerNorm", "NativeGroupNorm", "FusedRmsNorm", *BATCH_NORMS}


@explains_positions
@dataclass(frozen=True, init=False, repr=False)
class CompressActivations(Strategy):
    """Keeps only what backward reads of each activation. Exact, unless `bits` is given.

    That is one bit for a ReLU's sign or a dropout mask, a byte for a max-pool's index, and nothing
    where only the shape is read, as by pooling and frozen convolutions.

    Args:
        bits: 8 or 4, to also round the values that backward does read, at random and without bias.
        blocks: Named as for `CheckpointBlocks`, to compress only what is saved inside them. By default, all.
    """

    _nesting = Nesting.ACTIVATIONS
    bits: int | None = None
    blocks: tuple[BlockName, ...] = ()

    def __init__(self, bits: int | None = None, *, blocks: BlockName | Sequence[BlockName] = ()) -> None:
        if bits is not None and (type(bits) is not int or bits not in (4, 8)):
            raise ConfigError(
                f"bits is {bits!r}, but activations are rounded to 8 or 4 bits. "
                "Give one of those, or leave it out to lose nothing."
            )
        object.__setattr__(self, "bits", bits)
        object.__setattr__(self, "blocks", checked_names(self, blocks))

    def __repr__(self) -> str:
        given = [] if self.bits is None else [f"bits={self.bits!r}"]
        blocks = [f"blocks=[{', '.join(map(as_code, self.blocks))}]"] if self.blocks else []
        return f"{type(self).__name__}({', '.join([*given, *blocks])})"

    @property
    def exact(self) -> bool:
        return self.bits is None

    def hooks(self, context: Context) -> Hooks:
        quantizer = None if self.bits is None else Quantizer(self.bits)
        advice = _LOSSLESS_ADVICE if self.exact else _ROUNDING_ADVICE
        check = PackingCheck(self, context, advice, of_blocks=bool(self.blocks))
        compressor = _Compressor(quantizer, check)
        hooks = InternalHooks(pack=compressor, around_forward=check.around_forward, state=quantizer)
        if not self.blocks:
            return hooks
        packer = BlockPacker(compressor, self, context.model, self.blocks)
        return replace(hooks, pack=packer, wrap=packer.wrappers, on_exit=packer.graph_breaks.reset)


class _Compressor:
    """The packer that chooses how to store an activation, from what all its uses need."""

    moves = False

    def __init__(self, quantizer: Quantizer | None, check: PackingCheck) -> None:
        self._quantizer, self._check = quantizer, check
        masks.clamps_that_include_bounds()  # It is asked now, since autograd cannot run inside its own hooks.

    def pack(self, tensor: Tensor, uses: Sequence[Use], keep: Keep, /) -> list[Restore]:
        def counted(part: Tensor) -> Restore:
            self._check.kept += size_in_bytes(part)
            return keep(part)

        self._check.seen += size_in_bytes(tensor)
        found = {use: masks.bounds_test_of(use, tensor.dtype) for use in uses}
        tests = {use: test for use, test in found.items() if test and test.fits(tensor)}
        shapes = [use for use in uses if _reads_only_shape(use)]
        reading = [use for use in uses if use not in tests and use not in shapes]
        values, exact = self._values(tensor, reading, counted) if reading else (None, False)
        # Exact values serve a bounds test too. Rounded ones may be on the wrong side of its bound.
        masked = {} if exact else {test: test.pack(tensor, counted) for test in dict.fromkeys(tests.values())}
        zeros = partial(torch.zeros, dtype=tensor.dtype, device=tensor.device)
        length = len(tensor)

        def restore_for(use: Use) -> Restore:
            if use in shapes and _ignores_strides(use):
                return lambda: zeros(1).expand(length)
            return masked.get(tests.get(use)) or values or partial(zeros, length)  # type: ignore[arg-type]

        return [restore_for(use) for use in uses]

    def _values(self, tensor: Tensor, uses: list[Use], keep: Keep) -> tuple[Restore, bool]:
        """How to restore the values, and whether that is exact."""
        if restore := _without_loss(tensor, uses, keep):
            return restore, True
        roundable = tensor.dtype in _FLOATS and all(map(_may_be_rounded, uses))
        grouping = (
            grouping_for(uses, len(tensor)) if roundable and _cover_storage(uses, len(tensor)) else None
        )
        if self._quantizer is not None and grouping is not None:
            return self._quantizer.pack(tensor, grouping, keep), False
        return keep(tensor), True


def _without_loss(tensor: Tensor, uses: list[Use], keep: Keep) -> Restore | None:
    if tensor.dtype == torch.bool:
        return masks.of_booleans(tensor, keep)
    if tensor.dtype == torch.int64:
        return pack_indices(tensor, uses, keep)
    may_be_mask = any(use.operation.kind == "Mul" and not use.requires_grad for use in uses)
    return masks.of_two_values(tensor, keep) if may_be_mask and tensor.dtype in _FLOATS else None


def _reads_only_shape(use: Use) -> bool:
    operation = use.operation
    if use.name == "input" and operation.kind == "Convolution":
        return not operation.needs_grad[1]
    if use.name == "input" and operation.kind in BATCH_NORMS:
        return not (operation.settings["training"] or operation.needs_grad[1])
    return use.name == "self" and operation.kind in _SHAPE_OF_SELF


def _ignores_strides(use: Use) -> bool:
    """Pooling gives its gradient the layout of its input, which is the default one if it has no strides."""
    in_order = all(outer >= inner for outer, inner in pairwise(use.stride))
    return use.operation.kind in _SHAPE_OF_SELF and in_order and (len(use.shape) < 3 or use.stride[1] > 1)


def _may_be_rounded(use: Use) -> bool:
    """False where backward compares, divides by or exponentiates the values, or might."""
    kind = use.operation.kind
    if kind.startswith("ScaledDotProduct"):
        return use.name in ("value", "output")
    if kind == "Pow":
        return use.operation.settings.get("exponent") in (2, 3)
    return kind in _LINEAR or kind in _SMOOTH or (kind in _NORMS and use.name == "input")


def _cover_storage(uses: Sequence[Use], length: int) -> bool:
    """Whether they read the whole storage. A part that none reads may hold anything, and spoil a range."""
    sizes: dict[int, int] = {}
    for use in uses:
        size = math.prod(size for size, stride in zip(use.shape, use.stride, strict=True) if stride)
        sizes[use.offset] = max(size, sizes.get(use.offset, 0))
    return sum(sizes.values()) >= length
