"""Runs a rehearsal's operators at their true sizes, without the memory or the arithmetic of the large ones.

A large floating-point result is a fake tensor. Whatever is small stays real, so code that reads a mask, a
length or a router's choice still runs. A small result of a fake tensor gets made-up values.
"""

from typing import Any

import torch
from torch import Tensor

from lowmem._torch.modes import NEEDS_VALUES, fake_mode, is_fake
from lowmem._torch.operators import COLLECTIVE_NAMESPACES, written_arguments
from lowmem._torch.shape_rules import rule_for
from lowmem.base.nested import map_tensors, tensors_in
from lowmem.measuring.workspaces import workspace_bytes

aten = torch.ops.aten
_PRODUCTS = {aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default}
_LOOKUPS = {aten.embedding.default, aten.index_select.default, aten.index.Tensor}
_RESAMPLING = ("convolution", "upsample", "repeat", "cdist", "im2col", "rnn")


class Hollow:
    """Runs operators so that no floating-point result takes more than `largest` bytes.

    With the `dry_mode` of a dry run, every result is a fake tensor of that mode.
    """

    def __init__(self, largest: float, dry_mode: Any = None) -> None:
        self._largest, self._mode, self._is_dry = largest, dry_mode or fake_mode(), dry_mode is not None

    def run(self, func: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
        if self._is_dry:
            return self._without_values(func, args, kwargs)
        if func.namespace in COLLECTIVE_NAMESPACES:  # No other process would answer.
            return self._without_values(func, args, kwargs)
        if not any(map(is_fake, inputs)):
            return self._on_real_inputs(func, args, kwargs, inputs)
        try:
            output = self._without_values(func, args, kwargs)
        except NEEDS_VALUES:
            return func(*map_tensors(_with_values, args), **map_tensors(_with_values, kwargs))
        if func.is_view:
            return output
        if written_arguments(func) or torch.Tag.inplace_view in func.tags:
            return args[0] if isinstance(output, Tensor) and "out" not in kwargs else output
        return map_tensors(lambda each: each if self._is_large(each) else _with_values(each), output)

    def like(
        self, shape: tuple[int, ...], stride: tuple[int, ...], dtype: torch.dtype, device: Any
    ) -> Tensor:
        """A tensor of this layout, whose values mean nothing."""
        with self._mode:
            fake = torch.empty_strided(shape, stride, dtype=dtype, device=device)
        return fake if self._is_dry or self._is_large(fake) else _with_values(fake)

    def _on_real_inputs(self, func: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
        if not func.is_view and not written_arguments(func) and self._may_be_large(func, inputs):
            try:
                output = self._without_values(func, args, kwargs)
            except Exception:  # It reads values, or has no rule for its shapes.
                return func(*args, **kwargs)
            if any(each.is_floating_point() and self._is_large(each) for each in tensors_in(output)):
                return output
            if inputs and workspace_bytes(func, args, output, inputs[0].device) > self._largest:
                return map_tensors(_with_values, output)
        return func(*args, **kwargs)

    def _without_values(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        # Faking a tensor that has a graph would make autograd nodes, whose numbers tell the blocks apart.
        args, kwargs = map_tensors(lambda each: each if is_fake(each) else each.detach(), (args, kwargs))
        with self._mode:
            return rule_for(func)(*args, **kwargs)

    def _may_be_large(self, func: Any, inputs: list[Tensor]) -> bool:
        """Fake tensors are slow, so they are asked only if an operator's inputs leave a doubt."""
        if func in _PRODUCTS:
            left, right = inputs[-2:]
            return left.shape[:-1].numel() * right.shape[-1] * left.element_size() > self._largest
        if func in _LOOKUPS and len(inputs) > 1 and inputs[0].numel():
            row_bytes = inputs[0].element_size() * inputs[0].numel() // min(inputs[0].shape[:1], default=1)
            return inputs[1].numel() * row_bytes > self._largest or self._is_large(inputs[0])
        if any(part in func.__name__ for part in _RESAMPLING):
            return self._largest < torch.inf
        return any(each.is_floating_point() and self._is_large(each) for each in inputs)

    def _is_large(self, tensor: Tensor) -> bool:
        return tensor.numel() * tensor.element_size() > self._largest


def _with_values(tensor: Tensor) -> Tensor:
    """Scores are random, so that a router spreads its tokens. Masks keep all, and indices are valid."""
    if not is_fake(tensor):
        return tensor
    length = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    flat = torch.empty(max(length, 0), dtype=tensor.dtype, device=tensor.device)
    if tensor.is_floating_point():
        flat.uniform_()
    else:
        flat.fill_(tensor.dtype == torch.bool)
    return flat.as_strided(tensor.shape, tensor.stride())
