"""Makes one update from the batches of several processes, as if they were one batch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lowmem._torch.tensors import is_sharded
from lowmem.base import gradients, graph
from lowmem.base.devices import CPU
from lowmem.base.nested import to_device
from lowmem.distributed import replicas
from lowmem.distributed.processes import Processes, announced
from lowmem.model.buffers import BufferGuard
from lowmem.step.window import AccumulationWindow

NO_BATCH: Any = object()  # What a process steps on when only others have a batch left.


class GradientSync:
    """Keeps the processes' passes in step, and sums their gradients and losses for each update.

    Attributes:
        in_lockstep: Whether forward and backward themselves communicate. Then all processes must make
            the same passes, and one that has too few micro-batches makes idle passes, which add nothing.
    """

    def __init__(self, processes: Processes, modules: Sequence[nn.Module], sharded: bool) -> None:
        self.processes, self._modules = processes, modules
        self.in_lockstep = processes.count > 1 and (
            sharded or any(isinstance(each, nn.SyncBatchNorm) for root in modules for each in root.modules())
        )

    def passes(self, micro_batches: list[Any]) -> list[tuple[Any, bool]]:
        """The micro-batch of each pass, and whether the pass counts."""
        passes = [(micro_batch, True) for micro_batch in micro_batches]
        if not self.in_lockstep:
            return passes
        counts = self.processes.exchange(len(micro_batches))
        if not all(counts):
            lender = counts.index(max(counts))
            lent = to_device(micro_batches[-1], CPU) if self.processes.rank == lender else None
            micro_batches = self.processes.exchange([lent])[lender] + micro_batches
        return passes + [(micro_batches[-1], False)] * (max(counts) - len(passes))

    def largest_share(self, share: float, counted: bool) -> tuple[float, bool]:
        """Sharded gradients are summed in backward, so all processes must scale theirs by the same one."""
        return max(self.processes.exchange((share, counted))) if self.in_lockstep else (share, counted)

    @contextmanager
    def around_pass(self, counts: bool = True) -> Iterator[None]:
        """Surround one pass. One that does not count leaves the buffers as they were."""
        guard = None if counts else BufferGuard(self._modules)
        try:
            yield
        except Exception as error:
            if self.in_lockstep:  # The others wait inside the model, and only this process's exit frees them.
                announced(error)
            raise
        if guard is not None:
            guard.restore()

    def share_buffers(self, *, running_averages: bool) -> None:
        """Copy the main process's buffers to all, as DDP does. Training never reads BatchNorm's averages."""
        if self.processes.count > 1 and (buffers := replicas.saved_buffers(self._modules, running_averages)):
            replicas.copy_from_main(buffers, self.processes)

    def join(self, window: AccumulationWindow, weights: Sequence[Tensor]) -> AccumulationWindow:
        """The window of all processes together, whose gradients the weights then hold."""
        if self.processes.count == 1:
            return window
        whole = [weight for weight in weights if not is_sharded(weight)]
        shards = list(filter(is_sharded, weights))
        message = window.as_numbers(), replicas.gradient_layouts(whole), list(map(replicas.was_used, shards))
        windows, layouts, uses = zip(*self.processes.exchange(message), strict=True)
        for shard, *used in zip(shards, *uses, strict=True):
            shard.grad = shard.grad if any(used) else None  # FSDP has filled in zeros.
        joined = AccumulationWindow.joined(windows)
        if joined.running.micro_batches:
            factor = window.unit / joined.unit
            gradients.multiply(whole, factor)
            replicas.sum_gradients(whole, layouts, self.processes)
            # FSDP takes the mean over the processes.
            gradients.multiply(shards, factor * self.processes.count)
        return joined


def idle_backward(loss: Tensor) -> None:
    """Takes part in backward's communication, and adds nothing, even if the loss is 0/0."""
    leaves = [node for node in graph.upstream(loss.grad_fn) if hasattr(node, "variable")]
    handles = [leaf.register_prehook(_zeroed) for leaf in leaves]
    try:
        loss.backward()
    finally:
        for handle in handles:
            handle.remove()


def _zeroed(arriving: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
    return tuple(None if gradient is None else torch.zeros_like(gradient) for gradient in arriving)
