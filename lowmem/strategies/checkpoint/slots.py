"""What a checkpoint holds in place of a tensor: an input that it keeps, or a saved tensor that it drops."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lowmem._torch.autograd import active_pack_hook
from lowmem._torch.tensors import version
from lowmem.errors import LowmemError

_SAMPLE_TOLERANCE = 0.05  # Far above the noise of kernels that sum in no fixed order.


class _Save(torch.autograd.Function):
    """Hands a tensor to the active saved-tensor hooks, such as an enclosing checkpoint's."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tensor: Tensor) -> Tensor:
        ctx.save_for_backward(tensor)
        return anchor.clone()


class Kept:
    """An input of a checkpoint, with the values that it had on entry.

    Nothing tells in advance whether a block, or the code around it, will change its input in place.
    So a spare copy is held until that is clear, and is kept only if it was needed.
    """

    # With slots, `copy_structure` treats it as a leaf.
    __slots__ = ("__weakref__", "_changed", "_on_death", "_saved", "_spare", "_tensor", "_trains", "_version")

    def __init__(self, tensor: Tensor, *, through_hooks: bool = True) -> None:
        self._trains = tensor.requires_grad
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
        may_be_statistics = self._tensor.ndim == 1 and self._tensor.is_floating_point() and not self._trains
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
        tensor = self.value().detach().requires_grad_(self._trains)
        return tensor.clone() if self._changed else tensor


def _settle(reference: "weakref.ref[Kept]", _: object) -> None:
    if (kept := reference()) is not None:
        kept.settle()


def _writable(tensor: Tensor) -> bool:
    """Whether torch allows in-place writes, as it does not to parameters and broadcast views."""
    if isinstance(tensor, torch.nn.Parameter) or (tensor.is_leaf and tensor.requires_grad):
        return False
    if tensor.layout != torch.strided or tensor.is_nested:
        return True
    return not any(step == 0 and size > 1 for step, size in zip(tensor.stride(), tensor.shape, strict=True))


class Held:
    """A tensor that is not worth dropping. Hooks turn off autograd's in-place check, so it is made here."""

    __slots__ = ("_tensor", "_version")

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._version = tensor.detach(), version(tensor)

    def unpack(self) -> Tensor:
        if version(self._tensor) != self._version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace "
                f"operation: a tensor of shape {tuple(self._tensor.shape)} is at version "
                f"{version(self._tensor)}; expected version {self._version} instead."
            )
        return self._tensor


class Dropped:
    """A tensor that will be recomputed when backward asks for it."""

    __slots__ = ("__weakref__", "_kind", "_recompute", "_sample", "_value", "kept_by_next")

    def __init__(self, tensor: Tensor, recompute: Callable[[], None], sampled: bool) -> None:
        self._recompute = recompute
        self._kind = _kind(tensor)
        self._sample = _sample(tensor) if sampled else None
        self._value: Held | None = None
        self.kept_by_next: Kept | None = None  # It is set if the next checkpoint keeps this tensor anyway.

    @property
    def is_missing(self) -> bool:
        return self._value is None and self.kept_by_next is None

    def fill(self, tensor: Tensor, block: str) -> Held:
        if _kind(tensor) != self._kind:
            raise differs(block, f"{_kind(tensor)} where the first run had {self._kind}")
        if self._sample is not None:
            before, after, self._sample = self._sample, _sample(tensor), None
            if after is not None and (after - before).norm() > _SAMPLE_TOLERANCE * before.norm() + 1e-4:
                raise differs(block, "other values than the first run")
        self._value = Held(tensor)
        return self._value

    def unpack(self) -> Tensor:
        if self.kept_by_next is not None:
            return self.kept_by_next.value()
        if self._value is None:
            self._recompute()
        assert self._value is not None
        # Let go at once, so that a retained graph does not retain the activations.
        value, self._value = self._value, None
        return value.unpack()


def differs(block: str, what: str) -> LowmemError:
    return LowmemError(
        f"Recomputing {block} gave {what}, so its gradients would be wrong. Its forward depends on "
        "something outside the module that has changed since, such as a global variable. Keep that state "
        "in an attribute or buffer of the module, or checkpoint other blocks with CheckpointBlocks(...)."
    )


def _kind(tensor: Tensor) -> tuple[object, ...]:
    return (None if tensor.is_nested else tensor.shape), tensor.dtype


def _sample(tensor: Tensor) -> Tensor | None:
    # A tensor without a gradient may be scratch space, whose values mean nothing.
    ordinary = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    if not (ordinary and tensor.requires_grad and tensor.is_floating_point()) or tensor.is_meta:
        return None
    points = 8 if tensor.ndim <= 3 else 3
    grid = tuple(slice(None, None, -(-size // points) or 1) for size in tensor.shape)
    return tensor.detach()[grid].to(torch.float32, copy=True).nan_to_num_(0.0, 0.0, 0.0)
