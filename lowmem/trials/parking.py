"""Gives a trial the GPU to itself, with no second copy of the model on device or host."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from lowmem.base.devices import free_host_bytes
from lowmem.base.nested import tensors_in
from lowmem.storage.files import mapped_file, scratch_folder

USABLE_SHARE = 0.5  # Of the host's free memory. The trial may offload to it as well.
_ALIGNMENT = 64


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


def _copier_for(tensors: list[Tensor]) -> Callable[[Tensor], Tensor]:
    """A function that copies these into host memory, or into a file if that is short."""
    total = sum(tensor.nbytes + _ALIGNMENT for tensor in tensors)
    if not tensors or total <= USABLE_SHARE * free_host_bytes():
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
