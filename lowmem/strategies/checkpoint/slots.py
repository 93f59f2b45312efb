"""What autograd is given in place of a saved tensor."""

from collections.abc import Callable

import torch
from torch import Tensor

from lowmem._torch.tensors import version
from lowmem.errors import LowmemError
from lowmem.strategies.checkpoint.kept import Kept

_SAMPLE_TOLERANCE = 0.05  # Far above the noise of kernels that sum in no fixed order.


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

    __slots__ = ("__weakref__", "_kind", "_recompute", "_sample", "_value", "twin")

    def __init__(self, tensor: Tensor, recompute: Callable[[], None], sampled: bool) -> None:
        self._recompute = recompute
        self._kind = _kind(tensor)
        self._sample = _sample(tensor) if sampled else None
        self._value: Held | None = None
        self.twin: Kept | None = None  # The same tensor, where the next checkpoint keeps it anyway.

    @property
    def is_missing(self) -> bool:
        return self._value is None and self.twin is None

    def fill(self, tensor: Tensor, block: str) -> None:
        if _kind(tensor) != self._kind:
            raise differs(block, f"{_kind(tensor)} where the first run had {self._kind}")
        if self._sample is not None:
            before, after, self._sample = self._sample, _sample(tensor), None
            if after is not None and (after - before).norm() > _SAMPLE_TOLERANCE * before.norm() + 1e-4:
                raise differs(block, "other values than the first run")
        self._value = Held(tensor)

    def unpack(self) -> Tensor:
        if self.twin is not None:
            return self.twin.value()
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
    return (None if tensor.is_nested else tuple(tensor.shape)), tensor.dtype


def _sample(tensor: Tensor) -> Tensor | None:
    # A tensor without a gradient may be scratch space, whose values mean nothing.
    ordinary = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    if not (ordinary and tensor.requires_grad and tensor.is_floating_point()) or tensor.is_meta:
        return None
    points = 8 if tensor.ndim <= 3 else 3
    grid = tuple(slice(None, None, -(-size // points) or 1) for size in tensor.shape)
    return tensor.detach()[grid].to(torch.float32, copy=True).nan_to_num_(0.0, 0.0, 0.0)
