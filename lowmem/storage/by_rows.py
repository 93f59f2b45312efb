"""Runs operators on a streamed tensor that is too large for the window, one row chunk at a time.

Each rule takes an operator's arguments, and gives its result, or NotImplemented to have it run whole.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from lowmem._torch.operators import (
    FUSED_OVER_LISTS,
    is_pointwise,
    name_of,
    one_tensor_at_a_time,
    returns_one_tensor,
    written_arguments,
)
from lowmem._torch.tensors import is_streamed

Rule = Callable[[Any, Any, dict[str, Any]], Any]
_Cut = Callable[[Any], Any]
_LIKE_POINTWISE = ("copy", "fill", "zero", "masked_fill", "to_copy")


def is_large(value: Any) -> bool:
    return is_streamed(value) and value.is_large


def flat_tensors(args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """An operator's arguments are tensors or lists of them."""
    lists = (each if isinstance(each, list | tuple) else (each,) for each in (*args, *kwargs.values()))
    return [part for each in lists for part in each if isinstance(part, Tensor)]


def converted(convert: _Cut, args: Any, kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    def each(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [convert(part) if isinstance(part, Tensor) else part for part in value]
        return convert(value) if isinstance(value, Tensor) else value

    return list(map(each, args)), {name: each(value) for name, value in kwargs.items()}


def outer_dim(tensor: Tensor) -> int:
    """The dimension whose slices lie apart in memory."""
    return max(range(tensor.ndim), key=lambda dim: tensor.stride(dim) * (tensor.shape[dim] > 1))


def row_chunks(large: Any, dim: int, at_once: int = 1) -> list[slice]:
    """Slices along `dim`, of which `at_once` make up one part of the window."""
    length, row_bytes = large.shape[dim], large.stride(dim) * large.item_bytes
    most = max(1, large.window.largest // at_once // max(1, row_bytes))
    multiple = 8 if most > 256 else 1  # Tensor cores need multiples of 8.
    count = -(-length // (most - most % multiple))
    rows = -(-length // count // multiple) * multiple
    return [slice(start, min(start + rows, length)) for start in range(0, length, rows)]


def _in_turn(chunks: list[slice], cut: Callable[[slice], list[Any]]) -> Iterator[slice]:
    """Gives each chunk once the next one's streamed operands are on their way."""
    for index, rows in enumerate(chunks):
        for ahead in chunks[index + bool(index) : index + 2]:
            for operand in filter(is_streamed, cut(ahead)):
                operand.prefetch()
        yield rows


def _narrowed(tensor: Tensor, dim: int, rows: slice) -> Tensor:
    """`dim` counts from the end. A tensor that is broadcast along it stays as it is."""
    is_broadcast = tensor.ndim < -dim or tensor.shape[dim] == 1
    return tensor if is_broadcast else tensor.narrow(dim, rows.start, rows.stop - rows.start)


def _element_wise(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A result that is made from streamed tensors alone, such as a sum of two gradients, is streamed too."""
    tensors = flat_tensors(args, kwargs)
    large = next(filter(is_large, tensors), None)
    if large is None or any(each.layout != torch.strided for each in tensors):
        return NotImplemented
    dim, writes = outer_dim(large) - large.ndim, bool(written_arguments(func))
    is_broadcast = large.shape != torch.broadcast_shapes(*(each.shape for each in tensors))
    if is_broadcast or large.shape[dim] == 1 or not (writes or returns_one_tensor(func)):
        return NotImplemented
    read = tensors[1:] if name_of(func) in ("copy", "fill", "zero") else tensors
    result = None
    chunks = row_chunks(large, dim, at_once=max(2, sum(map(is_streamed, tensors))))
    for rows in _in_turn(chunks, lambda rows: [_narrowed(each, dim, rows) for each in read]):
        some, named = converted(lambda each: _narrowed(each, dim, rows), args, kwargs)  # noqa: B023
        part = func(*some, **named)
        if writes:
            continue
        if result is None:
            stays = any(each.shape == large.shape and not is_streamed(each) for each in tensors)
            form = kwargs.get("memory_format") or torch.preserve_format
            layout = torch.empty_like(large, dtype=part.dtype, device="meta", memory_format=form)
            stays = stays or part.device != large.device
            result = torch.empty_like(layout, device=part.device) if stays else large.blank(layout)
        _narrowed(result, dim, rows).copy_(part)
    if not writes:
        return result
    return None if part is None else kwargs.get("out", args[0])


def _fused_over_lists(func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """The whole list would have to be on the device at once."""
    for index in range(len(args[0])):
        some = [each[index : index + 1] if isinstance(each, list | tuple) else each for each in args]
        if len(args[0]) > 1:
            func(*some, **kwargs)
        else:
            return _element_wise(func, some, kwargs)
    return None


def _product(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`mm` and `addmm`, of (n, k) by (k, m)."""
    *bias, left, right = args
    if not (is_large(left) or is_large(right)) or len(args) > 3 or "out" in kwargs or not left.numel():
        return NotImplemented
    result = torch.empty(len(left), right.shape[1], dtype=right.dtype, device=right.device)
    target, bias = result, [each.expand(result.shape) for each in bias]
    if not is_large(right):
        target, bias, left, right = result.T, [each.T for each in bias], right.T, left.T
    dim = outer_dim(right)
    if right.shape[dim] == 1:
        return NotImplemented
    chunks = _in_turn(row_chunks(right, dim), lambda rows: [_narrowed(right, dim - 2, rows)])
    if dim == 1:
        multiply: Any = torch.addmm if bias else torch.mm
        for rows in chunks:
            multiply(*(each[:, rows] for each in bias), left, right[:, rows], **kwargs, out=target[:, rows])
        return result
    # A sum in 16 bits would round at every chunk.
    total = target if target.element_size() >= 4 else torch.empty_like(target, dtype=torch.float32)
    total.zero_()
    if bias and kwargs.get("beta", 1):
        total.add_(bias[0], alpha=kwargs.get("beta", 1))
    for rows in chunks:
        if total is target:
            total.addmm_(left[:, rows], right[rows], alpha=kwargs.get("alpha", 1))
        else:
            total.add_(torch.mm(left[:, rows], right[rows]), alpha=kwargs.get("alpha", 1))
    target.copy_(total)
    return result


def _product_into(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`addmm_`, which adds up a weight's gradient."""
    total, left, right = args
    if not is_large(total) or outer_dim(total) or len(total) == 1:
        return NotImplemented
    for rows in _in_turn(row_chunks(total, 0), lambda rows: [total[rows]]):
        total[rows].addmm_(left[rows], right, **kwargs)
    return total


def _batched_product(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """`matmul` repeats a weight for a batch that it cannot flatten. Experts come a few at a time."""
    left, right = args[:2]
    if not is_large(right) or len(args) > 2 or kwargs:
        return NotImplemented
    if len(right) == 1 or not right.stride(0):
        return torch.mm(left.flatten(0, 1), right[0]).unflatten(0, left.shape[:2])
    if outer_dim(right):
        return NotImplemented
    chunks = _in_turn(row_chunks(right, 0), lambda rows: [right[rows]])
    return torch.cat([torch.bmm(left[rows], right[rows]) for rows in chunks])


def _reduction(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """One over all elements, which gives the same for the chunks' results as for the elements."""
    tensor, *rest = args
    is_norm = name_of(func) == "linalg_vector_norm"
    is_whole = (len(rest) <= 1 and rest != [0]) if is_norm else not rest
    if not (is_large(tensor) and is_whole and kwargs.keys() <= {"dtype"}):
        return NotImplemented
    dim = outer_dim(tensor) - tensor.ndim
    chunks = _in_turn(row_chunks(tensor, dim), lambda rows: [_narrowed(tensor, dim, rows)])
    return func(torch.stack([func(_narrowed(tensor, dim, rows), *rest, **kwargs) for rows in chunks]), *rest)


def _lookup(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The host picks the rows, so only those travel."""
    if not is_large(args[0]) or kwargs:
        return NotImplemented
    on_host, _ = converted(Tensor.cpu, args[1:], {})
    return args[0].picked(lambda table: func(table, *on_host))


_BY_NAME: dict[str, Rule] = {
    **dict.fromkeys(_LIKE_POINTWISE, _element_wise),
    **dict.fromkeys(FUSED_OVER_LISTS, _fused_over_lists),
    **dict.fromkeys(("mm", "addmm"), _product),
    **dict.fromkeys(("linalg_vector_norm", "sum", "max", "min", "any", "all"), _reduction),
    **dict.fromkeys(("embedding", "index_select", "index"), _lookup),
    "bmm": _batched_product,
}


@cache
def rule_for(func: Any) -> Rule | None:
    if name_of(func).startswith("foreach_"):
        return one_tensor_at_a_time
    if func is torch.ops.aten.addmm_.default:
        return _product_into
    return _element_wise if is_pointwise(func) else _BY_NAME.get(name_of(func))
