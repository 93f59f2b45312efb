"""Follows the cut dimension through one run of a program on fake tensors."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from fractions import Fraction
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lowmem._torch.modes import TorchDispatchMode
from lowmem._torch.operators import SIZE_ARGUMENTS, arguments_by_name, name_of, written_arguments
from lowmem.base.nested import tensors_in
from lowmem.base.tensors import storage_of
from lowmem.model.locality import Axis, CutCall, NotLocal, axis_after
from lowmem.strategies.tiles.program import Untileable

_DEVICE = torch.ops.prim.device.default
_SIZES = SIZE_ARGUMENTS - {"stride", "start"} | {"output_size"}


class AxisTrace(TorchDispatchMode):
    """The axis of every tensor, for inputs whose first has `length` positions.

    Attributes:
        steps: What each operator did, apart from that length. Runs with equal steps do the same everywhere.
        every: All the axes that were seen.
        norms: That of each norm's input.
        wraps: Whether it pads circularly.
        draws: Whether it draws random numbers for each position, and whether it draws some for all at once.
        reads_values: Whether a tensor that is not cut, such as a buffer, may steer it.
    """

    def __init__(self, length: int, input_axes: list[Axis | None]) -> None:
        super().__init__()
        self.length, self._input_axes = length, input_axes
        self.steps: list[Any] = []
        self.every: list[Axis] = []
        self.norms: list[Axis] = []
        self.wraps, self.draws, self.reads_values = False, [False, False], False
        self._axes: dict[int, Axis | None] = {}  # The indices of a pool have None.
        self._views: defaultdict[int, list[Tensor]] = defaultdict(list)  # It keeps the ids in use.
        self._is_paused = False

    @contextmanager
    def following(self, inputs: list[Tensor]) -> Iterator[None]:
        for tensor, axis in zip(inputs, self._input_axes, strict=True):
            if axis is not None:
                self._set(tensor, axis)
        try:
            with _CircularPadding(self), self:
                yield
        except NotLocal as reason:
            raise Untileable(str(reason)) from None

    def axis_of(self, tensor: Tensor) -> Axis | None:
        if id(tensor) not in self._axes and id(storage_of(tensor)) not in self._views:
            return None
        if (axis := self._axes.get(id(tensor))) is None:
            raise Untileable("it uses the indices of a pooling, or a view that lowmem cannot follow")
        return axis

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def note_norm(self, normalized: Tensor, output: Tensor, *, per_sample: bool) -> None:
        """A norm that will be given the whole input's statistics treats each position alone."""
        if (axis := self.axis_of(normalized)) is None or axis.dim in (1, 0 if per_sample else 1):
            raise NotLocal("it has a norm that does not run over the cut dimension")
        self.norms.append(axis.alone())
        self._set(output, axis)

    def note_circular_padding(self, tensor: Tensor, amounts: Any, output: Tensor) -> None:
        if (before := self.axis_of(tensor)) is not None:
            call = CutCall("circular_pad", {"pad": list(amounts)}, tensor, output, [(tensor, before)])
            self._set(output, axis := axis_after(call))
            self.wraps |= axis != before
            if axis != before and self.surplus(before.alone()):
                raise NotLocal("it pads circularly after an operation that changes the length unevenly")
            self.steps.append((tuple(amounts), self._outline(output, axis)))

    def surplus(self, axis: Axis) -> Fraction:
        """How much longer than its share of the input a tensor is. It is the same in every slab."""
        return axis.length - axis.scale * self.length

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_paused or func is _DEVICE:
            return func(*args, **kwargs)
        name, inputs = name_of(func), list(tensors_in((args, kwargs)))
        # A pool reshapes its indices, and autograd saves them.
        if name in ("detach", "squeeze") and self._axes.get(id(inputs[0]), True) is None:
            return self._set_unusable(func(*args))
        axes = [(each, self.axis_of(each)) for each in inputs]
        is_cut = any(axis for _, axis in axes) and not name.startswith("new_")
        if torch.Tag.data_dependent_output in func.tags:
            if is_cut:
                raise NotLocal("it reads the values of its activations")
            if self.draws[1]:
                raise NotLocal("a random draw decides what it runs, as in LayerDrop")
            self.reads_values = True
        output = func(*args, **kwargs)
        named, outputs = arguments_by_name(func, args, kwargs), list(tensors_in(output))
        if torch.Tag.nondeterministic_seeded in func.tags:
            self.draws[not is_cut] = True
        settings = [
            (key, value)
            for key, value in named.items()
            if next(tensors_in(value), None) is None and not (is_cut and key in _SIZES)
        ]
        if not is_cut:
            # A number that was computed in Python may depend on the length.
            constant = args[0].tolist() if name == "lift_fresh" else None
            self.steps.append((func, settings, constant, [each.shape for each in outputs]))
            return output
        axis = axis_after(CutCall(name, named, inputs[0], outputs[0], axes), func)
        if written_arguments(func):
            self._note_write(outputs[0], axis)
        for index, each in enumerate(outputs):
            if index and "pool" in name:
                self._set_unusable(each)
            elif not (index and "batch_norm" in name):
                self._set(each, axis)
        self.steps.append((func, settings, self._outline(outputs[0], axis)))
        return output

    def _note_write(self, target: Tensor, axis: Axis) -> None:
        """What is wrong in one view is wrong in all that share its memory."""
        for view in self._views.get(id(storage_of(target)), ()):
            own = self._axes[id(view)]
            if own is None or (own.length, own.scale) != (axis.length, axis.scale):
                raise NotLocal("it writes in place into some of the positions")
            left, right = max(own.left, axis.left), max(own.right, axis.right)
            self._axes[id(view)] = replace(own, left=left, right=right, meets_edge=axis.meets_edge)

    def _set(self, tensor: Tensor, axis: Axis) -> None:
        self._axes[id(tensor)] = axis
        self._views[id(storage_of(tensor))].append(tensor)
        self.every.append(axis)

    def _set_unusable(self, indices: Tensor) -> Tensor:
        self._axes[id(indices)] = None
        self._views[id(storage_of(indices))].append(indices)
        return indices

    def _outline(self, tensor: Tensor, axis: Axis) -> Any:
        others = [size for dim, size in enumerate(tensor.shape) if dim != axis.dim]
        return others, replace(axis, length=0), self.surplus(axis)


class _CircularPadding(TorchFunctionMode):
    """torch makes it of copies between slices, which would hide what it is."""

    def __init__(self, trace: AxisTrace) -> None:
        super().__init__()
        self._trace = trace

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        named = dict(zip(("input", "pad", "mode"), args, strict=False)) | kwargs if func is F.pad else {}
        if named.get("mode") != "circular":
            return func(*args, **kwargs)
        with self._trace.paused():
            output = func(*args, **kwargs)
        self._trace.note_circular_padding(named["input"], named["pad"], output)
        return output
