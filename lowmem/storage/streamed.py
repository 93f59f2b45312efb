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
from torch import Tensor, nn

from lowmem._torch.compiling import never_compiled
from lowmem._torch.modes import active_fake_mode_for, no_dispatch
from lowmem._torch.operators import (
    COLLECTIVE_NAMESPACES,
    FACTORIES,
    arguments_by_name,
    is_composite,
    is_view,
    name_of,
    written_arguments,
)
from lowmem._torch.tensors import OffDevice, as_class, become, is_streamed, make_wrapper_subclass
from lowmem.base.devices import CPU
from lowmem.base.gradients import row_slices
from lowmem.errors import ConflictError
from lowmem.storage.by_rows import converted, flat_tensors, outer_dim, rule_for
from lowmem.storage.window import HostMemory, Window

_COPIED_AT_ONCE = 2**22
_WINDOW_FOR_FILES = 2**27
_HOME = "_lowmem_home"


class Home:
    """Where the values of a tensor and its views are, and the dtype and window that they are used with.

    It may borrow another's memory, as a cast does, until either is written to.
    """

    def __init__(
        self, memory: HostMemory, window: Window, dtype: torch.dtype, lender: "Home | None" = None
    ) -> None:
        self.memory, self.window, self.dtype, self.lender = memory, window, dtype, lender
        self._borrowers: weakref.WeakSet[Home] = weakref.WeakSet()
        if lender is not None:
            lender._borrowers.add(self)

    @property
    def is_cast(self) -> bool:
        return self.dtype != self.memory.flat.dtype

    def borrowed(self, window: Window, dtype: torch.dtype) -> "Home":
        return Home(self.memory, window, dtype, self.lender or self)

    def copy_memory(self) -> None:
        """Move to new memory, of its own dtype and window."""
        old, self.memory = self.memory, self.window.allocate(self.memory.length, self.dtype, self.memory.flat)
        self.memory.is_weight = old.is_weight
        _copy_on_host(self.memory.flat, old.flat, self.memory, old)
        if self.lender is not None:
            self.lender._borrowers.discard(self)
        self.lender = None

    def prepare_write(self) -> None:
        if self.lender is not None or self.is_cast or not self.memory.is_writable:
            self.copy_memory()
        for borrower in list(self._borrowers):
            if borrower.memory is self.memory:
                borrower.copy_memory()


class Streamed(OffDevice):
    """The tensor. `stream` turns an ordinary one into it, and `restore` turns it back."""

    plain_class: type[Tensor] = Tensor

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
        vars(tensor)[_HOME] = home
        return tensor  # type: ignore[no-any-return]

    @property
    def home(self) -> Home:
        return vars(self)[_HOME]  # type: ignore[no-any-return]

    @property
    def window(self) -> Window:
        return self.home.window

    @property
    def item_bytes(self) -> int:
        return max(self.home.memory.item_bytes, self.home.dtype.itemsize)

    @property
    def is_large(self) -> bool:
        start, end = self._span()
        return end - start > 1 and (end - start) * self.item_bytes > self.window.largest

    def host_storage(self) -> torch.UntypedStorage:
        return self.home.memory.flat.untyped_storage()

    def blank(self, layout: Tensor) -> "Streamed":
        """A new one for the same window, with the shape, strides and dtype of a dense `layout`."""
        memory = self.window.allocate(layout.numel(), layout.dtype, self.home.memory.flat)
        return Streamed.over(Home(memory, self.window, layout.dtype), layout)

    def prefetch(self) -> None:
        self.window.prefetch(self.home.memory, *self._span())

    def fetched(self) -> Tensor:
        """An ordinary copy on the device."""
        values = self.window.take(self.home.memory, *self._span()).to(self.dtype)
        self.window.look_ahead()
        return values.as_strided(self.shape, self.stride())

    def store(self, values: Tensor) -> None:
        """Like `copy_`, for values that nothing will change, which spares a copy on the device."""
        start, end = self._span()
        is_alike = (values.dtype, values.device, values.stride()) == (self.dtype, self.device, self.stride())
        if not is_alike or is_streamed(values) or end - start != self.numel():
            self.copy_(values)
            return
        self.home.prepare_write()
        self.window.send(values.as_strided([end - start], [1]), self.home.memory, start)

    def picked(self, pick: Callable[[Tensor], Tensor]) -> Tensor:
        """What a function picks from the values on the host, brought to the device."""
        self.home.memory.await_values()
        values = pick(self._on_host()).to(self.device).to(self.dtype)
        self.home.memory.release()
        return values

    def _span(self) -> tuple[int, int]:
        start = int(self.storage_offset())
        steps = zip(self.shape, self.stride(), strict=True)
        return start, start + (1 + sum((size - 1) * step for size, step in steps) if self.numel() else 0)

    def _on_host(self) -> Tensor:
        return self.home.memory.flat.as_strided(self.shape, self.stride(), self.storage_offset())

    def _visiting(self) -> Tensor:
        memory, (start, end) = self.home.memory, self._span()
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
        return self._on_host()

    @classmethod
    @never_compiled
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if is_composite(func):  # These arrive whole under inference_mode.
            return func.decompose(*args, **kwargs)
        if is_view(func):
            return _view(func, args, kwargs)
        tensors = flat_tensors(args, kwargs)
        if (mode := active_fake_mode_for(tensors)) and _have_values(tensors):
            return _without_values(mode, func, args, kwargs)
        for rule in (_own_rule_for(func), rule_for(func)):
            if rule is not None and (result := rule(func, args, kwargs)) is not NotImplemented:
                return result
        return _on_device(func, args, kwargs)

    # What follows lets code that reads a tensor's memory itself, as savers do, read the host's.
    def untyped_storage(self) -> torch.UntypedStorage:
        return self._readable().untyped_storage()

    def data_ptr(self) -> int:
        return self._readable().data_ptr() if self.home.memory.has_values else 0

    def tolist(self) -> Any:
        return self.detach().to(CPU, copy=True).tolist()

    def numpy(self, *, force: bool = False) -> Any:
        if not self.is_cpu or (self.requires_grad and not force):
            return _plain_copy(self, self.device).numpy(force=force)  # It raises as torch would.
        self.home.prepare_write()  # The array shares its memory, and may be written to.
        self.home.memory.prepare_host_write()
        return self._on_host().numpy()

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        return f"Offloaded from {self.device}: {self._saved_form()!r}"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._saved_form().__reduce_ex__(protocol)

    def _saved_form(self) -> Tensor:
        values = self.detach().to(CPU, copy=True) if self.home.is_cast else self._readable()
        return _dressed(values, self, self.plain_class)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        home = self.home.borrowed(self.window, self.dtype)
        if home.memory.is_writable:  # A file that is only read can serve both.
            home.copy_memory()
        other = _dressed(Streamed.over(home, self, int(self.storage_offset())), self, type(self))
        memo[id(self)] = other
        vars(other).update(copy.deepcopy(_users_attributes(self), memo))
        return other

    @property
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)  # type: ignore[attr-defined, no-any-return]

    @data.setter
    def data(self, values: Tensor) -> None:
        """`Module.to` assigns to this, and so do hand-written optimizers."""
        stays = values.device == self.device or (self.window.is_in_use and not values.is_meta)
        if not stays:
            become(self, _plain_copy(values, values.device), self.plain_class, without=_HOME)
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
        plain = _dressed(_plain_copy(self, self.device), self, self.plain_class)
        return getattr(plain, method)(*args, **kwargs)  # type: ignore[no-any-return]

    return move


def stream(tensor: Tensor, window: Window) -> None:
    """Move the tensor's values off the device, in place. It then belongs to the window's device."""
    if isinstance(tensor, Streamed) and tensor.device == window.device:
        tensor.home.window = window
    else:
        _adopt(tensor, _for_window(tensor.detach(), window))


def restore(tensor: Tensor, device: torch.device) -> None:
    """Make a streamed tensor an ordinary one on the device, in place."""
    if isinstance(tensor, Streamed):
        become(tensor, _plain_copy(tensor, device), tensor.plain_class, without=_HOME)


def map_weight(parameter: Tensor, mapping: mmap.mmap, offset: int, dtype: torch.dtype) -> None:
    """Make a meta parameter a CPU weight, whose values of this dtype lie at `offset` of a read-only file."""
    with warnings.catch_warnings(action="ignore"):  # torch warns that it is not writable.
        flat = torch.frombuffer(mapping, dtype=dtype, count=parameter.numel(), offset=offset)
    start = offset - offset % mmap.PAGESIZE
    release = partial(_drop_pages, mapping, start, offset + flat.nbytes - start)
    home = Home(HostMemory(flat, release, is_writable=False), _window_for_files(), parameter.dtype)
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


@cache
def _window_for_files() -> Window:
    return Window(CPU, _WINDOW_FOR_FILES)


def _drop_pages(mapping: mmap.mmap, start: int, size: int) -> None:
    if hasattr(mmap, "MADV_DONTNEED"):
        mapping.madvise(mmap.MADV_DONTNEED, start, size)


def _for_window(values: Tensor, window: Window) -> Streamed:
    if not isinstance(values, Streamed):
        layout = torch.empty_like(values, device="meta")
        memory = window.allocate(layout.numel(), layout.dtype, values)
        result = Streamed.over(Home(memory, window, layout.dtype), layout)
        _copy_on_host(result._on_host(), values.detach(), memory, None)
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
        vars(tensor)[_HOME] = values.home
    else:
        become(tensor, values, _streamed_class(type(tensor)))


def _lie_alike(first: Tensor, second: Tensor) -> bool:
    def layout(tensor: Tensor) -> Any:
        return tensor.device, tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset()

    return bool(layout(first) == layout(second))


def _users_attributes(tensor: Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(tensor).items() if name != _HOME}


def _dressed(values: Tensor, like: Tensor, kind: type[Tensor]) -> Tensor:
    """A new tensor object, as `like` would be if it were of this class and had these values."""
    result = as_class(values.detach(), kind).requires_grad_(like.requires_grad)
    vars(result).update(_users_attributes(like))
    return result


def _plain_copy(tensor: Tensor, device: torch.device) -> Tensor:
    if not isinstance(tensor, Streamed):
        return tensor.detach()
    result = torch.empty_like(torch.empty_like(tensor, device="meta"), device=device)
    _copy_on_host(result, tensor._on_host(), None, tensor.home.memory, through=tensor.dtype)
    return result


def _copy_on_host(
    target: Tensor,
    source: Tensor,
    written: HostMemory | None,
    read: HostMemory | None,
    through: torch.dtype | None = None,
) -> None:
    """The host waits for it. It goes in parts, so that few pages of a file are in this process at once."""
    memories = [each for each in (written, read) if each is not None]
    if not (target.numel() and all(each.has_values for each in memories)):
        return
    if read is not None:
        read.await_values()
    if written is not None:
        written.prepare_host_write()
    target, source = torch.atleast_1d(target), torch.atleast_1d(source.expand(target.shape))
    dim = outer_dim(target)
    target, source = target.movedim(dim, 0), source.movedim(dim, 0)
    for rows in row_slices(target, _COPIED_AT_ONCE):
        target[rows].copy_(source[rows].to(through or source.dtype))
        for memory in memories:
            memory.release()


def _view(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    base = args[0]
    if name_of(func) in ("set", "resize", "resize_as"):
        raise ConflictError(
            f"{func} changes which memory a tensor has, which cannot be done with an offloaded weight. "
            "Assign to its `.data`, or leave its module out of OffloadWeights(...)."
        )
    if not isinstance(base, Streamed):
        return _on_device(func, args, kwargs)
    with no_dispatch():
        layouts = func(*args, **kwargs)

    def view(layout: Tensor) -> Tensor:
        if layout is base:
            return base
        if layout.dtype != base.dtype or layout.is_neg():
            return func(base.fetched(), *args[1:], **kwargs)  # type: ignore[no-any-return]
        if torch.is_inference_mode_enabled() and not base.is_inference():
            with torch.inference_mode(False):  # It will share its base's version counter.
                return Streamed.over(base.home, layout, int(layout.storage_offset()))
        return Streamed.over(base.home, layout, int(layout.storage_offset()))

    return view(layouts) if isinstance(layouts, Tensor) else list(map(view, layouts))


def _on_device(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Run the operator on fetched values, and store those that it writes."""
    names, targets = written_arguments(func), []
    if names:
        named = arguments_by_name(func, args, kwargs)
        targets = list(filter(is_streamed, flat_tensors([named[name] for name in names], {})))
    overwrites = name_of(func) in ("copy", "fill", "zero")
    written = {id(each): _for_writing(each, overwrites) for each in targets}
    windows: set[Window] = set()

    def values_of(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, Streamed):
            return tensor
        windows.add(tensor.window)
        return written[id(tensor)][1] if id(tensor) in written else tensor._visiting()

    some, named = converted(values_of, args, kwargs)
    result = func(*some, **named)
    del some, named
    for target in targets:
        if target.numel():
            target.window.send(written[id(target)][0], target.home.memory, target._span()[0])
    for window in windows:
        window.look_ahead()
    if not targets or result is None:
        return result
    originals = {id(written[id(each)][1]): each for each in targets}
    if isinstance(result, Tensor):
        return originals.get(id(result), result)
    return type(result)(originals.get(id(each), each) for each in result)


def _for_writing(target: Streamed, overwrites: bool) -> tuple[Tensor, Tensor]:
    """A flat copy of the elements between its first and last, and its own view of that."""
    target.home.prepare_write()
    start, end = target._span()
    if start == end or (overwrites and end - start == target.numel()):
        flat = torch.empty(end - start, dtype=target.dtype, device=target.device)
    else:
        flat = target.window.take(target.home.memory, start, end)
    return flat, flat.as_strided(target.shape, target.stride())


def _have_values(tensors: list[Tensor]) -> bool:
    return any(each.home.memory.has_values for each in tensors if isinstance(each, Streamed))


def _without_values(mode: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """In a rehearsal, a streamed tensor counts as an ordinary one, and is neither read nor written."""

    def fake(tensor: Tensor) -> Tensor:
        if not isinstance(tensor, Streamed):
            return tensor
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)

    with mode:
        some, named = converted(fake, args, kwargs)
        result = func(*some, **named)
    return args[0] if isinstance(result, Tensor) and result is some[0] else result


def _factory(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """It reads no values. A tensor like a large one would be as large, so it is streamed too."""
    like, device = args[0], kwargs.get("device") or args[0].device
    with no_dispatch():
        pattern = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="meta")
        layout = func(pattern, *args[1:], **{**kwargs, "device": "meta", "pin_memory": None})
    is_blank, is_zero = "empty" in name_of(func), "zeros" in name_of(func)
    if (is_blank or is_zero) and like.is_large and layout.shape == like.shape and device == like.device:
        return like.blank(layout) if is_blank else like.blank(layout).zero_()
    if name_of(func).startswith("new_"):
        return func(torch.empty(0, dtype=like.dtype, device=like.device), *args[1:], **kwargs)
    result = torch.empty_strided(layout.shape, layout.stride(), dtype=layout.dtype, device=device)
    return result if is_blank else result.zero_() if is_zero else func(result, *args[1:], **kwargs)


def _converted_copy(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`to` and `clone`. A cast waits until it is read, and a copy of a whole weight stays off the device."""
    source = args[0]
    dtype, device = kwargs.get("dtype") or source.dtype, kwargs.get("device") or source.device
    device = torch.empty(0, device=device).device
    keeps_layout = kwargs.get("memory_format") in (None, torch.preserve_format)
    start, end = source._span()
    is_dense = keeps_layout and end - start == source.numel() > 0
    is_whole = is_dense and end - start == source.home.memory.length
    moves_model = isinstance(source, nn.Parameter) and source.window.is_in_use and device.type != "meta"
    can_wait = is_dense and (dtype == source.dtype or not source.home.is_cast)
    if can_wait and (moves_model if device != source.device else dtype != source.dtype):
        return Streamed.over(source.home.borrowed(source.window.on(device), dtype), source, start)
    if is_whole and name_of(func) == "clone":
        home = source.home.borrowed(source.window, dtype)
        home.copy_memory()
        home.memory.is_weight = False
        return Streamed.over(home, source)
    if name_of(func) == "clone" or (device == source.device and not source.is_cpu):
        return NotImplemented
    if device.type == "meta":
        return torch.empty_like(source, dtype=dtype, device=device)
    form = kwargs.get("memory_format") or torch.preserve_format
    return _plain_copy(source, device).to(dtype, memory_format=form)


def _copy(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """What lies on the host at both ends does not pass through the device."""
    target, source = args[:2]
    ends = [each for each in (target, source) if isinstance(each, Tensor) and each.layout == torch.strided]
    if len(ends) < 2 or not all(is_streamed(each) or (type(each) is Tensor and each.is_cpu) for each in ends):
        return NotImplemented
    if is_streamed(target):
        target.home.prepare_write()
    memories = [each.home.memory if is_streamed(each) else None for each in ends]
    on_host = [each._on_host() if is_streamed(each) else each for each in ends]
    _copy_on_host(on_host[0], on_host[1], memories[0], memories[1], through=source.dtype)
    return target


def _refuse_collective(func: Any, *_: Any) -> Any:
    raise ConflictError(
        f"{func} cannot exchange an offloaded tensor between processes. Train with lowmem.Trainer, which "
        "can, or remove OffloadWeights."
    )


@cache
def _own_rule_for(func: Any) -> Callable[..., Any] | None:
    name = name_of(func)
    if func.namespace in COLLECTIVE_NAMESPACES:
        return _refuse_collective
    if name in FACTORIES and not written_arguments(func):
        return _factory
    if name == "record_stream":
        return lambda *_: None
    return {"to_copy": _converted_copy, "clone": _converted_copy, "copy": _copy}.get(name)
