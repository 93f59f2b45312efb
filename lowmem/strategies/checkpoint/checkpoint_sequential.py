from collections import Counter
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from itertools import groupby, pairwise
from typing import Any

import torch
from torch import nn

from lowmem._torch.autograd import in_backward
from lowmem.base.nested import tensors_in
from lowmem.base.tensors import size_in_bytes
from lowmem.core.strategy import Context, Hooks, InternalHooks, Nesting, Strategy
from lowmem.errors import ConfigError, require_count
from lowmem.model.blocks import find_module, has_forward
from lowmem.model.chain import CallKey, Layer, flatten
from lowmem.model.compiling import stops_compiling
from lowmem.model.repeated import repeated_blocks
from lowmem.model.trace import NeedsBackward, trace
from lowmem.strategies.checkpoint.checkpointer import CUT_BY_OWN_BATCH, Checkpointer
from lowmem.strategies.checkpoint.cuts import choose_cuts
from lowmem.strategies.checkpoint.scope import Scope, Segment, current_scope, entered, without_glue


@dataclass(frozen=True, repr=False)
class CheckpointSequential(Strategy):
    """Cuts the model's chain of layers into segments, and recomputes all but the last in backward. Exact.

    The first call rehearses one forward pass, in the memory of inference, to measure each layer.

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
        chain = _Chain(self, checkpointer, context.model, layers)
        # Measuring from further out takes in the memory that the rest of the model holds.
        outer = [m for m in context.model.modules() if m not in layers and holder in set(m.modules())]
        return InternalHooks(
            around_forward=checkpointer.around_forward,
            on_exit=checkpointer.graph_breaks.mend,
            recompute={
                module: partial(chain.call, module) for module in holder.modules() if module in layers
            },
            wrap={module: partial(chain.call, module) for module in outer if has_forward(module)},
            excludes=CUT_BY_OWN_BATCH,
        )


def _require_layers(strategy: CheckpointSequential, available: int) -> None:
    if strategy.segments is not None and strategy.segments > available:
        raise ConfigError(
            f"{strategy!r} asks for too many segments: the chain has at most {available} layers. "
            "Ask for fewer, or leave `segments` out to get the cuts with the lowest peak."
        )


@dataclass
class _Plan:
    """The segment of each layer, or None for one that runs plainly. With no layers, blocks are used."""

    input_bytes: int
    segments: dict[CallKey, Segment | None] = field(default_factory=dict)


class _Chain:
    """Plans at the outermost module that is called, then routes the calls beneath it."""

    def __init__(
        self,
        strategy: CheckpointSequential,
        checkpointer: Checkpointer,
        model: nn.Module,
        layers: set[nn.Module],
    ) -> None:
        self._strategy, self._checkpointer, self._layers = strategy, checkpointer, layers
        self.graph_breaks = checkpointer.graph_breaks
        found = [block.modules[0] for block in repeated_blocks(model) if len(block.modules) == 1]
        self._blocks = {block: Segment((block,), frozenset([block])) for block in found if block in layers}
        self._plans: dict[tuple[nn.Module, bool], _Plan] = {}
        self._running: _Plan | None = None
        self._calls: Counter[nn.Module] = Counter()

    @stops_compiling
    def call(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        scope = current_scope()
        if not torch.is_grad_enabled() or (scope and (scope.in_frame or scope.rehearsal)):
            return forward(*args, **kwargs)
        plan = self._running
        if plan is None and (in_backward() or self._checkpointer.is_lazy):  # Someone else's recomputation.
            return forward(*args, **kwargs)
        if module in self._blocks and not (plan and plan.segments):
            return self._checkpointer.run([self._blocks[module]], module, module, forward, *args, **kwargs)
        if plan is None:
            return self._enter(module, forward, args, kwargs)
        key = (module, self._calls[module])
        self._calls[module] += 1
        if (segment := plan.segments.get(key)) is not None:
            return self._checkpointer.run([segment], key, module, forward, *args, **kwargs)
        if key not in plan.segments or scope is None:
            return forward(*args, **kwargs)
        with without_glue():
            scope.close()
            return forward(*args, **kwargs)

    def _enter(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if next(module.children(), None) is None:
            return forward(*args, **kwargs)
        input_bytes = sum(map(size_in_bytes, tensors_in((args, kwargs))))
        plan = self._plans.get((module, module.training))
        # The best cuts shift only as activations outgrow the weights' gradients.
        if plan is None or input_bytes > 2 * plan.input_bytes:
            plan = _Plan(input_bytes, self._cut(self._measure(module, forward, args, kwargs)))
            self._plans[module, module.training] = plan
        self._running, self._calls = plan, Counter()
        try:
            with entered(Scope(model_inputs=(args, kwargs)), with_glue=any(plan.segments.values())):
                return forward(*args, **kwargs)
        finally:
            self._running = None

    def _measure(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> list[Layer]:
        try:
            with entered(Scope(rehearsal=True)):
                root = trace(module, forward, args, kwargs)
        except NeedsBackward:
            return []
        return flatten(root, set(self._blocks), self._layers.__contains__)

    def _cut(self, layers: list[Layer]) -> dict[CallKey, Segment | None]:
        eligible = sum(layer.eligible for layer in layers)
        if eligible < 2 and self._blocks:
            return {}
        _require_layers(self._strategy, eligible)
        segments: dict[CallKey, Segment | None] = dict.fromkeys(layer.key for layer in layers)
        for start, end in pairwise(choose_cuts(layers, self._strategy.segments) if layers else ()):
            for is_eligible, run in groupby(range(start, end), key=lambda index: layers[index].eligible):
                indices = list(run)
                keys = tuple(layers[index].key for index in indices)
                if is_eligible:
                    segment = Segment(keys, frozenset(keys), trailing=layers[indices[-1] + 1].eligible)
                    segments.update(dict.fromkeys(keys, segment))
        return segments
