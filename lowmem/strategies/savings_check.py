"""Warns, once, if a strategy's first forward in training shows that it saves next to nothing."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lowmem._torch.autograd import Node, in_backward
from lowmem._torch.saved_tensors import is_spent, saved_by
from lowmem._torch.tensors import is_streamed, is_weight
from lowmem.base import graph
from lowmem.base.devices import device_of
from lowmem.base.findings import NoSaving, warn
from lowmem.base.nested import tensors_in
from lowmem.base.optimizers import members_of
from lowmem.base.sizes import format_size
from lowmem.base.tensors import size_in_bytes, storage_of
from lowmem.chunked_update.optimizer_traits import moments
from lowmem.core.strategy import Context, Strategy
from lowmem.model.patching import Wrapper
from lowmem.saved_tensors.packing import SavedSlot

WORTHWHILE_SHARE = 0.05
LARGEST_GRAPH_SHARE = 0.75  # Nothing is freed inside a compiled graph, so one that holds more sets the peak.
_NOTICEABLE_BYTES = 8 * 2**20


class SavingsCheck:
    """The check of whether one strategy saves enough. The strategy says what it freed."""

    def __init__(self, strategy: Strategy, context: Context) -> None:
        self._strategy, self._context = strategy, context
        self.is_done = False

    @property
    def in_training(self) -> bool:
        """A call in eval mode may run under NoGrad, which is no fault of this strategy."""
        return self._context.in_step or self._context.model.training

    def conclude(self, complaint: str | None) -> None:
        """`complaint` says why nothing was saved and what to do. Only the first conclusion counts."""
        was_done, self.is_done = self.is_done, True
        if complaint and not was_done:
            warn(NoSaving(self._strategy, complaint))

    def after_first_forward(
        self, complain: Callable[[Any], str | None], is_due: Callable[[], Any]
    ) -> Wrapper:
        """A wrapper that concludes with `complain(output)` after the first forward for which `is_due`."""

        def forward(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            output = call(*args, **kwargs)
            if not self.is_done and torch.is_grad_enabled() and is_due():
                self.conclude(complain(output))
            return output

        return forward

    def known_in_advance(self, complaint: str) -> Wrapper:
        return self.after_first_forward(lambda _: complaint, lambda: self.in_training)

    def of_activations(
        self, freed: Callable[[int, int], int | None], to_dtype: torch.dtype | None = None
    ) -> Wrapper:
        """For a strategy that frees `freed(activations, cast_weights)` of the bytes kept for backward."""
        model = self._context.model

        def complain(output: Any) -> str | None:
            if {param.dtype for param in model.parameters()} == {to_dtype}:
                return f"the model is in {to_dtype} already. Remove the strategy."
            if to_dtype is not None and torch.is_autocast_enabled(device_of(model).type):
                return "the loop runs under autocast already. Remove one of the two."
            kept = _kept_for_backward(output, model) if self.fixed_bytes() >= _NOTICEABLE_BYTES else None
            saving = freed(*kept) if kept else None
            return None if saving is None else self.weights_dominate(saving)

        return self.after_first_forward(complain, lambda: not torch.compiler.is_compiling())

    def of_weight_copies(self, what: str, copies: int = 1) -> Wrapper:
        """For a strategy that frees `what`, which is `copies` times as large as the trained weights."""
        model = self._context.model

        def complain(output: Any) -> str | None:
            activations = sum(_kept_for_backward(output, model) or ())
            freed = copies * sum(size_in_bytes(each) for each in model.parameters() if each.requires_grad)
            if activations < _NOTICEABLE_BYTES or freed >= WORTHWHILE_SHARE * activations:
                return None
            return (
                f"it frees {format_size(freed)} of {what}, while activations take "
                f"{format_size(activations)}. Where activations dominate, use CheckpointSequential()."
            )

        return self.after_first_forward(
            complain, lambda: self._context.in_step and not torch.compiler.is_compiling()
        )

    def of_optimizer_state(self) -> Wrapper | None:
        """None where the optimizer's state is unknown."""
        known = list(map(moments, members_of(self._context.optimizer)))
        if not known or None in known:
            return None
        if not any(known):
            return self.known_in_advance(
                "this optimizer keeps no state of the weights' size. Remove the strategy."
            )
        return self.of_weight_copies("optimizer state", max(len(each or ()) for each in known))

    def weights_dominate(self, freed: int) -> str | None:
        """The complaint, if freeing this many bytes of activations is not worthwhile."""
        fixed = self.fixed_bytes()
        if freed >= WORTHWHILE_SHARE * (fixed + freed):
            return None
        return (
            f"it frees {format_size(max(freed, 0))} of activations, while weights, gradients and optimizer "
            f"state take {format_size(fixed)}. Where weights dominate, use StepInBackward(), "
            "OffloadOptimizer() or Half(torch.bfloat16)."
        )

    def fixed_bytes(self) -> int:
        """Those of the weights and gradients that stay on the device, and of the optimizer's state."""
        optimizer, params = self._context.optimizer, self._context.model.parameters()
        settings = optimizer.defaults if optimizer is not None else {}
        state = 2 if "betas" in settings else int(bool(settings.get("momentum")))
        total = 0
        for param in params:
            copies = 0 if is_streamed(param) else 1 + param.requires_grad
            total += size_in_bytes(param) * (copies + state * param.requires_grad)
        return total


class PackingCheck(SavingsCheck):
    """The check for a packer, which counts the bytes that it has `seen` and that it has `kept` on the device.

    `advice` says why activations stayed as large as they were, and what to do. `of_blocks` is for a packer
    that takes only what some blocks save.
    """

    def __init__(self, strategy: Strategy, context: Context, advice: str, *, of_blocks: bool = False) -> None:
        super().__init__(strategy, context)
        self._advice, self._of_blocks = advice, of_blocks
        self.seen = self.kept = 0
        self.around_forward = self.after_first_forward(
            self._complaint, lambda: (self.seen or self.in_training) and not in_backward()
        )

    def _complaint(self, output: Any) -> str | None:
        nodes = [node for node in _graph_of(output) if not is_spent(node)]
        compiled = [_packable_elements(node) for node in nodes if graph.is_compiled(node)]
        if compiled and max(compiled) > LARGEST_GRAPH_SHARE * sum(map(_packable_elements, nodes)):
            return (
                "most activations belong to one compiled graph, which holds them all until its forward ends, "
                "and takes them all back when its backward begins. Compile each block in place of the model."
            )
        if not self.seen and self._of_blocks:
            return (
                "no activation reached it in this forward. Its blocks did not run, or lie inside a larger "
                "checkpoint, or save only tensors that are tiny or that something else holds, such as the "
                "batch. Name other blocks, or leave `blocks` out."
            )
        if not self.seen:
            return (
                "no activation reached it in this forward. They are tiny, or the model holds on to them, or "
                "other saved-tensor hooks, such as save_on_cpu or a checkpoint around the model, took them "
                "first. Remove those, or this strategy."
            )
        freed = self.seen - self.kept
        if freed < WORTHWHILE_SHARE * self.seen:
            return f"it frees {format_size(freed)} of {format_size(self.seen)}. {self._advice}"
        return self.weights_dominate(freed)


def _graph_of(output: Any) -> set[Node]:
    return set(graph.upstream(*(tensor.grad_fn for tensor in tensors_in(output))))


def _packable_elements(node: Node) -> int:
    slots = (saved.data for saved in saved_by(node))
    return sum(math.prod(slot.shape) for slot in slots if isinstance(slot, SavedSlot) and slot.use)


def _kept_for_backward(output: Any, model: nn.Module) -> tuple[int, int] | None:
    """The bytes of activations and of cast weights that the output's graph keeps.

    None where hooks, such as a checkpoint's, hide what is kept, or a backward has freed it.
    """
    tensors, nodes = list(tensors_in(output)), _graph_of(output)
    for node in nodes:
        if is_spent(node):
            return None
        for saved in saved_by(node):
            if saved.unpack_hook is not None:
                return None
            if isinstance(saved.data, Tensor):
                tensors.append(saved.data)
    params = list(model.parameters())
    own = {storage_of(param) for param in params}
    uncast = Counter(tuple(sorted(param.shape)) for param in params)
    sizes = [0, 0]
    for storage, tensor in {storage_of(tensor): tensor for tensor in tensors}.items():
        if storage is not None and storage not in own and not is_weight(tensor):
            shape = tuple(sorted(tensor.shape))
            is_cast_weight = tensor.element_size() == 2 and uncast[shape] > 0
            uncast[shape] -= is_cast_weight
            sizes[is_cast_weight] += storage.nbytes()
    return (sizes[0], sizes[1]) if nodes else None
