"""The stand-ins that come from one call of an output layer.

They are materialized together, by a replay of all that was done to them. So views share memory as they
would have, and an in-place change reaches exactly those that it would have reached.
"""

import weakref
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from lowmem._torch.autograd import active_pack_hook
from lowmem._torch.hooks import is_from_torch
from lowmem._torch.modes import is_fake
from lowmem._torch.tensors import is_streamed, version
from lowmem.base.tensors import storage_of
from lowmem.errors import LowmemError
from lowmem.storage.streamed import on_device
from lowmem.strategies.checkpoint.scope import current_scope
from lowmem.strategies.logits.chunk_pass import unseen_by_hooks
from lowmem.strategies.logits.formula import with_present_autocast


def entered_a_checkpoint(earlier_pack_hook: Any) -> bool:
    """Whether what runs now will be recomputed apart from what ran under that hook."""
    hook, scope = active_pack_hook(), current_scope()
    if hook is None or hook == earlier_pack_hook:
        return False
    return (scope is not None and scope.in_frame) or is_from_torch(hook, "utils.checkpoint")


class Origin:
    """A recipe for one tensor as plain training would have made it, from its parent if it has one."""

    def __init__(self, parent: "Origin | None", make: Callable[..., Tensor], device: torch.device) -> None:
        self._parent, self._make = parent, with_present_autocast(device, make)
        self._grad_enabled, self._inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()

    def replay(self, made: dict["Origin", Tensor]) -> Tensor:
        if self not in made:
            parents = [] if self._parent is None else [self._parent.replay(made)]
            with torch.inference_mode(self._inference), torch.set_grad_enabled(self._grad_enabled):
                made[self] = self._make(*parents)
        return made[self]


class Family:
    """The stand-ins that come from one call of an output layer, which are materialized together.

    Attributes:
        is_real: Whether the logits have been computed.
        is_reduced: Whether a result was taken from them in chunks, so that its gradient passes them by.
        has_loss: Whether that result was a loss.
        signals: Hooks that only want to know when backward gets here.
    """

    def __init__(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, on_real: Callable[[str], None] | None
    ) -> None:
        self.is_materialized = self.is_reduced = self.has_loss = self._materializing = False
        self.signals: list[Callable[..., Any]] = []
        self._on_real = on_real
        self._members: list[weakref.ref[Any]] = []
        self.followers: weakref.WeakSet[Family] = weakref.WeakSet()
        self._pack_hook = active_pack_hook()
        self.versions: list[tuple[Tensor, int]] = []
        # Every row of a streamed weight would have to travel for its first column.
        sample = weight.detach()[0] if is_streamed(weight) else weight.detach()[:, 0]
        parts = [sample, *([] if bias is None else [bias.detach()])]
        # Fused optimizers and writes to `.data` do not show in a version.
        self.weight_samples = [(part, on_device(part).clone()) for part in parts]
        self.depend_on([hidden, *parts])

    @property
    def members(self) -> list[Any]:
        return [member for reference in self._members if (member := reference()) is not None]

    def add(self, member: Tensor) -> None:
        self._members.append(weakref.ref(member))

    def depend_on(self, tensors: Iterable[Tensor]) -> None:
        self.versions += [(tensor, version(tensor)) for tensor in tensors]

    def take_in(self, other: "Family") -> None:
        """Note that a member is made from one of `other`'s, which must therefore be materialized first."""
        other.followers.add(self)
        self.versions += other.versions
        self.weight_samples += other.weight_samples
        self.signals += other.signals

    def may_take_in(self, other: "Family") -> bool:
        """Whether `take_in` keeps the families in a line, so that no two wait for each other."""
        is_free = other is not self and not (self.is_taken_in or other.is_taken_in)
        return is_free and not (other.is_materialized or other.entered_a_checkpoint)

    @property
    def is_taken_in(self) -> bool:
        return bool(self.followers)

    def signal_from(self, tensor: Tensor) -> None:
        for hook in self.signals if tensor.requires_grad else ():
            tensor.register_hook(hook)

    @property
    def entered_a_checkpoint(self) -> bool:
        """Whether a checkpoint has begun since, which must get real logits as its replay will."""
        return entered_a_checkpoint(self._pack_hook)

    def require_unchanged(self, *, by_value: bool) -> None:
        """Raise if the layer's weights or input have changed. Comparing `by_value` waits for the device."""
        storage = storage_of(self.weight_samples[0][0])
        if storage is not None and not storage.nbytes():
            raise LowmemError(
                "ChunkedLoss needs the output layer's weight after that layer has run, but its memory has "
                "been freed. With FSDP, leave the layer in the outermost group, and do not reshard that "
                "group after forward."
            )
        changed = any(version(tensor) != before for tensor, before in self.versions)
        if changed or (by_value and not all(_equal(*pair) for pair in self.weight_samples)):
            raise LowmemError(
                "These logits were never computed, because of ChunkedLoss, which a budget may have added. "
                "Now they cannot be: the output layer's weights or input have changed since. Read them "
                "before the optimizer's step, as in `predictions = logits.argmax(-1)`, or run forward again."
            )

    def materialize(self, cause: str | None) -> None:
        if self.is_materialized or self._materializing:
            return
        self.require_unchanged(by_value=True)
        members: list[Any] = self.members
        made: dict[Origin, Tensor] = {}
        self._materializing = True
        try:
            with unseen_by_hooks() if self.entered_a_checkpoint else nullcontext():
                values = [member.origin.replay(made) for member in members]
        finally:
            self._materializing = False
        for member, value in zip(members, values, strict=True):
            member.become(value)
            self.signal_from(value)
        self.is_materialized = True
        for follower in list(self.followers):
            follower.materialize(cause)
        if cause is not None and self._on_real is not None:
            self._on_real(cause)


def _equal(now: Tensor, before: Tensor) -> bool:
    has_values = not (is_fake(now) or now.is_meta)
    return not has_values or bool(now.isclose(before, rtol=0, atol=0, equal_nan=True).all())
