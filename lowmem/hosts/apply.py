"""`apply`: strategies and a budget around any loop."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NoReturn, cast

from torch import nn

from lowmem.base.devices import Device, choose_device
from lowmem.base.optimizers import OptimizerArgument, as_one_optimizer, as_one_scheduler
from lowmem.core.claims import as_strategies
from lowmem.core.strategy import Strategy
from lowmem.errors import ConfigError
from lowmem.hosts.budgeted_loop import BudgetedLoop
from lowmem.loss.objective import Objective
from lowmem.step.applied import STEP_DOES_BACKWARD, AppliedStrategies, Runner
from lowmem.step.foreign_loops import check_before_casting
from lowmem.step.setup import Setup


class _Application(ExitStack):
    """What `apply` returns. It explains itself to a user who leaves out the `with`."""

    def __init__(self, open_runner: Callable[[], AbstractContextManager[Runner]]) -> None:
        super().__init__()
        self._open_runner = open_runner

    def __enter__(self) -> Any:
        return self.enter_context(self._open_runner())

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> Any:
        # torch raises this for what was computed from a step's loss, as by `scaler.scale(loss).backward()`.
        if isinstance(error, RuntimeError) and "does not require grad and does not have" in str(error):
            error.add_note(f"lowmem: If this tensor comes from runner.step: {STEP_DOES_BACKWARD}")
        return super().__exit__(kind, error, trace)

    def step(self, batch: Any) -> NoReturn:
        raise ConfigError(
            "lowmem.apply does nothing until it is entered, since it must undo its patches afterwards. "
            "Write `with lowmem.apply(...) as runner:`, and call runner.step(batch) inside."
        )


def apply(
    model: nn.Module,
    strategies: Iterable[Strategy] = (),
    *,
    budget: int | str | None = None,
    device: Device = None,
    optimizer: OptimizerArgument = None,
    loss_fn: Callable[..., Any] | None = None,
    forward_fn: Callable[[Any, Any], Any] | None = None,
    scheduler: Any = None,
    max_grad_norm: float | None = None,
) -> AbstractContextManager[Runner]:
    """Use a budget, strategies or both in any loop.

        with lowmem.apply(model, budget="8GiB"):
            trainer.train()

    A budget, such as "8GiB", "auto" or "min", adds exact strategies until each step fits in it. The other
    arguments are for `runner.step`, which runs forward, backward and the update:

        with lowmem.apply(model, strategies, optimizer=optimizer, loss_fn=loss_fn) as runner:
            for batch in loader:
                loss = runner.step(batch)

    It moves batches to the model's device. The model's modes are left alone, and the scheduler steps
    once per update. A clean exit updates from a part-filled accumulation window.

    With `device`, the model is moved there, but for the weights that a budget or `OffloadWeights` keeps off
    it. Use that for a model that `model.to(device)` would not fit.
    """
    optimizer, scheduler = as_one_optimizer(optimizer), as_one_scheduler(scheduler)
    setup = Setup(model, Objective(loss_fn, forward_fn), optimizer, scheduler, max_grad_norm)
    move_to = None if device is None else choose_device(device)
    resolved = AppliedStrategies(setup, given := as_strategies(strategies), move_to)
    check_before_casting(model, optimizer, resolved.claims)
    open_runner = resolved.applied if budget is None else BudgetedLoop(resolved, given, budget).applied
    return cast(AbstractContextManager[Runner], _Application(open_runner))
