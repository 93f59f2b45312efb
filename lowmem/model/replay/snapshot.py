"""A module's state at one moment, so that its forward can be replayed from there later in the step."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from itertools import compress
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lowmem._torch.modules import BUFFERS, PARAMETERS, tree_of
from lowmem._torch.tensors import is_streamed, version
from lowmem.base.nested import tensors_in
from lowmem.base.randomness import global_generators
from lowmem.base.tensors import is_ordinary_parameter, size_in_bytes, storage_of
from lowmem.model.replay.attributes import Attributes, KnownAttributes
from lowmem.model.replay.leaks import Leaks

_SMALL_BYTES = 2**16
_PAST_THE_VERSION = (
    *(cast(Any, Tensor.data).__get__, cast(Any, Tensor.data).__set__),
    *(Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage, Tensor.__dlpack__),
)


class _TensorState:
    """A buffer or tensor attribute as it was."""

    def __init__(self, tensor: Tensor) -> None:
        self.requires_grad = tensor.requires_grad
        self.is_parameter = isinstance(tensor, nn.Parameter)
        self.live: Tensor | None = tensor.detach() if tensor.grad_fn else tensor
        self.version = version(tensor)
        # Always a copy, since BatchNorm's kernel and writes to `.data` do not show in the version.
        self.copy = None if tensor.requires_grad and not self.is_parameter else tensor.detach().clone()
        self.version_tells = False  # Whether the forward was seen to take none of those ways.

    @property
    def is_large(self) -> bool:
        return self.copy is not None and size_in_bytes(self.copy) > _SMALL_BYTES

    def drop_needless_copy(self) -> None:
        live, copy = self.live, self.copy
        if live is None or copy is None:
            return
        if is_streamed(copy):  # It borrows the weight's memory until that is written to.
            self.live, self.copy = (None, copy) if copy.home.lender is None else (live, None)
            return
        # Comparing waits for the device, so it is only worth it for a large table or mask.
        comparable = type(copy) is Tensor and copy.layout == torch.strided and not copy.is_meta
        seems_same = self.is_large and version(live) == self.version
        if seems_same and (self.version_tells or not comparable or torch.equal(live, copy)):
            self.copy = None
        else:
            self.live = None

    @property
    def outdated(self) -> bool:
        return self.copy is None and self.live is not None and version(self.live) != self.version

    def working_copy(self) -> Tensor:
        if self.copy is not None:
            return (
                nn.Parameter(self.copy.clone(), self.requires_grad)
                if self.is_parameter
                else self.copy.clone()
            )
        assert self.live is not None
        return (
            self.live
            if self.live.requires_grad == self.requires_grad
            else self.live.detach().requires_grad_()
        )


class _UncountedWrites(TorchFunctionMode):
    """Sees which tensors a forward could write to without that showing in their version."""

    def __init__(self, states: list[_TensorState]) -> None:
        super().__init__()
        self._states = states
        for state in states:
            state.version_tells = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _PAST_THE_VERSION or getattr(func, "__name__", "").endswith(
            ("batch_norm", "instance_norm")
        ):
            reached = set(map(storage_of, tensors_in((args, kwargs))))
            for state in self._states:
                state.version_tells &= state.live is not None and storage_of(state.live) not in reached
        return func(*args, **(kwargs or {}))


class Snapshot:
    """The attributes, buffers, modes and hooks of some modules and all beneath them.

    `known` has what earlier snapshots copied, for modules that are called again and again.
    """

    def __init__(self, *roots: nn.Module, known: KnownAttributes | None = None) -> None:
        self.attributes = attributes = Attributes(roots) if known is None else known.of(roots)
        # Saving the global ones is slow, and torch's own layers never draw from them.
        self.generators = [*attributes.generators(), *([] if attributes.is_stock else global_generators())]
        self._tensors: dict[int, _TensorState] = {}
        tensors = attributes.tensors()
        self._ids = list(map(id, tensors))
        for number, tensor in enumerate(tensors):
            if id(tensor) not in self._tensors and self._may_change(number, tensor):
                self._tensors[id(tensor)] = _TensorState(tensor)
        self._held = [None if id(each) in self._tensors else each for each in tensors]
        self.weights = [each for each in compress(self._held, attributes.is_parameter) if each is not None]
        self.devices = {each.device for each in compress(tensors, attributes.is_parameter)}
        self._weight_versions: list[int] = []

    def _may_change(self, number: int, tensor: Tensor) -> bool:
        if not isinstance(tensor, nn.Parameter):
            return True
        # Some layers keep their running state in small frozen parameters.
        is_state = (
            self.attributes.may_be_state[number]
            and not tensor.requires_grad
            and size_in_bytes(tensor) <= _SMALL_BYTES
        )
        return (
            (is_state or self.attributes.may_be_written[number])
            and is_ordinary_parameter(tensor)
            # An RNN's weights must stay in the one flat block that cuDNN reads.
            and not isinstance(self.attributes.owners[number], nn.RNNBase)
        )

    def watching_writes(self) -> AbstractContextManager[Any]:
        """Around the forward, where it spares `after_forward` from waiting for a GPU to compare tensors."""
        large = [
            each
            for each in self._tensors.values()
            if each.is_large and getattr(each.live, "is_cuda", False) and not is_streamed(each.live)
        ]
        return _UncountedWrites(large) if large else nullcontext()

    def after_forward(self) -> None:
        """Let go of what that forward turned out not to change."""
        for state in self._tensors.values():
            state.drop_needless_copy()
        self._weight_versions = [version(weight) for weight in self.weights]
        _awaiting_replay.add(self)

    @property
    def outdated(self) -> bool:
        """Whether a weight or a constant has been changed in place since the forward."""
        pairs = zip(self.weights, self._weight_versions, strict=False)
        return any(version(weight) != before for weight, before in pairs) or any(
            state.outdated for state in self._tensors.values()
        )

    @contextmanager
    def restored(self, substitute: Callable[[int, Any], Any] = lambda _, tensor: tensor) -> Iterator[None]:
        """Inside, the modules are as they were. Whatever they write is thrown away.

        `substitute` is given each tensor's original id and its value, and may put another in its place.
        """
        copies = {key: substitute(key, state.working_copy()) for key, state in self._tensors.items()}
        pairs = zip(self._ids, self._held, strict=True)
        tensors = [copies[key] if held is None else substitute(key, held) for key, held in pairs]
        with self.leaks.taken_back(), self.attributes.lent(tensors):
            yield

    @cached_property
    def leaks(self) -> Leaks:
        return Leaks(self.attributes.modules, self.attributes.user_code)


_awaiting_replay: weakref.WeakSet[Snapshot] = weakref.WeakSet()


def awaiting_replay() -> list[Snapshot]:
    """Those whose forward may yet run again. Each dies when backward has passed its checkpoint."""
    return list(_awaiting_replay)


def copied_bytes(root: nn.Module) -> tuple[int, int]:
    """What a snapshot of it keeps until the replay, and what more it holds until the forward has ended."""
    tensors = {
        id(each): each
        for module in tree_of(root)
        for table in (BUFFERS, PARAMETERS)
        for each in vars(module)[table].values()
        if each is not None and not (nn.parameter.is_lazy(each) or each.requires_grad or is_streamed(each))
    }
    sizes = [(size_in_bytes(each), isinstance(each, nn.Parameter)) for each in tensors.values()]
    large = sum(size for size, is_weight in sizes if size > _SMALL_BYTES and not is_weight)
    return sum(size for size, _ in sizes if size <= _SMALL_BYTES), large


def has_lazy_parameters(module: nn.Module) -> bool:
    """Such a module builds itself in its first forward, which therefore cannot be repeated."""
    return any(
        isinstance(each, nn.modules.lazy.LazyModuleMixin) and each.has_uninitialized_params()
        for each in tree_of(module)
    )
