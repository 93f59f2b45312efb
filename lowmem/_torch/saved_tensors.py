"""Shows what an autograd node keeps for backward, without making it again or fetching it.

A recent torch shows that itself. An older one only unpacks, so there lowmem's own unpack hooks hand over
what they were given, and a checkpoint is stopped before it recomputes.
"""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowmem._torch.autograd import Node, active_pack_hook
from lowmem._torch.lookup import Missing, private

_TORCH_SHOWS = not isinstance(private("torch._C:_autograd.SavedTensor.unpack_hook", ""), Missing)
_RAW = "_raw_saved_"
_peeked: ContextVar[list["_Saved"] | None] = ContextVar("peeked", default=None)
_NOTHING = torch.empty(0, device="cpu")


class _Saved(NamedTuple):
    """Stands in for torch's SavedTensor. `data` is the tensor, or what a hook made of it."""

    data: Any
    unpack_hook: object = None


_HIDDEN = _Saved(None, unpack_hook="someone else's")


def saved_by(node: Node) -> Iterator[Any]:
    """What the node keeps for backward. Each entry has `data` and `unpack_hook`."""
    for name in _raw_names(type(node)):  # type: ignore[arg-type]
        saved = getattr(node, name) if _TORCH_SHOWS else _peek_with_care(node, name.removeprefix(_RAW))
        yield from (each for each in (saved if isinstance(saved, tuple) else [saved]) if each is not None)


def is_spent(node: Node) -> bool:
    """Whether a backward has freed what it kept, which torch shows only by raising."""
    try:
        for name in _raw_names(type(node)):  # type: ignore[arg-type]
            saved = getattr(node, name)
            if getattr(saved, "data", ()) is None and saved.unpack_hook is None:
                getattr(node, name.removeprefix("_raw"))
    except RuntimeError:
        return True
    return False


def packed_as(node: Node, name: str) -> object:
    """What a peekable hook made of the single tensor that the node saved under this name."""
    if _TORCH_SHOWS:
        return getattr(getattr(node, _RAW + name), "data", None)
    found = () if isinstance(getattr(node, _RAW + name), tuple) else _peek(node, name)
    return found[0].data if found else None


def peekable(unpack: Callable[[Any], Tensor]) -> Callable[[Any], Tensor]:
    """Wrap an unpack hook that does work or may run only once, so that `saved_by` does not run it."""
    if _TORCH_SHOWS:
        return unpack

    def hook(packed: Any) -> Tensor:
        if (peeked := _peeked.get()) is None:
            return unpack(packed)
        peeked.append(_Saved(packed, unpack))
        return _NOTHING

    return hook


def _peek_with_care(node: Node, name: str) -> tuple[_Saved, ...]:
    if active_pack_hook() is not None:
        return (_HIDDEN,)
    with torch.autograd.graph.disable_saved_tensors_hooks("lowmem is only looking"):
        return _peek(node, name)


def _peek(node: Node, name: str) -> tuple[_Saved, ...]:
    is_custom = isinstance(node, torch.autograd.function.BackwardCFunction)
    peeked: list[_Saved] = []
    token = _peeked.set(peeked)
    try:
        unpacked = getattr(node, "saved_tensors" if is_custom else f"_saved_{name}")
    except RuntimeError:  # A checkpoint that was stopped, or a tensor that backward will complain of.
        return (_HIDDEN,)
    finally:
        _peeked.reset(token)
    tensors = unpacked if isinstance(unpacked, tuple) else [unpacked]
    return tuple(peeked or (_Saved(tensor) for tensor in tensors if tensor is not None))


@cache
def _raw_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith(_RAW)]


@cache
def saved_names(kind: type) -> tuple[list[str], list[str]]:
    """The names of the tensors and of the settings that a kind of node saves. A custom Function has none."""
    names = [] if issubclass(kind, torch.autograd.function.BackwardCFunction) else dir(kind)
    tensors = [name.removeprefix("_raw_saved_") for name in names if name.startswith("_raw_saved_")]
    saved = [name.removeprefix("_saved_") for name in names if name.startswith("_saved_")]
    return tensors, [name for name in saved if name not in tensors]
