"""Tracks which frame is open while a forward runs, and gives it the glue: the functions between modules."""

import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch.overrides import TorchFunctionMode

from lowmem._torch.autograd import active_pack_hook
from lowmem._torch.modes import current_function_mode, without_top_function_mode
from lowmem.base.nested import tensors_in
from lowmem.model.blocks import Block

if TYPE_CHECKING:
    from lowmem.strategies.checkpoint.frame import Frame

Member = tuple[torch.nn.Module, str]  # A module and the name of its method.

# These make no activation, or have an effect that must not be repeated.
_NOT_RECORDED = frozenset(
    {"__get__", "__set__", "size", "dim", "numel", "__len__", "stride", "is_contiguous", "is_floating_point"}
    | {"item", "tolist", "numpy", "__bool__", "__int__", "__float__", "__repr__", "__format__", "data_ptr"}
    | {"register_hook", "retain_grad", "backward", "grad", "untyped_storage", "is_inference", "detach"}
)


@dataclass(eq=False, frozen=True)
class Segment:
    """A series of calls that share one frame.

    Attributes:
        members: A key for each call.
        starts: The members that open a new frame when none of this segment is open.
        trailing: Whether the operations after the last member belong to it too.
    """

    members: tuple[Hashable, ...]
    starts: frozenset[Hashable]
    trailing: bool = False


def segments_by_member(blocks: list[Block]) -> dict[Member, list[Segment]]:
    segments: dict[Member, list[Segment]] = {}
    for block in blocks:
        members = tuple((module, block.method) for module in block.modules)
        # A shared activation may be called outside the run too, and must not start it there.
        weighted = [member for member in members if next(member[0].parameters(), None) is not None]
        segment = Segment(members, frozenset([members[0], *weighted]))
        for member in dict.fromkeys(members):
            segments.setdefault(member, []).append(segment)
    return segments


class Scope:
    """One level of a forward: the model's own code, or the inside of a checkpointed call."""

    def __init__(
        self,
        *,
        in_frame: bool = False,
        rehearsal: bool = False,
        in_tile: bool = False,
        model_inputs: Any = (),
    ) -> None:
        self.in_frame, self.rehearsal, self.in_tile = in_frame, rehearsal, in_tile
        self.model_inputs = {id(tensor) for tensor in tensors_in(model_inputs)}
        self.is_shared = False
        self.open_frame: Frame | None = None
        self._segment: Segment | None = None
        self._awaited: list[Hashable] = []
        self._latest: weakref.ref[Frame] | None = None

    def awaits(self, segments: list[Segment], member: Hashable) -> bool:
        return self.open_frame is not None and self._segment in segments and member in self._awaited

    def open(self, segment: Segment, frame: "Frame") -> None:
        frame.previous, frame.model_inputs = self.close(), self.model_inputs
        self.open_frame, self._latest = frame, weakref.ref(frame)
        self._segment, self._awaited = segment, list(segment.members)

    def ran(self, member: Hashable) -> None:
        self._awaited.remove(member)
        if self.open_frame and self._segment and not self._awaited and not self._segment.trailing:
            self.open_frame.complete()
            self.open_frame = None

    def close(self) -> "Frame | None":
        frame = self._latest() if self._latest else None
        if frame is not None:
            frame.complete()
            frame.settle()
        self.open_frame = self._latest = None
        return frame


class _Stack(threading.local):
    """The scopes that this thread is in, the innermost last, and the functions that end its tiled runs."""

    def __init__(self) -> None:
        self.scopes: list[Scope] = []
        self.enders: list[Callable[[Any], Any]] = []


_stack = _Stack()


def current_scope() -> Scope | None:
    return _stack.scopes[-1] if _stack.scopes else None


def in_tile() -> bool:
    """Whether a few samples are running by themselves. Nothing is checkpointed or tiled again there."""
    return bool(_stack.scopes) and _stack.scopes[-1].in_tile


@contextmanager
def entered(scope: Scope, *, with_glue: bool = False) -> Iterator[Scope]:
    outer = current_scope()
    scope.rehearsal |= outer is not None and outer.rehearsal
    scope.in_tile |= in_tile()
    _stack.scopes.append(scope)
    try:
        with _Glue(scope) if with_glue else nullcontext():
            yield scope
    finally:
        _stack.scopes.pop()
        scope.close()


def around_model(inputs: Any, with_glue: bool) -> AbstractContextManager[Any]:
    """Several strategies share a scope that has the glue, since a scope inside it would hide that."""
    if (outer := current_scope()) is not None and outer.is_shared:
        return nullcontext()
    scope = Scope(model_inputs=inputs)
    scope.is_shared = with_glue
    return entered(scope, with_glue=with_glue)


@contextmanager
def ended_by(end: Callable[[Any], Any]) -> Iterator[None]:
    """Inside, outputs may be pending. `end` computes them all, and gives its argument with real tensors."""
    _stack.enders.append(end)
    try:
        yield
    finally:
        _stack.enders.pop()


def end_recomputation(value: Any) -> Any:
    """Let no later call join the open frame or tiled run. It gives `value` with real tensors."""
    if (scope := current_scope()) is not None:
        scope.close()
    for end in _stack.enders:
        value = end(value)
    return value


class _Glue(TorchFunctionMode):
    """Adds operations between modules, like the `F.relu` in `F.relu(layer(x))`, to the open frame."""

    def __init__(self, scope: Scope) -> None:
        super().__init__()
        self._scope, self._pack_hook = scope, active_pack_hook()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (
            not torch.compiler.is_compiling()
            and (frame := self._scope.open_frame) is not None
            and current_scope() is self._scope
            and getattr(func, "__name__", "") not in _NOT_RECORDED
            and torch.is_grad_enabled()
            and active_pack_hook() == self._pack_hook
            and any(map(frame.produced, tensors_in((args, kwargs))))
        ):
            return frame.run(None, func, args, kwargs)
        return func(*args, **kwargs)


@contextmanager
def without_glue() -> Iterator[None]:
    """Inside, no function joins the open frame, and no call is routed."""
    watching = isinstance(current_function_mode(), _Glue)
    popped: AbstractContextManager[Any] = without_top_function_mode() if watching else nullcontext()
    with popped, entered(Scope(in_frame=True)):
        yield
