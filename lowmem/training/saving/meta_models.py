"""Gives values to a model that was built on the meta device."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor, nn

from lowmem._torch.modules import BUFFERS, PARAMETERS
from lowmem._torch.tensors import become
from lowmem.errors import ConfigError
from lowmem.storage.streamed import map_weight
from lowmem.training.saving.entries import is_meta
from lowmem.training.saving.hugging_face.adapters import new_loras
from lowmem.training.saving.hugging_face.construction import constructed_values
from lowmem.training.saving.opaque_values import is_ordinary
from lowmem.training.saving.pairing import COUNTER, Pairing, some
from lowmem.training.saving.tensor_files import TensorInFile

_FEWEST_MAPPED_ELEMENTS = 4096


def try_mapping(target: Tensor, stored: TensorInFile) -> bool:
    """Make a large meta parameter read its values from the file, and return whether that was possible."""
    layout = stored.layout
    if not isinstance(target, nn.Parameter) or target.numel() < _FEWEST_MAPPED_ELEMENTS:
        return False
    if layout.is_contiguous() and target.is_contiguous() and stored.offset % layout.element_size() == 0:
        with suppress(OSError):  # Some file systems cannot map a file.
            map_weight(target, stored.file.mapping, stored.offset, layout.dtype)
            return True
    return False


def allocate(target: Tensor) -> None:
    become(target, torch.empty_like(target, device="cpu"))


def prepare_rebuilding(model: nn.Module, pairing: Pairing, path: Path) -> Callable[[], None]:
    """Check that every meta tensor can get values. Return a function that fills those not in the file."""
    on_meta = dict(_meta_tensors(model))
    if unusual := [name for name, each in on_meta.items() if not is_ordinary(each)]:
        raise ConfigError(
            f"{some(unusual)} on the meta device cannot be loaded: only its own library can fill a "
            f"{type(on_meta[unusual[0]]).__name__}. Nothing was loaded. Load the weights before you quantize "
            "or shard the model, or use from_pretrained."
        )
    filled = {id(pairing.entries[name]) for name in pairing.sources}
    lacking = {name: each for name, each in on_meta.items() if id(each) not in filled}
    if not lacking:
        return lambda: None
    adapters = [each for each in new_loras(model) if filled.isdisjoint(map(id, each.tensors))]
    computed = {name: each for name, each in lacking.items() if not isinstance(each, nn.Parameter)}
    values = {n: torch.zeros_like(each, device="cpu") for n, each in computed.items() if n.endswith(COUNTER)}
    values |= constructed_values(model, {name: each for name, each in computed.items() if name not in values})
    filled.update(id(lacking[name]) for name in values)
    filled.update(id(each) for adapter in adapters for each in adapter.tensors)
    if left := {name: each for name, each in lacking.items() if id(each) not in filled}:
        raise ConfigError(
            f"{path} has no values for {some(list(left))}, which would stay on the meta device. Nothing was "
            f"loaded. {_remedy(pairing, left)}"
        )

    def rebuild() -> None:
        for name, value in values.items():
            if lacking[name].is_meta:  # A tensor may have several names.
                become(lacking[name], value)
        for adapter in adapters:
            for tensor in filter(is_meta, adapter.tensors):
                allocate(tensor)
            adapter.initialise()

    return rebuild


def _remedy(pairing: Pairing, left: dict[str, Tensor]) -> str:
    if not any(isinstance(each, nn.Parameter) for each in left.values()):
        return (
            "The model's constructor computes them. Build it under accelerate.init_empty_weights(), which "
            "leaves buffers real, or assign them yourself before loading."
        )
    if pairing.contents.left_out is not None:
        return "The file holds only trained weights. Load the base model's weights first."
    return "Add adapters after load_weights, and give any other such weight its values before."


def _meta_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for path, module in model.named_modules():
        parameters = vars(module)[PARAMETERS]
        for name, value in (vars(module) | parameters | vars(module)[BUFFERS]).items():
            # The hooks of weight_norm, spectral_norm and pruning compute such an attribute in each forward.
            is_derived = any(f"{name}_{ending}" in parameters for ending in ("orig", "g"))
            if is_meta(value) and (name in parameters or not is_derived):
                yield f"{path}.{name}" if path else name, value
