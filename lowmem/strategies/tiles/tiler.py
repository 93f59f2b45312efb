"""Hands each tiled call to the run that it carries on, or to a new one."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from lowmem.base.nested import tensors_in
from lowmem.model.compiling import has_compiled_parts, stops_compiling
from lowmem.strategies.checkpoint.checkpointer import Checkpointer
from lowmem.strategies.checkpoint.scope import current_scope, without_glue
from lowmem.strategies.tiles.anatomy import count_rows
from lowmem.strategies.tiles.deferred import computed
from lowmem.strategies.tiles.examination import Examiner
from lowmem.strategies.tiles.program import Untileable
from lowmem.strategies.tiles.run import Run, Settings


class Tiler:
    def __init__(self, checkpointer: Checkpointer, tile_size: int | None) -> None:
        self.checkpointer, self.tile_size = checkpointer, tile_size
        self.graph_breaks = checkpointer.graph_breaks
        self._examiner = Examiner()
        self._run: Run | None = None
        self._referred_to: weakref.WeakSet[Run] = weakref.WeakSet()

    @stops_compiling
    def around_forward(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        def forward(*args: Any, **kwargs: Any) -> Any:
            return self.finishing(call, args, kwargs)

        return self.checkpointer.around_forward(forward, *args, **kwargs)

    def finishing(self, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Make a call that leaves nothing deferred."""
        try:
            output = call(*args, **kwargs)
            self.finish()
        finally:
            self._run = None
            runs, self._referred_to = self._referred_to, weakref.WeakSet()
        for run in runs:
            run.compute_what_is_held()
        return computed(output)

    def finish(self) -> None:
        run, self._run = self._run, None
        if run is not None:
            run.finish()

    def carries_on(self, args: Any, kwargs: Any) -> bool:
        return self._run is not None and self._run.feeds((args, kwargs))

    def fits_one_tile(self, args: Any, kwargs: Any) -> bool:
        """As the last batch of an epoch may."""
        return count_rows(list(tensors_in((args, kwargs)))) <= (self.tile_size or 1)

    def call(
        self,
        module: nn.Module,
        forward: Callable[..., Any],
        args: Any,
        kwargs: Any,
        *,
        last: bool,
        spare_bytes: int = 0,
    ) -> Any:
        """Unless it is the `last` of its run, the result is deferred. May raise Untileable."""
        if has_compiled_parts(module):
            self.graph_breaks.say_that_a_strategy_stops_compiling()
        if (scope := current_scope()) is not None:
            scope.close()
        with without_glue():
            if self._run is not None and self.carries_on(args, kwargs):
                try:
                    return self._add(self._run, module, forward, args, kwargs, last)
                except Untileable:
                    pass  # It may still be tiled by itself.
            self.finish()
            run = Run(Settings(self._examiner, self.tile_size, self.checkpointer.note_tiled, spare_bytes))
            return self._add(run, module, forward, args, kwargs, last)

    def _add(
        self, run: Run, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any, last: bool
    ) -> Any:
        output = run.add(module, forward, args, kwargs, last=last)
        self._run = run if run.is_open else None
        self._referred_to.add(run)
        return output
