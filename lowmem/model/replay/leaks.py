"""Takes back the tensors that a repeated forward leaves outside its modules.

A hook that collects features, or a block that adds its auxiliary loss to a global list, does so again in
a replay. The next loss would then use those too, and they would hold the replay's memory.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from operator import is_not
from typing import Any

from torch import Tensor, nn, optim

from lowmem._torch.modes import has_values
from lowmem._torch.modules import FORWARD_HOOKS, FORWARD_PRE_HOOKS
from lowmem._torch.tensors import version
from lowmem.base.nested import tensors_in
from lowmem.base.tensors import is_plain
from lowmem.model.reach import Place, is_followed, is_from_user, reach_of

_BOOKKEEPING = frozenset(vars(nn.Module()))
_HOOKS = (FORWARD_HOOKS, FORWARD_PRE_HOOKS)
_LARGEST_RESTORED = 2**16


class Leaks:
    """The places beyond some modules that their hooks and the user's own classes can write to.

    Attributes:
        count: How many writes of a tensor have been taken back.
    """

    def __init__(self, modules: Iterable[nn.Module], user_code: Iterable[Any]) -> None:
        self.count = 0
        met, seen = [(each, 0) for each in user_code], set(map(id, modules))
        self._places: list[Place] = []
        self._tensors: list[Tensor] = []
        for value, depth in met:  # It grows meanwhile, and keeps the ids in use.
            if id(value) in seen or isinstance(value, optim.Optimizer):
                continue
            seen.add(id(value))
            if isinstance(value, Tensor):
                self._tensors += filter(_is_small_constant, [value])
            elif is_from_user(value) or not isinstance(value, type):
                met += self._look_into(value, depth)

    def _look_into(self, value: Any, depth: int) -> list[tuple[Any, int]]:
        places, others, depth = reach_of(value, depth)
        found = list(value) if isinstance(value, tuple) else []
        if isinstance(value, nn.Module):  # Its attributes may be written to, but its children are not run.
            self._places.append(next(iter(places)))
            found += [each for name, each in vars(value).items() if name not in _BOOKKEEPING]
        else:
            self._places += (places := list(places))
            found += [each for each in others if getattr(each, "__name__", "") != "__init__"]
            found += [each for place in places if is_followed(held := place.read()) for each in held]
        return [(each, depth) for each in found if not isinstance(each, int | float | str | None)]

    @contextmanager
    def taken_back(self) -> Iterator[None]:
        before = [place.read() for place in self._places]
        copies = [(tensor, version(tensor), tensor.clone()) for tensor in self._tensors]
        try:
            yield
        finally:
            for place, contents in zip(self._places, before, strict=True):
                if _gained_a_tensor(place.read(), contents):
                    place.write(contents)
                    self.count += 1
            for tensor, then, copy in copies:
                if version(tensor) != then:
                    tensor.data.copy_(copy)
                    self.count += 1


def user_code_of(modules: list[nn.Module]) -> list[Any]:
    """Those of their hooks and classes that the user has written."""
    hooks = [hook for each in modules for kind in _HOOKS for hook in vars(each)[kind].values()]
    return list(filter(is_from_user, (*hooks, *set(map(type, modules)))))


def _is_small_constant(tensor: Tensor) -> bool:
    is_ordinary = type(tensor) is Tensor and is_plain(tensor) and has_values(tensor)
    return is_ordinary and not tensor.requires_grad and tensor.nbytes <= _LARGEST_RESTORED


def _gained_a_tensor(now: list[Any], before: list[Any]) -> bool:
    if len(now) == len(before) and not any(map(is_not, now, before)):
        return False
    known = set(map(id, before))
    return next(tensors_in([each for each in now if id(each) not in known]), None) is not None
