"""What each operator does with streamed tensors. Most run on fetched values, and some need none."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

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
from lowmem._torch.tensors import is_streamed
from lowmem.base.gradients import HALF_DTYPES
from lowmem.errors import ConflictError
from lowmem.storage.by_rows import converted, flat_tensors, rule_for
from lowmem.storage.home import copy_on_host
from lowmem.storage.window import Window

_WIDE_DTYPES = (torch.float32, torch.float64)


def dispatch(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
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


def _view(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    base = args[0]
    if name_of(func) == "set" and len(args) == 2 and _is_same_view(*args):
        return base  # Registering a parametrization sets a weight to itself, and peft does so in every call.
    if name_of(func) in ("set", "resize", "resize_as"):
        raise ConflictError(
            f"{func} changes which memory a tensor has, which cannot be done with an offloaded weight. "
            "Assign to its `.data`, or name only other blocks in OffloadWeights(...)."
        )
    if not is_streamed(base):
        return _on_device(func, args, kwargs)
    with no_dispatch():
        layouts = func(*args, **kwargs)

    def view(layout: Tensor) -> Tensor:
        if layout is base:
            return base
        if layout.dtype != base.dtype or layout.is_neg():
            return func(base.fetched(), *args[1:], **kwargs)
        if torch.is_inference_mode_enabled() and not base.is_inference():
            with torch.inference_mode(False):  # It will share its base's version counter.
                return base.over(base.home, layout, int(layout.storage_offset()))
        return base.over(base.home, layout, int(layout.storage_offset()))

    return view(layouts) if isinstance(layouts, Tensor) else list(map(view, layouts))


def _is_same_view(first: Any, second: Any) -> bool:
    if not (is_streamed(first) and is_streamed(second) and first.home is second.home):
        return False
    return (first.shape, first.stride(), first.span()) == (second.shape, second.stride(), second.span())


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
        if not is_streamed(tensor):
            return tensor
        windows.add(tensor.window)
        return written[id(tensor)][1] if id(tensor) in written else tensor.visiting()

    some, named = converted(values_of, args, kwargs)
    result = func(*some, **named)
    del some, named
    for target in targets:
        if target.numel():
            target.window.send(written[id(target)][0], target.home.memory, target.span()[0])
    for window in windows:
        window.look_ahead()
    if not targets or result is None:
        return result
    originals = {id(written[id(each)][1]): each for each in targets}
    if isinstance(result, Tensor):
        return originals.get(id(result), result)
    return type(result)(originals.get(id(each), each) for each in result)


def _for_writing(target: Any, overwrites: bool) -> tuple[Tensor, Tensor]:
    """A flat copy of the elements between its first and last, and its own view of that."""
    target.home.prepare_write()
    start, end = target.span()
    if start == end or (overwrites and end - start == target.numel()):
        flat = torch.empty(end - start, dtype=target.dtype, device=target.device)
    else:
        flat = target.window.take(target.home.memory, start, end)
    return flat, flat.as_strided(target.shape, target.stride())


def _have_values(tensors: list[Tensor]) -> bool:
    return any(each.home.memory.has_values for each in tensors if is_streamed(each))


def _without_values(mode: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """In a rehearsal, a streamed tensor counts as an ordinary one, and is neither read nor written."""

    def fake(tensor: Tensor) -> Tensor:
        if not is_streamed(tensor):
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
    """`to` and `clone`. A cast or a whole copy borrows the memory until either is written to."""
    source = args[0]
    dtype, device = kwargs.get("dtype") or source.dtype, kwargs.get("device") or source.device
    device = torch.empty(0, device=device).device
    keeps_layout = kwargs.get("memory_format") in (None, torch.preserve_format)
    start, end = source.span()
    is_dense = keeps_layout and end - start == source.numel() > 0
    is_whole = is_dense and end - start == source.home.memory.length
    moves_model = source.window.used_for is not None and device.type != "meta"
    moves_model &= issubclass(type(source), nn.Parameter)
    stored = source.home.memory.flat.dtype
    # A cast of a cast may start from the stored values only if the first lost nothing.
    is_lossless = not source.home.is_cast or (stored in HALF_DTYPES and source.dtype in _WIDE_DTYPES)
    can_wait = is_dense and (dtype == source.dtype or is_lossless)
    if can_wait and (moves_model if device != source.device else dtype != source.dtype):
        return source.over(source.home.borrowed(source.window.on(device), dtype), source, start)
    if is_whole and name_of(func) == "clone":
        return source.over(source.home.borrowed(source.window, dtype), source)
    if name_of(func) == "clone" or (device == source.device and not source.is_cpu):
        return NotImplemented
    if device.type == "meta":
        return torch.empty_like(source, dtype=dtype, device=device)
    form = kwargs.get("memory_format") or torch.preserve_format
    return source.plain_copy(device).to(dtype, memory_format=form)


def _copy(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """What lies on the host at both ends does not pass through the device."""
    target, source = args[:2]
    ends = [each for each in (target, source) if isinstance(each, Tensor) and each.layout == torch.strided]
    if len(ends) < 2 or not all(is_streamed(each) or (type(each) is Tensor and each.is_cpu) for each in ends):
        return NotImplemented
    if is_streamed(target):
        target.home.prepare_write()
    memories = [each.home.memory if is_streamed(each) else None for each in ends]
    on_host = [each.on_host() if is_streamed(each) else each for each in ends]
    copy_on_host(on_host[0], on_host[1], memories[0], memories[1], through=source.dtype)
    return target


def _refuse_collective(func: Any, *_: Any) -> Any:
    raise ConflictError(
        f"{func} cannot exchange an offloaded tensor between processes. Train with lowmem.Trainer and "
        "read sharded weights with lowmem.save_weights, or remove OffloadWeights."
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
