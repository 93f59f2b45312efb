"""Which host memory a streamed tensor reads, and when it must get memory of its own."""

import weakref

import torch
from torch import Tensor

from lowmem.base.gradients import row_slices
from lowmem.storage.by_rows import outer_dim
from lowmem.storage.window import HostMemory, Window

_COPIED_AT_ONCE = 2**22


class Home:
    """Where the values of a tensor and its views are, and the dtype and window that they are used with.

    It may borrow another's memory, as a cast does, until either is written to.
    """

    def __init__(
        self, memory: HostMemory, window: Window, dtype: torch.dtype, lender: "Home | None" = None
    ) -> None:
        self.memory, self.window, self.dtype, self.lender = memory, window, dtype, lender
        self.borrowers: weakref.WeakSet[Home] = weakref.WeakSet()
        if lender is not None:
            lender.borrowers.add(self)

    @property
    def is_cast(self) -> bool:
        return self.dtype != self.memory.flat.dtype

    def borrowed(self, window: Window, dtype: torch.dtype) -> "Home":
        return Home(self.memory, window, dtype, self.lender or self)

    def copy_memory(self) -> None:
        """Move to new memory, of its own dtype and window."""
        old, self.memory = self.memory, self.window.allocate(self.memory.length, self.dtype, self.memory.flat)
        self.memory.is_weight = old.is_weight and self.lender is None
        copy_on_host(self.memory.flat, old.flat, self.memory, old)
        if self.lender is not None:
            self.lender.borrowers.discard(self)
        self.lender = None

    def prepare_write(self) -> None:
        if self.lender is not None or self.is_cast or not self.memory.is_writable:
            self.copy_memory()
        for borrower in list(self.borrowers):
            if borrower.memory is self.memory:
                borrower.copy_memory()


def copy_on_host(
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
