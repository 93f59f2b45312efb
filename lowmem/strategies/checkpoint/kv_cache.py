"""transformers' decoders fill a key-value cache even in training, which holds two tensors for each block."""

import inspect
from typing import Any

from torch import nn

# The first three ask for a cache. With position_ids, its absence makes the model look for packed sequences.
_LEAVE_ALONE = ("use_cache", "past_key_values", "cache", "position_ids")


def builds_cache(model: nn.Module) -> bool:
    """Whether the model itself is such a decoder. Inside a user's model, the cache may be in use."""
    base = getattr(model, "get_base_model", lambda: model)()  # Through a PEFT wrapper.
    if not getattr(getattr(base, "config", None), "use_cache", False):
        return False
    forward = type(base).forward
    return (
        forward.__module__.startswith("transformers.")
        and "use_cache" in inspect.signature(forward).parameters
    )


def turned_off(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    if len(args) > 1 or any(name in kwargs for name in _LEAVE_ALONE):
        return kwargs
    return {**kwargs, "use_cache": False}
