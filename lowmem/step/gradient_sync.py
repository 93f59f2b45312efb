"""Makes one update from the batches of several processes, as if they were one batch."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lowmem._torch.tensors import is_sharded, local
from lowmem.base import gradients, graph
from lowmem.base.devices import CPU
from lowmem.base.nested import to_device
from lowmem.distributed import replicas
from lowmem.distributed.buckets import GradientBuckets, suits_a_bucket
from lowmem.distributed.processes import Processes, announced
from lowmem.model.buffers import BufferGuard
from lowmem.step.window import AccumulationWindow

NO_BATCH: Any = object()  # What a process steps on when only others have a batch left.


class _Account(NamedTuple):
    """What a process tells the others after an update's last backward pass."""

    window: list[Any]
    layouts: list[int | None]  # Of the gradients that are still on the weights which are not sharded.
    in_buckets: list[bool]  # For the same weights.
    shards_used: list[bool]
    shards_norm: float
    buffer_shapes: list[list[int]]
    wants_new_buckets: bool


class GradientSync:
    """Keeps the processes' passes in step, and sums their gradients and losses for each update.

    Attributes:
        in_lockstep: Whether forward and backward themselves communicate. Then all processes must make
            the same passes, and one that has too few micro-batches makes idle passes, which add nothing.
        standing_unit: In lockstep, a unit for the next window that all processes know. At first it is 0.
        bucket_unit: What the buckets' sums are divided by, which is the latest update's denominator. While
            that stays the same, they need no correction. It is saved, since it changes their rounding.
    """

    def __init__(self, processes: Processes, modules: Sequence[nn.Module], sharded: bool) -> None:
        self.processes, self._modules = processes, modules
        self.in_lockstep = processes.count > 1 and (
            sharded or any(isinstance(each, nn.SyncBatchNorm) for root in modules for each in root.modules())
        )
        self.standing_unit, self.bucket_unit = 0.0, 1.0
        self._counts: list[int] | None = None
        self._has_one_pass_each = False
        self._spare: list[Any] = []  # A micro-batch to idle on, while the window needs no more messages.
        self._buckets: GradientBuckets | None = None
        self._bucketed: list[Any] | None = None  # What the buckets were made for, while that still holds.
        self._sparse: set[Tensor] = set()

    def expect(self, counts: list[int], has_one_pass_each: bool) -> None:
        """Take each process's passes for the next batch, and whether the update's others have one each."""
        self._counts, self._has_one_pass_each = counts, has_one_pass_each

    @property
    def is_committed(self) -> bool:
        """Whether the others will make the rest of this window's passes without asking."""
        return bool(self._spare)

    def passes(self, micro_batches: list[Any]) -> list[tuple[Any, bool]]:
        """The micro-batch of each pass, and whether the pass counts."""
        passes = [(micro_batch, True) for micro_batch in micro_batches]
        if not self.in_lockstep:
            return passes
        if self.is_committed:
            return passes or [(self._spare[0], False)]
        counts, self._counts = self._counts or self.processes.tell(len(micro_batches)), None
        if not any(counts):
            return []
        if not all(counts):
            lender = counts.index(max(counts))
            lent = to_device(micro_batches[-1], CPU) if self.processes.rank == lender else None
            micro_batches = self.processes.exchange([lent])[lender] + micro_batches
        self._spare = micro_batches[-1:] if self._has_one_pass_each else []
        return passes + [(micro_batches[-1], False)] * (max(counts) - len(passes))

    def largest_share(self, share: float, counted: bool) -> tuple[float, bool]:
        """Sharded gradients are summed in backward, so all processes must scale theirs by the same one."""
        if not self.in_lockstep:
            return share, counted
        return max(map(tuple, self.processes.tell([float(share), bool(counted)])))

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

    def open_buckets(self, weights: Sequence[Tensor]) -> None:
        """Begin an update whose gradients are summed during backward. No message may come before `join`."""
        if self._bucketed is None:
            self._buckets = self._agreed_buckets(weights)
        if self._buckets is not None:
            self._buckets.open()

    def summing(self, loss: Tensor, unit: float) -> AbstractContextManager[None]:
        """Surround the last backward pass of an update."""
        return (
            nullcontext() if self._buckets is None else self._buckets.filling(loss, unit / self.bucket_unit)
        )

    def join(
        self,
        window: AccumulationWindow,
        weights: Sequence[Tensor],
        with_norm: bool = False,
        with_buffers: bool = True,
    ) -> AccumulationWindow:
        """The window of all processes together, whose gradients the weights then hold.

        `with_norm` takes the norm of sharded gradients on the way, which would otherwise cost a collective.
        `with_buffers` shares the buffers that training reads.
        """
        if self.processes.count == 1:
            return window
        whole = [weight for weight in weights if not is_sharded(weight)]
        shards = list(filter(is_sharded, weights))
        buffers = replicas.saved_buffers(self._modules, running_averages=False) if with_buffers else []
        if self._buckets is not None:
            self._buckets.fill_the_rest(window.unit / self.bucket_unit)
        measured = list(map(local, gradients.gradients_of(shards))) if with_norm else []
        own = _Account(
            window.as_numbers(),
            replicas.gradient_layouts(whole),
            [self._buckets is not None and weight in self._buckets.taken for weight in whole],
            list(map(replicas.was_used, shards)),
            float(gradients.norm_of(measured)) if measured else 0.0,
            replicas.shapes_of(buffers),
            self._bucketed is not None and self._bucketed != self._description(weights),
        )
        tell = self.processes.tell if self._buckets is None else self._buckets.finish
        accounts = [_Account(*each) for each in tell(own)]
        joined = AccumulationWindow.joined([each.window for each in accounts], window.batches)
        for shard, *used in zip(shards, *(each.shards_used for each in accounts), strict=True):
            shard.grad = shard.grad if any(used) else None  # FSDP has filled in zeros.
        if joined.running.micro_batches:
            self._sum(whole, accounts, window.unit, joined.unit)
            # FSDP takes the mean over the processes.
            gradients.multiply(shards, factor := window.unit / joined.unit * self.processes.count)
            if with_norm and shards:
                norms = [factor * each.shards_norm for each in accounts]
                norm = math.hypot(*norms, float(gradients.total_norm(whole)))
                dtype = torch.promote_types(shards[0].dtype, torch.float32)
                joined.gradient_norm = torch.tensor(norm, dtype=dtype, device=shards[0].device)
            self.standing_unit = power_of_two_near(joined.unit) if self.in_lockstep else 0.0
        replicas.copy_from_main(buffers, self.processes, [each.buffer_shapes for each in accounts])
        if any(each.wants_new_buckets for each in accounts):
            self._bucketed = None
        return joined

    def close_window(self) -> None:
        """Call this once the weights have let go of their gradients."""
        self._counts, self._has_one_pass_each, self._spare = None, False, []
        if self._buckets is not None:
            self._buckets.release()

    def _sum(self, weights: list[Tensor], accounts: list[_Account], unit: float, joint_unit: float) -> None:
        if any(layout is not None for each in accounts for layout in each.layouts):
            gradients.multiply(weights, unit / joint_unit)
            replicas.sum_gradients(weights, [each.layouts for each in accounts], self.processes)
        if self._buckets is None:
            return
        self._sparse.update(each for each in weights if each.grad is not None and each.grad.is_sparse)
        uses = zip(weights, *(each.in_buckets for each in accounts), strict=True)
        for weight, total in self._buckets.sums({weight for weight, *used in uses if any(used)}).items():
            if joint_unit != self.bucket_unit:
                total.mul_(self.bucket_unit / joint_unit)
            weight.grad = total if weight.grad is None else total.add_(weight.grad)
        if math.isfinite(joint_unit):  # Otherwise this update is skipped, and must not spoil the next.
            self.bucket_unit = joint_unit

    def _suited(self, weights: Sequence[Tensor]) -> list[Tensor]:
        return [weight for weight in weights if suits_a_bucket(weight) and weight not in self._sparse]

    def _description(self, weights: Sequence[Tensor]) -> list[Any]:
        return [(id(each), each.shape, each.dtype, each.device) for each in self._suited(weights)]

    def _agreed_buckets(self, weights: Sequence[Tensor]) -> GradientBuckets | None:
        """They follow from the model alone, so that a resumed run adds in the same order."""
        owners = [module for root in self._modules for module in root.modules()]
        tables = [each for each in owners if isinstance(each, nn.Embedding | nn.EmbeddingBag)]
        self._sparse.update(table.weight for table in tables if table.sparse)
        own: list[Tensor] = [weight for root in self._modules for weight in root.parameters()]
        order = {weight: position for position, weight in enumerate(own)}
        suited = sorted(dict.fromkeys(self._suited(weights)), key=lambda each: -order.get(each, -1))
        suited = [weight for weight in suited if weight.device == suited[0].device]
        forms = [
            [order.get(each), each.shape, each.stride(), str(each.dtype), each.is_cpu] for each in suited
        ]
        of_processes, units = zip(*self.processes.tell([forms, self.bucket_unit]), strict=True)
        self._bucketed, self.bucket_unit = self._description(weights), units[0]
        are_alike = of_processes[1:] == of_processes[:-1]
        return GradientBuckets(suited, self.processes) if suited and are_alike else None


def power_of_two_near(number: float) -> float:
    """As a unit it changes no rounding, so the gradients do not depend on which one it is."""
    return 2.0 ** math.frexp(number)[1]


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
