"""The 8-bit form of optimizer state. Saved runs hold it, so it must always be read as it is here.

Each block of 256 numbers has one fp32 scale, its largest magnitude. A signed number is
scale * sign(c) * (c / 127)**2, and one that is never negative is scale * (c / 255)**4. So a first moment and
the root of a second have levels in the same places, which crowd towards zero.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 256
_CODES = ".codes"
_SUFFIXES = {True: ".signed_scales", False: ".unsigned_scales"}


def scales_name(name: str, signed: bool) -> str:
    """The key of a moment's scales in the state. It tells the sign too, as load_state_dict loses dtypes."""
    return name + _SUFFIXES[signed]


def keys_for(name: str, signed: bool | None) -> list[str]:
    """The keys that hold a moment. Codes have their own, so that no plain optimizer takes them for it."""
    return [name] if signed is None else [name + _CODES, scales_name(name, signed)]


def keys_of(state: dict[str, Any], name: str) -> list[str]:
    return keys_for(name, signedness(state, name))


def plain_name(key: Any) -> Any:
    return key.removesuffix(_CODES) if isinstance(key, str) else key


def is_scales(name: Any) -> bool:
    return isinstance(name, str) and name.endswith(tuple(_SUFFIXES.values()))


def signedness(state: dict[str, Any], name: str) -> bool | None:
    """None if this entry is not in 8 bits."""
    return next((signed for signed in _SUFFIXES if f"{name}{_SUFFIXES[signed]}" in state), None)


def encode(values: Tensor, signed: bool, noise: Tensor | float) -> tuple[Tensor, Tensor]:
    """Codes as floats in the shape of `values`, and (blocks,) scales. `noise` in (0, 1) rounds each one."""
    blocks = _blocks(values.float())
    levels = blocks.abs()
    scales = levels.amax(1, keepdim=True)
    levels.div_(scales.clamp(min=torch.finfo(torch.float32).tiny)).sqrt_()
    levels = levels.mul_(127).copysign_(blocks) if signed else levels.sqrt_().mul_(255)
    codes = levels.view(-1)[: values.numel()].view(values.shape).add_(noise).floor_()
    # A denominator that rounded to zero would make the step enormous.
    return codes.clamp_(*((-127, 127) if signed else (1, 255))), scales.view(-1)


def decode(codes: Tensor, scales: Tensor, signed: bool) -> Tensor:
    levels = _blocks(codes.to(torch.float32, copy=True)).div_(127 if signed else 255)
    levels = levels.mul_(levels.abs()) if signed else levels.square_().square_()
    return levels.mul_(scales.float()[:, None]).view(-1)[: codes.numel()].view(codes.shape)


def _blocks(values: Tensor) -> Tensor:
    flat, missing = values.reshape(-1), -values.numel() % BLOCK
    return (F.pad(flat, (0, missing)) if missing else flat).view(-1, BLOCK)
