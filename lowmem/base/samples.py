"""Finds the samples in a batch: how many there are, and how to take some of them."""

from itertools import accumulate, pairwise
from typing import Any

from torch import nn
from torch.nn.utils.rnn import PackedSequence

from lowmem._torch.tensors import is_weight
from lowmem.base.nested import children, held_tensors, rebuild, tensors_in
from lowmem.errors import ConfigError

SPLIT_FN_ADVICE = (
    "Pass split_fn=lambda batch, size: [...] to GradientAccumulation, to say how a batch is split."
)


def count_samples(batch: Any) -> int:
    """The number of samples. Where the batch's shapes allow several numbers, it is the likeliest."""
    sizes = _possible_sizes(batch, outermost=True)
    if sizes and len(sizes) == 1:
        return max(1, *sizes)
    # The last tensor is usually the target, which is batch-first even when the inputs are not.
    lengths = [tensor.shape[0] for tensor in tensors_in(batch) if tensor.ndim and not tensor.is_nested]
    return max(1, lengths[-1]) if lengths else 1


def count_rows(arguments: Any) -> int:
    """The number of samples in a module's call: the first dimension of its first tensor with several rows."""
    dense = (each for each in tensors_in(arguments) if each.ndim and not (each.is_nested or is_weight(each)))
    return next((tensor.shape[0] for tensor in dense if tensor.shape[0] > 1), 1)


def split_evenly(batch: Any, limit: int, *, smallest: int = 1) -> list[Any]:
    """Micro-batches of at most `limit` samples that differ by at most one.

    The limit gives way where it would leave a micro-batch below `smallest`.
    """
    sizes = _possible_sizes(batch, outermost=True)
    if sizes and max(sizes) <= limit:
        return [batch]
    if not sizes or len(sizes) > 1:
        shapes = [tuple(tensor.shape) for tensor in tensors_in(batch)][:8]
        problem = (
            f"it could hold {' or '.join(map(str, sorted(sizes)))} samples"
            if sizes
            else "its parts do not share a first dimension"
        )
        raise ConfigError(
            f"The batch cannot be split: {problem} (tensor shapes: {shapes}). {SPLIT_FN_ADVICE}"
        )
    (total,) = sizes
    count = -(-total // limit)
    if limit >= smallest:
        count = min(count, total // smallest)
    return [take(batch, total, slice(rows.start, rows.stop)) for rows in even_ranges(total, count)]


def even_ranges(total: int, count: int) -> list[range]:
    """`range(total)` in `count` parts whose lengths differ by at most one, the longer ones first."""
    lengths = (total // count + (index < total % count) for index in range(count))
    return [range(*pair) for pair in pairwise(accumulate(lengths, initial=0))]


def take(batch: Any, total: int, rows: slice) -> Any:
    """Some of a batch's `total` samples."""
    return _take(batch, total, rows, outermost=True)


def is_time_first(module: nn.Module) -> bool:
    return isinstance(module, nn.RNNBase | nn.MultiheadAttention) and not module.batch_first


def _length(leaf: Any) -> int | None:
    shape = getattr(leaf, "shape", None)
    return shape[0] if isinstance(shape, tuple) and shape and not getattr(leaf, "is_nested", False) else None


def _may_list_samples(node: Any, outermost: bool) -> bool:
    if outermost or not isinstance(node, tuple | list) or hasattr(node, "_fields"):
        return False
    if (
        len({type(item) for item in node if item is not None}) > 1
        and next(tensors_in(node), None) is not None
    ):
        return False  # Samples are all of one kind.
    # A tuple of numbers is a setting, such as an image size.
    return isinstance(node, list) or not all(isinstance(item, int | float) for item in node)


def _possible_sizes(node: Any, outermost: bool = False) -> set[int] | None:
    """The batch sizes that `node` fits. None means any."""
    if isinstance(node, PackedSequence):
        return {int(node.batch_sizes[0])}
    parts = children(node)
    if parts is None:
        length = _length(node)
        return None if length is None else {length}
    sizes = _common_sizes(parts)
    if _may_list_samples(node, outermost) and sizes is not None:
        return sizes | {len(parts)}
    if sizes is None and outermost:
        return _lengths_of_lists(parts) or None
    return sizes


def _common_sizes(parts: list[Any]) -> set[int] | None:
    known = [sizes for sizes in map(_possible_sizes, parts) if sizes is not None]
    # A first dimension of 1 beside longer ones broadcasts, as position ids do.
    known = [sizes for sizes in known if sizes != {1}] or known
    return set.intersection(*known) if known else None


def _lengths_of_lists(parts: list[Any]) -> set[int]:
    lengths: set[int] = set()
    for part in parts:
        if _may_list_samples(part, outermost=False):
            lengths.add(len(part))
        else:
            lengths |= _lengths_of_lists(children(part) or [])
    return lengths - {0}


def _take(node: Any, total: int, rows: slice, outermost: bool = False) -> Any:
    parts = children(node)
    if isinstance(node, PackedSequence) or (parts is None and _hides_tensors(node)):
        raise ConfigError(
            f"The batch cannot be split: it holds a {type(node).__name__}, "
            f"whose samples lowmem cannot tell apart. {SPLIT_FN_ADVICE}"
        )
    if parts is None:
        return node[rows] if _length(node) == total else node
    if _may_list_samples(node, outermost) and len(parts) == total:
        if total not in (_common_sizes(parts) or ()):
            return rebuild(node, parts[rows])
        if isinstance(node, list):
            raise ConfigError(
                f"The batch cannot be split: it has {total} samples and a list of {total} items that are "
                f"each {total} long, so the items could be samples or whole inputs. {SPLIT_FN_ADVICE}"
            )
    return rebuild(node, [_take(part, total, rows) for part in parts])


def _hides_tensors(leaf: Any) -> bool:
    # A callable is code, unless it can be moved to a device as torch_geometric's graphs can.
    if _length(leaf) is not None or (callable(leaf) and not hasattr(leaf, "to")):
        return False
    return getattr(leaf, "is_nested", False) or any(tensor.ndim for tensor in held_tensors(leaf))
