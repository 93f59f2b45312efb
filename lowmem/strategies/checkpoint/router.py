"""Traces a forward, cuts it into segments, and sends each later call of a module to its segment."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import nullcontext
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import nn

from lowmem._torch.autograd import in_backward
from lowmem.base.nested import tensors_in
from lowmem.base.samples import count_rows
from lowmem.base.tensors import size_in_bytes
from lowmem.base.units import holds_units, made_up_values, unsharded
from lowmem.model.blocks import repeated_blocks
from lowmem.model.chain import CallKey, Layer
from lowmem.model.compiling import stops_compiling
from lowmem.model.trace import Call
from lowmem.strategies.checkpoint.checkpointer import Checkpointer
from lowmem.strategies.checkpoint.cuts import Span, Treatment
from lowmem.strategies.checkpoint.scope import Scope, Segment, current_scope, entered, without_glue


class Route(NamedTuple):
    """How one call runs. A tiled call has a segment too, for a batch that fits in one tile."""

    treatment: Treatment
    segment: Segment
    takes_glue: bool  # Whether the functions after the segment's last call are tiled with it.
    spare_bytes: int  # How far memory is below the step's peak here.


@dataclass
class Routing:
    """The routes of the calls beneath one module. If there are none, its repeated blocks are checkpointed."""

    root: Call | None  # It is None if the forward cannot be traced.
    samples: int
    input_bytes: int
    kind: Any = None  # What else about the call the routes depend on.
    routes: dict[CallKey, Route] = field(default_factory=dict)
    untileable: set[nn.Module] = field(default_factory=set)


def routes_for(layers: list[Layer], spans: list[Span]) -> dict[CallKey, Route]:
    """The route of each layer. One that the strategy may not recompute runs plainly, and splits its span."""
    routes: dict[CallKey, Route] = {}
    peak = max(span.peak for span in spans)
    for span in spans:
        end = span.start
        for eligible, run in groupby(layers[span.start : span.end], key=lambda layer: layer.eligible):
            keys = tuple(layer.key for layer in run)
            end += len(keys)
            segment = Segment(keys, frozenset(keys), trailing=end < len(layers) and layers[end].eligible)
            treatment = span.treatment if eligible else Treatment.PLAIN
            routes |= dict.fromkeys(keys, Route(treatment, segment, span.takes_glue, peak - span.peak))
    return routes


class Router(ABC):
    """Chooses routes when the outermost module is called, and has the calls beneath it follow them."""

    def __init__(self, checkpointer: Checkpointer, model: nn.Module) -> None:
        self._checkpointer, self.graph_breaks = checkpointer, checkpointer.graph_breaks
        self._blocks = {block.modules[0] for block in repeated_blocks(model) if len(block.modules) == 1}
        self._block_segments = {block: Segment((block,), frozenset([block])) for block in self._blocks}
        self._routings: dict[Hashable, Routing] = {}
        self._running: Routing | None = None
        self._calls: Counter[nn.Module] = Counter()

    @abstractmethod
    def _trace(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Call | None:
        """The tree of the forward's calls, or None if the forward differentiates through itself."""

    @abstractmethod
    def _choose(self, routing: Routing) -> dict[CallKey, Route]:
        """The routes for the calls that were traced."""

    def _acts_on(self, args: Any, kwargs: Any) -> bool:
        return torch.is_grad_enabled()

    def _kind_of(self, args: Any, kwargs: Any) -> Hashable:
        """Calls of another kind get routes of their own."""
        return None

    @stops_compiling
    def call(self, module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The wrapper of each module's forward."""
        scope = current_scope()
        if (scope and (scope.in_frame or scope.rehearsal)) or not self._acts_on(args, kwargs):
            return forward(*args, **kwargs)
        if self._running is not None:
            return self._route(self._running, module, forward, args, kwargs)
        if in_backward() or self._checkpointer.is_lazy:  # In backward, someone else is recomputing it.
            return forward(*args, **kwargs)
        return self._call_outermost(module, forward, args, kwargs)

    def _call_outermost(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if next(module.children(), None) is None:
            return forward(*args, **kwargs)
        input_bytes = sum(map(size_in_bytes, tensors_in((args, kwargs))))
        routing = self._routings.get(key := (module, module.training, kind := self._kind_of(args, kwargs)))
        # The best cuts shift only as activations outgrow the parameters' gradients.
        if routing is None or input_bytes > 2 * routing.input_bytes:
            # Another process may not trace now, so this one cannot gather any weights for it.
            with unsharded(module, made_up_values(module)) if holds_units(module) else nullcontext():
                root = self._trace(module, forward, args, kwargs)
            routing = Routing(root, count_rows((args, kwargs)), input_bytes, kind)
            routing.routes = self._choose(routing)
            self._routings[key] = routing
        recomputes = any(route.treatment is not Treatment.PLAIN for route in routing.routes.values())
        self._running, self._calls = routing, Counter()
        try:
            with entered(Scope(model_inputs=(args, kwargs)), with_glue=recomputes):
                return self._route(routing, module, forward, args, kwargs)
        finally:
            self._running = None

    def _route(
        self, routing: Routing, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        if not routing.routes and module in self._blocks:
            return self._checkpoint_block(module, forward, args, kwargs)
        key = module, self._calls[module]
        self._calls[module] += 1
        return self._follow(routing, key, forward, args, kwargs)

    def _follow(
        self, routing: Routing, key: CallKey, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        """Make the call plainly or in a checkpoint. One without a route leaves that to the calls inside."""
        if (route := routing.routes.get(key)) is None:
            return forward(*args, **kwargs)
        if route.treatment is Treatment.PLAIN:
            return call_plainly(forward, args, kwargs)
        return self._checkpointer.run([route.segment], key, key[0], forward, *args, **kwargs)

    def _checkpoint_block(self, block: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return self._checkpointer.run([self._block_segments[block]], block, block, forward, *args, **kwargs)


def call_plainly(forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Close the open checkpoint, and make a call in which nothing is recomputed."""
    scope = current_scope()
    with without_glue():
        if scope is not None:
            scope.close()
        return forward(*args, **kwargs)
