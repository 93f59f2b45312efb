"""Pairs a file that `save_pretrained` wrote with a model, which PEFT may have wrapped since."""

import re
from collections.abc import Collection
from typing import Any

from torch import nn

from lowmem._torch.modules import HF_OBSOLETE, HF_UNSAVED
from lowmem.training.saving.hugging_face.adapters import dependent_on_base
from lowmem.training.saving.hugging_face.conversions import converted, spellings
from lowmem.training.saving.hugging_face.kinds import (
    ADAPTED_LAYER,
    DIFFUSERS_MODEL,
    PEFT_MODEL,
    TRANSFORMERS_MODEL,
    is_a,
    unwrapped_name,
)
from lowmem.training.saving.pairing import Pairing, some
from lowmem.training.saving.tensor_files import Contents

# Earlier versions of transformers saved these buffers, which are now computed or gone.
_OLD_BUFFERS = r"(^|\.)(rotary_emb\.inv_freq|position_ids|causal_mask|(attn|attention)\.(masked_)?bias)$"
_QUANTIZED = re.compile(r"\.(qweight|absmax|SCB|weight_scale(_inv)?|weight_packed)$")


def pretrained_pairings(model: nn.Module, entries: dict[str, Any], contents: Contents) -> list[Pairing]:
    """Return a pairing for each module that the file may have been saved from."""
    prefixes = {module: f"{name}." if name else "" for name, module in model.named_modules()}
    roots = [each for each in prefixes if is_a(each, TRANSFORMERS_MODEL, DIFFUSERS_MODEL)][:1]
    wrapper: Any = next((each for each in prefixes if is_a(each, PEFT_MODEL)), None)
    if wrapper is not None:
        roots.append(wrapper.get_base_model())
    elif any(is_a(each, ADAPTED_LAYER) for each in prefixes):
        roots.append(model)
    around: set[str] = set()  # Prompt tuning keeps its weights beside the base.
    if wrapper is not None:
        inner = prefixes[wrapper.get_base_model()]
        around = {n for n in entries if n.startswith(prefixes[wrapper]) and not n.startswith(inner)}
    return [_pair(model, root, prefixes[root], around, entries, contents) for root in dict.fromkeys(roots)]


def _pair(
    model: nn.Module, root: Any, prefix: str, around: set[str], entries: dict[str, Any], contents: Contents
) -> Pairing:
    inside = {n: unwrapped_name(root, n.removeprefix(prefix)) for n in entries if n.startswith(prefix)}
    wanted = {name for name in inside.values() if name is not None}
    contents, failed = converted(root, contents, wanted)
    sources = {name: plain for name, plain in inside.items() if plain and plain in contents.shapes}
    unsaved = getattr(root, HF_UNSAVED, None) or ()
    optional = around | {name for name, plain in inside.items() if plain is None or plain in unsaved}
    unused = _not_obsolete(root, [name for name in contents.shapes if name not in wanted])
    heads = _of_other_parts(root, unused, wanted) if is_a(root, TRANSFORMERS_MODEL) else []
    pairing = Pairing(entries, contents, sources, [name for name in unused if name not in heads], optional)
    if heads:
        pairing.note = (
            f"holds parts that {type(root).__name__} lacks, so these were not loaded: {some(heads)}."
        )
    if failed:
        pairing.obstacles.append(f"transformers converts {some(failed)} as it loads, which failed here")
        pairing.advice = (
            "Check the model's config. Or load it once with from_pretrained, and write a new folder with "
            "save_pretrained(..., save_original_format=False)."
        )
    elif settings := dependent_on_base(model):
        pairing.obstacles.append(
            f"its adapters ({some(settings)}) may start from the weights they were put on"
        )
        pairing.advice = "Call load_weights first, and add the adapters afterwards."
    else:
        pairing.advice = _advice(root, pairing, [inside.get(name) for name in pairing.absent])
    return pairing


def _not_obsolete(root: Any, names: list[str]) -> list[str]:
    obsolete = re.compile("|".join([_OLD_BUFFERS, *(getattr(root, HF_OBSOLETE, None) or ())]))
    computed = {unwrapped_name(root, name) for name, _ in root.named_buffers(remove_duplicate=False)}
    return [n for n in names if not obsolete.search(n) and computed.isdisjoint(spellings(n, root))]


def _of_other_parts(root: Any, names: list[str], wanted: Collection[str]) -> list[str]:
    """Find the entries of whole parts at the model's top, such as a pooler or another task's head."""
    paths = [tuple(name.split(".")) for name in wanted]
    tops = {path[:depth] for path in paths for depth in (1, 2)}

    def is_of_other_part(name: str) -> bool:
        options = [tuple(each.split(".")) for each in spellings(name, root)]
        if any(path[:2] in tops for path in options):
            return False
        return all(len(path) > 2 and not path[1].isdigit() for path in options if path[:1] in tops)

    return list(filter(is_of_other_part, names))


def _advice(root: Any, pairing: Pairing, absent: list[str | None]) -> str:
    """`absent` has the unwrapped names of what the file lacks, and None for those outside `root`."""
    if any(map(_QUANTIZED.search, pairing.unused)):
        return (
            "The file holds quantized weights. Load it with from_pretrained, which quantizes the model too."
        )
    if any(_QUANTIZED.search(name) for name in pairing.absent):
        return "The model is quantized and the file is not. Load the weights first, and quantize afterwards."
    if None in absent:
        return f"If the file is that of the {type(root).__name__} in this model, pass that module alone."
    if absent and is_a(root, TRANSFORMERS_MODEL):
        if all(name in (getattr(root, "all_tied_weights_keys", None) or ()) for name in absent):
            return "That weight should be tied, which init_empty_weights undoes. Call tie_weights() first."
        base = f"{root.base_model_prefix}."
        if root.base_model is not root and not any(str(name).startswith(base) for name in absent):
            return (
                "To train a new head, give load_weights only the model's base_model. A head on the meta "
                "device must then be replaced by one with values."
            )
    return "Build the model from the config.json that came with the weights."
