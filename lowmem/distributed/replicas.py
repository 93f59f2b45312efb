"""Keeps the processes' copies of a model equal, and sums in place the gradients that no bucket has taken."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from lowmem._torch.modules import BatchNorm, is_persistent
from lowmem._torch.tensors import is_sharded, is_streamed
from lowmem.base.tensors import size_in_bytes
from lowmem.distributed.processes import Processes
from lowmem.errors import ConfigError
from lowmem.model.replay.snapshot import has_lazy_parameters
from lowmem.storage.by_rows import outer_dim, row_chunks
from lowmem.storage.streamed import on_device, parked

_LARGEST_BUCKET = 16 * 2**20
_FEWEST_BUCKETS = 32
# It belongs to no job, since a model stays sharded, with its hooks, from one job to the next.
_used_shards = WeakTensorKeyDictionary()


def check_replicable(modules: Sequence[nn.Module], weights: Sequence[Tensor], processes: Processes) -> None:
    if isinstance(modules[0], nn.parallel.DistributedDataParallel):
        raise ConfigError(
            "The model is wrapped in DistributedDataParallel, but Trainer synchronises the processes "
            "itself. Pass the bare model."
        )
    if any(map(has_lazy_parameters, modules)):
        raise ConfigError(
            "The model has lazy modules, which each process would fill with other weights. "
            "Call it on a small batch first."
        )
    layouts = processes.exchange([(tuple(weight.shape), weight.dtype) for weight in weights])
    if any(layout != layouts[0] for layout in layouts):
        raise ConfigError("The processes have models of different shapes. Build the same model in each.")


def shapes_of(tensors: Sequence[Tensor]) -> list[list[int]]:
    return [list(tensor.shape) for tensor in tensors]


def copy_from_main(tensors: Sequence[Tensor], processes: Processes, shapes: Sequence[Any] = ()) -> None:
    """`shapes` has every process's `shapes_of` the tensors, if they have told each other already."""
    shapes = shapes or processes.tell(shapes_of(tensors))
    # A buffer whose shape differs is a cache that each process sized for its own batches.
    alike = [each for each, *sizes in zip(tensors, *shapes, strict=True) if sizes[1:] == sizes[:-1]]
    whole = [tensor for tensor in alike if not is_sharded(tensor) and not tensor.is_sparse]
    _in_buckets(
        whole, lambda flat: dist.broadcast(flat.view(torch.uint8), 0, processes.group_for(flat.device))
    )


def saved_buffers(modules: Sequence[nn.Module], running_averages: bool = True) -> list[Tensor]:
    return [
        buffer
        for module in modules
        for owner in module.modules()
        if running_averages or not isinstance(owner, BatchNorm)
        for name, buffer in owner.named_buffers(recurse=False)
        if is_persistent(owner, name)
    ]


def note_used(shard: Tensor) -> None:
    _used_shards[shard] = True


def was_used(shard: Tensor) -> bool:
    """Whether this process has computed a gradient for it since the last time this was asked."""
    return _used_shards.pop(shard, False)


def gradient_layouts(weights: Sequence[Tensor]) -> list[int | None]:
    """Each gradient's number of sparse dimensions, or None where there is no gradient."""
    return [None if weight.grad is None else weight.grad.sparse_dim() for weight in weights]


def sum_gradients(
    weights: Sequence[Tensor], layouts: Sequence[list[int | None]], processes: Processes
) -> None:
    """`layouts` has every process's `gradient_layouts`. A weight that none has used keeps no gradient."""
    dense = []
    for weight, *of_processes in zip(weights, *layouts, strict=True):
        present = [layout for layout in of_processes if layout is not None]
        if present and all(present):
            weight.grad = _sum_sparse(weight, present[0], processes)
        elif present:
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
            # Every process must cut it in the same way.
            weight.grad = parked(weight.grad, weight) if is_streamed(weight) else weight.grad
            dense.append(weight.grad)
    sum_in_place(dense, processes)


def sum_in_place(tensors: Sequence[Tensor], processes: Processes) -> None:
    _in_buckets(tensors, lambda flat: dist.all_reduce(flat, group=processes.group_for(flat.device)))


def _sum_sparse(weight: Tensor, dimensions: int, processes: Processes) -> Tensor:
    own = weight.grad
    if own is None:
        values = torch.empty(0, *weight.shape[dimensions:], dtype=weight.dtype)
        indices = torch.empty(dimensions, 0, dtype=torch.long)
        own = torch.sparse_coo_tensor(indices, values, weight.shape, check_invariants=False)
    on_host = own.coalesce().cpu()  # NCCL sums no sparse tensors.
    dist.all_reduce(on_host, group=processes.host_group)
    return on_host.to(weight.device)


def _in_buckets(tensors: Sequence[Tensor], communicate: Callable[[Tensor], Any]) -> None:
    for streamed in (tensor.detach() for tensor in tensors if is_streamed(tensor)):
        dim = outer_dim(streamed)
        for part in streamed.split(row_chunks(streamed, dim)[0].stop, dim):
            communicate((values := on_device(part).contiguous()).view(-1))
            part.copy_(values)
    plain = [each.detach() for each in tensors if each.numel() and not is_streamed(each)]
    for bucket in bucketed(plain, min(_LARGEST_BUCKET, sum(map(size_in_bytes, plain)) // _FEWEST_BUCKETS)):
        if len(bucket) == 1 and bucket[0].is_contiguous():
            communicate(bucket[0].view(-1))
            continue
        communicate(flat := torch.cat([tensor.reshape(-1) for tensor in bucket]))
        for tensor, part in zip(bucket, flat.split([tensor.numel() for tensor in bucket]), strict=True):
            tensor.copy_(part.view(tensor.shape))


def bucketed(tensors: Sequence[Tensor], limit: int) -> Iterator[list[Tensor]]:
    """Small tensors travel together, since each message has a fixed cost. A large one goes alone."""
    filling: dict[tuple[str, torch.dtype], tuple[list[Tensor], int]] = {}
    for tensor in tensors:
        kind, size = (tensor.device.type, tensor.dtype), size_in_bytes(tensor)
        if size >= limit:
            yield [tensor]
            continue
        bucket, filled = filling.get(kind, ([], 0))
        if filled + size > limit:
            yield bucket
            bucket, filled = [], 0
        filling[kind] = [*bucket, tensor], filled + size
    yield from (bucket for bucket, _ in filling.values())
