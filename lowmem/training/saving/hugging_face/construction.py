"""Finds the values that a model's constructor gives to the tensors which no file holds."""

import copy
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from lowmem.base.randomness import RandomState, global_generators
from lowmem.training.saving.hugging_face.kinds import (
    DIFFUSERS_MODEL,
    TRANSFORMERS_MODEL,
    is_a,
    unwrapped_name,
)


def constructed_values(model: nn.Module, wanted: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Build the models that hold them again, without parameters. Leave out what that does not give."""
    values: dict[str, Tensor] = {}
    owners = [each for each in model.named_modules() if is_a(each[1], TRANSFORMERS_MODEL, DIFFUSERS_MODEL)]
    for path, owner in reversed(owners):  # The innermost come first, in case the user has replaced one.
        prefix = f"{path}." if path else ""
        names = [name for name in wanted if name.startswith(prefix) and name not in values]
        twin = _built_like(owner) if names else None
        for name in names if twin is not None else ():
            if (value := _counterpart(owner, twin, name.removeprefix(prefix), wanted[name])) is not None:
                values[name] = value
    return values


def _built_like(owner: Any) -> Any:
    from accelerate import init_empty_weights

    random = RandomState([torch.device("cpu")], global_generators())
    try:
        with torch.device("cpu"), init_empty_weights(include_buffers=False):
            config = copy.deepcopy(owner.config)
            return type(owner)(config) if is_a(owner, TRANSFORMERS_MODEL) else owner.from_config(config)
    except Exception:  # A subclass may need further arguments. Its tensors are then named in an error.
        return None
    finally:
        random.restore()


def _counterpart(owner: nn.Module, twin: Any, name: str, wanted: Tensor) -> Tensor | None:
    path, _, attribute = (unwrapped_name(owner, name) or "").rpartition(".")
    with suppress(AttributeError):
        ours, theirs = owner.get_submodule(name.rpartition(".")[0]), twin.get_submodule(path)
        value = getattr(theirs, attribute)
        # A module that was swapped for one of another class would compute other values.
        is_alike = isinstance(ours, type(theirs)) and isinstance(value, Tensor)
        if is_alike and not value.is_meta and value.shape == wanted.shape:
            return value.detach().to(wanted.dtype, copy=True)
    return None
