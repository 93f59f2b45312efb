"""A tensor that belongs to a device, while its values live in host memory or a file.

Every operator that reads it fetches the values first, and every one that writes it stores them back. So it
is right wherever it is used: in any module, in backward, in an optimizer or in a script. Views and casts
fetch nothing, so what autograd saves of a weight takes no device memory.
"""

import copy
import mmap
import warnings
import weakref
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from lowmem._torch.compiling import never_compiled
from lowmem._torch.tensors import (
    HOME,
    OffDevice,
    as_class,
    become,
    is_streamed,
    make_wrapper_subclass,
    own_attributes,
    plain_class_of,
    refuse_reads,
)
from lowmem.base.devices import CPU
from lowmem.storage.home import Home, copy_on_host
from lowmem.storage.streamed_operators import dispatch
from lowmem.storage.window import HostMemory, Window

_WINDOW_FOR_FILES = 2**27
_NO_MEMORY = (
    "lowmem: This tensor was given the memory of an offloaded weight, which has none on the device. That "
    "happens after `other.data = weight.data`. Write `other.data.copy_(weight)` in its place."
)
_windows_for_files: "weakref.WeakValueDictionary[torch.device, Window]" = weakref.WeakValueDictionary()


class Streamed(OffDevice):
    """The tensor. `stream` turns an ordinary one into it, and `restore` turns it back."""

    @staticmethod
    def over(home: Home, layout: Tensor, offset: int = 0) -> "Streamed":
        tensor = make_wrapper_subclass(
            Streamed,
            layout.shape,
            strides=layout.stride(),
            storage_offset=offset,
            dtype=home.dtype,
            device=home.window.device,
            storage_size=home.memory.length * home.dtype.itemsize,
        )
        vars(tensor)[HOME] = home
        refuse_reads(tensor, _NO_MEMORY)
        return tensor

    @property
    def home(self) -> Home:
        return vars(self)[HOME]

    @property
    def window(self) -> Window:
        return self.home.window

    @property
    def item_bytes(self) -> int:
        return max(self.home.memory.item_bytes, self.home.dtype.itemsize)

    @property
    def is_large(self) -> bool:
        start, end = self.span()
        return end - start > 1 and (end - start) * self.item_bytes > self.window.largest

    def host_storage(self) -> torch.UntypedStorage:
        return self.home.memory.flat.untyped_storage()

    def host_values(self) -> Tensor:
        return self.home.memory.flat

    def borrowed(self) -> "Streamed":
        """One of the same class without its attributes, which shares its values until either is written."""
        other = Streamed.over(self.home.borrowed(self.window, self.dtype), self, int(self.storage_offset()))
        other.__class__ = type(self)
        return other

    def blank(self, layout: Tensor) -> "Streamed":
        """A new one for the same window, with the shape, strides and dtype of a dense `layout`."""
        memory = self.window.allocate(layout.numel(), layout.dtype, self.home.memory.flat)
        return Streamed.over(Home(memory, self.window, layout.dtype), layout)

    def zeros_but_for(self, rows: Tensor, values: Tensor) -> "Streamed":
        """A new one of its shape, which has these values in these rows. Only they travel."""
        result = self.blank(torch.empty(self.shape, dtype=values.dtype, device="meta"))
        copy_on_host(result.on_host(), torch.zeros((), dtype=values.dtype), result.home.memory, None)
        if result.home.memory.has_values:
            result.on_host()[rows.cpu()] = values.cpu()
            result.home.memory.release()
        return result

    def prefetch(self) -> None:
        self.window.prefetch(self.home.memory, *self.span())

    def fetched(self) -> Tensor:
        """An ordinary copy on the device."""
        values = self.window.take(self.home.memory, *self.span()).to(self.dtype)
        self.window.look_ahead()
        return values.as_strided(self.shape, self.stride())

    def plain_copy(self, device: torch.device) -> Tensor:
        """The same for any device. It takes no room in the window, and the host waits for it."""
        result = torch.empty_like(torch.empty_like(self, device="meta"), device=device)
        copy_on_host(result, self.on_host(), None, self.home.memory, through=self.dtype)
        return result

    def store(self, values: Tensor) -> None:
        """Like `copy_`, for values that nothing will change, which spares a copy on the device."""
        start, end = self.span()
        is_alike = (values.dtype, values.device, values.stride()) == (self.dtype, self.device, self.stride())
        if not is_alike or is_streamed(values) or end - start != self.numel():
            self.copy_(values)
            return
        self.home.prepare_write()
        self.window.send(values.as_strided([end - start], [1]), self.home.memory, start)

    def picked(self, pick: Callable[[Tensor], Tensor]) -> Tensor:
        """What a function picks from the values on the host, brought to the device."""
        self.home.memory.await_values()
        values = pick(self.on_host()).to(self.device).to(self.dtype)
        self.home.memory.release()
        return values

    def span(self) -> tuple[int, int]:
        start = int(self.storage_offset())
        steps = zip(self.shape, self.stride(), strict=True)
        return start, start + (1 + sum((size - 1) * step for size, step in steps) if self.numel() else 0)

    def on_host(self) -> Tensor:
        return self.home.memory.flat.as_strided(self.shape, self.stride(), self.storage_offset())

    def visiting(self) -> Tensor:
        memory, (start, end) = self.home.memory, self.span()
        if start == end:
            return torch.empty(self.shape, dtype=self.dtype, device=self.device)
        if memory.length * self.item_bytes <= self.window.largest:  # All its views share one visit.
            values = self.window.read(memory, 0, memory.length)
            values = values if end - start == memory.length else values[start:end]
        else:
            values = self.window.read(memory, start, end)
        return (values.to(self.dtype) if self.home.is_cast else values).as_strided(self.shape, self.stride())

    def _readable(self) -> Tensor:
        """The values on the host, for code that goes past torch's operators."""
        if self.home.is_cast or self.home.lender is not None:
            self.home.copy_memory()
        self.home.memory.await_values()
        return self.on_host()

    def _writable(self) -> Tensor:
        """The same, for code that may write to them before the next operator reads them."""
        self.home.prepare_write()
        self.home.memory.prepare_host_write()
        return self.on_host()

    @classmethod
    @never_compiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return dispatch(func, args, kwargs or {})

    # What follows lets code that reads a tensor's memory itself, as savers do, read the host's.
    def untyped_storage(self) -> torch.UntypedStorage:
        return self._readable().untyped_storage()

    def data_ptr(self) -> int:
        if not self.home.memory.has_values:
            return 0
        return (self._writable() if self.home.memory.is_writable else self._readable()).data_ptr()

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        return self.plain_copy(self.device).__dlpack__(*args, **kwargs)

    def tolist(self) -> Any:
        return self.detach().to(CPU, copy=True).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        if not self.is_cpu or (self.requires_grad and not force):
            return self.plain_copy(self.device).numpy(force=force)  # It raises as torch would.
        return self._writable().numpy()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Offloaded from {self.device}: {self._saved_form()!r}"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._saved_form().__reduce_ex__(protocol)

    def _saved_form(self) -> Tensor:
        values = self.detach().to(CPU, copy=True) if self.home.is_cast else self._readable()
        return _dressed(values, self, self.plain_class)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        home = self.home.borrowed(self.window, self.dtype)
        other = _dressed(Streamed.over(home, self, int(self.storage_offset())), self, type(self))
        memo[id(self)] = other
        vars(other).update(copy.deepcopy(own_attributes(self), memo))
        return other

    @property
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    def data(self, values: Tensor) -> None:
        """`Module.to` assigns to this, and so do hand-written optimizers."""
        stays = values.device == self.device or (self.window.used_for is not None and not values.is_meta)
        if not stays:
            plain = values.plain_copy(values.device) if isinstance(values, Streamed) else values.detach()
            become(self, plain, self.plain_class, without=HOME)
        elif not (isinstance(values, Streamed) and values.home is self.home and _lie_alike(self, values)):
            _adopt(self, _for_window(values, self.window.on(values.device)))


@cache
def _streamed_class(kind: type[Tensor]) -> type[Tensor]:
    """A parameter stays an instance of its class, which a quantizer may have derived."""
    if issubclass(kind, Streamed) or kind is Tensor:
        return kind if kind is not Tensor else Streamed
    own = {name: _as_plain(name) for name in ("to", "cuda", "cpu") if name in vars(kind)}
    return type(f"Streamed{kind.__name__}", (Streamed, kind), {"plain_class": kind, **own})


def _as_plain(method: str) -> Callable[..., Tensor]:
    """A quantizer's parameter moves by building another, which it cannot do around a streamed tensor."""

    def move(self: Streamed, *args: Any, **kwargs: Any) -> Tensor:
        target = getattr(torch.empty(0, dtype=self.dtype, device=self.device), method)(*args, **kwargs)
        if (target.device, target.dtype) == (self.device, self.dtype):
            return self
        plain = _dressed(self.plain_copy(self.device), self, self.plain_class)
        return getattr(plain, method)(*args, **kwargs)

    return move


def stream(tensor: Tensor, window: Window) -> None:
    """Move the tensor's values off the device, in place. It then belongs to the window's device."""
    _adopt(tensor, _for_window(tensor.detach(), window))


def restore(tensor: Tensor, device: torch.device) -> None:
    """Make a streamed tensor an ordinary one on the device, in place."""
    if isinstance(tensor, Streamed):
        become(tensor, tensor.plain_copy(device), tensor.plain_class, without=HOME)


def map_weight(parameter: Tensor, mapping: mmap.mmap, offset: int, dtype: torch.dtype) -> None:
    """Make a meta parameter a CPU weight, whose values of this dtype lie at `offset` of a read-only file."""
    with warnings.catch_warnings(action="ignore"):  # torch warns that it is not writable.
        flat = torch.frombuffer(mapping, dtype=dtype, count=parameter.numel(), offset=offset)
    start = offset - offset % mmap.PAGESIZE
    release = partial(_drop_pages, mapping, start, offset + flat.nbytes - start)
    window = _windows_for_files.setdefault(CPU, Window(CPU, _WINDOW_FOR_FILES))
    home = Home(HostMemory(flat, release, is_writable=False), window, parameter.dtype)
    _adopt(parameter, Streamed.over(home, torch.empty(parameter.shape, device="meta")))


def parked(gradient: Tensor, weight: Streamed) -> Tensor:
    """The gradient, off the device like its weight."""
    if is_streamed(gradient) or gradient.layout != torch.strided or gradient.requires_grad:
        return gradient
    kept = weight.blank(torch.empty_like(gradient, device="meta"))
    kept.store(gradient)
    return kept


def on_device(tensor: Tensor) -> Tensor:
    return tensor.fetched() if isinstance(tensor, Streamed) else tensor


def _drop_pages(mapping: mmap.mmap, start: int, size: int) -> None:
    if hasattr(mmap, "MADV_DONTNEED"):
        mapping.madvise(mmap.MADV_DONTNEED, start, size)


def _for_window(values: Tensor, window: Window) -> Streamed:
    if not isinstance(values, Streamed):
        layout = torch.empty_like(values, device="meta")
        memory = window.allocate(layout.numel(), layout.dtype, values)
        result = Streamed.over(Home(memory, window, layout.dtype), layout)
        copy_on_host(result.on_host(), values.detach(), memory, None)
        return result
    home = values.home
    if values.device != window.device or home.lender is not None:
        is_shared = values.device == window.device
        home = home if is_shared else home.borrowed(window, home.dtype)
        if home.memory.is_writable:  # It takes the dtype and the kind of memory that suit it now.
            home.copy_memory()
    home.window = window
    return Streamed.over(home, values, int(values.storage_offset()))


def _adopt(tensor: Tensor, values: Streamed) -> None:
    values.home.memory.is_weight = True
    if isinstance(tensor, Streamed) and _lie_alike(tensor, values):
        vars(tensor)[HOME] = values.home
    else:
        become(tensor, values, _streamed_class(plain_class_of(tensor)))


def _lie_alike(first: Tensor, second: Tensor) -> bool:
    def layout(tensor: Tensor) -> Any:
        return tensor.device, tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()

    return bool(layout(first) == layout(second))


def _dressed(values: Tensor, like: Tensor, kind: type[Tensor]) -> Tensor:
    """A new tensor object, as `like` would be if it were of this class and had these values."""
    result = as_class(values.detach(), kind).requires_grad_(like.requires_grad)
    vars(result).update(own_attributes(like))
    return result
