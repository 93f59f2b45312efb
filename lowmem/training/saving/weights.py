"""A model's weights as one plain safetensors file."""

import base64
import io
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from lowmem._torch.modules import EXTRA_STATE
from lowmem._torch.tensors import is_sharded, local
from lowmem.base.devices import device_of
from lowmem.base.tensors import has_shards, is_plain
from lowmem.distributed import launching
from lowmem.distributed.processes import ALONE
from lowmem.errors import ConfigError
from lowmem.storage.optimizer_state import own_rows
from lowmem.training.saving import disk, folder
from lowmem.training.saving.tensor_files import TensorWriter, as_plain, is_storable, opened, to_bytes

_OTHER_ENTRIES = "lowmem.other_entries"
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
    if source.is_dir():
        source = folder.checked_files(folder.latest_whole(source), only="weights")["weights"]
    with ExitStack() as open_files:
        prepare_loading(model, source, open_files)()


def writer_for(model: nn.Module) -> TensorWriter:
    entries = _entries(model)
    if any(nn.parameter.is_lazy(value) for value in entries.values()):
        raise ConfigError("The model has lazy modules, which have no weights yet. Call it on a batch first.")
    tensors = {name: value for name, value in entries.items() if is_storable(value)}
    others = as_plain({name: value for name, value in entries.items() if name not in tensors}, "the model")
    return TensorWriter(
        tensors, {_OTHER_ENTRIES: base64.b64encode(to_bytes(others)).decode()} if others else {}
    )


def prepare_loading(model: nn.Module, path: Path, open_files: ExitStack) -> Callable[[], None]:
    """Check that the file suits the model. The function that is returned does the loading."""
    contents, others = open_files.enter_context(opened(path)), {}
    if encoded := contents.metadata.get(_OTHER_ENTRIES):
        others = torch.load(io.BytesIO(base64.b64decode(encoded)), map_location="cpu", weights_only=True)
    shapes = contents.shapes | {name: getattr(value, "shape", None) for name, value in others.items()}
    sources = _pair_names(_entries(model), shapes, path)

    def load() -> None:
        entries, rest = _entries(model), {}
        own = {id(each) for each in chain(model.parameters(), model.buffers())}
        for name, source in sources.items():
            target, value = entries[name], others[source] if source in others else contents.read(source)
            if id(target) in own and (is_plain(target) or is_sharded(target)):
                copy_into(target, value)
            else:
                rest[name] = value
            del value
        if rest:  # A module packs and unpacks these itself, as it does its extra state.
            model.load_state_dict(rest, strict=False)

    return load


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
