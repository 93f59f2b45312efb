"""Which inputs Half casts to 16 bits, and which keep their precision."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lowmem._torch.modes import has_values, without_dispatch_modes
from lowmem._torch.modules import Convolution
from lowmem.base.findings import WarnOnce
from lowmem.base.nested import map_tensors, tensors_in
from lowmem.base.tensors import is_plain
from lowmem.model.patching import Wrapper

_TARGET_NAMES = ("label", "labels", "target", "targets", "y")
_CAST_BY_AUTOCAST = (nn.Linear, Convolution, nn.Embedding)
_NORMS = (nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
_CONTAINERS = (nn.Module, nn.Sequential, nn.ModuleList, nn.ModuleDict)
_MOST_COORDINATES = 4  # That many describe a box, or a point in space and time.
_SAMPLED_VALUES, _SAMPLING_STRIDE = 256, 1_000_003  # A prime stride does not keep to one column.
_COARSEST_ROUNDING = 1 / 16  # It is a share of the values' standard deviation.


@dataclass
class InputCasts:
    """Casts the arguments of a model and its layers. Shapes alone decide, so no step waits for the device."""

    dtype: torch.dtype
    _checked: set[nn.Module] = field(default_factory=set)
    _warn_once: WarnOnce = field(default_factory=WarnOnce)

    def wrappers(self, model: nn.Module, cast_weights: set[nn.Parameter]) -> dict[nn.Module, Wrapper]:
        """Autocast leaves some layers with mismatched dtypes, and runs norms in fp32 on a GPU."""
        layers: dict[nn.Module, Wrapper] = {
            module: partial(self._call_norm if type(module) in _NORMS else self._call, module, ())
            for module in model.modules()
            if not isinstance(module, _CAST_BY_AUTOCAST)
            and next(module.children(), None) is None
            and not cast_weights.isdisjoint(module.parameters())
        }
        # Targets that pass through the model on their way to its loss keep their precision.
        names = inspect.signature(model.forward).parameters
        positions = [index for index, name in enumerate(names) if index and name in _TARGET_NAMES]
        return {**layers, model: partial(self._call, model, (*_TARGET_NAMES, *positions))}

    def _call(
        self,
        module: nn.Module,
        skipped: Collection[Any],
        call: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Cast the arguments, apart from those whose name or position is in `skipped`."""
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        inputs = {key: value for key, value in given.items() if key not in skipped}
        tensors, kept = list(tensors_in(inputs)), []
        is_users = not _is_torchs_layer(module)  # torch's own need inputs in the dtype of their weights.
        checks = is_users and not torch.compiler.is_compiling() and module not in self._checked

        def cast(key: int | str, tensor: Tensor) -> Tensor:
            if not tensor.is_floating_point() or tensor.dtype == self.dtype:
                return tensor
            if is_users and _needs_precision(tensor, tensors):
                kept.append(key)
                return tensor.float()
            if checks and not tensor.requires_grad and is_plain(tensor) and has_values(tensor):
                self._checked.add(module)
                self._warn_if_spoiled(tensor, f"{_describe(key)} of {type(module).__name__}")
            return tensor.to(self.dtype)

        given.update({key: map_tensors(partial(cast, key), value) for key, value in inputs.items()})
        try:
            return call(*[given[index] for index in range(len(args))], **{key: given[key] for key in kwargs})
        except RuntimeError as error:
            if kept and any(word in str(error) for word in ("dtype", "scalar type")):
                error.add_note(
                    f"Half leaves {_describe(kept[0])} of {type(module).__name__} in fp32, since it has the "
                    f"shape of time steps or coordinates. If it must match, cast it with .to({self.dtype})."
                )
            raise

    def _call_norm(self, /, *args: Any, **kwargs: Any) -> Any:
        with torch.autocast(next(tensors_in((args, kwargs))).device.type, self.dtype, enabled=False):
            return self._call(*args, **kwargs)

    def _warn_if_spoiled(self, tensor: Tensor, name: str) -> None:
        with without_dispatch_modes():
            count = min(tensor.numel(), _SAMPLED_VALUES)
            places = torch.arange(count, device=tensor.device) * _SAMPLING_STRIDE % max(1, tensor.numel())
            values = tensor[torch.unravel_index(places, tensor.shape)].cpu().double()
            values = values[values.isfinite()]
            if len(values.unique()) <= 2:  # A mask means the same, however its large value is rounded.
                return
            rounded = values.to(self.dtype).double()
            error, worst = (rounded - values).abs().max(0)
            # Past a half, even whole numbers run together.
            if error > 0.5 or error > _COARSEST_ROUNDING * values.std():
                self._warn_once(
                    "rounding",
                    f"Half rounds {name} to 16 bits, which turns {values[worst]:.7g} into "
                    f"{rounded[worst]:.7g}. Centre and scale it, or pass times and positions as an argument "
                    "of their own, as integers or with a last dimension of 1. Or use Autocast, which leaves "
                    "inputs as they are.",
                )


def _needs_precision(tensor: Tensor, inputs: list[Tensor]) -> bool:
    """Whether it has the shape of time steps or coordinates, which a model may magnify."""
    if tensor.is_nested or tensor.layout != torch.strided:
        return False
    if tensor.ndim <= 1 or tensor.shape[-1] <= _MOST_COORDINATES:
        return True
    # It has one number for each frame or token.
    return tensor.ndim == 2 and any(
        other.ndim > 2 if other.is_floating_point() else not other.is_nested and other.shape == tensor.shape
        for other in inputs
    )


def _is_torchs_layer(module: nn.Module) -> bool:
    """A subclass counts too, since its forward probably ends in the same kernel."""
    kinds = (each for each in type(module).__mro__ if each not in _CONTAINERS)
    return any(each.__module__.startswith("torch.nn.modules.") for each in kinds)


def _describe(key: int | str) -> str:
    return f"argument {key + 1}" if isinstance(key, int) else f"the argument {key!r}"
