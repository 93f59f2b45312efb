"""Keeps the results of a call's costly operators, so that its replay computes only the cheap ones.

torch's selective checkpointing does not serve here. It skips the random numbers that a kept attention drew,
and it fails where a result is changed in place. Here such a result is computed again.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple

from torch import Tensor

from lowmem._torch.autograd import in_custom_function
from lowmem._torch.modes import TorchDispatchMode, is_fake
from lowmem._torch.operators import ATTENTION, PRODUCT, costly_kind, draws_noise, overwritten_by
from lowmem._torch.tensors import holders_of
from lowmem.base.nested import map_tensors, tensors_in
from lowmem.base.randomness import RandomState
from lowmem.base.tensors import is_plain, storage_of

Keep = Literal["attention", "products"]
KEPT_KINDS: dict[Keep, tuple[str, ...]] = {"attention": (ATTENTION,), "products": (ATTENTION, PRODUCT)}
_HIGHER_ORDER = "higher_order"  # Such an operator, as torch.cond is, runs functions of its own.


class _Result(NamedTuple):
    """What an operator returned, and the generators' state after it, if it drew from them."""

    output: Any
    kind: str
    saves_before: int
    random: RandomState | None


class _EachOperator(TorchDispatchMode):
    """A mode that hands each operator to a function. Compiled code stays compiled under it."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __init__(self, run: Callable[..., Any]) -> None:
        super().__init__()
        self._run = run

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._run(func, args, kwargs or {})


class KeptResults:
    """The results of one call. `count_saves` says how many tensors the frame has saved in the present run."""

    def __init__(self, keep: Keep) -> None:
        self._kinds = KEPT_KINDS[keep]
        self._results: dict[Hashable, _Result | None] = {}
        self._keys: dict[int, Hashable] = {}  # By the id of each result's storage.
        self._is_first_run = False

    @contextmanager
    def first_run(self, count_saves: Callable[[], int]) -> Iterator[None]:
        def run(func: Any, args: Any, kwargs: Any) -> Any:
            if self._keys:
                self._drop_what_may_change(func, args, kwargs)
            output = func(*args, **kwargs)
            # A compiled graph or a custom kernel may use its own products' memory again.
            if (kind := _kind_of(func)) in self._kinds and not in_custom_function():
                noise = RandomState([args[0].device], ()) if draws_noise(func, args, kwargs) else None
                self._keep(_key(func, args, count_saves()), _Result(output, kind, count_saves(), noise))
            return output

        self._is_first_run = True
        with _EachOperator(run):
            yield
        self._is_first_run = False
        # A replay ends with the last save. And whoever else holds a result could change it unseen.
        self._results = {
            key: each
            for key, each in self._results.items()
            if each and each.saves_before < count_saves() and all(map(_is_unshared, tensors_in(each.output)))
        }
        self._keys.clear()

    @contextmanager
    def replay(self, count_saves: Callable[[], int]) -> Iterator[None]:
        """Each result serves once, so that backward frees it. A second replay computes everything."""
        if self._is_first_run:  # The call differentiates itself, so its operators will not repeat in order.
            self._kinds, self._results = (), {}
        results, self._results = self._results, {}

        def run(func: Any, args: Any, kwargs: Any) -> Any:
            may_be_kept = _kind_of(func) and not in_custom_function()
            result = results.pop(_key(func, args, count_saves()), None) if may_be_kept else None
            if result is None:
                return func(*args, **kwargs)
            if result.random is not None:
                result.random.restore()
            return result.output

        with _EachOperator(run):
            yield

    def tensors(self) -> Iterator[Tensor]:
        return tensors_in([each.output for each in self._results.values() if each])

    def _keep(self, key: Hashable, result: _Result) -> None:
        tensors = list(tensors_in(result.output))
        # A replay could not tell two results with one key apart.
        if key in self._results or not all(is_plain(each) or is_fake(each) for each in tensors):
            self._results[key] = None
            return
        self._results[key] = result._replace(output=map_tensors(Tensor.detach, result.output))
        self._keys.update({id(storage_of(each)): key for each in tensors})

    def _drop_what_may_change(self, func: Any, args: Any, kwargs: Any) -> None:
        is_opaque = func.namespace == _HIGHER_ORDER
        for tensor in tensors_in((args, kwargs)) if is_opaque else overwritten_by(func, args, kwargs):
            if (key := self._keys.pop(id(storage_of(tensor)), None)) is not None:
                self._results[key] = None
        # A custom kernel writes unseen, as Liger's rotary embedding does. Attention's backward would mind.
        for tensor in tensors_in(args) if in_custom_function() else ():
            result = self._results.get(key := self._keys.get(id(storage_of(tensor))))
            if result is not None and result.kind == PRODUCT:
                self._results[key] = None


def _kind_of(func: Any) -> str | None:
    return None if func.namespace == _HIGHER_ORDER else costly_kind(func)


def _key(func: Any, args: Any, saves: int) -> Hashable:
    return func, saves, *(each.shape for each in args if isinstance(each, Tensor) and not each.is_nested)


def _is_unshared(tensor: Tensor) -> bool:
    return holders_of(tensor.untyped_storage()) == 1
