"""Puts strategies on a model, and takes them off again."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import chain
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from lowmem.base.devices import device_of
from lowmem.base.tensors import has_shards
from lowmem.core.claims import Claims, as_strategies
from lowmem.core.strategy import Context, Strategy
from lowmem.distributed import launching, replicas
from lowmem.distributed.processes import ALONE, Processes
from lowmem.errors import ConfigError
from lowmem.loss.objective import Objective
from lowmem.model.patching import patched
from lowmem.step.foreign_loops import UpdateWatch, check_before_casting, entry_points
from lowmem.step.runner import Runner
from lowmem.step.setup import Setup
from lowmem.step.step import Step
from lowmem.storage.optimizer_state import beside, loading_unchanged


class AppliedStrategies:
    """Strategies resolved for a set-up. Building one checks everything and changes nothing."""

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
        if training or self.parts.cast_weights is not None:
            self._settle_state()
        if self.parts.shard is not None:
            self.parts.shard(self.claims.recomputed)
        if self._move_to is not None:
            _move(setup, self._move_to)
        self._is_prepared = True

    def _settle_state(self) -> None:
        for weight in list(self._setup.optimizer.state) if self._setup.optimizer is not None else ():
            if isinstance(weight, Tensor):
                self.step.policy.settle(weight)

    @contextmanager
    def applied(self, *, training: bool = True) -> Iterator[Runner]:
        self.prepare(training=training)
        step, model, optimizer = self.step, self._setup.model, self._setup.optimizer
        wrappers = self.claims.wrappers()
        if step.forward.wraps_model:
            for name in entry_points(model):
                wrappers.setdefault((model, name), []).insert(0, step.forward)
        with ExitStack() as undo:
            for callback in (step.forward.graph_breaks.mend, *self.claims.exit_callbacks):
                undo.callback(callback)
            undo.callback(setattr, step, "closed", True)
            undo.callback(step.drop_unfinished_update)
            for (module, name), of_target in wrappers.items():
                undo.enter_context(patched(module, name, of_target))
            if step.forward.wraps_model:
                watch = UpdateWatch(model, optimizer, self.claims, lambda: step.forward.has_made_a_graph)
                undo.enter_context(watch.watching())
            if optimizer is not None and step.policy.chunked is not None:
                undo.enter_context(loading_unchanged(optimizer, step.policy.settle))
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


class _Application(AbstractContextManager[Runner]):
    def __init__(self, applied: AbstractContextManager[Runner]) -> None:
        self._applied = applied

    def __enter__(self) -> Runner:
        return self._applied.__enter__()

    def __exit__(self, *error: Any) -> bool | None:
        return self._applied.__exit__(*error)

    def step(self, batch: Any) -> NoReturn:
        raise ConfigError(
            "lowmem.apply does nothing until it is entered, since it must undo its patches afterwards. "
            "Write `with lowmem.apply(...) as runner:`, and call runner.step(batch) inside."
        )


def apply(
    model: nn.Module,
    strategies: Iterable[Strategy],
    *,
    optimizer: torch.optim.Optimizer | None = None,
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
    setup = Setup(model, Objective(loss_fn, forward_fn), optimizer, scheduler, max_grad_norm)
    session = AppliedStrategies(setup, strategies)
    check_before_casting(model, optimizer, session.claims)
    return _Application(session.applied())
