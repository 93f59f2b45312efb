"""Runs a norm on a tile with the statistics of the whole.

A tile has the shape (samples, channels, *positions), and each statistic has the shape (channels,).
InstanceNorm and GroupNorm are a BatchNorm of one sample, in which each instance or group is a channel.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lowmem.strategies.tiles.slabs.axis_trace import AxisTrace
from lowmem.strategies.tiles.splitting import Part


@dataclass
class NormCall:
    """The arguments of F.batch_norm.

    Attributes:
        counted: The part of the input that no other tile counts, if that is not all of it.
        added_dims: How many dimensions the input has more than the tensor that the model normalizes.
    """

    input: Tensor
    running_mean: Tensor | None
    running_var: Tensor | None
    weight: Tensor | None = None
    bias: Tensor | None = None
    training: bool = False
    momentum: float = 0.1
    eps: float = 1e-5
    counted: Part | None = None
    added_dims: int = 0

    def count_only(self, part: Part | None) -> None:
        self.counted = part and part._replace(dim=part.dim + self.added_dims)

    def moments(self) -> "Moments":
        return Moments(self.input if self.counted is None else self.counted.of(self.input.detach()))

    def normalize(self, moments: "Moments", sums: "GradientSums | None" = None) -> Tensor:
        """The call's output under these statistics. `sums` is needed only if a backward will follow."""
        tensors = self.input, self.weight, self.bias, sums.anchor if sums else None
        return _WholeBatchNorm.apply(*tensors, moments, sums, self.eps, self.counted)


Normalize = Callable[[int, NormCall], Tensor]
_STATISTICS = ("running_mean", "running_var")
_PARAMETERS = {
    F.batch_norm: ("input", *_STATISTICS, "weight", "bias", "training", "momentum", "eps"),
    torch.batch_norm: ("input", "weight", "bias", *_STATISTICS, "training", "momentum", "eps"),
    F.instance_norm: ("input", *_STATISTICS, "weight", "bias", "use_input_stats", "momentum", "eps"),
    torch.instance_norm: ("input", "weight", "bias", *_STATISTICS, "use_input_stats", "momentum", "eps"),
    F.group_norm: ("input", "num_groups", "weight", "bias", "eps"),
    torch.group_norm: ("input", "num_groups", "weight", "bias", "eps"),
}


class NormOverride(TorchFunctionMode):
    """Hands each norm that would use a tile's own statistics to `normalize`, with its index.

    Args:
        in_slabs: Whether samples are cut, so that InstanceNorm and GroupNorm count too.
        trace: If given, it is told of each norm, and sees nothing of how that is computed.
    """

    def __init__(self, normalize: Normalize, in_slabs: bool = False, trace: AxisTrace | None = None) -> None:
        super().__init__()
        self._normalize, self._in_slabs, self._trace = normalize, in_slabs, trace
        self.calls = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, names = kwargs or {}, _PARAMETERS.get(func)
        if names is None or not ("training" in names or self._in_slabs):
            return func(*args, **kwargs)
        given = dict(zip(names, args, strict=False)) | {
            name: kwargs[name] for name in names if name in kwargs
        }
        if not (given.get("training", False) if "training" in names else given.pop("use_input_stats", True)):
            return func(*args, **kwargs)
        run = (
            self._of_batch
            if "training" in names
            else self._of_groups
            if "num_groups" in names
            else self._of_each
        )
        self.calls += 1
        if self._trace is None:
            return run(**given)
        with self._trace.paused():
            output = run(**given).clone()  # It would be a view of a tensor that the trace has not seen.
        self._trace.note_norm(given["input"], output, per_sample="training" not in names)
        return output

    def _of_batch(self, **given: Any) -> Tensor:
        return self._normalize(self.calls - 1, NormCall(**given))

    def _of_each(self, input: Tensor, **given: Any) -> Tensor:
        affine = {
            name: given[name].repeat(len(input)) for name in ("weight", "bias") if given.get(name) is not None
        }
        merged = input.reshape(1, -1, *input.shape[2:])
        return self._of_batch(input=merged, **dict.fromkeys(_STATISTICS) | given | affine).reshape(
            input.shape
        )

    def _of_groups(
        self, input: Tensor, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
    ) -> Tensor:
        if input.is_cuda and torch.is_autocast_enabled("cuda") and input.element_size() < 4:
            input = input.float()  # CUDA's autocast runs GroupNorm in fp32.
        groups = input.reshape(1, len(input) * num_groups, -1, *input.shape[2:])
        call = NormCall(groups, None, None, eps=eps, added_dims=1)
        output, by_channel = (
            self._normalize(self.calls - 1, call).reshape(input.shape),
            (-1, *[1] * (input.ndim - 2)),
        )
        output = output if weight is None else output * weight.view(by_channel)
        return (output if bias is None else output + bias.view(by_channel)).to(input.dtype)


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
        for running, of_whole in ((mean, self.mean), (variance, unbiased)):
            if running is not None:
                value = of_whole.view(-1, len(running)).mean(0)  # InstanceNorm averages over the samples.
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
        counted: Part | None,
    ) -> Tensor:
        ctx.save_for_backward(tile, weight)
        ctx.moments, ctx.sums, ctx.eps, ctx.counted = moments, sums, eps, counted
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
            wide, scale = scale.dtype, scale.view(-1, *[1] * (tile.ndim - 2))
            if ctx.counted is None:
                of_tile = moments.normalize(tile.to(wide), of_weight, of_bias, ctx.eps)
                of_tile.addcmul_(gradient.to(wide), scale)
            else:  # A position gets the others' share once, from the tile that counts it.
                of_tile = gradient * scale
                share = moments.normalize(ctx.counted.of(tile).to(wide), of_weight, of_bias, ctx.eps)
                ctx.counted.of(of_tile).add_(share)
            affine = None if sums.handed_on else sums.totals
        else:
            affine = _sums_of(gradient, tile, moments.mean, inverse_deviation, ctx.eps)
            sums.totals = affine if sums.totals is None else sums.totals + affine
        wanted = [affine is not None and needed for needed in ctx.needs_input_grad[1:3]]
        return of_tile, *(affine[i].clone() if wanted[i] else None for i in (0, 1)), *[None] * 5  # type: ignore[index]


def _sums_of(gradient: Tensor, tile: Tensor, mean: Tensor, inverse_deviation: Tensor, eps: float) -> Tensor:
    if tile.is_cpu and tile.is_contiguous() != gradient.is_contiguous():
        # For one sample, the CPU's kernel can take a channels-last tensor for a contiguous one.
        tile, gradient = tile.contiguous(), gradient.contiguous()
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
