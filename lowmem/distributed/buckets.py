"""Sums gradients over the processes while backward is still running, in the buckets of DDP's Reducer."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lowmem._torch.autograd import backward_id
from lowmem._torch.parallel.reducer import SlotReducer
from lowmem.base import graph
from lowmem.base.tensors import is_plain, size_in_bytes
from lowmem.distributed import replicas
from lowmem.distributed.processes import FRAME_BYTES, Processes, as_frame, packed, payload_in, unpacked

# Buckets hold sums over a guess at the joint denominator, and fp16 has too little range for a bad guess.
_DTYPES = (torch.float32, torch.bfloat16, torch.float64)
_SMALLEST_BUCKET, _LARGEST_BUCKET = 2**20, 25 * 2**20
_FEWEST_BUCKETS = 4
_LARGEST_UNHOOKED_SHARE = 0.05


def suits_a_bucket(weight: Tensor) -> bool:
    return weight.requires_grad and weight.dtype in _DTYPES and is_plain(weight) and weight.numel() > 0


class GradientBuckets:
    """The buckets for some weights on one device, which every process must send once in each update.

    A gradient moves from its weight into its bucket as backward completes it. Whatever reaches the weight
    after that, or does not suit the bucket, stays on the weight, where `replicas.sum_gradients` finds it.
    The last bucket also carries a message from each process.

    Args:
        weights: In the order in which backward is likely to reach them.
    """

    def __init__(self, weights: Sequence[Tensor], processes: Processes) -> None:
        self._processes, self._device = processes, weights[0].device
        total = sum(map(size_in_bytes, weights))
        limit = min(_LARGEST_BUCKET, max(_SMALLEST_BUCKET, total // _FEWEST_BUCKETS))
        # A hook costs more than a tiny gradient's sum, so those go last, once backward has ended.
        tiny = _LARGEST_UNHOOKED_SHARE * total / len(weights)
        buckets = list(replicas.bucketed(sorted(weights, key=lambda each: size_in_bytes(each) < tiny), limit))
        self._weights = [weight for bucket in buckets for weight in bucket]
        self._hooked = [index for index, each in enumerate(self._weights) if size_in_bytes(each) >= tiny]
        self._bucket_of = [number for number, bucket in enumerate(buckets) for _ in bucket]
        self._forms = [
            [torch.empty_like(each.detach(), device="meta") for each in bucket] for bucket in buckets
        ]
        self._forms[-1].append(self._forms[-1][-1].new_empty(processes.count, FRAME_BYTES))
        self._reducer: SlotReducer | None = None
        self._awaited: dict[int, None] | None = None  # The slots yet to fill, while an update is open.
        self._unused: list[int] = []  # The slots that got no gradient in the latest update.
        self.taken: set[Tensor] = set()

    def open(self) -> None:
        """From now on the other processes wait for these buckets, also if this one fails."""
        self._processes.before_failing = self._send_without_gradients
        if self._awaited is None:
            self._reducer = self._reducer or self._new_reducer()
            self._reducer.begin()
            self._awaited, self.taken = dict.fromkeys(range(len(self._weights))), set()

    @contextmanager
    def filling(self, loss: Tensor, factor: float) -> Iterator[None]:
        """Surround an update's last backward pass. Each gradient goes into its bucket times `factor`."""
        outermost: list[int] = []
        unreached = deque(self._unreached(loss))

        def on_gradient(index: int, _: Tensor) -> None:
            # Under a reentrant checkpoint, a weight may get any number of gradients.
            if backward_id() in outermost:
                self._take(index, factor)
                while unreached and self._bucket_of[unreached[0]] <= self._bucket_of[index]:
                    self._take(unreached.popleft(), factor)

        with ExitStack() as undo:
            if loss.requires_grad:
                undo.enter_context(loss.register_hook(lambda _: outermost.append(backward_id())))
            for index in self._hooked:
                if (weight := self._weights[index]).requires_grad:
                    undo.enter_context(weight.register_post_accumulate_grad_hook(partial(on_gradient, index)))
            yield

    def fill_the_rest(self, factor: float) -> None:
        for index in list(self._awaited or ()):
            self._take(index, factor)
        self._unused = [index for index in self._hooked if self._weights[index] not in self.taken]

    def finish(self, message: Any) -> list[Any]:
        """Wait for the sums, and return every process's message, as `Processes.tell` does."""
        payloads = list(map(payload_in, self._send_last(as_frame(packed(message)))))
        # A process that has failed leaves its frame empty, and a long message does not fit into one.
        return list(map(unpacked, payloads)) if all(payloads) else self._processes.tell(message)

    def sums(self, wanted: set[Tensor]) -> dict[Tensor, Tensor]:
        """Views of the buckets, for those of these weights that have a slot."""
        assert self._reducer is not None
        slot = self._reducer.slot
        return {each: slot(index).detach() for index, each in enumerate(self._weights) if each in wanted}

    def release(self) -> None:
        """Give up the buckets' memory until the next update's gradients come."""
        if self._awaited is None and self._reducer is not None and not self._reducer.release():
            self._reducer = None

    def _new_reducer(self) -> SlotReducer:
        group = self._processes.group_for(self._device) or dist.group.WORLD
        return SlotReducer(self._forms, self._device, group)

    def _unreached(self, loss: Tensor) -> list[int]:
        """Their buckets would wait for the end of backward. Most models have none, and skip the walk."""
        if not self._unused:
            return []
        reached = {node.variable for node in graph.upstream(loss.grad_fn) if hasattr(node, "variable")}
        return [index for index in self._unused if self._weights[index] not in reached]

    def _take(self, index: int, factor: float) -> None:
        if self._reducer is None or self._awaited is None or index not in self._awaited:
            return
        weight, view = self._weights[index], self._reducer.slot(index)
        if is_plain(gradient := weight.grad) and _form_of(gradient) == _form_of(view):
            torch.mul(gradient, factor, out=view)
            weight.grad = None
            self.taken.add(weight)
        else:
            view.zero_()
        del self._awaited[index]
        self._reducer.mark_full(index)

    def _send_last(self, frame: Tensor) -> Tensor:
        """Each process writes its own row, and adding zeros keeps a byte exact even in bf16."""
        assert self._reducer is not None
        rows = torch.zeros_like(self._forms[-1][-1], device="cpu")
        rows[self._processes.rank] = frame
        values = rows.to(self._device)
        self._awaited = self._processes.before_failing = None
        return self._reducer.finish(values).to("cpu", torch.uint8)

    def _send_without_gradients(self) -> None:
        self.open()
        self.fill_the_rest(0.0)
        self._send_last(as_frame(b""))
        self.release()


def _form_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device
