"""Puts a model's buffers back after an update that was skipped or failed."""

from collections.abc import Iterator, Sequence

from torch import Tensor, nn

from lowmem._torch.modules import BUFFERS, tree_of
from lowmem.base.tensors import size_in_bytes

_LARGEST_GUARDED_BUFFER = 2**20


class BufferGuard:
    """Undoes what a skipped update's forward passes wrote into running statistics."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._saved = [(owner, name, buffer, buffer.clone()) for owner, name, buffer in _guarded(modules)]

    @staticmethod
    def size_for(modules: Sequence[nn.Module]) -> int:
        return sum(size_in_bytes(buffer) for _, _, buffer in _guarded(modules))

    def restore(self) -> None:
        for owner, name, buffer, before in self._saved:
            # A buffer that changed shape is a cache, whose size the module remembers elsewhere.
            if getattr(getattr(owner, name, None), "shape", None) == before.shape:
                buffer.data.copy_(before)
                setattr(owner, name, buffer)


def _guarded(modules: Sequence[nn.Module]) -> Iterator[tuple[nn.Module, str, Tensor]]:
    for owner in (each for module in modules for each in tree_of(module)):
        for name, buffer in owner.named_buffers(recurse=False) if vars(owner)[BUFFERS] else ():
            # A larger buffer is a table or a quantized weight, and a copy would cost real memory.
            if not nn.parameter.is_lazy(buffer) and buffer.numel() <= _LARGEST_GUARDED_BUFFER:
                yield owner, name, buffer
