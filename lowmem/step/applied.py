"""`apply` and `Runner`: puts strategies on a model, and takes them off again."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import chain
from typing import Any, NoReturn, cast

import torch
from torch import Tensor, nn

from lowmem.base.devices import device_of
from lowmem.base.optimizers import OptimizerArgument, as_one_optimizer, as_one_scheduler
from lowmem.base.tensors import has_shards
from lowmem.core.claims import Claims, as_strategies
from lowmem.core.strategy import Context, Strategy
from lowmem.distributed import launching, replicas
from lowmem.distributed.processes import ALONE, Processes
from lowmem.errors import ConfigError
from lowmem.loss.objective import Objective
from lowmem.model.patching import patched
from lowmem.step.foreign_loops import UpdateWatch, check_before_casting, entry_points
from lowmem.step.optimizer_takeover import StateTakeover
from lowmem.step.setup import Setup
from lowmem.step.step import Step
from lowmem.storage.optimizer_state import beside

_STEP_DOES_BACKWARD = (
    "runner.step(batch) has already run backward and, when it was due, the update, so the loss that it "
    "returns is detached. Remove your own backward(), optimizer.step() and optimizer.zero_grad()."
)


def _refuse_backward(*args: Any, **kwargs: Any) -> NoReturn:
    raise ConfigError(_STEP_DOES_BACKWARD)


class Runner:
    """Runs training steps under a set of strategies. `lowmem.apply` gives you one."""

    def __init__(self, step: Step) -> None:
        self._step = step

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
    """A set of strategies, resolved for one model. Building it checks everything and changes nothing."""

    def __init__(
        self, setup: Setup, strategies: Any, move_to: torch.device | None = None, processes: Processes = ALONE
    ) -> None:
        self._setup, self._move_to = setup, move_to
        device = move_to or device_of(setup.model)
        context = Context(
            model=setup.model, device=device, optimizer=setup.optimizer, forward_fn=setup.objective.forward_fn
        )
        self.claims = Claims(as_strategies(strategies), context)
        self.parts = self.claims.parts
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
        setup, processes = self._setup, self.sync.processes
        if processes.count > 1:
            replicas.check_replicable(setup.modules, setup.weights, processes)
        policy = self.step.policy
        if training and setup.optimizer is not None and policy.chunked is not None:
            policy.chunked.check()
        # In this order, so that the device never has to hold the weights at their old size.
        if self.parts.cast_weights is not None:
            self.parts.cast_weights()
        if processes.count > 1:
            replicas.copy_from_main([*setup.weights, *replicas.saved_buffers(setup.modules)], processes)
        if setup.optimizer is not None and (training or self.parts.cast_weights is not None):
            for parameter in filter(torch.is_tensor, list(setup.optimizer.state)):
                policy.settle(parameter)
        if self.parts.shard is not None:
            self.parts.shard(self.claims.recomputed)
        if self._move_to is not None:
            _move(setup, self._move_to)
        self._is_prepared = True

    @contextmanager
    def applied(self, *, training: bool = True) -> Iterator[Runner]:
        self.prepare(training=training)
        step, model, optimizer = self.step, self._setup.model, self._setup.optimizer
        wrappers = self.claims.wrappers()
        if step.forward.wraps_model:
            for name in entry_points(model):
                wrappers.setdefault((model, name), []).insert(0, step.forward)
        with ExitStack() as undo:
            for callback in (step.forward.graph_breaks.reset, *self.claims.exit_callbacks):
                undo.callback(callback)
            undo.callback(setattr, step, "closed", True)
            undo.callback(step.drop_unfinished_update)
            for (module, name), of_target in wrappers.items():
                undo.enter_context(patched(module, name, of_target))
            if step.forward.wraps_model:
                watch = UpdateWatch(model, optimizer, self.claims, lambda: step.forward.has_made_a_graph)
                undo.enter_context(watch.watching())
            if step.policy.chunked is not None:
                undo.enter_context(step.policy.chunked.attached())
            if self.claims.storing_state and self.claims.needing_step is None:
                undo.enter_context(StateTakeover(model, self.claims).watching())
            yield Runner(step)
            step.flush()


def _move(setup: Setup, device: torch.device) -> None:
    before = {weight: weight.device for weight in setup.weights}
    for module in setup.modules:
        if any(tensor.device != device for tensor in chain(module.parameters(), module.buffers())):
            module.to(device)
    if setup.optimizer is None:
        return
    for group in setup.optimizer.param_groups:
        for weight in group["params"]:
            has_moved = before.get(weight, weight.device) != weight.device
            if has_moved and (state := setup.optimizer.state.get(weight)):
                tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
                state.update({name: beside(value, name, weight, group) for name, value in tensors.items()})


class _Application(ExitStack):
    """What `apply` returns. It explains itself to a user who leaves out the `with`."""

    def __init__(self, strategies: AppliedStrategies) -> None:
        super().__init__()
        self._strategies = strategies

    def __enter__(self) -> Any:
        return self.enter_context(self._strategies.applied())

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> Any:
        # torch raises this for what was computed from a step's loss, as by `scaler.scale(loss).backward()`.
        if isinstance(error, RuntimeError) and "does not require grad and does not have" in str(error):
            error.add_note(f"lowmem: If this tensor comes from runner.step: {_STEP_DOES_BACKWARD}")
        return super().__exit__(kind, error, trace)

    def step(self, batch: Any) -> NoReturn:
        raise ConfigError(
            "lowmem.apply does nothing until it is entered, since it must undo its patches afterwards. "
            "Write `with lowmem.apply(...) as runner:`, and call runner.step(batch) inside."
        )


def apply(
    model: nn.Module,
    strategies: Iterable[Strategy],
    *,
    optimizer: OptimizerArgument = None,
    loss_fn: Callable[..., Any] | None = None,
    forward_fn: Callable[[Any, Any], Any] | None = None,
    scheduler: Any = None,
    max_grad_norm: float | None = None,
) -> AbstractContextManager[Runner]:
    """Use strategies in your own loop.

        with lowmem.apply(model, strategies, optimizer=optimizer, loss_fn=loss_fn) as runner:
            for batch in loader:
                loss = runner.step(batch)

    Batches are moved to the model's device. The model's device and modes are left alone, and the
    scheduler steps once per update. A clean exit updates from a part-filled accumulation window.
    """
    optimizer, scheduler = as_one_optimizer(optimizer), as_one_scheduler(scheduler)
    setup = Setup(model, Objective(loss_fn, forward_fn), optimizer, scheduler, max_grad_norm)
    resolved = AppliedStrategies(setup, strategies)
    check_before_casting(model, optimizer, resolved.claims)
    return cast(AbstractContextManager[Runner], _Application(resolved))
