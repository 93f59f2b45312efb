"""PEFT's adapters in a model whose base is loaded after they were added."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from lowmem.training.saving.hugging_face.kinds import LORA_LAYER, PEFT_MODEL, is_a

# These start from values that do not depend on the base, and leave the base as it is.
_INDEPENDENT = ("LORA", "ADALORA", "IA3", "LOHA", "LOKR", "OFT", "PREFIX_TUNING", "P_TUNING")
_LORA_STARTS = (True, False, "gaussian")


def dependent_on_base(model: nn.Module) -> list[str]:
    """Name the settings under which adapters may have been computed from the weights that are replaced."""
    found = []
    for config in _configs(model).values():
        if (kind := getattr(config.peft_type, "value", config.peft_type)) not in _INDEPENDENT:
            found.append(str(kind))
        if (start := getattr(config, "init_lora_weights", True)) not in _LORA_STARTS:
            found.append(f"init_lora_weights={start!r}")
        found += [name for name in ("use_dora", "trainable_token_indices") if getattr(config, name, None)]
    return found


class NewLora:
    """One LoRA adapter of one layer, which is on the meta device and can be initialised as PEFT does it."""

    def __init__(self, layer: Any, name: str, start: bool | str) -> None:
        self._layer, self._name, self._start = layer, name, start
        self._linears = [each[name] for each in (layer.lora_A, layer.lora_B) if name in each]
        tables = [each[name] for each in (layer.lora_embedding_A, layer.lora_embedding_B) if name in each]
        self.tensors: list[Tensor] = [*tables, *(p for each in self._linears for p in each.parameters())]

    def initialise(self) -> None:
        """Its tensors must have memory by now."""
        for linear in self._linears:
            linear.reset_parameters()
        if self._start or self._linears:
            self._layer.reset_lora_parameters(self._name, self._start)
        else:
            for table in self.tensors:
                nn.init.normal_(table)


def new_loras(model: nn.Module) -> Iterator[NewLora]:
    configs = _configs(model)
    for layer in (each for each in model.modules() if is_a(each, LORA_LAYER)):
        for name, config in configs.items():
            start = getattr(config, "init_lora_weights", None)
            is_plain = config.peft_type == "LORA" and name not in getattr(layer, "lora_variant", ())
            if is_plain and start in _LORA_STARTS:
                adapter = NewLora(layer, name, start)
                if adapter.tensors and all(each.is_meta for each in adapter.tensors):
                    yield adapter


def _configs(model: nn.Module) -> dict[str, Any]:
    configs: dict[str, Any] = {}
    for module in model.modules():
        own = module.peft_config if is_a(module, PEFT_MODEL) else vars(module).get("peft_config")
        configs |= own if isinstance(own, dict) else {}
    return configs
