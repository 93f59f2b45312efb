"""Catches links between samples that only a larger batch than a trial's, or a backward, would show."""

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from lowmem._torch.hooks import is_from_torch, is_observer
from lowmem._torch.operators import PADDING_FUNCTIONS
from lowmem.base.tensors import storage_of
from lowmem.strategies.tiles.program import Untileable

_SPLITS = ("split", "chunk", "tensor_split")
_LOOKUPS = ("embedding", "embedding_bag")


class GroupCheck(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._first_groups: list[Any] = []

    def require_whole_batch(self, tensor: Tensor) -> None:
        if any(storage_of(tensor) is storage for storage in self._first_groups):
            raise Untileable("its BatchNorm runs on groups of samples, as ghost BatchNorm does")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in PADDING_FUNCTIONS:  # The first few are often equally long.
            raise Untileable("it pads sequences to the longest, which differs from tile to tile")
        if func is Tensor.register_hook and not (is_observer(args[1]) or is_from_torch(args[1])):
            raise Untileable("a tensor inside it has a hook, which would be handed the gradients of tiles")
        if name in _LOOKUPS and kwargs.get("scale_grad_by_freq"):
            raise Untileable("its embedding scales gradients by each index's frequency in the whole batch")
        output = func(*args, **kwargs)
        if args and _takes_first_group(name, args, kwargs, output):
            self._first_groups.append(storage_of(args[0]))
        return output


def _takes_first_group(name: str, args: Any, kwargs: dict[str, Any], output: Any) -> bool:
    """Whether this cuts the samples into groups, of which the first has room for all of a trial's."""
    if name in _SPLITS:
        return len(output) == 1 and (args[2] if len(args) > 2 else kwargs.get("dim", 0)) == 0
    if name != "__getitem__":
        return False
    rows = args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
    return isinstance(rows, slice) and isinstance(rows.stop, int) and rows.stop > len(args[0])
