"""Puts a file's values into a model's own tensors."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lowmem._torch.modules import EXTRA_STATE
from lowmem._torch.tensors import is_sharded, is_streamed, local
from lowmem.base.devices import is_out_of_memory
from lowmem.base.findings import warn
from lowmem.base.tensors import is_plain
from lowmem.errors import ConfigError
from lowmem.storage.optimizer_state import own_rows
from lowmem.training.saving.entries import entries_of, own_tensors
from lowmem.training.saving.meta_models import allocate, prepare_rebuilding, try_mapping
from lowmem.training.saving.opaque_values import is_ordinary
from lowmem.training.saving.pairing import FOUR_BIT_SETTINGS, Pairing, some
from lowmem.training.saving.tensor_files import Contents
from lowmem.training.saving.tensor_writer import chunks_of, has_same_bits, is_storable, on_host


def prepare_loading(model: nn.Module, pairing: Pairing, path: Path) -> Callable[[], None]:
    """Check all that names and shapes do not show. The function that is returned does the loading."""
    contents, own = pairing.contents, own_tensors(model)
    rebuild = prepare_rebuilding(model, pairing, path)
    for name, source in pairing.sources.items():
        is_own, target = id(pairing.entries[name]) in own, pairing.entries[name]
        if source in contents.packed or (is_own and not is_storable(target)):
            value = contents.read(source)  # Whatever cannot be unpacked raises here.
            if is_own:
                _try_copying(target, value, f"{path} does not fit this model: {name}")
    return partial(_load, model, contents, pairing.sources, rebuild)


@torch.no_grad()
def _try_copying(target: Tensor, value: Tensor, lead: str) -> None:
    """Only a subclass itself knows which tensors it can take its values from."""
    if nn.parameter.is_lazy(target) or is_sharded(target):
        return
    try:
        is_elsewhere = target.is_meta or is_streamed(target)
        scratch = (
            torch.empty(target.shape, dtype=target.dtype, device="cpu")
            if is_elsewhere
            else target.detach().clone()
        )
    except Exception:  # That it cannot be cloned says nothing about the file.
        return
    try:
        scratch.copy_(value)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise ConfigError(
            f"{lead} is a {type(target).__name__} that cannot take the values of the file's "
            f"{type(value).__name__} ({str(error)[:120]}). Nothing was loaded. "
            "Build and quantize the model as it was when the file was saved."
        ) from error


def _load(model: nn.Module, contents: Contents, sources: dict[str, str], rebuild: Callable[[], None]) -> None:
    entries, again, own, rest = entries_of(model), entries_of(model), own_tensors(model), {}
    direct: dict[int, tuple[Tensor, str]] = {}  # A tied weight is loaded once, from its last name.
    for name, source in sources.items():
        target = entries[name]
        # A tensor that is not made anew for each state_dict is the module's own, as bitsandbytes' scales are.
        is_kept = target is again[name] and not name.endswith(EXTRA_STATE)
        if id(target) in own or (is_kept and (is_plain(target) or is_streamed(target))):
            direct[id(target)] = target, source
        else:
            rest[name] = contents.read(source)
    for target, source in direct.values():
        load_into(target, contents, source)
    rebuild()
    for weight, _, _ in [name.partition(FOUR_BIT_SETTINGS) for name in rest if FOUR_BIT_SETTINGS in name]:
        # bitsandbytes saves the scales of a 4-bit weight, and its load_state_dict passes over them.
        parts = {name: rest.pop(name, entries[name]) for name in entries if name.startswith(f"{weight}.")}
        state = entries[weight].quant_state
        vars(state).update(vars(state.from_dict(parts, entries[weight].device)))
    if rest:  # A module packs and unpacks these itself, as it does its extra state.
        again.clear()  # The emptied dict still tells each module which version it wrote.
        again.update(rest)
        ignored = model.load_state_dict(again, strict=False).unexpected_keys
        if lost := [name for name in ignored if name in rest and not _is_same(entries[name], rest[name])]:
            warn(
                f"The model saves {some(lost)}, but its load_state_dict passes over that, so it differs "
                "from the saved model. Set it yourself, or make the module load what it saves."
            )


def _is_same(ours: Any, theirs: Any) -> bool:
    if is_plain(ours) and is_plain(theirs):
        return torch.equal(ours.cpu(), theirs.to(ours.dtype))
    return isinstance(ours, int | float | str | None) and type(ours) is type(theirs) and ours == theirs


@torch.no_grad()
def load_into(target: Tensor, contents: Contents, source: str) -> None:
    stored = contents.stored.get(source)
    if target.is_meta:
        if stored is not None and try_mapping(target, stored):
            return
        allocate(target)
    if nn.parameter.is_lazy(target):
        target.materialize(contents.shapes[source] or ())
    # A subclass may not know how to give its rows. Other strides would have most of the file read each time.
    has_rows = is_streamed(target) or is_ordinary(target)
    if has_rows and stored is not None and stored.layout.is_contiguous():
        for rows in chunks_of(target):
            _copy(target[rows], stored.read(rows))
    elif is_streamed(target):
        whole = contents.read(source)
        for rows in chunks_of(target):
            _copy(target[rows], whole[rows])
    else:
        local(target).copy_(own_rows(contents.read(source), target))


def _copy(target: Tensor, values: Tensor) -> None:
    # A weight that is mapped from a file would get memory of its own at the first write.
    if not (is_streamed(target) and has_same_bits(on_host(target), values.to(target.dtype))):
        target.copy_(values)
