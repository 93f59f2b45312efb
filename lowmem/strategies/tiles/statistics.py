"""One BatchNorm call's sums over the whole batch, gathered tile by tile, and their use."""

from typing import Any

import torch
from torch import Tensor


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


class Moments:
    """The mean and biased variance of each channel."""

    def __init__(self, tile: Tensor) -> None:
        tile = tile.detach()
        self.count = tile.numel() // tile.shape[1]
        self.mean, self.variance = (tile.new_zeros(tile.shape[1], dtype=_wide(tile)) for _ in range(2))
        if self.count == 1:
            self.mean += tile.flatten()
            return
        # BatchNorm's own kernel is several times faster than var_mean, and sums 16-bit values in fp32.
        torch.native_batch_norm(tile, None, None, self.mean, self.variance, True, 1.0, 1e-5)
        self.variance *= (self.count - 1) / self.count

    def merge(self, other: "Moments") -> None:
        """Chan's formula, which never subtracts squares and so holds far from a mean of zero."""
        self.count += other.count
        share, shift = other.count / self.count, other.mean - self.mean
        self.mean = self.mean + shift * share
        self.variance = torch.lerp(self.variance, other.variance, share) + shift.square() * (
            share * (1 - share)
        )

    def update_running(self, mean: Tensor | None, variance: Tensor | None, momentum: float) -> None:
        unbiased = self.variance * (self.count / max(1, self.count - 1))
        for running, value in ((mean, self.mean), (variance, unbiased)):
            if running is not None:
                # Like the kernel, this leaves the version alone, which a graph that saved the buffer checks.
                running.data.copy_(torch.lerp(running.to(value.dtype), value, momentum))

    def normalize(self, tile: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
        weight, bias = (None if each is None else each.to(self.mean.dtype) for each in (weight, bias))
        return torch.native_batch_norm(tile, weight, bias, self.mean, self.variance, False, 0.0, eps)[0]


class GradientSums:
    """Over the batch, the sums of the output's gradient, and of its product with the normalized input.

    They are the gradients of the bias and the weight, and all that one sample needs of the others.
    """

    def __init__(self) -> None:
        self.totals: Tensor | None = None
        self.complete = False
        self.handed_on = False

    def add(self, sums: Tensor) -> None:
        self.totals = sums if self.totals is None else self.totals + sums


class WholeBatchNorm(torch.autograd.Function):
    """BatchNorm of one tile. Its backward adds to `sums` until they are complete, and then uses them."""

    @staticmethod
    def forward(
        ctx: Any,
        tile: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        anchor: Tensor | None,
        moments: Moments,
        sums: GradientSums,
        eps: float,
    ) -> Tensor:
        ctx.save_for_backward(tile, weight)
        ctx.moments, ctx.sums, ctx.eps = moments, sums, eps
        return moments.normalize(tile, weight, bias, eps)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (tile, weight), moments, sums = ctx.saved_tensors, ctx.moments, ctx.sums
        inverse_deviation = (moments.variance + ctx.eps).rsqrt()
        of_tile = affine = None
        if sums.complete and sums.totals is not None:
            scale = inverse_deviation if weight is None else inverse_deviation * weight
            of_weight, of_bias = sums.totals * (scale / -moments.count)
            # In fp32, since the other samples' share is too small to survive being added in 16 bits.
            of_tile = moments.normalize(tile.to(scale.dtype), of_weight, of_bias, ctx.eps)
            of_tile.addcmul_(gradient.to(scale.dtype), scale.view(-1, *[1] * (tile.ndim - 2)))
            affine = None if sums.handed_on else sums.totals
        else:
            affine = _sums_of(gradient, tile, moments.mean, inverse_deviation, ctx.eps)
            sums.add(affine)
        wanted = [affine is not None and needed for needed in ctx.needs_input_grad[1:3]]
        return of_tile, *(affine[i].clone() if wanted[i] else None for i in (0, 1)), *[None] * 4  # type: ignore[index]


def _sums_of(gradient: Tensor, tile: Tensor, mean: Tensor, inverse_deviation: Tensor, eps: float) -> Tensor:
    _, *sums = torch.ops.aten.native_batch_norm_backward(
        gradient,
        tile,
        torch.ones_like(mean),
        None,
        None,
        mean,
        inverse_deviation,
        True,
        eps,
        [False, True, True],
    )
    return torch.stack(sums)
