"""The entries of a model's `state_dict`, and which of them training leaves alone."""

from collections.abc import Collection
from itertools import chain
from typing import Any

from torch import Tensor, nn

from lowmem._torch.modules import EXTRA_STATE
from lowmem.base.nested import tensors_in
from lowmem.base.tensors import size_in_bytes
from lowmem.errors import ConfigError

_FEWEST_SHARED_ELEMENTS = 4096  # Running statistics and counters are smaller, and change at each step.
_FROZEN_FILES = 32
_SMALLEST_FROZEN_FILE = 16 * 2**20


def entries_of(model: nn.Module) -> dict[str, Any]:
    if not isinstance(model, nn.Module):
        raise ConfigError(
            f"model is a {type(model).__name__}. Pass the torch.nn.Module first, then the path."
        )
    return model.state_dict(keep_vars=True)


def is_meta(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_meta


def require_values(entries: dict[str, Any]) -> None:
    if any(map(is_meta, entries.values())):
        raise ConfigError(
            "The model is on the meta device, so its weights have no values. Call load_weights first."
        )


def own_tensors(model: nn.Module) -> set[int]:
    return {id(each) for each in chain(model.parameters(), model.buffers())}


def base_names(model: nn.Module, entries: dict[str, Any]) -> list[str]:
    """Name the frozen parameters, and what frozen modules save with them, such as quantization scales.

    Buffers and extra state are not among them, since a forward may change those even in a frozen module.
    """
    modules, buffers = dict(model.named_modules(remove_duplicate=False)), set(map(id, model.buffers()))

    def is_of_base(name: str, value: Any) -> bool:
        if isinstance(value, nn.Parameter):
            return not value.requires_grad
        if id(value) in buffers or name.endswith(EXTRA_STATE):
            return False
        while name and name not in modules:
            name = name.rpartition(".")[0]
        # A quantized layer's bias may train, while its scales belong to its weight.
        weights = dict(modules[name].named_parameters())
        deciding = [weights["weight"]] if "weight" in weights else weights.values()
        return not any(getattr(each, "requires_grad", False) for each in (*deciding, value))

    return [name for name, value in entries.items() if is_of_base(name, value)]


def frozen_groups(entries: dict[str, Any], trained: Collection[int]) -> dict[int, list[str]]:
    """Divide the large entries that are not trained among numbered files.

    The boundaries count all entries, so freezing, unfreezing or changing one affects only its own file.
    """
    sizes = {name: sum(map(size_in_bytes, tensors_in(value))) for name, value in entries.items()}
    span, start = max(_SMALLEST_FROZEN_FILE, sum(sizes.values()) // _FROZEN_FILES), 0
    groups: dict[int, list[str]] = {}
    for name, value in entries.items():
        is_large = sum(each.numel() for each in tensors_in(value)) >= _FEWEST_SHARED_ELEMENTS
        if is_large and id(value) not in trained and not name.endswith(EXTRA_STATE):
            groups.setdefault(start // span, []).append(name)
        start += sizes[name]
    return groups
