"""Recognises the libraries' classes, and sees through PEFT's wrappers."""

import sys
from typing import Any

from torch import nn

from lowmem._torch.modules import child_slots

TRANSFORMERS_MODEL = "transformers.modeling_utils:PreTrainedModel"
DIFFUSERS_MODEL = "diffusers.models.modeling_utils:ModelMixin"
PEFT_MODEL = "peft.peft_model:PeftModel"
ADAPTED_LAYER = "peft.tuners.tuners_utils:BaseTunerLayer"
LORA_LAYER = "peft.tuners.lora.layer:LoraLayer"
_TRAINED_COPY = "peft.utils.other:AuxiliaryTrainingWrapper"


def is_a(module: Any, *kinds: str) -> bool:
    """No object can be of a class whose library has not been imported."""
    places = (kind.partition(":") for kind in kinds)
    return any(isinstance(module, getattr(sys.modules.get(where), name, ())) for where, _, name in places)


def unwrapped_name(root: nn.Module, name: str) -> str | None:
    """Return what `name` was before PEFT or torch.compile changed the model, or None for an adapter's own."""
    module: Any = root
    kept, parts = [], iter(name.split("."))
    for part in parts:
        if is_a(module, _TRAINED_COPY) and part == "modules_to_save":  # It starts as a copy of the original.
            module, part = module.modules_to_save, next(parts, "")
        elif is_a(module, ADAPTED_LAYER, _TRAINED_COPY):
            if part not in ("base_layer", "original_module", "token_adapter"):
                return None
        elif f"{part}." != "_orig_mod.":
            kept.append(part)
        module = None if module is None else child_slots(module).get(part)
    return ".".join(kept)
