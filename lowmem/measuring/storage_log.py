"""Logs made from the storages that operators return: for dry runs, and for devices such as MPS."""

import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor

from lowmem._torch.autograd import in_backward
from lowmem._torch.dry.known_values import faking_all_but_masks, remember_values
from lowmem._torch.modes import (
    TorchDispatchMode,
    fake_tensors_in_foreach_kernels,
    has_values,
    has_wrappers,
    is_fake,
    without_dispatch_modes,
)
from lowmem._torch.operators import READ_SCALAR
from lowmem._torch.shape_rules import rule_for
from lowmem._torch.tensors import is_sharded, is_streamed
from lowmem.base.devices import kind_of
from lowmem.base.nested import tensors_in
from lowmem.base.tensors import storage_of
from lowmem.measuring.allocation_log import Allocation, AllocationLog, Overhead
from lowmem.measuring.workspaces import (
    cublas_workspaces,
    in_whole_blocks,
    uses_cublas,
    with_kept_workspace,
    workspace_bytes,
)

aten = torch.ops.aten
_WORKSPACE_ADDRESS = -1


class StorageLog(AllocationLog, TorchDispatchMode):
    """The log for an allocator that keeps none. It cannot see kernels' workspaces, and adds them by rule."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._live: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._operations = 0
        self._used_cublas: set[bool] = set()  # Whether forward has used cuBLAS, and whether backward has.

    def recording(self) -> AbstractContextManager[Any]:
        return self

    @staticmethod
    def address(tensor: Tensor) -> int | None:
        storage = storage_of(tensor)
        return None if storage is None else id(storage)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if has_wrappers(types):
            return NotImplemented
        output = func(*args, **(kwargs or {}))
        self._note_call(func, args, output)
        return output

    def _note_call(self, func: Any, args: Any, output: Any) -> None:
        self._operations += 1
        is_cuda = kind_of(self.device) == "cuda"
        inputs = {id(storage_of(tensor)) for tensor in tensors_in(args)}
        for tensor in tensors_in(output):
            storage = storage_of(tensor) if tensor.device.type == self.device.type else None
            if storage is not None and id(storage) not in inputs and storage not in self._live:
                size = in_whole_blocks(storage.nbytes()) if is_cuda else storage.nbytes()
                self._live.add(storage)
                self.events.append(Allocation(id(storage), size, self._operations))
                weakref.finalize(storage, self.events.append, Allocation(id(storage), -size))
        if is_cuda and uses_cublas(func) and in_backward() not in self._used_cublas:
            self._used_cublas.add(in_backward())
            self.events.append(Overhead(sum(cublas_workspaces(self.device))))
        if extra := workspace_bytes(func, args, output, self.device):
            self.events += [
                Allocation(_WORKSPACE_ADDRESS, size, self._operations) for size in (extra, -extra)
            ]


class DryLog(StorageLog):
    """The log of a dry run, whose tensors have shapes but no memory."""

    is_dry = True

    @contextmanager
    def recording(self) -> Iterator[None]:
        with faking_all_but_masks(), self, fake_tensors_in_foreach_kernels():
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.ops.prim.device.default:
            return func(*args)
        if has_wrappers(types):
            return NotImplemented
        # A value may steer the user's forward, so it is made up only for optimizers and the runner.
        if func is READ_SCALAR and not self.in_model and is_fake(args[0]) and args[0].constant is None:
            return args[0].dtype == torch.bool or (1.0 if args[0].is_floating_point() else 1)
        if func is aten.add.Tensor and self.between_nodes and args[0].is_contiguous():
            return args[0]  # On real tensors, autograd sums gradients in place.
        output = with_kept_workspace(func, args, rule_for(func)(*args, **kwargs))
        self._note_call(func, args, output)
        return output


def fake_like(tensor: Tensor, device: torch.device) -> Tensor:
    """A fake copy, made inside `DryLog.recording`. A lone number, such as a counter, keeps its value."""
    if hasattr(tensor, "__tensor_flatten__") and not is_sharded(tensor):  # As a quantized weight is.
        wrapper: Any = tensor
        names, context = wrapper.__tensor_flatten__()
        parts = {name: fake_like(getattr(wrapper, name), device) for name in names}
        return type(wrapper).__tensor_unflatten__(parts, context, tensor.shape, tensor.stride())
    if tensor.numel() == 1 and has_values(tensor) and not tensor.requires_grad:
        with without_dispatch_modes():
            value = tensor.item()
        return torch.tensor(value, dtype=tensor.dtype, device=device).reshape(tensor.shape)
    if tensor.is_sparse:
        return torch.empty_like(tensor, device=device)
    # A copy is dense, and has its strides in the same order.
    strides = tensor.stride()
    order = sorted(range(tensor.ndim), key=lambda dim: -(strides[dim] or float("inf")))
    dense = list(range(tensor.ndim)) if tensor.is_contiguous() else order
    fake = torch.empty_permuted(tensor.shape, dense, dtype=tensor.dtype, device=device)
    if not is_streamed(tensor):
        remember_values(fake, tensor)
    return fake
