"""CheckpointSequential: cuts the model into segments of about equal memory, and recomputes each."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

from torch import nn

from lowmem.core.strategy import Context, Hooks, InternalHooks, Nesting, Strategy
from lowmem.errors import ConfigError, explains_positions, require_count
from lowmem.model.blocks import find_module, flat_runs, has_forward
from lowmem.model.chain import CallKey, flatten
from lowmem.model.trace import Call, NeedsBackward, trace
from lowmem.strategies.checkpoint.checkpointer import Checkpointer
from lowmem.strategies.checkpoint.cuts import choose_cuts
from lowmem.strategies.checkpoint.router import Route, Router, Routing, routes_for
from lowmem.strategies.checkpoint.scope import Scope, entered


@explains_positions
@dataclass(frozen=True, repr=False)
class CheckpointSequential(Strategy):
    """Cuts the model's chain of layers into segments, and recomputes all but the last in backward. Exact.

    The first call traces one forward pass, in the memory of inference, to measure each layer.

    Args:
        segments: How many segments to make. By default, as many as give the lowest peak.
        path: The name of the module whose layers may be recomputed. By default, the whole model.
    """

    _nesting = Nesting.CHECKPOINTS
    segments: int | None = None
    _: KW_ONLY
    path: str | None = None

    def __post_init__(self) -> None:
        require_count("segments", self.segments)
        if self.path is not None and not isinstance(self.path, str):
            raise ConfigError(f"path is {self.path!r}. Give a module's name, such as path='features'.")

    def hooks(self, context: Context) -> Hooks:
        holder = find_module(context.model, self.path) if self.path else context.model
        layers = {module for module in holder.modules() if module is not holder and has_forward(module)}
        if not layers:
            raise ConfigError(
                f"{self!r} found no layers in {type(holder).__name__}, so there is no chain to cut. Point "
                "`path` at a module that holds layers, or name a method with CheckpointBlocks('name')."
            )
        if isinstance(holder, nn.Sequential):
            _require_layers(self, sum(1 for _ in holder.named_modules(remove_duplicate=False)) - 1)
        checkpointer = Checkpointer(self, context)
        router = _SequentialRouter(self, checkpointer, context.model, layers)
        # Measuring from further out takes in the memory that the rest of the model holds.
        outer = [m for m in context.model.modules() if m not in layers and holder in set(m.modules())]
        return InternalHooks(
            around_forward=checkpointer.around_forward,
            on_exit=checkpointer.graph_breaks.reset,
            recompute={
                module: partial(router.call, module) for module in holder.modules() if module in layers
            },
            wrap={module: partial(router.call, module) for module in outer if has_forward(module)},
            runs=[run.modules for run in flat_runs(holder)],
        )


def _require_layers(strategy: CheckpointSequential, available: int) -> None:
    if strategy.segments is not None and strategy.segments > available:
        raise ConfigError(
            f"{strategy!r} asks for too many segments: the chain has at most {available} layers. "
            "Ask for fewer, or leave `segments` out to get the cuts with the lowest peak."
        )


class _SequentialRouter(Router):
    """The router that traces the whole batch, and cuts its chain into checkpoints."""

    def __init__(
        self,
        strategy: CheckpointSequential,
        checkpointer: Checkpointer,
        model: nn.Module,
        layers: set[nn.Module],
    ) -> None:
        super().__init__(checkpointer, model)
        self._strategy, self._layers = strategy, layers
        self._blocks &= layers

    def _call_outermost(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if module in self._blocks:
            return self._checkpoint_block(module, forward, args, kwargs)
        return super()._call_outermost(module, forward, args, kwargs)

    def _trace(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Call | None:
        with suppress(NeedsBackward), entered(Scope(rehearsal=True)):
            return trace(module, forward, args, kwargs)
        return None

    def _choose(self, routing: Routing) -> dict[CallKey, Route]:
        layers = flatten(routing.root, self._blocks, self._layers.__contains__) if routing.root else []
        eligible = sum(layer.eligible for layer in layers)
        if eligible < 2 and self._blocks:
            return {}
        _require_layers(self._strategy, eligible)
        return routes_for(layers, choose_cuts(layers, self._strategy.segments)) if layers else {}
