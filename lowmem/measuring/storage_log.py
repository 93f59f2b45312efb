"""A log of the storages that operators return, for a device whose allocator keeps none, as MPS's does not."""

import logging
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lowmem._torch.autograd import in_backward
from lowmem._torch.modes import (
    FAKE_TENSOR_LOGGER,
    FakeTensorMode,
    TorchDispatchMode,
    fake_tensors_in_foreach_kernels,
    is_fake,
    without_dispatch_modes,
    without_fake_mode,
)
from lowmem._torch.operators import READ_SCALAR
from lowmem._torch.shape_rules import MISSING_RULES
from lowmem.base.nested import tensors_in
from lowmem.base.tensors import storage_of
from lowmem.measuring.allocation_log import Allocation, Overhead
from lowmem.measuring.workspaces import (
    cublas_workspaces,
    in_whole_blocks,
    uses_cublas,
    with_kept_workspace,
    workspace_bytes,
)

_WORKSPACE_ADDRESS = -1


class StorageLog:
    """Stands in for an AllocationLog. It cannot see kernels' workspaces, and adds them by rule."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.events: list[Any] = []
        self._live: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._operations = 0
        self._multiplying: set[bool] = set()  # Whether forward has used cuBLAS, and whether backward has.

    @contextmanager
    def recording(self) -> Iterator[None]:
        with _Noting(self):
            yield

    def mark(self, note: Any) -> None:
        self.events.append(note)

    @staticmethod
    def address(tensor: Tensor) -> int | None:
        storage = storage_of(tensor)
        return None if storage is None else id(storage)

    def note_call(self, func: Any, args: Any, output: Any) -> None:
        self._operations += 1
        inputs = {id(storage_of(tensor)) for tensor in tensors_in(args)}
        for tensor in tensors_in(output):
            storage = storage_of(tensor) if tensor.device.type == self.device.type else None
            if storage is not None and id(storage) not in inputs and storage not in self._live:
                size = in_whole_blocks(storage.nbytes()) if tensor.is_cuda else storage.nbytes()
                self._live.add(storage)
                self.events.append(Allocation(id(storage), size, self._operations))
                weakref.finalize(storage, self.events.append, Allocation(id(storage), -size))
        if self.device.type == "cuda" and uses_cublas(func) and in_backward() not in self._multiplying:
            self._multiplying.add(in_backward())
            self.events.append(Overhead(sum(cublas_workspaces(self.device))))
        if extra := workspace_bytes(func, args, output, self.device):
            self.events += [
                Allocation(_WORKSPACE_ADDRESS, size, self._operations) for size in (extra, -extra)
            ]


class _Noting(TorchDispatchMode):
    def __init__(self, log: StorageLog) -> None:
        super().__init__()
        self._log = log

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        self._log.note_call(func, args, output)
        return output


aten = torch.ops.aten


class DryLog(StorageLog):
    """The log of a run on fake tensors.

    Attributes:
        in_model: Whether the user's forward is running. A value that it reads may steer it, and so
            is never made up. Values that optimizers and the runner read only scale other values.
        between_nodes: Whether autograd has finished one node and not begun the next.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.in_model = self.between_nodes = False

    @contextmanager
    def recording(self) -> Iterator[None]:
        # It would print a traceback for an operator that fails, beside the error that is raised.
        logger = logging.getLogger(FAKE_TENSOR_LOGGER)
        was_disabled, logger.disabled = logger.disabled, True
        try:
            with (
                FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False),
                _Tracker(self),
                fake_tensors_in_foreach_kernels(),
            ):
                yield
        finally:
            logger.disabled = was_disabled


class _Tracker(TorchDispatchMode):
    def __init__(self, log: DryLog) -> None:
        super().__init__()
        self._log = log

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        log, kwargs = self._log, kwargs or {}
        if func is torch.ops.prim.device.default:
            return func(*args)
        if func is READ_SCALAR and not log.in_model and _is_unknown(args[0]):
            return args[0].dtype == torch.bool or (1.0 if args[0].is_floating_point() else 1)
        if func is aten.rand.default and list(args[0]) in ([], [1]):
            return _known(0.999, args[0], kwargs.get("device"))  # LayerDrop's coin: the layer runs.
        if func is aten.add.Tensor and log.between_nodes and args[0].is_contiguous():
            return args[0]  # On real tensors, autograd sums gradients in place.
        output = with_kept_workspace(func, args, MISSING_RULES.get(func, func)(*args, **kwargs))
        log.note_call(func, args, output)
        return output


def _is_unknown(tensor: Any) -> bool:
    return is_fake(tensor) and tensor.constant is None


def _known(value: Any, shape: Any, device: Any, dtype: torch.dtype | None = None) -> Tensor:
    with without_fake_mode():
        real = torch.full(shape, value, dtype=dtype, device=device)
    return aten.lift_fresh.default(real)


def fake_like(tensor: Tensor, device: torch.device) -> Tensor:
    """Inside `recording`. A lone number, such as a counter, keeps its value."""
    if tensor.numel() == 1 and not (tensor.is_meta or tensor.requires_grad or is_fake(tensor)):
        with without_dispatch_modes():
            value = tensor.item()
        return torch.tensor(value, dtype=tensor.dtype, device=device).reshape(tensor.shape)
    return torch.empty_like(tensor, device=device) if tensor.is_sparse else _empty(tensor, device)


def _empty(tensor: Tensor, device: torch.device) -> Tensor:
    # The strides that a copy would have: dense, in the same order.
    strides = tensor.stride()
    order = sorted(range(tensor.ndim), key=lambda dim: -(strides[dim] or float("inf")))
    dense = list(range(tensor.ndim)) if tensor.is_contiguous() else order
    return torch.empty_permuted(tensor.shape, dense, dtype=tensor.dtype, device=device)
