"""Finds the compiled parts of a model, and notices where a strategy breaks their graphs."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, wraps
from typing import Any, Protocol

import torch
from torch import nn

from lowmem._torch.compiling import (
    compiler_is_loaded,
    compiler_is_on,
    compiler_of,
    forget_compiled_code,
    is_compiled,
    untraced,
)
from lowmem._torch.modules import tree_of
from lowmem.base.findings import warn
from lowmem.model.blocks import repeated_blocks


class GraphBreaks:
    """Warns once that a strategy has turned torch.compile off, and lets the model compile again later."""

    def __init__(self, strategy: object, model: nn.Module, advice: str) -> None:
        self._model, self._has_broken = model, False
        self.is_harmless = False  # Whether the strategy compiles what it wraps by itself.
        self._message = (
            f"torch.compile cannot trace {strategy!r}, so the code that it wraps runs uncompiled. "
            f"Memory is saved as without compiling. {advice}"
        )

    @untraced  # Under fullgraph=True, torch's error gives this name as the cause.
    def say_that_a_strategy_stops_compiling(self) -> None:
        if not self._has_broken:
            self._has_broken = True
            if not self.is_harmless:
                warn(self._message)

    def reset(self) -> None:
        """Let the model compile again. torch never retries a function that had a graph break in a loop."""
        for kind in {type(each) for each in self._model.modules()} if self._has_broken else ():
            forget_compiled_code(kind.forward)


class BreaksGraphs(Protocol):
    """An object with a method that `stops_compiling`."""

    graph_breaks: GraphBreaks


def stops_compiling(method: Callable[..., Any]) -> Callable[..., Any]:
    """Keep torch.compile out of a method that runs the model, and tell its object's `graph_breaks`."""
    uncompiled = untraced(method)

    @wraps(method)
    def choose(self: BreaksGraphs, /, *args: Any, **kwargs: Any) -> Any:
        if not compiler_is_loaded():
            return method(self, *args, **kwargs)
        if compiler_is_on():
            self.graph_breaks.say_that_a_strategy_stops_compiling()
        return uncompiled(self, *args, **kwargs)

    return choose


def has_compiled_parts(module: nn.Module) -> bool:
    return compiler_is_loaded() and any(map(is_compiled, tree_of(module)))


def inside_compiled_code(model: nn.Module) -> set[nn.Module]:
    """The modules beneath a compiled one. A hook or wrapper on them would cut its graph."""
    compiled = filter(is_compiled, tree_of(model))
    return {inner for outer in compiled for inner in outer.modules() if inner is not outer}


def compilers_for(model: nn.Module) -> dict[nn.Module, Callable[..., Any]]:
    """For each block inside a wrapper from torch.compile, what compiles a call of it in the same way."""
    wrappers = [(each, compiler) for each in tree_of(model) if (compiler := compiler_of(each))]
    return {
        inner: cache(compiler)
        for wrapper, compiler in wrappers
        for inner in tree_of(wrapper)[2:]
        if next(inner.children(), None) is not None and not is_compiled(inner)
    }


def is_one_graph(model: nn.Module) -> bool:
    """Whether the model is compiled as a whole, and not block by block."""
    if not has_compiled_parts(model):
        return False
    inside = inside_compiled_code(model)
    return is_compiled(model) or any(block.modules[0] in inside for block in repeated_blocks(model))


def all_eager() -> AbstractContextManager[Any]:
    """Inside, even what was compiled by itself runs uncompiled. Compiled code cannot enter it."""
    return torch.compiler.set_stance("force_eager") if compiler_is_loaded() else nullcontext()
