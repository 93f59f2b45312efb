"""Where lowmem meets torch.compile, without importing that for those who do not use it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import wraps
from typing import Any

import torch
from torch import nn

from lowmem.errors import ConfigError, WarnOnce

# What `module.compile()` sets. It runs the module's hooks and its forward.
COMPILED_CALL = "_compiled_call_impl"
_frames: Any = torch._C._dynamo.eval_frame
_pinning: list[None] = []  # torch cannot be asked for the setting, so nested calls are counted.
_cuts = 0  # How often a strategy has cut a graph.


def never_compiled(method: Callable[..., Any]) -> Callable[..., Any]:
    """Keep torch.compile out. What the method calls runs uncompiled, unless it was compiled by itself."""
    uncompiled = torch._disable_dynamo(method)

    @wraps(method)
    def choose(*args: Any, **kwargs: Any) -> Any:
        return (uncompiled if "torch._dynamo" in sys.modules else method)(*args, **kwargs)

    return choose


def stops_compiling(method: Callable[..., Any]) -> Callable[..., Any]:
    """`never_compiled`, for a method that runs the user's model. Its object has `uncompiled`, a Notice."""
    uncompiled = torch._disable_dynamo(method)

    @wraps(method)
    def choose(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if "torch._dynamo" not in sys.modules:
            return method(self, *args, **kwargs)
        # The second holds where torch.compile is on, but has given up tracing this function.
        if torch.compiler.is_compiling() or _frames.get_eval_frame_callback() is not None:
            self.uncompiled.say_that_a_strategy_stops_compiling()
        return uncompiled(self, *args, **kwargs)

    return choose


class Notice:
    """Says once that a strategy has turned torch.compile off."""

    def __init__(self, strategy: object, advice: str) -> None:
        self._warn = WarnOnce()
        self._message = (
            f"torch.compile cannot trace {strategy!r}, so the code that it wraps runs uncompiled. "
            f"Memory is saved as without compiling. {advice}"
        )

    @torch._disable_dynamo  # Under fullgraph=True, torch's error gives this name as the cause.
    def say_that_a_strategy_stops_compiling(self) -> None:
        global _cuts
        _cuts += 1
        self._warn("uncompiled", self._message)


@contextmanager
def mending_cut_graphs(model: nn.Module) -> Iterator[None]:
    """torch gives up for good on a function whose loop was cut, unless it is made to forget that."""
    before = _cuts
    try:
        yield
    finally:
        for kind in {type(each) for each in model.modules()} if _cuts > before else ():
            function: Any = kind.forward
            while hasattr(function, "__code__"):
                _frames.reset_code(function.__code__)
                function = getattr(function, "__wrapped__", None)


def is_refusal_to_compile(error: Exception) -> bool:
    return "torch._dynamo" in sys.modules and isinstance(error, torch._dynamo.exc.Unsupported)


def is_compiled_in_place(module: nn.Module) -> bool:
    return vars(module).get(COMPILED_CALL) is not None


def is_compiled(module: nn.Module) -> bool:
    return is_compiled_in_place(module) or "_orig_mod" in module._modules


def has_compiled_parts(module: nn.Module) -> bool:
    return "torch._dynamo" in sys.modules and any(map(is_compiled, module.modules()))


def inside_compiled_code(model: nn.Module) -> set[nn.Module]:
    """The modules beneath a compiled one. A hook or wrapper on them would cut its graph."""
    compiled = filter(is_compiled, model.modules())
    return {inner for outer in compiled for inner in outer.modules() if inner is not outer}


def all_eager() -> AbstractContextManager[Any]:
    """Inside, even what was compiled by itself runs uncompiled. Compiled code cannot enter it."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


@contextmanager
def oldest_graph_first() -> Iterator[None]:
    """For a call that must run the same compiled graph twice, since each graph saves its own tensors.

    torch prefers the graph that it used last, which may be one for dynamic shapes that came in between.
    """
    if not hasattr(_frames, "_set_lru_cache"):
        raise ConfigError(
            f"A compiled block cannot be recomputed on torch {torch.__version__}, which may run another of "
            "its graphs the second time. Upgrade torch, or leave checkpointed blocks uncompiled."
        )
    _pinning.append(None)
    _frames._set_lru_cache(False)
    try:
        yield
    finally:
        _pinning.pop()
        _frames._set_lru_cache(not _pinning)
