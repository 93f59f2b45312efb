"""A module's state at one moment, so that its forward can be replayed from there later in the step."""

import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lowmem._torch.modules import BUFFERS, FORWARD_HOOKS, FORWARD_PRE_HOOKS, PARAMETERS, tree_of
from lowmem._torch.tensors import is_streamed, version
from lowmem.base.nested import blank_like, tensors_in
from lowmem.base.randomness import generator_types, global_generators, has_cudnn_dropout
from lowmem.base.tensors import is_ordinary_parameter, size_in_bytes, storage_of
from lowmem.model.leaks import Leaks
from lowmem.model.mutation_scan import may_write_weights
from lowmem.model.patching import beneath

_SMALL_BYTES = 2**16
_BOOKKEEPING = frozenset(vars(nn.Module()))
_MOST_PARTS = 32
_NO_GENERATORS = {dict, OrderedDict, set, tuple, bool, int, float, str, type(None)}
_PLAIN_VALUES = (int, float, str, tuple, type(None))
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
    """The attributes, buffers, modes and hooks of some modules and all beneath them."""

    def __init__(self, *roots: nn.Module) -> None:
        self.generators: list[Any] = []
        self._tensors: dict[int, _TensorState] = {}
        modules = dict.fromkeys(module for root in roots for module in tree_of(root))
        self._written = {
            weight
            for module in modules
            if may_write_weights(type(module))  # type: ignore[arg-type]
            for owner in (module, *module.children())
            for weight in owner.parameters(recurse=False)
        }
        shared: dict[int, Any] = {}
        self._attributes = {module: self._capture(module, shared) for module in modules}
        # Saving these is slow, and torch's own layers never draw from them.
        if not all(map(_is_stock, modules)):
            self.generators += global_generators()
        self.weights = [
            parameter
            for attributes in self._attributes.values()
            for parameter in attributes[PARAMETERS].values()
            if isinstance(parameter, Tensor)
        ]
        self._weight_versions: list[int] = []
        self.has_cudnn_dropout = any(map(has_cudnn_dropout, modules))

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
        copies = {state: substitute(key, state.working_copy()) for key, state in self._tensors.items()}

        def fill(value: Any) -> Any:
            return copies[value] if isinstance(value, _TensorState) else substitute(id(value), value)

        shared: dict[int, Any] = {}
        attributes = {
            module: _copy_attributes(each, fill, shared) for module, each in self._attributes.items()
        }
        with self.leaks.taken_back(), _swapped(attributes):
            yield

    @cached_property
    def leaks(self) -> Leaks:
        return Leaks(self._attributes)

    def _capture(self, module: nn.Module, shared: dict[int, Any]) -> dict[str, Any]:
        self.generators += generators_of(module)
        # An RNN's weights must stay in the one flat block that cuDNN reads.
        replaceable = not isinstance(module, nn.RNNBase)

        def capture(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            if isinstance(value, nn.Parameter):
                # Some layers keep their running state in small frozen parameters.
                is_state = not value.requires_grad and size_in_bytes(value) <= _SMALL_BYTES
                is_ordinary = replaceable and is_ordinary_parameter(value)
                if not (is_ordinary and (is_state or value in self._written)):
                    return value
            if id(value) not in self._tensors:
                self._tensors[id(value)] = _TensorState(value)
            return self._tensors[id(value)]

        return _copy_attributes(vars(module), capture, shared)


_awaiting_replay: weakref.WeakSet[Snapshot] = weakref.WeakSet()


def awaiting_replay() -> list[Snapshot]:
    """Those whose forward may yet run again. Each dies when backward has passed its checkpoint."""
    return list(_awaiting_replay)


@contextmanager
def _swapped(attributes: dict[Any, dict[str, Any]]) -> Iterator[None]:
    """Give each object another `__dict__` for a while."""
    present = {owner: vars(owner) for owner in attributes}
    try:
        for owner in present:
            object.__setattr__(owner, "__dict__", attributes[owner])
        yield
    finally:
        for owner, own in present.items():
            object.__setattr__(owner, "__dict__", own)


def generators_of(module: nn.Module) -> list[Any]:
    kinds = generator_types()
    return [
        value for value in _in_reach(module) if type(value) not in _NO_GENERATORS and isinstance(value, kinds)
    ]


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


def _copy_attributes(
    attributes: dict[str, Any], convert: Callable[[Any], Any], copies: dict[int, Any]
) -> dict[str, Any]:
    """A module's `__dict__` with its own collections and small objects, and with its tensors converted.

    `copies` is shared between modules, so that what they share stays shared.
    """
    copied = dict(attributes)
    for name, value in attributes.items():
        if name in (PARAMETERS, BUFFERS):
            copied[name] = {key: convert(tensor) for key, tensor in value.items()}
        elif name not in _BOOKKEEPING:
            copied[name] = _copy_attribute(value, convert, copies, levels=2)
        elif isinstance(value, dict):  # Empty ones too, since a first call may register hooks.
            copied[name] = value.copy()
    return copied


def tensors_near(module: nn.Module) -> list[Tensor]:
    """Its own parameters and buffers, and the tensors in its small attributes."""
    found: list[Any] = []
    _copy_attributes(vars(module), found.append, {})
    return [each for each in found if each is not None]


def _copy_attribute(value: Any, convert: Callable[[Any], Any], copies: dict[int, Any], levels: int) -> Any:
    """Only what is small and near is followed, since a module may also refer to a dataset or a trainer."""
    if isinstance(value, Tensor | _TensorState):
        return convert(value)
    if not levels or isinstance(value, _PLAIN_VALUES):
        return value
    if id(value) not in copies:
        if _is_plain_collection(value):
            copies[id(value)] = parts = value.copy()
        elif len(getattr(value, "__dict__", ())) <= _MOST_PARTS and (blank := blank_like(value)) is not None:
            copies[id(value)], parts = blank, vars(blank)
            parts.update(vars(value))
        else:
            return value
        if isinstance(parts, dict | list) and len(parts) <= _MOST_PARTS:
            for key in list(parts) if isinstance(parts, dict) else range(len(parts)):
                parts[key] = _copy_attribute(parts[key], convert, copies, levels - 1)
    return copies[id(value)]


def _is_stock(module: nn.Module) -> bool:
    """Whether it runs torch's code alone. The transformer layers may be given any function."""
    origin = type(module).__module__
    hooked = vars(module)[FORWARD_HOOKS] or vars(module)[FORWARD_PRE_HOOKS]
    replaced = beneath(vars(module).get("forward")) is not None
    return origin.startswith("torch.nn.modules.") and not (
        hooked or replaced or origin.endswith("transformer")
    )


def _is_plain_collection(value: Any) -> bool:
    return type(value).__module__ in ("builtins", "collections") and hasattr(value, "copy")


def _in_reach(module: nn.Module) -> Iterator[Any]:
    """A module's attributes, and the globals and closure variables that its own forward names."""
    yield from vars(module).values()
    forward = getattr(type(module), "forward", None)
    if isinstance(forward, types.FunctionType) and not forward.__module__.startswith("torch."):
        yield from map(forward.__globals__.get, forward.__code__.co_names)
        for cell in forward.__closure__ or ():
            try:
                yield cell.cell_contents
            except ValueError:  # The variable is not assigned yet.
                continue


def has_lazy_parameters(module: nn.Module) -> bool:
    """Such a module builds itself in its first forward, which therefore cannot be repeated."""
    return any(
        isinstance(each, nn.modules.lazy.LazyModuleMixin) and each.has_uninitialized_params()
        for each in tree_of(module)
    )
