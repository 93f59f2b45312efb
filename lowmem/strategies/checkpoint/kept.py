"""The inputs that a checkpoint keeps, so that it can run again."""

import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lowmem._torch.autograd import active_pack_hook
from lowmem._torch.tensors import version
from lowmem.errors import LowmemError


class _Save(torch.autograd.Function):
    """Hands a tensor to the active saved-tensor hooks, such as an enclosing checkpoint's."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tensor: Tensor) -> Tensor:
        ctx.save_for_backward(tensor)
        return anchor.clone()


class Kept:
    """An input, with the values it had on entry.

    Nothing tells in advance whether a block, or the code around it, will change its input in place.
    So a spare copy is held until that is clear, and is kept only if it was needed.
    """

    __slots__ = (
        "__weakref__",
        "_changed",
        "_on_death",
        "_saved",
        "_spare",
        "_tensor",
        "_version",
        "requires_grad",
    )

    def __init__(self, tensor: Tensor, *, through_hooks: bool = True) -> None:
        self.requires_grad = tensor.requires_grad
        self._tensor: Tensor | None = tensor.clone() if tensor.is_inference() else tensor.detach()
        self._version = version(self._tensor)
        self._changed = False
        self._spare = self._tensor.clone() if _writable(tensor) else None
        self._saved = None
        if through_hooks and active_pack_hook() is not None:
            self._saved = _Save.apply(torch.empty(0, requires_grad=True), self._tensor)
        self._on_death: Any = weakref.ref(tensor, partial(_settle, weakref.ref(self)))

    @property
    def held_directly(self) -> bool:
        return self._saved is None

    def settle(self) -> None:
        """Choose between the input and its spare copy."""
        if self._on_death is None or self._tensor is None:
            return
        # BatchNorm's kernel writes its running statistics, and their version does not show it.
        may_be_statistics = (
            self._tensor.ndim == 1 and self._tensor.is_floating_point() and not self.requires_grad
        )
        if self._spare is not None and (may_be_statistics or version(self._tensor) != self._version):
            self._tensor, self._version = self._spare, version(self._spare)
            self._changed, self._saved = True, None
        elif self._saved is not None:
            self._tensor = None
        self._spare = self._on_death = None

    def value(self) -> Tensor:
        self.settle()
        if self._saved is not None:
            return self._saved.grad_fn.saved_tensors[0]
        assert self._tensor is not None
        if version(self._tensor) != self._version:
            raise LowmemError(
                f"An input of shape {tuple(self._tensor.shape)} to a checkpointed block was modified by an "
                "inplace operation well after the block ran, so the block cannot be recomputed. "
                "Write that operation out of place (x = x + y), or do not checkpoint this block."
            )
        return self._tensor

    def as_input(self) -> Tensor:
        """A tensor that a second run may treat as the first run did."""
        tensor = self.value().detach().requires_grad_(self.requires_grad)
        return tensor.clone() if self._changed else tensor


def _settle(reference: "weakref.ref[Kept]", _: object) -> None:
    if (kept := reference()) is not None:
        kept.settle()


def _writable(tensor: Tensor) -> bool:
    """False where torch itself refuses in-place writes: to weights, and to broadcast views."""
    if isinstance(tensor, torch.nn.Parameter) or (tensor.is_leaf and tensor.requires_grad):
        return False
    if tensor.layout != torch.strided or tensor.is_nested:
        return True
    return not any(step == 0 and size > 1 for step, size in zip(tensor.stride(), tensor.shape, strict=True))
