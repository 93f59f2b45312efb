"""Finds and opens the weights in a folder that `save_pretrained` wrote, or in the Hub's cache."""

import json
import re
from contextlib import ExitStack
from pathlib import Path, PureWindowsPath

from lowmem.errors import ConfigError, DamagedFile
from lowmem.training.saving.pairing import some
from lowmem.training.saving.tensor_files import Contents, opened

# A variant such as "fp16" may stand before or after the extension of an index.
_WEIGHTS = re.compile(
    r"(?:model|pytorch_model|diffusion_pytorch_model)(?:\.(?P<variant>\w+))?\.(?P<kind>safetensors|bin)"
    r"(?P<index>\.index(?:\.(?P<index_variant>\w+))?\.json)?"
)
_INDEX = re.compile(r".+\.index(?:\.\w+)?\.json")
_SHARD = re.compile(r".+-\d+-of-\d+(?:\.\w+)?\.(?:safetensors|bin)")
_DOWNLOAD_AGAIN = "Nothing was loaded. Copy or download the folder again."


def is_index(path: Path) -> bool:
    return bool(_INDEX.fullmatch(path.name))


def open_folder(path: Path, open_files: ExitStack) -> Contents:
    """`path` is the folder, or an index in it."""
    main = _choose(path) if path.is_dir() else path
    if main.is_symlink() and not main.exists():
        raise DamagedFile(f"{main} is a link to a file that is gone. {_DOWNLOAD_AGAIN}")
    if not is_index(main):
        return open_files.enter_context(opened(main))
    places = _read_index(main)
    names = sorted(set(places.values()))
    if missing := [name for name in names if not (main.parent / name).is_file()]:
        raise DamagedFile(
            f"{main.parent} lacks {some(missing)}, which {main.name} lists. A download may have been "
            f"interrupted. {_DOWNLOAD_AGAIN}"
        )
    shards = {name: open_files.enter_context(opened(main.parent / name)) for name in names}
    for weight, name in places.items():
        if weight not in shards[name].shapes:
            raise DamagedFile(
                f"{main} says that {weight} is in {name}, but it is not. The files may come from different "
                f"saves. {_DOWNLOAD_AGAIN}"
            )
    return Contents.gathered({weight: (shards[name], weight) for weight, name in places.items()})


def _choose(folder: Path) -> Path:
    """Prefer safetensors to .bin, and one file to an index, as transformers does."""
    try:
        names = sorted(each.name for each in folder.iterdir())
    except OSError as error:
        raise ConfigError(f"Cannot read {folder}: {error.strerror}. Check the path.") from None
    found = [match for name in names if (match := _WEIGHTS.fullmatch(name))]
    found.sort(key=lambda match: (match["kind"] == "bin", bool(match["index"])))
    by_variant = {match["variant"] or match["index_variant"]: match[0] for match in reversed(found)}
    if None in by_variant or len(by_variant) == 1:
        return folder / by_variant.get(None, found[0][0])
    if found:
        raise ConfigError(
            f"{folder} holds several variants of the weights. Give the path of one of "
            f"{some(sorted(by_variant.values()))}."
        )
    raise DamagedFile(_why_no_weights(folder, names))


def _why_no_weights(folder: Path, names: list[str]) -> str:
    if "adapter_config.json" in names:
        return (
            f"{folder} holds a PEFT adapter, and no model. Give load_weights the base model's folder, and "
            "then give this one to peft.PeftModel.from_pretrained."
        )
    if "model_index.json" in names:
        parts = [name for name in names if (folder / name / "config.json").exists()]
        return f"{folder} holds a pipeline of several models. Give the folder of one of them: {some(parts)}."
    if "snapshots" in names:
        return (
            f"{folder} is the cache of all revisions of a model. Give one of the folders in its snapshots, "
            "as huggingface_hub.snapshot_download returns it."
        )
    if shards := [name for name in names if _SHARD.fullmatch(name)]:
        return f"{folder} holds shards such as {shards[0]}, but not their index. {_DOWNLOAD_AGAIN}"
    return (
        f"{folder} is not a saved run, and holds no model.safetensors, pytorch_model.bin or index of shards. "
        "Give the folder that Trainer.save or save_pretrained wrote, or a file of weights."
    )


def _read_index(index: Path) -> dict[str, str]:
    try:
        places = json.loads(index.read_bytes())["weight_map"]
        # Windows' rules know both separators, and drives.
        paths = {name: PureWindowsPath(name) for name in places.values()}
    except OSError as error:
        raise ConfigError(f"Cannot read {index}: {error.strerror}. Check the path.") from None
    except (ValueError, LookupError, TypeError, AttributeError):
        raise DamagedFile(
            f"{index} is damaged: it is not JSON with a weight_map from names to files. {_DOWNLOAD_AGAIN}"
        ) from None
    # Links are followed wherever they lead, since every file in the Hub's cache is one.
    if outside := [name for name, path in paths.items() if path.anchor or ".." in path.parts]:
        raise ConfigError(
            f"{index} names files outside its folder: {some(outside)}. A downloaded index must not choose "
            "what is read elsewhere, so nothing was loaded. Put the shards beside it, and list their names."
        )
    return places
