"""A budget around a loop that lowmem does not run."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from lowmem._torch.hooks import observer
from lowmem.base.devices import device_of, is_out_of_memory, without_autotuning
from lowmem.base.sizes import format_size
from lowmem.core.strategy import Strategy
from lowmem.errors import ConfigError
from lowmem.model.compiling import has_compiled_parts
from lowmem.planning.budgets import opening_strategies, parse_budget
from lowmem.planning.running.governor import Governor
from lowmem.step.applied import AppliedStrategies, Runner

_NEXT_BUDGET = 0.8


class BudgetedLoop:
    """Puts a governor on the model and on the optimizers that the loop steps."""

    def __init__(self, applied: AppliedStrategies, given: Sequence[Strategy], budget: Any) -> None:
        self._applied, self._model = applied, applied.setup.model
        if (sharding := applied.given.claimant("shard")) is not None:
            raise ConfigError(
                f"apply cannot plan a budget for {sharding!r}, since the processes must share one plan. Give "
                "both to Trainer, or give apply the strategies that lowmem.plan finds."
            )
        self._given, self._budget = given, parse_budget(budget)
        self._governor = Governor(applied.setup, given, self._budget)

    @contextmanager
    def applied(self) -> Iterator[Runner]:
        governor = self._governor
        with ExitStack() as undo:
            undo.enter_context(without_autotuning())
            self._applied.add(opening_strategies(self._applied.context, self._given, self._budget))
            runner = undo.enter_context(self._applied.applied(listener=governor, in_any_loop=True))
            undo.enter_context(governor.governing(self._applied))
            if device_of(self._model).type != "cuda" and not has_compiled_parts(self._model):
                self._find_other_modules(undo)
            try:
                yield runner
            except Exception as error:
                if is_out_of_memory(error):
                    error.add_note(self._advice())
                raise

    def _find_other_modules(self, undo: ExitStack) -> None:
        """Only CUDA's allocator can be asked what else is there. So the first step's calls are watched."""
        seen, planner = set(self._model.modules()), self._governor.planner

        @observer
        def note(module: nn.Module, _: Any) -> None:
            if planner.updates or device_of(self._model).type == "cuda":
                handle.remove()
            elif module not in seen and self._model not in (tree := set(module.modules())):
                seen.update(tree)
                planner.called_beside.append(module)

        handle = undo.enter_context(register_module_forward_pre_hook(note))

    def _advice(self) -> str:
        choice = self._governor.choice
        if choice is None:
            return (
                "lowmem: The device ran out before a plan was made. Free its memory, or use smaller batches."
            )
        smaller = f"{_NEXT_BUDGET * choice.solution.peak / 2**20:.1f}MiB"
        return (
            f"lowmem: This step was planned for {format_size(choice.solution.peak)}, and the device had "
            "less. lowmem cannot repeat a step of a loop that it does not run. Start again from your last "
            f'save with a lower budget, such as budget="{smaller}", or free the device\'s memory.'
        )
