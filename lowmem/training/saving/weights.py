"""Saves and loads a model's weights, alone or as part of a run."""

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

from torch import nn

from lowmem.base.devices import device_of
from lowmem.base.findings import warn
from lowmem.base.tensors import has_shards
from lowmem.distributed import launching
from lowmem.distributed.processes import ALONE
from lowmem.errors import ConfigError
from lowmem.training.saving import disk, folder
from lowmem.training.saving.entries import base_names, entries_of, frozen_groups, require_values
from lowmem.training.saving.format import LEFT_OUT
from lowmem.training.saving.hugging_face import files as pretrained_files
from lowmem.training.saving.hugging_face.naming import pretrained_pairings
from lowmem.training.saving.loading import prepare_loading
from lowmem.training.saving.locking import locked
from lowmem.training.saving.opaque_values import as_plain, trusting_classes_of
from lowmem.training.saving.pairing import best_of, plain_pairing, require_equal_ties
from lowmem.training.saving.tensor_files import open_all
from lowmem.training.saving.tensor_writer import TensorWriter, is_storable


def save_weights(model: nn.Module, path: disk.PathName, *, trainable_only: bool = False) -> None:
    """Write the model's `state_dict` as safetensors, atomically and without copying the model.

    A tied weight is written under each of its names. A sharded model is written whole by the main
    process, and every process must make the call.

    `trainable_only` leaves out the frozen parameters. Buffers are kept, since training may change them.
    `load_weights` loads such a file into a model that has the same frozen parameters already.
    """
    if not isinstance(trainable_only, bool):
        raise ConfigError(f"trainable_only is {trainable_only!r}. Give True or False.")
    target, entries = disk.as_path("path", path), _entries_to_save(model)
    writer = _trainable_writer(model, entries) if trainable_only else _writer(entries)
    if target.is_dir():
        raise ConfigError(f"{target} is a folder. Name a file, such as {target / 'model.safetensors'}.")
    processes = launching.join(device_of(model)) if has_shards(model) else ALONE
    with processes.together(), disk.explaining_failure(target), closing(writer):
        if processes.is_main:
            target.parent.mkdir(parents=True, exist_ok=True)
            with disk.replacing(target) as file:
                writer.write(file)


def load_weights(model: nn.Module, path: disk.PathName) -> None:
    """Load weights into the model's own tensors, a few rows at a time, whichever device saved them.

    `path` is a safetensors file, a `torch.save` file, a Hugging Face folder or a saved run. Names and
    shapes are checked before anything changes.

    Parameters on the meta device are mapped from the files, which are never written. Do not overwrite
    those files while the model is in use.
    """
    entries, source = entries_of(model), folder.whole_of(disk.as_path("path", path))
    with ExitStack() as open_files:
        open_files.enter_context(trusting_classes_of(entries))
        if source.is_dir() and folder.holds_run(source):
            with locked(source):
                files = folder.checked_files(folder.latest_whole(source), only="weights")
                contents = open_all(folder.files_of("weights", files), open_files)
            pairing = best_of([plain_pairing(model, entries, contents)], source)
        elif source.is_dir() or pretrained_files.is_index(source):
            contents = pretrained_files.open_folder(source, open_files)
            ways = [*pretrained_pairings(model, entries, contents), plain_pairing(model, entries, contents)]
            pairing = best_of(ways, source)
            require_equal_ties(pairing, source)
        else:
            contents = open_all([source], open_files)
            ways = [plain_pairing(model, entries, contents)]
            if ways[0].problems and contents.left_out is None:
                ways += pretrained_pairings(model, entries, contents)
            pairing = best_of(ways, source)
        load = prepare_loading(model, pairing, source)
        if pairing.note:
            warn(f"{source} {pairing.note}")
        load()


def writers_for_run(part: str, model: nn.Module, trained: Collection[int]) -> dict[str, TensorWriter]:
    """Return a writer for each file. `trained` has the ids of the parameters that the optimizer changes."""
    entries, writers = _entries_to_save(model), {}
    for index, names in frozen_groups(entries, trained).items():
        writers[folder.frozen_part(part, index)] = _writer({name: entries.pop(name) for name in names})
    return {part: _writer(entries), **writers}


def prepare_resuming(model: nn.Module, paths: Sequence[Path], open_files: ExitStack) -> Callable[[], None]:
    """Check that a run's files suit the model. The function that is returned does the loading."""
    require_values(entries := entries_of(model))
    open_files.enter_context(trusting_classes_of(entries))
    pairing = best_of([plain_pairing(model, entries, open_all(paths, open_files))], paths[0])
    return prepare_loading(model, pairing, paths[0])


def _entries_to_save(model: nn.Module) -> dict[str, Any]:
    require_values(entries := entries_of(model))
    if any(nn.parameter.is_lazy(value) for value in entries.values()):
        raise ConfigError("The model has lazy modules, which have no weights yet. Call it on a batch first.")
    return entries


def _trainable_writer(model: nn.Module, entries: dict[str, Any]) -> TensorWriter:
    if not any(each.requires_grad for each in model.parameters()):
        raise ConfigError(
            "trainable_only=True would save no parameter, because all are frozen. Save before you freeze or "
            "merge the adapters, or save the whole model."
        )
    left_out = base_names(model, entries)
    for name in left_out:
        del entries[name]
    return _writer(entries, {LEFT_OUT: json.dumps(left_out)})


def _writer(entries: Mapping[str, Any], metadata: Mapping[str, str] | None = None) -> TensorWriter:
    tensors = {name: value for name, value in entries.items() if is_storable(value)}
    others = {name: value for name, value in entries.items() if name not in tensors}
    with trusting_classes_of(others):
        return TensorWriter(tensors, as_plain(others, "the model"), metadata)
