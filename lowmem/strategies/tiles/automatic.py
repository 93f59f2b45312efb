"""Plans at the outermost module that is called, then routes each call to a tile, a checkpoint or neither."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from lowmem._torch.autograd import in_backward
from lowmem._torch.modules import NormWithStatistics
from lowmem.base.nested import tensors_in
from lowmem.base.tensors import size_in_bytes
from lowmem.core.strategy import Context
from lowmem.model.blocks import has_forward
from lowmem.model.chain import CallKey
from lowmem.model.compiling import stops_compiling
from lowmem.model.patching import Wrapper
from lowmem.model.repeated import repeated_blocks
from lowmem.model.trace import Call
from lowmem.strategies.checkpoint.scope import Scope, Segment, current_scope, entered, without_glue
from lowmem.strategies.tiles.anatomy import count_rows
from lowmem.strategies.tiles.candidates import Candidates, Treatment
from lowmem.strategies.tiles.choice import choose_parts
from lowmem.strategies.tiles.deferred import computed
from lowmem.strategies.tiles.program import Untileable
from lowmem.strategies.tiles.rehearsal import rehearse
from lowmem.strategies.tiles.sandbox import has_inner_hooks
from lowmem.strategies.tiles.tiler import Tiler


@dataclass(frozen=True)
class _Route:
    """A tiled call has a segment too, for a batch that fits in one tile."""

    treatment: Treatment
    segment: Segment
    first: bool
    last: bool
    spare_bytes: int


@dataclass
class _Plan:
    root: Call | None
    samples: int
    input_bytes: int
    refused: set[nn.Module] = field(default_factory=set)
    routes: dict[CallKey, _Route] = field(default_factory=dict)


class AutomaticBlocks:
    def __init__(self, tiler: Tiler, context: Context, effort: float) -> None:
        self._tiler, self._context, self._effort = tiler, context, effort
        self.graph_breaks = tiler.graph_breaks
        found = repeated_blocks(context.model)
        self._blocks = {block.modules[0] for block in found if len(block.modules) == 1}
        self._plans: dict[tuple[nn.Module, bool], _Plan] = {}
        self._running: _Plan | None = None
        self._calls: Counter[nn.Module] = Counter()

    def wrappers(self) -> dict[nn.Module, Wrapper]:
        return {
            each: partial(self._call, each) for each in self._context.model.modules() if has_forward(each)
        }

    @stops_compiling
    def _call(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        scope = current_scope()
        if not torch.is_grad_enabled() or (scope and (scope.in_frame or scope.rehearsal)):
            return forward(*args, **kwargs)
        if self._running is not None:
            return self._route(self._running, module, forward, args, kwargs)
        # In backward, it is someone else's recomputation.
        if in_backward() or self._tiler.checkpointer.is_lazy or next(module.children(), None) is None:
            return forward(*args, **kwargs)
        plan = self._plan_for(module, forward, args, kwargs)
        self._running, self._calls = plan, Counter()
        try:
            with entered(Scope(model_inputs=(args, kwargs)), with_glue=True):
                return self._tiler.finishing(self._route, (plan, module, forward, args, kwargs), {})
        finally:
            self._running = None

    def _route(
        self, plan: _Plan, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        tiler, key = self._tiler, (module, self._calls[module])
        self._calls[module] += 1
        while (route := plan.routes.get(key)) is not None:
            if route.first or route.treatment is not Treatment.TILED:
                tiler.finish()
                args, kwargs = computed((args, kwargs))
            if route.treatment is Treatment.PLAIN:
                return self._plainly(forward, args, kwargs)
            fits = tiler.fits_one_tile(args, kwargs)
            if fits or route.treatment is not Treatment.TILED:
                args, kwargs = computed((args, kwargs))
                if route.treatment is Treatment.NESTED and not fits:
                    forward = partial(self._tile_alone, module, forward, route.spare_bytes)
                return tiler.checkpointer.run([route.segment], key, module, forward, *args, **kwargs)
            try:
                return tiler.call(
                    module, forward, args, kwargs, last=route.last, spare_bytes=route.spare_bytes
                )
            except Untileable:
                plan.refused |= self._with_its_like(module)
                self._choose(plan)
        if plan.root is None and module in self._blocks:
            segment = Segment((module,), frozenset([module]))
            return tiler.checkpointer.run([segment], module, module, forward, *args, **kwargs)
        # In an open checkpoint, a BatchNorm call that the plan lacks would update its statistics twice.
        if isinstance(module, NormWithStatistics):
            return self._plainly(forward, args, kwargs)
        return forward(*args, **kwargs)

    def _plainly(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._tiler.finish()
        if (scope := current_scope()) is not None:
            scope.close()
        with without_glue():
            return forward(*args, **kwargs)

    def _tile_alone(
        self, module: nn.Module, forward: Callable[..., Any], spare_bytes: int, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Inside a checkpoint, whose recomputation must go the same way, so a refusal changes no plan."""
        with suppress(Untileable):
            return self._tiler.call(module, forward, args, kwargs, last=True, spare_bytes=spare_bytes)
        return forward(*args, **kwargs)

    def _with_its_like(self, module: nn.Module) -> set[nn.Module]:
        """Repeated blocks of one class would fail alike, each at the cost of a new plan."""
        if module not in self._blocks or isinstance(module, nn.Sequential) or has_inner_hooks(module):
            return {module}
        return {block for block in self._blocks if type(block) is type(module)}

    def _plan_for(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> _Plan:
        tensors = list(tensors_in((args, kwargs)))
        input_bytes, samples = sum(map(size_in_bytes, tensors)), count_rows(tensors)
        plan = self._plans.get((module, module.training))
        if plan is None or input_bytes > 2 * plan.input_bytes:
            plan = _Plan(rehearse(module, forward, args, kwargs, samples), samples, input_bytes)
            self._choose(plan)
            self._plans[module, module.training] = plan
        return plan

    def _choose(self, plan: _Plan) -> None:
        plan.routes = {}
        if plan.root is None:
            return
        size = self._tiler.tile_size
        divides = plan.samples > (size or 1)
        candidates = Candidates(
            plan.root,
            self._blocks,
            lambda module: divides and module not in plan.refused,
            plan.samples,
            size,
        )
        layers = candidates.layers
        fixed = (
            self._tiler.checkpointer.check.fixed_bytes()
            - sum(layer.gradient_bytes for layer in layers)
            + plan.input_bytes
        )
        parts = choose_parts(candidates, fixed, self._effort) if layers else []
        peak = max((part.peak for part in parts), default=0)
        for part in parts:
            keys = tuple(layer.key for layer in layers[part.start : part.end])
            segment = Segment(keys, frozenset(keys), trailing=part.end < len(layers))
            ends = not candidates.takes_its_functions(part.end - 1)
            for key in keys:
                first, last = key == keys[0], ends and key == keys[-1]
                plan.routes[key] = _Route(part.treatment, segment, first, last, peak - part.peak)
