"""Records a call with all that is needed to repeat it: arguments, module state, random state, autocast."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lowmem._torch.compiling import is_compiled_function, oldest_graph_first
from lowmem.base.nested import copy_structure, tensors_in
from lowmem.base.randomness import RandomState, generator_types
from lowmem.errors import LowmemError
from lowmem.model.replay.attributes import KnownAttributes
from lowmem.model.replay.snapshot import Snapshot
from lowmem.strategies.checkpoint.kept_results import Keep, KeptResults
from lowmem.strategies.checkpoint.slots import Kept

_READ_NO_VALUES = (
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__),
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype")),
)


@dataclass(frozen=True)
class AutocastState:
    """Autocast's dtype and whether it is on, for each type of device, as they were at one moment."""

    settings: frozenset[tuple[str, torch.dtype, bool]]

    @classmethod
    def now(cls, devices: Iterable[torch.device]) -> "AutocastState":
        kinds = filter(torch.amp.is_autocast_available, {"cpu", *(device.type for device in devices)})
        return cls(frozenset((k, torch.get_autocast_dtype(k), torch.is_autocast_enabled(k)) for k in kinds))

    @property
    def enabled(self) -> bool:
        return any(enabled for _, _, enabled in self.settings)

    @contextmanager
    def restored(self) -> Iterator[None]:
        with ExitStack() as stack:
            for kind, dtype, enabled in self.settings:
                if enabled or torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
            yield


class Produced:
    """Stands for an output of an earlier call in the same frame, which a replay makes again."""

    __slots__ = ("last_use",)  # With slots, `copy_structure` treats it as a leaf.

    def __init__(self) -> None:
        self.last_use = -1  # The index of the last call that takes it.


class _TensorInObject:
    """A tensor inside an object, like a key-value cache. It is kept only if the call reads it."""

    __slots__ = ("dtype", "kept", "shape")

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.dtype = tensor.shape, tensor.dtype
        self.kept: Kept | None = None

    def as_input(self) -> Tensor:
        # A meta tensor has no values, so a read that went unseen fails and cannot go wrong quietly.
        return self.kept.as_input() if self.kept else torch.empty(self.shape, dtype=self.dtype, device="meta")


class _ReadWatcher(TorchFunctionMode):
    """Keeps each tensor inside an object when the call first reads its values."""

    def __init__(self, unread: dict[int, tuple[Tensor, _TensorInObject]]) -> None:
        super().__init__()
        self._unread = unread

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._unread and func not in _READ_NO_VALUES:
            for tensor in tensors_in((args, kwargs)):
                if id(tensor) in self._unread:
                    self._unread.pop(id(tensor))[1].kept = Kept(tensor, through_hooks=False)
        return func(*args, **(kwargs or {}))


class Record:
    """One call of a module or a function, which can be replayed as it first ran."""

    def __init__(
        self,
        module: nn.Module | None,
        function: Callable[..., Any],
        arguments: tuple[Any, Any],
        source_of: Callable[[Tensor], Kept | Produced],
        known: KnownAttributes,
        keep: Keep | None,
    ) -> None:
        self.name = type(module).__name__ if module is not None else getattr(function, "__name__", "a call")
        self.saves_so_far: int | None = None  # How many tensors the frame had saved when this call ended.
        self.outputs: list[Produced] = []
        self._function = function
        self._unread: dict[int, tuple[Tensor, _TensorInObject]] = {}
        self._in_objects: list[_TensorInObject] = []
        modules = [] if module is None else [module]
        devices: set[torch.device] = set()
        generators: list[Any] = []

        def stand_in(leaf: Any, in_object: bool) -> Any:
            if isinstance(leaf, Tensor):
                devices.add(leaf.device)
                return self._watch(leaf) if in_object and not leaf.is_nested else source_of(leaf)
            if isinstance(leaf, nn.Module) and not in_object:
                modules.append(leaf)
            elif isinstance(leaf, generator_types()):
                generators.append(leaf)
            return leaf

        self._arguments = copy_structure(arguments, stand_in)
        self._snapshot = Snapshot(*modules, known=known if modules in ([], [module]) else None)
        devices |= self._snapshot.devices
        compiled = self._snapshot.attributes.has_compiled_parts or is_compiled_function(function)
        self._same_graphs = oldest_graph_first if compiled else nullcontext
        # A compiled graph chooses by itself what to keep.
        self.results = KeptResults(keep) if keep and module is not None and not compiled else None
        while compiled and self._unread:  # Watching for reads would cut the graph, in the first run alone.
            tensor, in_object = self._unread.popitem()[1]
            in_object.kept = Kept(tensor, through_hooks=False)
        self._random = RandomState(devices, [*generators, *self._snapshot.generators])
        self._watches_writes = not compiled
        if self._snapshot.attributes.has_cudnn_dropout:
            self._random.restore()  # So that this run's masks are seeded as the replay's will be.
        self._autocast = AutocastState.now(devices)

    def _watch(self, tensor: Tensor) -> _TensorInObject:
        if id(tensor) not in self._unread:
            self._in_objects.append(_TensorInObject(tensor))
            self._unread[id(tensor)] = tensor, self._in_objects[-1]
        return self._unread[id(tensor)][1]

    @contextmanager
    def first_run(self, count_saves: Callable[[], int]) -> Iterator[None]:
        watcher: AbstractContextManager[Any] = _ReadWatcher(self._unread) if self._unread else nullcontext()
        writes = self._snapshot.watching_writes() if self._watches_writes else nullcontext()
        results = self.results.first_run(count_saves) if self.results else nullcontext()
        try:
            with watcher, writes, self._same_graphs(), results:
                yield
        finally:
            self._unread.clear()
        self._snapshot.after_forward()
        for in_object in self._in_objects:
            if in_object.kept is not None:
                in_object.kept.settle()

    def replay(
        self, values: dict[Any, Tensor], hooks: AbstractContextManager[Any], count_saves: Callable[[], int]
    ) -> Any:
        """Call again. `values` has the frame's tensors so far, and gains the inputs taken here."""
        if self._snapshot.outdated:
            raise weights_changed(self.name)

        def fill(leaf: Any, _: bool) -> Any:
            if isinstance(leaf, Kept | _TensorInObject) and leaf not in values:
                values[leaf] = leaf.as_input()
            return values[leaf] if isinstance(leaf, Kept | _TensorInObject | Produced) else leaf

        with ExitStack() as stack:
            stack.enter_context(torch.enable_grad())
            args, kwargs = copy_structure(self._arguments, fill)
            stack.enter_context(self._snapshot.restored())
            stack.enter_context(self._random.rewound())
            stack.enter_context(self._autocast.restored())
            stack.enter_context(self._same_graphs())
            stack.enter_context(hooks)
            if self.results is not None:
                stack.enter_context(self.results.replay(count_saves))
            return self._function(*args, **kwargs)


def weights_changed(block: str) -> LowmemError:
    return LowmemError(
        f"A weight of {block} was modified by an inplace operation between forward and "
        "backward, so recomputing it would give other activations. Call backward() before the "
        "optimizer's step, or run forward again after it."
    )
