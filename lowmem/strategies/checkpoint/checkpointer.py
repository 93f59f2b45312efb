"""Runs one strategy's segments in frames."""

import inspect
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import nn

from lowmem.base.units import holds_units
from lowmem.core.strategy import Context, Strategy
from lowmem.errors import ConfigError
from lowmem.model.blocks import Block
from lowmem.model.compiling import GraphBreaks, compilers_for, stops_compiling
from lowmem.model.replay.attributes import KnownAttributes
from lowmem.model.replay.snapshot import has_lazy_parameters
from lowmem.strategies.checkpoint.frame import Frame, Savings
from lowmem.strategies.checkpoint.kept_results import Keep
from lowmem.strategies.checkpoint.scope import (
    Scope,
    Segment,
    around_model,
    current_scope,
    in_tile,
    without_glue,
)
from lowmem.strategies.savings_check import SavingsCheck

_TO_STAY_COMPILED = (
    "To have both, use CheckpointBlocks(), and call block.compile() on each block before lowmem.apply or "
    "fit, in place of compiling the model."
)
# The first three ask for a cache. With position_ids, its absence makes the model look for packed sequences.
_NEED_A_CACHE = ("use_cache", "past_key_values", "cache", "position_ids")


class Checkpointer:
    """Opens a frame for each of a strategy's segments, and judges what the first forward saved."""

    def __init__(
        self, strategy: Strategy, context: Context, *, with_glue: bool = False, keep: Keep | None = None
    ) -> None:
        if any(isinstance(module, torch.jit.ScriptModule) for module in context.model.modules()):
            raise ConfigError(
                f"{strategy!r} cannot recompute TorchScript modules, whose state is out of Python's reach. "
                "Pass the model as it was before torch.jit.script or torch.jit.trace."
            )
        self._context, self._with_glue, self._keep = context, with_glue, keep
        self.graph_breaks = GraphBreaks(strategy, context.model, _TO_STAY_COMPILED)
        self._outside_forward = Scope()  # It serves blocks that the user's loop calls directly.
        self._compilers: dict[nn.Module, Callable[..., Any]] = {}
        self._known = KnownAttributes()
        self._verified: set[Segment] = set()
        self._savings: Savings | None = None
        self.check = SavingsCheck(strategy, context)
        self._lazy = has_lazy_parameters(context.model)
        self._skips_cache = context.forward_fn is None and _builds_cache(context.model)

    def keep_compiled(self, blocks: list[Block]) -> None:
        """A checkpoint cuts the graph of a model that is compiled whole, so compile each block by itself."""
        compilers = compilers_for(self._context.model)
        single = [block.modules[0] for block in blocks if len(block.modules) == 1]
        self._compilers = {module: compilers[module] for module in single if module in compilers}
        self.graph_breaks.is_harmless = len(self._compilers) == len(blocks)

    @stops_compiling
    def around_forward(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return call(*args, **kwargs)
        needs_cache = len(args) > 1 or any(name in kwargs for name in _NEED_A_CACHE)
        if self._skips_cache and self._context.in_step and not needs_cache:
            kwargs = {**kwargs, "use_cache": False}
        savings = self._savings = None if self.check.is_done or self.is_lazy else Savings()
        try:
            with around_model((args, kwargs), self._with_glue):
                output = call(*args, **kwargs)
        finally:
            self._savings = None
        if savings is not None and (savings.frames or self.check.in_training):
            self.check.conclude(savings.complaint(self._context.model, self.check))
        return output

    def note_tiled(self, freed: int) -> None:
        if self._savings is not None:
            self._savings.tiled_bytes += max(1, freed)

    @property
    def is_lazy(self) -> bool:
        self._lazy = self._lazy and has_lazy_parameters(self._context.model)
        return self._lazy

    @stops_compiling
    def run(
        self,
        segments: list[Segment],
        member: Hashable,
        module: nn.Module,
        call: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Make the call inside the open frame of one of its segments, or a new one."""
        if module in self._compilers:
            call = self._compilers[module](call)
        if not torch.is_grad_enabled() or in_tile() or (self._lazy and has_lazy_parameters(module)):
            return call(*args, **kwargs)
        if holds_units(module):
            return call(*args, **kwargs)
        scope = current_scope() or self._outside_forward
        savings = None if scope.rehearsal else self._savings
        continues = scope.awaits(segments, member)
        segment = next((segment for segment in segments if member in segment.starts), None)
        if not continues and segment is None:
            return call(*args, **kwargs)
        with without_glue():
            if not continues and segment is not None:
                verify = None if segment in self._verified else partial(self._verified.add, segment)
                scope.open(segment, Frame(savings, verify, self._known, self._keep))
                if savings is not None:
                    savings.frames.append([])
            if savings is not None and savings.frames:
                savings.frames[-1].append(module)
            assert scope.open_frame is not None
            try:
                output = scope.open_frame.run(module, call, args, kwargs)
            except BaseException:
                scope.close()  # A call that failed half way cannot be replayed on the way to a later one.
                raise
            scope.ran(member)
        return output


def _builds_cache(model: nn.Module) -> bool:
    """Whether the model is a transformers decoder, which fills a key-value cache even in training.

    A decoder inside a user's model does not count, since its cache may be in use.
    """
    base = getattr(model, "get_base_model", lambda: model)()  # Through a PEFT wrapper.
    if not getattr(getattr(base, "config", None), "use_cache", False):
        return False
    forward = type(base).forward
    return (
        forward.__module__.startswith("transformers.")
        and "use_cache" in inspect.signature(forward).parameters
    )
