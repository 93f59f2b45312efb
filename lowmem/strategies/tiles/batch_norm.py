"""Runs BatchNorm on a tile with the whole batch's statistics.

A tile has the shape (samples, channels, *positions), and each statistic has the shape (channels,).
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


@dataclass
class NormCall:
    """The arguments of F.batch_norm."""

    input: Tensor
    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None = None
    bias: Tensor | None = None
    training: bool = False
    momentum: float = 0.1
    eps: float = 1e-5

    def normalize(self, moments: "Moments", sums: "GradientSums | None" = None) -> Tensor:
        """The call's output under these statistics. `sums` is needed only if a backward will follow."""
        anchor = sums.anchor if sums else None
        return _WholeBatchNorm.apply(self.input, self.weight, self.bias, anchor, moments, sums, self.eps)


Normalize = Callable[[int, NormCall], Tensor]
_BUILTIN_ORDER = ("input", "weight", "bias", "running_mean", "running_var", "training", "momentum", "eps")


class BatchNormOverride(TorchFunctionMode):
    """Hands each BatchNorm call that would use a tile's own statistics to `normalize`, with its index."""

    def __init__(self, normalize: Normalize) -> None:
        super().__init__()
        self._normalize = normalize
        self.calls = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, call = kwargs or {}, None
        if func is F.batch_norm:
            call = NormCall(*args, **kwargs)
        elif func is torch.batch_norm:
            given = dict(zip(_BUILTIN_ORDER, args, strict=False)) | kwargs
            call = NormCall(**{name: given[name] for name in _BUILTIN_ORDER})
        if call is None or not call.training:
            return func(*args, **kwargs)
        self.calls += 1
        return self._normalize(self.calls - 1, call)


class Moments:
    """The mean and biased variance of each channel, over the tiles that have been merged so far."""

    def __init__(self, tile: Tensor) -> None:
        tile = tile.detach()
        self.count = tile.numel() // tile.shape[1]
        wide = torch.promote_types(tile.dtype, torch.float32)
        self.mean, self.variance = (tile.new_zeros(tile.shape[1], dtype=wide) for _ in range(2))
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
    """The two sums over the batch that one sample's gradient needs of the other samples.

    Attributes:
        totals: The sums of the output's gradient times the normalized input, and of that gradient alone,
            in the shape (2, channels). They are also the gradients of the weight and the bias.
        anchor: While they are gathered, a tensor whose gradient takes backward as far as this call.
        complete: Whether every tile has been added.
        handed_on: Whether the weight and the bias have been given their gradients.
    """

    def __init__(self) -> None:
        self.totals: Tensor | None = None
        self.anchor: Tensor | None = None
        self.complete = False
        self.handed_on = False


class _WholeBatchNorm(torch.autograd.Function):
    """BatchNorm of one tile. Its backward adds to `sums` until they are complete, and then uses them."""

    @staticmethod
    def forward(
        ctx: Any,
        tile: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        anchor: Tensor | None,
        moments: Moments,
        sums: GradientSums | None,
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
            sums.totals = affine if sums.totals is None else sums.totals + affine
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
