"""The first part of a step: runs the model inside the strategies' wrappers, and computes the loss."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from lowmem._torch.autograd import active_pack_hook
from lowmem._torch.hooks import observer
from lowmem.base import graph
from lowmem.base.devices import device_of
from lowmem.base.findings import warn
from lowmem.base.gradients import HALF_DTYPES
from lowmem.base.nested import map_tensors, tensors_in
from lowmem.core import activity
from lowmem.core.claims import Claims
from lowmem.errors import ConfigError
from lowmem.loss.objective import Outcome, find_loss
from lowmem.model.patching import chain
from lowmem.saved_tensors.pack_chain import PackChain, is_a_chains
from lowmem.step.foreign_loops import needs_runner
from lowmem.step.setup import Setup

_BCE_ADVICE = (
    "BCELoss takes a sigmoid's output, which half precision rounds to exactly 0 or 1, where the gradient "
    "vanishes. Remove the sigmoid and use BCEWithLogitsLoss."
)


class Forward:
    """Wraps the outermost forward: a call of the whole model, or of a function that is handed the model."""

    def __init__(self, setup: Setup, claims: Claims) -> None:
        self._packing = PackChain(
            claims.packers, setup.model, claims.claimant("pack") or "packing activations"
        )
        self.graph_breaks = self._packing.graph_breaks
        self._wrappers = self._packing.around(claims.around_forward)
        self._dtype = claims.parts.autocast
        self._needing_step = claims.needing_step
        self._model, self._objective, self._claims = setup.model, setup.objective, claims
        self.has_made_a_graph = False
        self._running: tuple[Claims, ExitStack] | None = None  # The claims whose wrappers it is inside.
        self._beyond_the_call = ExitStack()
        self._loss_checked = self._dtype is None

    def adopt(self, claims: Claims) -> None:
        """Go on with other strategies, also in the middle of a forward. The precision stays."""
        self._packing.use(claims.packers)
        self._claims, self._needing_step = claims, claims.needing_step
        self._wrappers = self._packing.around(claims.around_forward)

    @property
    def wraps_model(self) -> bool:
        return bool(self._wrappers or self._dtype or self._needing_step)

    def __call__(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._running is not None:
            is_current = self._running[0] is self._claims
            return call(*args, **kwargs) if is_current else self._catch_up(self._running, call, args, kwargs)
        if torch.is_grad_enabled():
            self.has_made_a_graph = True
        self._running = running = self._claims, ExitStack()
        try:
            wrappers = [*self._wrappers, self._autocast] if self._dtype else self._wrappers
            output = chain(wrappers, call)(*args, **kwargs)
        finally:
            self._running = None
            running[1].close()
        if self._needing_step is not None and not activity.in_step():
            for tensor in tensors_in(output):
                if tensor.grad_fn is not None:
                    tensor.register_hook(self._refuse_outside_step)
        return output

    def pack_beyond_the_call(self) -> None:
        """Also pack what another library's loop saves after the model has returned, until `stop_packing`."""
        if self._claims.packers and self._running is None and active_pack_hook() is None:
            self._beyond_the_call.enter_context(self._packing.hooked())

    def stop_packing(self) -> None:
        """Inside someone else's hooks this does nothing, since it would take those off."""
        if is_a_chains(active_pack_hook()):
            self._beyond_the_call.close()

    def _catch_up(
        self, running: tuple[Claims, ExitStack], call: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        """Make a call inside the wrappers that were adopted since the outermost forward began."""
        entered, until_its_end = running
        if self._claims.packers and active_pack_hook() is None:  # The rest of the loss is packed too.
            until_its_end.enter_context(self._packing.hooked())
        missing = [each for each in self._claims.around_forward if each not in entered.around_forward]
        self._running = self._claims, until_its_end
        try:
            return chain(self._packing.around(missing), call)(*args, **kwargs)
        finally:
            self._running = running

    @observer
    def _refuse_outside_step(self, *_: Any) -> None:
        """Raise in a backward that the user's own loop has begun."""
        if not activity.in_step():
            raise needs_runner(self._claims)

    def compute_loss(self, micro_batch: Any) -> Outcome:
        """The loss to train on, with its graph."""
        with torch.enable_grad():
            outcome = self._objective(self._model, micro_batch, self)
        if not outcome.loss.requires_grad:
            raise ConfigError(
                "The loss does not depend on any trainable parameter, so there is nothing to learn. Check "
                "that some have requires_grad=True, and that the loss is not detached or under no_grad."
            )
        if not self._loss_checked:
            self._loss_checked = True
            if graph.uses(outcome.loss, "BinaryCrossEntropy"):
                warn(_BCE_ADVICE)
        # Backward needs neither, and logits can be the largest tensor of the step.
        outcome.output = outcome.target = None
        return outcome

    def _autocast(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        # The cache would hold a cast copy of every weight, and serve it stale after an update.
        # The device is looked up each time, since another library's loop may move the model.
        with torch.autocast(device_of(self._model).type, self._dtype, cache_enabled=False):
            try:
                output = call(*args, **kwargs)
            except RuntimeError as error:
                if "unsafe to autocast" in str(error):
                    raise ConfigError(_BCE_ADVICE) from error
                raise
        if not isinstance(output, Tensor) and find_loss(output) is not None:
            return output  # Its loss is done, and an fp32 copy of the logits would only cost memory.
        return map_tensors(lambda tensor: tensor.float() if tensor.dtype in HALF_DTYPES else tensor, output)
