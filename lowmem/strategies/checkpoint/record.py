"""One call, with everything needed to make it again: arguments, module state, random state, autocast."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lowmem._torch.compiling import oldest_graph_first
from lowmem.base.nested import tensors_in
from lowmem.base.randomness import RandomState, generator_types
from lowmem.errors import LowmemError
from lowmem.model.compiling import has_compiled_parts
from lowmem.model.snapshot import Snapshot, copy_structure
from lowmem.strategies.checkpoint.autocasting import AutocastState
from lowmem.strategies.checkpoint.kept import Kept

_READ_NO_VALUES = (
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__),
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype")),
)


class Produced:
    """Stands for an output of an earlier call in the same frame, which a replay makes again."""

    __slots__ = ("call", "last_use", "position")

    def __init__(self, call: int, position: int) -> None:
        self.call, self.position, self.last_use = call, position, -1


class _Buried:
    """A tensor inside an object, like a key-value cache. It is kept only if the call reads it."""

    __slots__ = ("dtype", "kept", "shape")

    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.dtype = tensor.shape, tensor.dtype
        self.kept: Kept | None = None

    def as_input(self) -> Tensor:
        # A meta tensor has no values, so a read that went unseen fails and cannot go wrong quietly.
        return self.kept.as_input() if self.kept else torch.empty(self.shape, dtype=self.dtype, device="meta")


class _ReadWatcher(TorchFunctionMode):
    def __init__(self, unread: dict[int, tuple[Tensor, _Buried]]) -> None:
        super().__init__()
        self._unread = unread

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._unread and func not in _READ_NO_VALUES:
            for tensor in tensors_in((args, kwargs)):
                if id(tensor) in self._unread:
                    self._unread.pop(id(tensor))[1].kept = Kept(tensor, through_hooks=False)
        return func(*args, **(kwargs or {}))


class Record:
    def __init__(
        self,
        module: nn.Module | None,
        function: Callable[..., Any],
        arguments: tuple[Any, Any],
        source_of: Callable[[Tensor], Kept | Produced],
    ) -> None:
        self.name = type(module).__name__ if module is not None else getattr(function, "__name__", "a call")
        self.saves_so_far: int | None = None  # By the frame, when this call had ended.
        self.outputs: list[Produced] = []
        self._function = function
        self._unread: dict[int, tuple[Tensor, _Buried]] = {}
        self._buried: list[_Buried] = []
        modules = [] if module is None else [module]
        devices = {weight.device for weight in module.parameters()} if module is not None else set()
        generators: list[Any] = []
        compiled = module is not None and has_compiled_parts(module)
        self._same_graphs = oldest_graph_first if compiled else nullcontext

        def stand_in(leaf: Any, buried: bool) -> Any:
            if isinstance(leaf, Tensor):
                devices.add(leaf.device)
                return self._bury(leaf) if buried and not leaf.is_nested else source_of(leaf)
            if isinstance(leaf, nn.Module) and not buried:
                modules.append(leaf)
            elif isinstance(leaf, generator_types()):
                generators.append(leaf)
            return leaf

        self._arguments = copy_structure(arguments, stand_in)
        while compiled and self._unread:  # Watching for reads would cut the graph, in the first run alone.
            tensor, buried = self._unread.popitem()[1]
            buried.kept = Kept(tensor, through_hooks=False)
        self._snapshot = Snapshot(*modules)
        self._random = RandomState(devices, [*generators, *self._snapshot.generators])
        self._watches_writes = not compiled
        if self._snapshot.has_cudnn_dropout:
            self._random.restore()  # So that this run's masks are seeded as the replay's will be.
        self._autocast = AutocastState.now(devices)

    def _bury(self, tensor: Tensor) -> _Buried:
        if id(tensor) not in self._unread:
            self._buried.append(_Buried(tensor))
            self._unread[id(tensor)] = tensor, self._buried[-1]
        return self._unread[id(tensor)][1]

    @contextmanager
    def first_run(self) -> Iterator[None]:
        watcher: AbstractContextManager[Any] = _ReadWatcher(self._unread) if self._unread else nullcontext()
        writes = self._snapshot.watching_writes() if self._watches_writes else nullcontext()
        try:
            with watcher, writes, self._same_graphs():
                yield
        finally:
            self._unread.clear()
        self._snapshot.after_forward()
        for buried in self._buried:
            if buried.kept is not None:
                buried.kept.settle()

    def replay(self, values: dict[Any, Tensor], hooks: AbstractContextManager[Any]) -> Any:
        """Call again. `values` has the frame's tensors so far, and gains the inputs taken here."""
        if self._snapshot.outdated:
            raise weights_changed(self.name)

        def fill(leaf: Any, _: bool) -> Any:
            if isinstance(leaf, Kept | _Buried) and leaf not in values:
                values[leaf] = leaf.as_input()
            return values[leaf] if isinstance(leaf, Kept | _Buried | Produced) else leaf

        with ExitStack() as stack:
            stack.enter_context(torch.enable_grad())
            args, kwargs = copy_structure(self._arguments, fill)
            stack.enter_context(self._snapshot.restored())
            stack.enter_context(self._random.rewound())
            stack.enter_context(self._autocast.restored())
            stack.enter_context(self._same_graphs())
            stack.enter_context(hooks)
            return self._function(*args, **kwargs)


def weights_changed(block: str) -> LowmemError:
    return LowmemError(
        f"A weight of {block} was modified by an inplace operation between forward and "
        "backward, so recomputing it would give other activations. Call backward() before the "
        "optimizer's step, or run forward again after it."
    )
