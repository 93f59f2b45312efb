"""DDP's Reducer, without the module around it."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lowmem._torch.lookup import private
from lowmem._torch.tensors import holders_of

_FEATURE = "training in several processes"
_Reducer = private("torch.distributed:Reducer", _FEATURE)
_register_comm_hook = private("torch.distributed:_register_comm_hook", _FEATURE)


class SlotReducer:
    """Sums slots over the processes, each bucket of them as soon as it and the earlier ones are full.

    The Reducer hooks itself onto the leaves that it is given, and raises if one gets a second gradient. So it
    is given stand-ins that take no memory, whose gradients are the slots. A bucket has memory only from
    its first `slot` until `release`.

    Args:
        buckets: For each bucket, dense meta tensors in the form of its slots. Slots are numbered through
            all buckets.
    """

    def __init__(self, buckets: Sequence[Sequence[Tensor]], device: torch.device, group: Any) -> None:
        forms = [form for bucket in buckets for form in bucket]
        self._leaves: list[Any] = [_flat_leaf(form, device) for form in forms]
        ends = list(accumulate(map(len, buckets), initial=0))
        indices = [list(range(start, end)) for start, end in pairwise(ends)]
        self._sizes = [sum(form.nbytes for form in bucket) for bucket in buckets]
        self._reducer = _Reducer(self._leaves, indices, self._sizes, group, gradient_as_bucket_view=True)
        _register_comm_hook(self._reducer, group, _sum)
        pairs = zip(self._leaves, forms, strict=True)
        self._slots = [leaf.grad.as_strided(form.shape, form.stride()) for leaf, form in pairs]
        self._bucket_of = [number for number, bucket in enumerate(buckets) for _ in bucket]
        self._storages = [self._slots[start].untyped_storage() for start in ends[:-1]]
        self._holders = list(map(holders_of, self._storages))
        self.release()

    def begin(self) -> None:
        # Without the reset, it would go on noting the order of the gradients, for ever.
        self._reducer._reset_state()
        self._reducer.prepare_for_backward([])

    def slot(self, index: int) -> Tensor:
        """Keep only a `detach` of it, since `release` knows nothing of references to the slot itself."""
        if not self._storages[bucket := self._bucket_of[index]].nbytes():
            self._storages[bucket].resize_(self._sizes[bucket])
        return self._slots[index]

    def mark_full(self, index: int) -> None:
        self._reducer._autograd_hook(index)

    def finish(self, values: Tensor) -> Tensor:
        """Fill the last slot, once all others are full. This waits for every sum, and returns that one's."""
        self.slot(-1).zero_()
        self._leaves[-1].backward(
            values.view(-1)
        )  # The Reducer can only finish at the end of a backward pass.
        self._holders = list(map(holders_of, self._storages))
        return self.slot(-1)

    def release(self) -> bool:
        """Free the buckets, unless someone still holds a slot. Then this reducer must be left to them."""
        if any(holders_of(each) > own for each, own in zip(self._storages, self._holders, strict=True)):
            return False
        for storage in self._storages:
            storage.resize_(0)
        return True


def _flat_leaf(form: Tensor, device: torch.device) -> Tensor:
    zeros = torch.zeros((), dtype=form.dtype, device=device).expand(form.numel())
    leaf = zeros.detach().requires_grad_()
    leaf.grad = zeros  # The Reducer replaces it with a view of the bucket.
    return leaf


def _sum(group: Any, bucket: Any) -> Any:
    """By itself the Reducer takes the mean, which rounds, and costs a pass over the bucket."""
    work: Any = dist.all_reduce(bucket.buffer(), group=group, async_op=True)
    return work.get_future().then(lambda done: done.value()[0])
