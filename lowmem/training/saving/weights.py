"""A model's weights as one plain safetensors file."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lowmem._torch.modules import EXTRA_STATE
from lowmem._torch.tensors import is_sharded, local
from lowmem.base.devices import device_of, is_out_of_memory
from lowmem.base.findings import warn
from lowmem.base.tensors import has_shards, is_plain
from lowmem.distributed import launching
from lowmem.distributed.processes import ALONE
from lowmem.errors import ConfigError
from lowmem.storage.optimizer_state import own_rows
from lowmem.training.saving import disk, folder
from lowmem.training.saving.locking import locked
from lowmem.training.saving.opaque_values import as_plain, trusting_classes_of
from lowmem.training.saving.tensor_files import Contents, TensorWriter, is_storable, opened

_FOUR_BIT_SETTINGS = ".quant_state.bitsandbytes__"  # Such an entry holds JSON, so its length varies.
_WRAPPER_PREFIXES = ("", "module.", "model.")


def save_weights(model: nn.Module, path: disk.PathName) -> None:
    """Write the model's `state_dict` as safetensors, atomically and without copying the model.

    A tied weight is written under each of its names. A sharded model is written whole by the main
    process, and every process must make the call.
    """
    target, writer = disk.as_path("path", path), writer_for(model)
    if target.is_dir():
        raise ConfigError(f"{target} is a folder. Name a file, such as {target / 'model.safetensors'}.")
    processes = launching.join(device_of(model)) if has_shards(model) else ALONE
    with processes.together(), disk.explaining_failure(target), closing(writer):
        if processes.is_main:
            target.parent.mkdir(parents=True, exist_ok=True)
            with disk.replacing(target) as file:
                writer.write(file)


def load_weights(model: nn.Module, path: disk.PathName) -> None:
    """Copy weights into the model's own tensors, one at a time, whichever device saved them.

    `path` is a safetensors file, a `torch.save` file or a saved run. Names and shapes are checked
    before anything changes.
    """
    source = disk.as_path("path", path)
    with ExitStack() as open_files:
        with ExitStack() as until_open:
            if source.is_dir():
                until_open.enter_context(locked(source))
                source = folder.checked_files(folder.latest_whole(source), only="weights")["weights"]
            load = prepare_loading(model, source, open_files)
        load()


def writer_for(model: nn.Module) -> TensorWriter:
    entries = _entries(model)
    if any(nn.parameter.is_lazy(value) for value in entries.values()):
        raise ConfigError("The model has lazy modules, which have no weights yet. Call it on a batch first.")
    tensors = {name: value for name, value in entries.items() if is_storable(value)}
    others = {name: value for name, value in entries.items() if name not in tensors}
    with trusting_classes_of(others):
        return TensorWriter(tensors, as_plain(others, "the model"))


def prepare_loading(model: nn.Module, path: Path, open_files: ExitStack) -> Callable[[], None]:
    """Check that the file suits the model. The function that is returned does the loading."""
    entries = _entries(model)
    open_files.enter_context(trusting_classes_of(entries))
    contents = open_files.enter_context(opened(path))
    sources, own = _pair_names(entries, contents.shapes, path), _own_tensors(model)
    for name, source in sources.items():
        is_own, target = id(entries[name]) in own, entries[name]
        if source in contents.packed or (is_own and not is_storable(target)):
            value = contents.read(source)  # Whatever cannot be unpacked raises here.
            if is_own:
                _try_copying(target, value, f"{path} does not fit this model: {name}")
    return partial(_load, model, contents, sources)


@torch.no_grad()
def _try_copying(target: Tensor, value: Tensor, lead: str) -> None:
    """Only a subclass itself knows which tensors it can take its values from."""
    if nn.parameter.is_lazy(target) or is_sharded(target):
        return
    try:
        scratch = target.detach().clone()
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


def _load(model: nn.Module, contents: Contents, sources: dict[str, str]) -> None:
    entries, again, own, rest = _entries(model), _entries(model), _own_tensors(model), {}
    for name, source in sources.items():
        target, value = entries[name], contents.read(source)
        # A tensor that is not made anew for each state_dict is the module's own, as bitsandbytes' scales are.
        is_kept = is_plain(target) and target is again[name] and not name.endswith(EXTRA_STATE)
        if id(target) in own or is_kept:
            copy_into(target, value)
        else:
            rest[name] = value
        del value
    for weight, _, _ in [name.partition(_FOUR_BIT_SETTINGS) for name in rest if _FOUR_BIT_SETTINGS in name]:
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
                f"The model saves {_some(lost)}, but its load_state_dict passes over that, so it differs "
                "from the saved model. Set it yourself, or make the module load what it saves."
            )


def _own_tensors(model: nn.Module) -> set[int]:
    return {id(each) for each in chain(model.parameters(), model.buffers())}


def _is_same(ours: Any, theirs: Any) -> bool:
    if is_plain(ours) and is_plain(theirs):
        return torch.equal(ours.cpu(), theirs.to(ours.dtype))
    return isinstance(ours, int | float | str | None) and type(ours) is type(theirs) and ours == theirs


@torch.no_grad()
def copy_into(target: Tensor, whole: Tensor) -> None:
    if nn.parameter.is_lazy(target):
        target.materialize(whole.shape)
    local(target).copy_(own_rows(whole, target))


def _entries(model: nn.Module) -> dict[str, Any]:
    if not isinstance(model, nn.Module):
        raise ConfigError(
            f"model is a {type(model).__name__}. Pass the torch.nn.Module first, then the path."
        )
    entries = model.state_dict(keep_vars=True)
    if any(isinstance(value, Tensor) and value.is_meta for value in entries.values()):
        raise ConfigError(
            "The model is on the meta device, so its weights have no memory. "
            "Call model.to_empty(device=...) first."
        )
    return entries


def _pair_names(entries: dict[str, Any], shapes: dict[str, Any], path: Path) -> dict[str, str]:
    """Return the file's name for each of the model's. A tied weight needs only one of its names."""
    ours, theirs = max(
        ((_bare(entries, a), _bare(shapes, b)) for a in _WRAPPER_PREFIXES[:2] for b in _WRAPPER_PREFIXES),
        key=lambda pair: len(pair[0].keys() & pair[1].keys()),
    )
    sources = {name: theirs[bare] for bare, name in ours.items() if bare in theirs}
    aliases: defaultdict[int, list[str]] = defaultdict(list)
    for name, value in entries.items():
        aliases[id(value) if isinstance(value, Tensor) else id(name)].append(name)
    # Files from before torch counted BatchNorm's batches lack that one buffer.
    absent = [names[0] for names in aliases.values() if sources.keys().isdisjoint(names)]
    problems = {
        "it lacks": [name for name in absent if not name.endswith("num_batches_tracked")],
        "the model lacks": [name for bare, name in theirs.items() if bare not in ours],
        "shapes differ for": [
            f"{name} ({shapes[source]} in the file, {tuple(entries[name].shape)} in the model)"
            for name, source in sources.items()
            if isinstance(entries[name], Tensor)
            and not (nn.parameter.is_lazy(entries[name]) or name.endswith(EXTRA_STATE))
            and _FOUR_BIT_SETTINGS not in name
            and entries[name].shape != shapes[source]
        ],
    }
    if found := [f"{what} {_some(names)}" for what, names in problems.items() if names]:
        raise ConfigError(
            f"{path} does not fit this model: {'; '.join(found)}. Nothing was loaded. "
            "Build the model as it was when the file was saved."
        )
    return sources


def _bare(names: Iterable[str], prefix: str) -> dict[str, str]:
    """Index the names without what DDP, Lightning or torch.compile put before them."""
    return {name.replace("_orig_mod.", "").removeprefix(prefix): name for name in names}


def _some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
