"""Steers torch.compile, without importing it for those who do not use it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from torch import nn

from lowmem._torch.lookup import Missing, private
from lowmem.errors import ConfigError

# What `module.compile()` sets. It runs the module's hooks and its forward.
COMPILED_CALL = "_compiled_call_impl"
_frames = private("torch._C:_dynamo.eval_frame", "torch.compile")
_disable_dynamo = private("torch:_disable_dynamo", "torch.compile")
_pinning: list[None] = []  # torch cannot be asked for the setting, so nested calls are counted.


def compiler_is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def compiler_is_on() -> bool:
    """Also where it has given up tracing the present function."""
    return torch.compiler.is_compiling() or _frames.get_eval_frame_callback() is not None


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """The compiler ends its graph at a call of the result, which loads the compiler."""
    return _disable_dynamo if isinstance(_disable_dynamo, Missing) else _disable_dynamo(function)


def forget_compiled_code(function: Any) -> None:
    while hasattr(function, "__code__"):
        _frames.reset_code(function.__code__)
        function = getattr(function, "__wrapped__", None)


def never_compiled(method: Callable[..., Any]) -> Callable[..., Any]:
    """Keep torch.compile out. What the method calls runs uncompiled, unless it was compiled by itself."""
    uncompiled = untraced(method)

    @wraps(method)
    def choose(*args: Any, **kwargs: Any) -> Any:
        return (uncompiled if compiler_is_loaded() and compiler_is_on() else method)(*args, **kwargs)

    return choose


def is_refusal_to_compile(error: Exception) -> bool:
    return compiler_is_loaded() and isinstance(error, torch._dynamo.exc.Unsupported)


def is_compiled_in_place(module: nn.Module) -> bool:
    return vars(module).get(COMPILED_CALL) is not None


def is_compiled(module: nn.Module) -> bool:
    return is_compiled_in_place(module) or "_orig_mod" in module._modules


def is_compiled_function(function: object) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable")


def compiler_of(module: nn.Module) -> Callable[[Callable[..., Any]], Callable[..., Any]] | None:
    """For a wrapper from torch.compile, what compiles any other function with the same settings."""
    return vars(module).get("dynamo_ctx") if "_orig_mod" in module._modules else None


def can_pin_graphs() -> bool:
    return hasattr(_frames, "_set_lru_cache")


@contextmanager
def oldest_graph_first() -> Iterator[None]:
    """For a call that must run the same compiled graph twice, since each graph saves its own tensors.

    torch prefers the graph that it used last, which may be one for dynamic shapes that came in between.
    """
    if not can_pin_graphs():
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
