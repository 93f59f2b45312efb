"""Which operators are local along a dimension, and how far each one reads beside a position.

Think of a program that runs on a slab of its input, as if the slab were all there is. Each tensor is then a
slab of what the whole input would give, but for some elements at both ends, which have read padding where
the whole has values. The rules here count those elements, from an operator's arguments and shapes alone.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache
from typing import Any

from numpy import float32
from torch import Tensor

from lowmem._torch.operators import (
    ALONG_A_DIM,
    BATCH_NORMS,
    ELEMENT_WISE,
    RESHAPES,
    arguments_by_name,
    is_pointwise,
    name_of,
)


class NotLocal(Exception):
    """The error for an operator whose result on a slab is no slab of its result. It says why."""


@dataclass(frozen=True)
class Axis:
    """Where the positions of the cut dimension lie in a tensor.

    Attributes:
        dim: It has the size outer * length * inner, since a reshape may have merged others into it.
        scale: How many positions the tensor has for each of the program's input.
        left: How many at its start are wrong in a slab that does not begin where the input does.
        right: The same for its end.
        meets_edge: Whether an operator so far treats the input's edge in a way of its own.
    """

    dim: int
    length: int
    scale: Fraction = Fraction(1)
    left: int = 0
    right: int = 0
    outer: int = 1
    inner: int = 1
    meets_edge: bool = False

    def alone(self) -> "Axis":
        """The same, as all of its dimension. Each inner element counts as a position, as after upsampling."""
        if self.outer != 1:
            raise NotLocal("it merges the cut dimension with one before it")
        each = self.inner
        length, scale, left, right = (each * one for one in (self.length, self.scale, self.left, self.right))
        return replace(self, length=length, scale=scale, left=left, right=right, inner=1)  # type: ignore[arg-type]

    def padded(self, before: int, after: int, *, wraps: bool = False) -> "Axis":
        """Negative amounts crop."""
        axis = self.alone()
        return replace(
            axis,
            length=axis.length + before + after,
            left=max(0, axis.left + before),
            right=max(0, axis.right + after),
            meets_edge=axis.meets_edge or (bool(before or after) and not wraps),
        )

    def through_window(self, extent: int, stride: int, padding: int, length: int) -> "Axis":
        """Output j reads from j * stride - padding, over `extent` positions."""
        axis = self.alone()
        last_right = (axis.length - axis.right + padding - extent) // stride
        overhangs = padding > 0 or (length - 1) * stride + extent > axis.length
        return replace(
            axis,
            length=length,
            scale=axis.scale / stride,
            left=-(-(axis.left + padding) // stride),
            right=max(0, length - 1 - last_right),
            meets_edge=axis.meets_edge or overhangs,
        )

    def spread(self, extent: int, stride: int, padding: int, length: int) -> "Axis":
        """Input i adds to the outputs from i * stride - padding, over `extent` positions."""
        axis = self.alone()
        return replace(
            axis,
            length=length,
            scale=axis.scale * stride,
            left=max(0, (axis.left - 1) * stride - padding + extent),
            right=max(0, length - (axis.length - axis.right) * stride + padding),
            meets_edge=axis.meets_edge or extent != stride or padding > 0,
        )


@dataclass(frozen=True)
class CutCall:
    """An operator's call on tensors of which some have the axis.

    Attributes:
        first: Its first tensor argument.
        output: Its first result.
        axes: Every tensor argument, with its axis or None.
    """

    name: str
    arguments: dict[str, Any]
    first: Tensor
    output: Tensor
    axes: list[tuple[Tensor, Axis | None]]

    def only_axis(self) -> Axis:
        """That of the first argument, where the others must be the same for all positions."""
        (_, axis), *others = self.axes
        if axis is None or any(each is not None for _, each in others):
            raise NotLocal(f"`{self.name}` relates all positions to each other")
        return axis

    def setting(self, name: str, index: int, default: int) -> int:
        """One side's entry of an argument such as `stride`, which may be given once for all sides."""
        values = self.arguments.get(name) or [default]
        return int(values if isinstance(values, int) else values[index if len(values) > 1 else 0])


Rule = Callable[[CutCall], Axis]


def _joined(axes: list[Axis]) -> Axis:
    if len({(each.outer, each.inner) for each in axes}) > 1:
        axes = [each.alone() for each in axes]
    if len({(each.dim, each.length, each.scale) for each in axes}) > 1:
        raise NotLocal("it combines tensors whose positions do not line up")
    left, right = max(each.left for each in axes), max(each.right for each in axes)
    return replace(axes[0], left=left, right=right, meets_edge=any(each.meets_edge for each in axes))


def _element_wise(call: CutCall) -> Axis:
    ndim = call.output.ndim
    axis = _joined([replace(own, dim=own.dim + ndim - each.ndim) for each, own in call.axes if own])
    for each, own in call.axes:
        if own is None and each.ndim >= ndim - axis.dim and each.shape[axis.dim - ndim] != 1:
            raise NotLocal("it uses a tensor that differs from position to position, as a table of them does")
    return axis


def _reshaped(call: CutCall) -> Axis:
    axis, old, new = call.only_axis(), call.first.shape, call.output.shape
    before, after = math.prod(old[: axis.dim]) * axis.outer, math.prod(old[axis.dim + 1 :]) * axis.inner
    for dim in range(len(new)):
        outer, inner = Fraction(before, math.prod(new[:dim])), Fraction(after, math.prod(new[dim + 1 :]))
        if outer.denominator == inner.denominator == 1 and call.first.dtype == call.output.dtype:
            return replace(axis, dim=dim, outer=int(outer), inner=int(inner))
    raise NotLocal("it reshapes the cut dimension into several, as windows and patches do")


def _permuted(call: CutCall) -> Axis:
    axis, ndim = call.only_axis(), call.first.ndim
    order = [each % ndim for each in call.arguments.get("dims", range(ndim))]
    if call.name != "permute":
        first, second = call.arguments.get("dim0", 0) % ndim, call.arguments.get("dim1", -1) % ndim
        order[first], order[second] = second, first
    return replace(axis, dim=order.index(axis.dim))


def _along_other_dims(call: CutCall) -> Axis:
    axis, ndim = call.only_axis(), call.first.ndim
    given = call.arguments.get("dim", call.arguments.get("dims"))
    dims = [each % ndim for each in ([given] if isinstance(given, int) else given or range(ndim))]
    if axis.dim not in dims:
        return replace(axis, dim=axis.dim - sum(each < axis.dim for each in dims) * (call.output.ndim < ndim))
    if call.name != "slice":
        raise NotLocal(f"`{call.name}` runs along the cut dimension")
    axis, step = axis.alone(), call.arguments["step"]
    start, end, _ = slice(call.arguments["start"], call.arguments["end"]).indices(axis.length)
    return axis.padded(-start, end - axis.length).through_window(1, step, 0, call.output.shape[axis.dim])


def _concatenated(call: CutCall) -> Axis:
    axes, dim = [own for each, own in call.axes if each.numel()], call.arguments["dim"] % call.output.ndim
    if None in axes:
        raise NotLocal("it concatenates a tensor that is not cut")
    axis = _joined(axes)  # type: ignore[arg-type]
    if call.name == "cat" and dim == axis.dim:
        raise NotLocal("it concatenates along the cut dimension")
    return replace(axis, dim=axis.dim + (call.name == "stack" and dim <= axis.dim))


def _normalized(call: CutCall) -> Axis:
    axis = call.only_axis()
    if call.name in ("native_layer_norm", "fused_rms_norm"):
        spans = axis.dim >= call.first.ndim - len(call.arguments["normalized_shape"])
    else:
        spans = axis.dim == 1 or call.arguments.get("training", False)
    if spans:
        raise NotLocal(f"`{call.name}` runs along the cut dimension")
    return axis


def _multiplied(call: CutCall) -> Axis:
    *added, (_, left), (_, right) = call.axes
    rows, axis = call.output.ndim - 2, left or right
    if left and right and left.dim == right.dim < rows:
        axis = _joined([left, right])
    elif axis is None or (left and right) or axis.dim != rows + (left is None):
        raise NotLocal("a matrix product runs along the cut dimension, as attention's do")
    return _element_wise(replace(call, axes=[(call.output, axis), *added]))


def _looked_up(call: CutCall) -> Axis:
    if call.arguments["scale_grad_by_freq"]:
        raise NotLocal("its embedding scales gradients by each index's frequency in the whole input")
    return replace(call, axes=call.axes[::-1]).only_axis()


def _convolved(call: CutCall) -> Axis:
    axis = call.only_axis()
    if axis.dim == 0:
        return axis
    if (side := axis.dim - 2) < 0:
        raise NotLocal("a convolution mixes the cut dimension, which holds its channels")
    extent = (call.arguments["weight"].shape[axis.dim] - 1) * call.setting("dilation", side, 1) + 1
    step = axis.spread if call.arguments["transposed"] else axis.through_window
    stride, padding = call.setting("stride", side, 1), call.setting("padding", side, 0)
    return step(extent, stride, padding, call.output.shape[axis.dim])


def _side_of(call: CutCall) -> tuple[Axis, int, int]:
    """The axis, its place among the last dimensions that the operator works on, and how many those are."""
    axis, sides = call.only_axis(), next((n for n in (1, 2, 3) if f"{n}d" in call.name), 2)
    return axis, axis.dim - (call.first.ndim - sides), sides


def _pooled(call: CutCall) -> Axis:
    axis, side, _ = _side_of(call)
    if side < 0:
        return axis
    size = call.setting("kernel_size", side, 1)
    extent, stride = (size - 1) * call.setting("dilation", side, 1) + 1, call.setting("stride", side, size)
    return axis.through_window(extent, stride, call.setting("padding", side, 0), call.output.shape[axis.dim])


def _padded(call: CutCall) -> Axis:
    axis, amounts = call.only_axis(), call.arguments.get("pad") or call.arguments["padding"]
    at = 2 * (call.first.ndim - 1 - axis.dim)
    before, after = amounts[at : at + 2] or (0, 0)
    if not (before or after):
        return axis
    padded = axis.padded(before, after, wraps=call.name == "circular_pad")
    # A mirrored edge reads inwards, so a slab that is right that far must reach further at its other end.
    mirrored = 1 + max(before, after) if call.name.startswith("reflection") else 0
    return replace(padded, left=padded.left + mirrored, right=padded.right + mirrored)


def _resampled(call: CutCall) -> Axis:
    axis, side, sides = _side_of(call)
    if side < 0:
        return axis
    axis, length = axis.alone(), call.output.shape[axis.dim]
    given = call.arguments.get("scales" if sides == 1 else f"scales_{'dhw'[3 - sides + side]}")
    factor = Fraction(given) if given else Fraction(length, axis.length)
    if call.arguments.get("align_corners") or 1 not in (factor.numerator, factor.denominator):
        raise NotLocal("it resizes by a factor that is not whole, or with align_corners=True")
    if "nearest" in call.name and float32(1 / factor) * float32(factor) < 1:
        raise NotLocal(f"it resizes by {factor}, which torch rounds differently from position to position")
    radius, each = 2 if "cubic" in call.name else int("linear" in call.name), factor.numerator
    if factor < 1:
        return axis.through_window(factor.denominator + 2 * radius, factor.denominator, radius, length)
    return axis.spread(each * (1 + 2 * radius), each, each * radius, length)


def _shuffled(call: CutCall) -> Axis:
    axis, side, _ = _side_of(call)
    if side == -1:
        raise NotLocal("it moves the cut dimension, which holds its channels, into pixels")
    if side < 0:
        return axis
    factor = call.arguments.get("upscale_factor") or call.arguments["downscale_factor"]
    step = axis.spread if call.name == "pixel_shuffle" else axis.through_window
    return step(factor, factor, 0, call.output.shape[axis.dim])


def _each_side(*patterns: str) -> list[str]:
    return [pattern.format(sides) for pattern in patterns for sides in (1, 2, 3)]


_MADE_ALIKE = ["empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like"]
_SMOOTH = [f"upsample_{name}" for name in ("linear1d", "bilinear2d", "bicubic2d", "trilinear3d")]
_RULES: dict[str, Rule] = {
    **dict.fromkeys(
        [*ELEMENT_WISE, *_MADE_ALIKE, "expand", "alias", "detach", "clone", "to_copy"], _element_wise
    ),
    **dict.fromkeys(("view_as_real", "view_as_complex"), CutCall.only_axis),
    **dict.fromkeys([*RESHAPES, "squeeze", "unsqueeze"], _reshaped),
    **dict.fromkeys(("t", "transpose", "permute"), _permuted),
    **dict.fromkeys(ALONG_A_DIM - {"gather", "scatter", "scatter_add"}, _along_other_dims),
    **dict.fromkeys(("cat", "stack"), _concatenated),
    **dict.fromkeys([*BATCH_NORMS, "native_batch_norm_legit_no_training"], _normalized),
    **dict.fromkeys(("native_layer_norm", "fused_rms_norm"), _normalized),
    **dict.fromkeys(("mm", "addmm", "bmm", "baddbmm"), _multiplied),
    **dict.fromkeys(_each_side("avg_pool{}d", "max_pool{}d_with_indices"), _pooled),
    **dict.fromkeys(_each_side("reflection_pad{}d", "replication_pad{}d", "constant_pad_nd"), _padded),
    **dict.fromkeys([*_each_side("upsample_nearest{}d", "upsample_nearest_exact{}d"), *_SMOOTH], _resampled),
    **dict.fromkeys(("pixel_shuffle", "pixel_unshuffle"), _shuffled),
    "circular_pad": _padded,
    "embedding": _looked_up,
    "convolution": _convolved,
}


def axis_after(call: CutCall, operator: Any = None) -> Axis:
    """The axis of the call's results. It raises NotLocal if they have none."""
    if (rule := _RULES.get(call.name) if operator is None else _rule_for(operator)) is None:
        raise NotLocal(f"it uses `{call.name}`, which is not known to be local")
    if (axis := rule(call)).length < 2:
        raise NotLocal("it shrinks the cut dimension to one position")
    return axis


@cache
def _rule_for(operator: Any) -> Rule | None:
    return _element_wise if is_pointwise(operator) else _RULES.get(name_of(operator))


def overlap_share(operator: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> float | None:
    """A guess that needs no axis: the share of an input that its slabs must overlap. None if it is global.

    It takes positions to lie in the second of three dimensions, and pixels in the third of four or more.
    """
    rule, first = _rule_for(operator), inputs[0]
    if rule in (_element_wise, _reshaped, _permuted, _normalized, _concatenated, _looked_up, _shuffled):
        return 0.0
    if name_of(operator) in ("native_group_norm", "mm", "addmm", "new_empty"):
        return 0.0
    if rule is None or rule is _multiplied:
        return None
    named = arguments_by_name(operator, args, kwargs)
    if rule is _along_other_dims:
        dims = named.get("dim", named.get("dims"))
        dims = [dims] if isinstance(dims, int) else dims or [min(2, first.ndim - 2)]
        is_along = first.ndim > 2 and min(2, first.ndim - 2) in [each % first.ndim for each in dims]
        return None if is_along and name_of(operator) != "slice" else 0.0
    if first.ndim < 3 or named.get("align_corners"):
        return None if first.ndim > 2 else 0.0
    size = named["weight"].shape[2] if rule is _convolved else max(named.get("kernel_size") or [2])
    extent = (size - 1) * max(named.get("dilation") or [1]) + 1
    stride = max(named.get("stride") or [size if rule is _pooled else 1])
    return float(max(0, extent - stride) / first.shape[2])
