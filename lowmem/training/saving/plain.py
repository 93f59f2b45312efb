"""State that `torch.load(weights_only=True)` will accept, checked while it can still be put right."""

import io
from typing import Any

import torch
from torch import Tensor

from lowmem._torch.tensors import is_sharded
from lowmem.base.nested import map_leaves, tensors_in
from lowmem.base.randomness import without_numpy
from lowmem.base.tensors import is_plain
from lowmem.errors import ConfigError


def as_plain(state: Any, owner: str) -> Any:
    """NumPy's numbers become Python's. Anything else that would not load is refused."""
    state = map_leaves(lambda leaf: leaf if getattr(leaf, "ndim", 0) else without_numpy(leaf), state)
    if any(map(is_sharded, tensors_in(state))):
        raise ConfigError(
            f"The state of {owner} holds sharded tensors, of which only one process's part would be saved. "
            "Return each as tensor.full_tensor(), and divide it again in load_state_dict."
        )
    outline = map_leaves(lambda leaf: None if is_plain(leaf) or _is_large(leaf) else leaf, state)
    try:
        unsafe = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(to_bytes(outline)))
    except Exception as error:  # Such as a lambda, which cannot be pickled at all.
        unsafe = [str(error)]
    if unsafe:
        raise ConfigError(
            f"The state of {owner} cannot be saved, as it would not load safely ({', '.join(unsafe)}). "
            "Make its state_dict() hold only tensors, numbers, strings, lists and dicts."
        )
    return state


def _is_large(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.numel() > 2**16


def to_bytes(state: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return buffer.getvalue()
