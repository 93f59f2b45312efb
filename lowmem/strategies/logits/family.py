"""The stand-ins that come from one call of an output layer, or from joining those of several.

Related families are materialized together, by a replay of all that was done to them. So views share memory
as they would have, and an in-place change reaches exactly those that it would have reached.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lowmem._torch.autograd import active_pack_hook
from lowmem._torch.hooks import is_from_torch
from lowmem._torch.modes import is_fake
from lowmem._torch.tensors import is_streamed, version
from lowmem.base.nested import tensors_in
from lowmem.base.tensors import storage_of
from lowmem.errors import LowmemError
from lowmem.storage.streamed import on_device
from lowmem.strategies.checkpoint.scope import current_scope
from lowmem.strategies.logits.arithmetic import with_present_autocast
from lowmem.strategies.logits.chunk_pass import unseen_by_hooks

_FREED = (
    "ChunkedLoss needs the output layer's weight after that layer has run, but its memory has been freed. "
    "With FSDP, leave the layer in the outermost group, and do not reshard that group after forward."
)
_CHANGED = (
    "These logits were never computed, because of ChunkedLoss, which a budget may have added. Now they "
    "cannot be: the output layer's weights or input, or a tensor that they were combined with, have changed "
    "since. Read them before the optimizer's step, as in `predictions = logits.argmax(-1)`, or run forward "
    "again."
)
_TEACHER_CHANGED = (
    "The teacher's output layer has changed since it was called. ChunkedLoss, which a budget may have added, "
    "computes the teacher's logits from it until backward is done. Update the teacher before you call it, "
    "or after backward."
)


def entered_a_checkpoint(earlier_pack_hook: Any) -> bool:
    """Whether what runs now will be recomputed apart from what ran under that hook."""
    hook, scope = active_pack_hook(), current_scope()
    if hook is None or hook == earlier_pack_hook:
        return False
    return (scope is not None and scope.in_frame) or is_from_torch(hook, "utils.checkpoint")


class Origin:
    """A recipe for one tensor as plain training would have made it, from its parents if it has any."""

    def __init__(
        self, parents: Sequence["Origin"], make: Callable[..., Tensor], device: torch.device
    ) -> None:
        self._parents, self._make = parents, with_present_autocast(device, make)
        self._grad_enabled, self._inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()

    def replay(self, made: dict["Origin", Tensor]) -> Tensor:
        if self not in made:
            parents = [parent.replay(made) for parent in self._parents]
            with torch.inference_mode(self._inference), torch.set_grad_enabled(self._grad_enabled):
                made[self] = self._make(*parents)
        return made[self]


class Family:
    """Stand-ins that depend on the same calls of output layers.

    A teacher's family outlives the step whose student it was joined with, so it knows its followers weakly.

    Attributes:
        sources: The families whose members this one's are made from, directly or not.
        is_materialized: Whether the logits have been computed.
        is_reduced: Whether a result was taken from them in chunks, so that its gradient passes them by.
        has_loss: Whether that result was a loss, or has a graph.
        has_graph: Whether they were made with gradients on, unlike a teacher's.
        signals: Hooks that only want to know when backward gets here.
    """

    def __init__(
        self, sources: Sequence["Family"] = (), on_real: Callable[[str], None] | None = None
    ) -> None:
        self.sources, self.on_real = list(sources), on_real
        self.is_materialized = self.is_reduced = self.has_loss = False
        self.has_graph: bool = on_real is not None or any(each.has_graph for each in sources)
        self.signals: list[Callable[..., Any]] = []
        self.followers: weakref.WeakSet[Family] = weakref.WeakSet()
        self.versions: list[tuple[Tensor, int]] = []
        self.weight_samples: list[tuple[Tensor, Tensor]] = []
        self._members: list[weakref.ref[Any]] = []
        self._pack_hook = active_pack_hook()
        for source in sources:
            source.followers.add(self)

    @classmethod
    def of_layer(
        cls, hidden: Tensor, weight: Tensor, bias: Tensor | None, on_real: Callable[[str], None] | None
    ) -> "Family":
        """`on_real` is told why the logits were computed. It is None for a call without gradients."""
        family = cls(on_real=on_real)
        # Every row of a streamed weight would have to travel for its first column.
        sample = weight.detach()[0] if is_streamed(weight) else weight.detach()[:, 0]
        parts = [sample, *([] if bias is None else [bias.detach()])]
        # Fused optimizers and writes to `.data` do not show in a version.
        family.weight_samples = [(part, on_device(part).clone()) for part in parts]
        family.depend_on([hidden, *parts])
        return family

    @classmethod
    def joining(cls, families: Sequence["Family"], *, anew: bool) -> "Family":
        """The family for what is made from members of these. Unless `anew`, it may be one of them."""
        lineage = list(dict.fromkeys(each for family in families for each in family.lineage))
        covering = [each for each in families if len(each.lineage) == len(lineage)]
        return covering[0] if covering and not anew else cls(lineage)

    @property
    def lineage(self) -> list["Family"]:
        return [*self.sources, self]

    @property
    def members(self) -> list[Any]:
        alive = [reference() for reference in self._members]
        return [member for member in alive if member is not None and member.family is self]

    def add(self, member: Tensor) -> None:
        self._members.append(weakref.ref(member))

    def depend_on(self, tensors: Iterable[Tensor]) -> None:
        self.versions += [(tensor, version(tensor)) for tensor in tensors]

    def note_result(self, result: Any, *, is_loss: bool) -> None:
        """Note what was computed from these logits in chunks."""
        learning = [each for each in tensors_in(result) if each.requires_grad]
        for family in self.lineage:
            family.has_loss |= is_loss or bool(learning)
            family.is_reduced |= bool(learning)
        for tensor in learning:
            self.signal_from(tensor)

    def signal_from(self, tensor: Tensor) -> None:
        for family in self.lineage if tensor.requires_grad else ():
            for hook in family.signals:
                tensor.register_hook(hook)

    @property
    def entered_a_checkpoint(self) -> bool:
        """Whether a checkpoint has begun since, which must get real logits as its replay will."""
        return entered_a_checkpoint(self._pack_hook)

    def require_unchanged(self, *, by_value: bool) -> None:
        """Raise if a layer's weights or input have changed. Comparing `by_value` waits for the device."""
        if (problem := self.problem(by_value)) is not None:
            raise LowmemError(problem)

    def check_of_teachers(self) -> Callable[[], None]:
        """Plain training is done with a teacher after forward, so its loop may update it before backward."""
        samples = [pair for each in self.lineage if not each.has_graph for pair in each.weight_samples]
        return partial(_require_same_teacher, samples)

    def problem(self, by_value: bool) -> str | None:
        """Why the logits can no longer be computed, if that is so."""
        samples = [pair for each in self.lineage for pair in each.weight_samples]
        if any((storage := storage_of(now)) is not None and not storage.nbytes() for now, _ in samples):
            return _FREED
        changed = any(version(tensor) != before for each in self.lineage for tensor, before in each.versions)
        return _CHANGED if changed or (by_value and not all(_equal(*pair) for pair in samples)) else None

    def materialize(self, cause: str | None) -> None:
        if self.is_materialized:
            return
        self.require_unchanged(by_value=True)
        families = self._relatives()
        members: list[Any] = [member for family in families for member in family.members]
        made: dict[Origin, Tensor] = {}
        with unseen_by_hooks() if self.entered_a_checkpoint else nullcontext():
            values = [member.origin.replay(made) for member in members]
        for member, value in zip(members, values, strict=True):
            member.become(value)
            member.family.signal_from(value)
        for family in families:
            family.is_materialized = True
        for family in families:
            if cause is not None and family.on_real is not None:
                family.on_real(cause)

    def _relatives(self) -> list["Family"]:
        """Its lineage, and that of each follower which is still in use and can still be computed."""
        found = self.lineage
        for family in found:  # It grows meanwhile.
            for follower in list(family.followers):
                if follower not in found and follower.members and follower.problem(by_value=True) is None:
                    found += [each for each in follower.lineage if each not in found]
        return [each for each in found if not each.is_materialized]


def _require_same_teacher(samples: list[tuple[Tensor, Tensor]]) -> None:
    if not all(_equal(*pair) for pair in samples):
        raise LowmemError(_TEACHER_CHANGED)


def _equal(now: Tensor, before: Tensor) -> bool:
    has_values = not (is_fake(now) or now.is_meta)
    return not has_values or bool(now.isclose(before, rtol=0, atol=0, equal_nan=True).all())
