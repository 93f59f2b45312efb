"""`Runner`, and what puts strategies on a model and takes them off again."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from lowmem.base.devices import device_of
from lowmem.base.tensors import has_shards
from lowmem.core.claims import Claims, as_strategies
from lowmem.core.strategy import Context, Hooks, InternalContext, InternalHooks, Sharding, Strategy
from lowmem.distributed import launching, replicas
from lowmem.distributed.processes import ALONE, Processes
from lowmem.errors import ConfigError
from lowmem.model.patching import PatchBoard
from lowmem.step.foreign_loops import UpdateWatch, entry_points
from lowmem.step.optimizer_takeover import StateTakeover
from lowmem.step.setup import Setup
from lowmem.step.step import Step, StepListener
from lowmem.step.weight_mover import WeightMover

STEP_DOES_BACKWARD = (
    "runner.step(batch) has already run backward and, when it was due, the update, so the loss that it "
    "returns is detached. Remove your own backward(), optimizer.step() and optimizer.zero_grad()."
)


def _refuse_backward(*args: Any, **kwargs: Any) -> NoReturn:
    raise ConfigError(STEP_DOES_BACKWARD)


class Runner:
    """Runs training steps under a set of strategies. `lowmem.apply` gives you one."""

    def __init__(self, applied: "AppliedStrategies") -> None:
        self._applied, self._step = applied, applied.step

    @property
    def added_strategies(self) -> list[Strategy]:
        """What the budget has added to the strategies for the latest step."""
        return list(self._applied.added)

    @property
    def updates(self) -> int:
        """How many updates were made. One that the loss scaler skipped does not count."""
        return self._step.policy.updates

    def step(self, batch: Any) -> Tensor:
        """Run forward, backward and, when it is due, the update. Returns the batch's detached loss."""
        loss = self._step(batch).detach()
        # It stays a plain tensor, which loggers ask for. The empty state keeps this out of a saved copy.
        vars(loss).update(backward=_refuse_backward, __getstate__=dict)
        return loss

    def flush(self) -> None:
        """Update now from the batches gathered so far, if there are any."""
        self._step.flush()

    def state_dict(self) -> dict[str, Any]:
        """The runner's own state. Save the model, optimizer and scheduler beside it."""
        return self._step.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Carry on from `state_dict()`, also in the middle of an accumulation window."""
        self._step.load_state_dict(state)


class AppliedStrategies:
    """A set of strategies, resolved for one model. Building it checks everything and changes nothing.

    Attributes:
        given: The claims of the user's strategies.
        added: The strategies that a budget has added.
        claims: Those of both.
    """

    def __init__(
        self, setup: Setup, strategies: Any, move_to: torch.device | None = None, processes: Processes = ALONE
    ) -> None:
        self.setup, self._move_to = setup, move_to
        self._weights = WeightMover(setup)
        device = (context := self.context).device
        self.claims = self.given = Claims(as_strategies(strategies), context)
        self.parts = self.claims.parts
        self.added: list[Strategy] = []
        self._ever_added: dict[tuple[Strategy, torch.device], tuple[Strategy, Hooks]] = {}
        self._undo: ExitStack | None = None  # It is set while the strategies are on the model.
        if self.parts.shard is not None:
            processes = launching.join(device)
        elif has_shards(setup.model):
            raise ConfigError(
                "The model's weights are divided among processes, which is never undone. Keep Shard() among "
                "the strategies, or build a new model and give it the weights with load_weights."
            )
        self.step = Step(setup, self.claims, processes)
        self.sync = self.step.sync
        self._is_prepared = False

    @property
    def context(self) -> Context:
        """The device is looked up each time, since another library's loop may move the model."""
        setup, device = self.setup, self._move_to or device_of(self.setup.model)
        return InternalContext(
            model=setup.model,
            device=device,
            optimizer=setup.optimizer,
            forward_fn=setup.objective.outer_function(setup.model),
            beside=self._weights.beside,
        )

    def add(self, strategies: Sequence[Strategy]) -> None:
        """Use these beside the user's, in place of those that were added before. No patch is taken off."""
        context, earlier = self.context, self.claims
        known = [self._ever_added.get((each, context.device)) for each in strategies]
        added = [each if pair is None else pair[0] for each, pair in zip(strategies, known, strict=True)]
        own = [each for each, _ in self.given.hooks]
        claims = Claims([*own, *added], context, [*self.given.hooks, *filter(None, known)])
        self._ever_added |= {(pair[0], context.device): pair for pair in claims.hooks if pair[0] in added}
        self.claims, self.parts, self.added = claims, claims.parts, added
        if _updating(claims) == _updating(earlier):
            claims.parts = self.parts = replace(claims.parts, update=earlier.parts.update)
        self.step.adopt(claims)
        if self._undo is not None:
            self._switch(is_new_update=claims.parts.update is not earlier.parts.update)

    @property
    def changes_weights_for_good(self) -> bool:
        return self.claims.claimant("cast_weights", "shard") is not None

    def split(self, batch: Any) -> Iterable[Any]:
        return [batch] if self.parts.split is None else self.parts.split(batch)

    @property
    def run(self) -> Callable[..., Any]:
        """`run(function, *args)` calls a function as the outermost forward."""
        return self.step.forward

    def prepare(self, *, training: bool = True) -> None:
        """Do all that is never undone: cast, shard, move, and give every process the main one's weights."""
        if self._is_prepared:
            return
        setup, processes = self.setup, self.sync.processes
        if processes.count > 1:
            replicas.check_replicable(setup.modules, setup.weights, processes)
        policy = self.step.policy
        shard, chunked = self.parts.shard, policy.chunked if training and setup.optimizer else None
        settles = setup.optimizer is not None and (training or self.parts.cast_weights is not None)
        if chunked is not None and shard is None:
            chunked.check()
        # In this order, so that the device never has to hold the weights at their old size.
        if self.parts.cast_weights is not None:
            self.parts.cast_weights()
        if settles:
            self._settle_state()
        if isinstance(shard, Sharding):
            # A budget's plan may change, so only the user's strategies shape the units.
            shard.divide(shard.units(self.given.recomputed, self.given.runs), self._follow_shards)
        if processes.count > 1:
            replicas.copy_from_main([*setup.weights, *replicas.saved_buffers(setup.modules)], processes)
        if shard is not None and not isinstance(shard, Sharding):
            shard(self.claims.recomputed)
        if chunked is not None and shard is not None:  # Only this process's part of the state needs room.
            chunked.check()
            self._settle_state()
        self._weights.move_out(self.parts.placement, policy.in_backward)
        if self._move_to is not None:
            self._weights.move_in(self._move_to)
            self._weights.move_the_rest(self._move_to)
        self._is_prepared = True

    def _follow_shards(self, shards: Mapping[Tensor, Tensor]) -> None:
        """The device may be too small for all of this process's shards."""
        if self.parts.placement is not None:
            self.parts.placement.follow(shards, not self.step.policy.in_backward)

    @contextmanager
    def applied(
        self, *, training: bool = True, listener: StepListener | None = None, in_any_loop: bool = False
    ) -> Iterator[Runner]:
        """With `in_any_loop`, the listener is also told of the updates that the loop makes by itself."""
        self.prepare(training=training)
        step, model = self.step, self.setup.model
        step.listener, self._wraps_model = listener, step.forward.wraps_model or listener is not None
        with ExitStack() as undo:
            undo.callback(self._on_exit)
            undo.callback(setattr, step, "closed", True)
            undo.callback(step.drop_unfinished_update)
            self.patches, self._attached = (
                PatchBoard(undo.enter_context(ExitStack())),
                undo.enter_context(ExitStack()),
            )
            if step.forward.wraps_model:
                watch = UpdateWatch(
                    model, self.setup.optimizer, self.given, lambda: step.forward.has_made_a_graph
                )
                undo.enter_context(watch.watching())
            self._takeover = None
            if (in_any_loop or self.given.storing_state) and self.given.needing_step is None:
                self._takeover = StateTakeover(model, lambda: self.claims, listener if in_any_loop else None)
                undo.enter_context(self._takeover.watching())
            undo.callback(self._weights.detach)
            self._undo = undo
            undo.callback(setattr, self, "_undo", None)
            self._switch(is_new_update=False)
            if step.policy.chunked is not None:
                self._attached.enter_context(step.policy.chunked.attached())
            yield Runner(self)
            step.flush()

    def _switch(self, is_new_update: bool) -> None:
        wrappers, policy = self.claims.wrappers(), self.step.policy
        for name in entry_points(self.setup.model) if self._wraps_model else ():
            wrappers.setdefault((self.setup.model, name), []).insert(0, self.step.forward)
        self.patches.use(wrappers)
        # What leaves the device goes before anything comes back.
        has_moved = self._weights.attach(self.parts.placement, policy.in_backward)
        if is_new_update:
            self._switch_update()
        if has_moved:
            self._weights.move_in(self.context.device)

    def _switch_update(self) -> None:
        policy = self.step.policy
        self._attached.close()
        if self.setup.optimizer is not None:
            if policy.chunked is not None:
                policy.chunked.check()
                self._attached.enter_context(policy.chunked.attached())
            self._settle_state()
        if self._takeover is not None:
            self._takeover.settle_all()

    def _settle_state(self) -> None:
        for parameter in filter(torch.is_tensor, list(self.step.policy.optimizer.state)):
            self.step.policy.settle(parameter)

    def _on_exit(self) -> None:
        with ExitStack() as callbacks:
            callbacks.callback(self.step.forward.graph_breaks.reset)
            for _, hooks in (*self.given.hooks, *self._ever_added.values()):
                if isinstance(hooks, InternalHooks) and hooks.on_exit is not None:
                    callbacks.callback(hooks.on_exit)


def _updating(claims: Claims) -> list[Strategy]:
    return [strategy for strategy, hooks in claims.hooks if hooks.update is not None]
