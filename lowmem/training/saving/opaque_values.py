"""Values that safetensors cannot hold, such as quantized weights, as bytes that load without running code."""

import dataclasses
import enum
import io
import pickle
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from lowmem._torch.tensors import is_sharded, is_streamed
from lowmem.base.nested import children, map_leaves, map_tensors, tensors_in
from lowmem.base.randomness import without_numpy
from lowmem.base.tensors import is_plain
from lowmem.errors import ConfigError


def pack(value: Any) -> io.BytesIO:
    torch.save(value, buffer := io.BytesIO())
    buffer.seek(0)
    return buffer


def unpack(packed: io.BytesIO, source: str) -> Any:
    try:
        return torch.load(packed, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        packed.seek(0)
        needed = ", ".join(torch.serialization.get_unsafe_globals_in_checkpoint(packed)) or "Python objects"
        raise ConfigError(
            f"{source} needs {needed}, which this model does not use and which could run code. Nothing was "
            "loaded. Build and quantize the model as it was when the file was saved."
        ) from None


def as_plain(state: Any, owner: str) -> Any:
    """Turn NumPy's numbers into Python's, and refuse all else that `weights_only=True` would not load."""
    state = map_leaves(lambda leaf: leaf if getattr(leaf, "ndim", 0) else without_numpy(leaf), state)
    if any(map(is_sharded, tensors_in(state))):
        raise ConfigError(
            f"The state of {owner} holds sharded tensors, of which only one process's part would be saved. "
            "Return each as tensor.full_tensor(), and divide it again in load_state_dict."
        )
    unusual = (each for each in tensors_in(state) if not is_ordinary(each))
    for part in (map_tensors(lambda _: None, state), *unusual):  # Only one of them is copied at a time.
        try:
            unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(pack(part))
        except Exception as error:  # A lambda, for one, cannot be pickled at all.
            unsafe = [str(error)]
        if unsafe:
            raise ConfigError(
                f"The state of {owner} cannot be saved, as it would not load safely ({', '.join(unsafe)}). "
                "Make its state_dict() hold only tensors, numbers, strings, lists and dicts."
            )
    return state


def trusting_classes_of(state: Any) -> AbstractContextManager[Any]:
    """Inside, a file may hold the tensor subclasses that `state` does, with their enums and dataclasses."""
    classes = {kind for tensor in tensors_in(state) for kind in _classes_in(tensor, set())}
    # On exit torch forgets all that it was given, even what a library had registered before.
    known = torch.serialization.get_safe_globals()
    return torch.serialization.safe_globals([kind for kind in classes if kind not in known])


def is_ordinary(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and is_plain(tensor)


def _classes_in(value: Any, seen: set[int]) -> Iterator[type]:
    if id(value) in seen or isinstance(value, type) or (isinstance(value, Tensor) and is_ordinary(value)):
        return
    if is_streamed(value):  # It is saved as a plain tensor.
        return
    seen.add(id(value))
    if isinstance(value, Tensor | enum.Enum) or dataclasses.is_dataclass(value):
        yield type(value)
    for part in list(vars(value).values()) if isinstance(value, Tensor) else children(value) or ():
        yield from _classes_in(part, seen)
