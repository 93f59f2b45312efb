"""Gives a trial the GPU to itself, with no second copy of the model or the batch on device or host."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from lowmem.base.devices import free_host_bytes
from lowmem.base.gradients import row_slices
from lowmem.base.nested import tensors_in
from lowmem.base.tensors import is_plain
from lowmem.storage.files import mapped_file, scratch_folder
from lowmem.trials.stand_ins import real_copy

_USABLE_SHARE = 0.5  # Of the host's free memory. The trial may offload to it as well.
_ALIGNMENT = 64
_AT_ONCE = 2**20


@contextmanager
def parked(modules: Sequence[nn.Module], optimizer: torch.optim.Optimizer | None) -> Iterator[None]:
    """Move the user's own tensors to the host meanwhile, so that the stand-ins have the GPU to themselves."""
    weights: list[Tensor] = [weight for module in modules for weight in module.parameters()]
    buffers = [buffer for module in modules for buffer in module.buffers()]
    # State follows its weight back to the device, so that of a prompt outside the modules stays there.
    state = list(tensors_in([optimizer.state.get(each) for each in weights])) if optimizer is not None else []
    held = [
        *weights,
        *buffers,
        *(weight.grad for weight in weights if weight.is_leaf and weight.grad is not None),
        *state,
    ]
    homes = {
        tensor: tensor.device
        for tensor in held
        if tensor.is_cuda and tensor.ndim and not tensor.is_sparse and type(tensor) in (Tensor, nn.Parameter)
    }
    copy_on_host = _copier_for(list(homes))
    try:
        for tensor in homes:
            tensor.data = copy_on_host(tensor.data)
        yield
    finally:
        for tensor, device in homes.items():
            tensor.data = tensor.data.to(device)
        for module in modules if homes else ():
            for each in module.modules():
                if isinstance(each, nn.RNNBase):
                    each.flatten_parameters()


def shared_if_on_host(tensor: Tensor) -> Tensor:
    """A stand-in that is about to move to the device, and so needs no memory of its own on the host."""
    return tensor.data if tensor.is_cpu and _can_share(tensor) else real_copy(tensor)


def is_lent(tensor: Tensor) -> bool:
    """Whether a trial uses this tensor of a batch itself."""
    return tensor.is_cuda and _can_share(tensor)


@contextmanager
def lending(batch: Sequence[Tensor]) -> Iterator[Callable[[Tensor], Tensor]]:
    """A maker of the batch's stand-ins. Lent values wait on the host, since a model may write to them."""
    lent = {tensor: _once_each(tensor.data) for tensor in batch if is_lent(tensor)}
    copy_on_host = _copier_for(list(lent.values()))
    saved = [(part, copy_on_host(part)) for tensor in lent.values() for part in _parts(tensor)]
    try:
        yield lambda tensor: tensor.data if tensor in lent else real_copy(tensor)
    finally:
        for part, values in saved:
            part.copy_(values)


def _can_share(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and is_plain(tensor) and not tensor.is_inference()


def _once_each(tensor: Tensor) -> Tensor:
    """Without what broadcasting repeats, which nothing can be copied into."""
    return tensor[tuple(slice(None if step else 1) for step in tensor.stride())]


def _parts(tensor: Tensor) -> list[Tensor]:
    """A tensor with gaps is copied through a temporary on the device, which must stay small."""
    return [tensor] if tensor.is_contiguous() else [tensor[rows] for rows in row_slices(tensor, _AT_ONCE)]


def _copier_for(tensors: list[Tensor]) -> Callable[[Tensor], Tensor]:
    """Copies these, or their parts, into host memory, or into a file if that is short."""
    total = sum(tensor.nbytes + _ALIGNMENT for tensor in tensors)
    if not tensors or total <= _USABLE_SHARE * free_host_bytes():
        return Tensor.cpu
    mapping, used = mapped_file(scratch_folder(None), total), 0

    def copy(tensor: Tensor) -> Tensor:
        nonlocal used
        if not tensor.numel():
            return tensor.cpu()
        used += -used % tensor.element_size()
        flat = torch.frombuffer(mapping, dtype=tensor.dtype, count=tensor.numel(), offset=used)
        used += tensor.nbytes
        return flat.as_strided(tensor.shape, torch.empty_like(tensor, device="meta").stride()).copy_(tensor)

    return copy
