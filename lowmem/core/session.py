"""Puts strategies on a model, and takes them off again."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from lowmem.core.claims import Claims, as_strategies
from lowmem.core.devices import device_of
from lowmem.core.objective import Objective
from lowmem.core.patching import patched
from lowmem.core.runner import Runner, Update
from lowmem.core.setup import Setup
from lowmem.core.strategy import Context, Strategy


class Session:
    """Strategies resolved for a set-up. Building one checks everything and changes nothing."""

    def __init__(self, setup: Setup, strategies: Any, move_to: torch.device | None = None) -> None:
        self._setup, self._move_to = setup, move_to
        device = move_to or device_of(setup.model)
        context = Context(
            model=setup.model, device=device, optimizer=setup.optimizer, forward_fn=setup.objective.forward_fn
        )
        self._claims = Claims(as_strategies(strategies), context)
        self.runner = Runner(setup, self._claims, device)

    def check(self, batch: Any) -> None:
        """Raise now for a batch that a step would refuse, if the weights are about to be cast for good."""
        if self._claims.parts.cast_weights is not None:
            self.runner._pieces(batch)

    def split(self, batch: Any) -> Iterable[Any]:
        split = self._claims.parts.split
        return [batch] if split is None else split(batch)

    @property
    def batches_per_update(self) -> int:
        return self.runner._batches_per_update

    @property
    def weight_fn(self) -> Callable[[Any], float | Tensor] | None:
        return self._claims.parts.weight_fn

    def drop_unfinished_update(self) -> None:
        self.runner._drop_open_window()

    @property
    def run(self) -> Callable[..., Any]:
        """`run(function, *args)` calls a function as the outermost forward."""
        return self.runner._forward

    @contextmanager
    def applied(self, on_update: Callable[[Update], None] | None = None) -> Iterator[Runner]:
        # Cast first, so that the device never has to hold the weights at their old size.
        if self._claims.parts.cast_weights is not None:
            self._claims.parts.cast_weights()
        if self._move_to is not None:
            _move(self._setup, self._move_to)
        runner, optimizer = self.runner, self._setup.optimizer
        runner._on_update = on_update
        wrappers = self._claims.wrappers()
        if runner._forward.wraps_model:
            wrappers.setdefault((self._setup.model, "forward"), []).insert(0, runner._forward)
        with ExitStack() as undo:
            undo.callback(runner._close)
            for (module, name), of_target in wrappers.items():
                undo.enter_context(patched(module, name, of_target))
            if optimizer is not None and self._claims.needing_step is not None:
                undo.enter_context(optimizer.register_step_pre_hook(runner._forward.refuse_outside_step))
            yield runner
            runner.flush()


def _move(setup: Setup, device: torch.device) -> None:
    before: dict[Tensor, torch.device] = {
        parameter: parameter.device for parameter in setup.model.parameters()
    }
    for module in setup.modules:
        if any(tensor.device != device for tensor in chain(module.parameters(), module.buffers())):
            module.to(device)
    states = setup.optimizer.state.items() if setup.optimizer is not None else ()
    for parameter, state in states:
        if before.get(parameter, device) != device:
            for name, value in state.items():
                # Adam keeps `step` on the CPU unless it is fused or capturable.
                if isinstance(value, Tensor) and (name != "step" or _steps_on_device(setup)):
                    state[name] = value.to(device)


def _steps_on_device(setup: Setup) -> bool:
    defaults = setup.optimizer.defaults if setup.optimizer is not None else {}
    return bool(defaults.get("fused") or defaults.get("capturable"))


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
    return Session(setup, strategies).applied()
