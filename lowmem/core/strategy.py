"""What a strategy is: a description of parts, which the core puts in order and applies."""

import dataclasses
import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from lowmem.base.units import Division, Unit
from lowmem.core import activity
from lowmem.model.patching import Wrapper
from lowmem.saved_tensors.packing import Packer

# A module, which stands for its `forward`, or a module and the name of another method.
Target = nn.Module | tuple[nn.Module, str]


class Stateful(Protocol):
    """Anything that has state to save with the runner's."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any], /) -> Any: ...


@dataclass(frozen=True, kw_only=True)
class Context:
    """The training set-up that a strategy is asked to describe its parts for."""

    model: nn.Module
    device: torch.device
    optimizer: torch.optim.Optimizer | None = None
    forward_fn: Callable[[Any, Any], Any] | None = None

    @property
    def in_step(self) -> bool:
        """Whether a `Runner.step` is running now."""
        return activity.in_step()


@dataclass(frozen=True, kw_only=True)
class InternalContext(Context):
    """The further facts that lowmem's own strategies read.

    Attributes:
        beside: Gives the job's other modules, such as a teacher. Finding them takes a walk.
    """

    beside: Callable[[], Sequence[nn.Module]]


class Placement(Protocol):
    """A part that keeps some weights off the device."""

    @property
    def moved_bytes(self) -> int: ...

    @property
    def visiting_bytes(self) -> int:
        """Those of them that are on the device for the moment."""

    @property
    def parameters(self) -> list[Tensor]:
        """Those that it moves, which may belong to a module beside the model."""

    def observe(self, observer: Callable[[Tensor, bool], None]) -> None:
        """Tell a report of the device memory that each fetch takes, and whether that is for a weight."""

    def move_out(self, keeps_gradients: bool) -> set[Tensor]:
        """Check that there is room, move them, and return them. It is never undone."""

    def follow(self, shards: Mapping[Tensor, Tensor], keeps_gradients: bool) -> None:
        """Take the shards that have just replaced some parameters, and move them out at once."""

    def attached(self, keeps_gradients: bool) -> AbstractContextManager[None]:
        """Inside, their gradients leave the device too, if those are kept beyond backward."""


class Sharding(ABC):
    """The `shard` part of lowmem's own strategy, which takes the model one unit at a time."""

    @abstractmethod
    def units(self, recomputed: set[nn.Module], runs: Sequence[Unit]) -> list[Unit]:
        """Those that the model has, or would get beside strategies with these parts."""

    @abstractmethod
    def divide(self, units: Sequence[Unit], on_shards: Callable[[Mapping[Tensor, Tensor]], None]) -> None:
        """Divide the main process's weights. `on_shards` is given each unit's shards, by old weight."""

    @abstractmethod
    def foreseen(self, units: Sequence[Unit]) -> AbstractContextManager[None]:
        """Inside, a whole model is checkpointed and tiled as it would be once it has these units."""

    @abstractmethod
    def division(self, units: Sequence[Unit]) -> Division: ...

    def __call__(self, recomputed: set[nn.Module]) -> None:
        self.divide(self.units(recomputed, ()), lambda _: None)


@dataclass(frozen=True, kw_only=True)
class Hooks:
    """The parts of a step that a strategy takes over. All are optional.

    Any number of strategies may give `around_forward` and `wrap`. Every other part, and each target
    of `recompute`, belongs to one strategy.

    Attributes:
        cast_weights: Converts the weights, before they move to the device. It is never undone.
        shard: Divides the weights among the processes, once they are cast. It is given the modules that
            are recomputed, and is never undone.
        autocast: The dtype that forward runs in. The loss is computed from fp32 outputs.
        around_forward: Wraps the outermost forward: a call of the model, or of `forward_fn`.
        recompute: Wrappers that may run their target again. They go outside those of `wrap`.
        wrap: Wrappers that run their target once.
        pack: Stores the activations that backward needs. One strategy may shrink them, and one move them.
        split: Cuts a batch into micro-batches, which run one after another.
        batches_per_update: How many batches make one update.
        weight_fn: Gives the denominator of a micro-batch's loss.
        loss_scale: Turns on dynamic loss scaling, starting from this value.
        update: Replaces `optimizer.step()`. The true gradients are `.grad` times its argument.
        state: Is saved and loaded with the runner's state.
        excludes: Names of parts that no other strategy may give, each with the reason.
    """

    cast_weights: Callable[[], None] | None = None
    shard: Callable[[set[nn.Module]], None] | None = None
    autocast: torch.dtype | None = None
    around_forward: Wrapper | None = None
    recompute: Mapping[Any, Wrapper] = field(default_factory=dict)
    wrap: Mapping[Any, Wrapper] = field(default_factory=dict)
    pack: Packer | None = None
    split: Callable[[Any], Iterable[Any]] | None = None
    batches_per_update: int | None = None
    weight_fn: Callable[[Any], float | Tensor] | None = None
    loss_scale: float | None = None
    update: Callable[[float | Tensor], None] | None = None
    state: Stateful | None = None
    excludes: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class InternalHooks(Hooks):
    """The further parts that lowmem's own strategies give. They are not public, so they may change.

    Attributes:
        row_layers: Linear layers whose weight gradient is formed in row chunks.
        output_layers: Wrappers that may replace a layer's product. They go inside all others. Each is first
            given the layer if it is among any strategy's `row_layers`, and otherwise None.
        placement: Keeps weights off the device.
        keeps_batches_whole: Says that `split` only looks at each batch, and gives it back.
        runs: The siblings that `recompute` would take as one, and whose weights it thus needs together.
        on_exit: Is called when the strategies have come off the model.
    """

    row_layers: Sequence[nn.Linear] = ()
    output_layers: Mapping[nn.Linear, Wrapper] = field(default_factory=dict)
    placement: Placement | None = None
    keeps_batches_whole: bool = False
    runs: Sequence[Unit] = ()
    on_exit: Callable[[], None] | None = None


class Nesting(enum.IntEnum):
    """The order in which wrappers nest, outermost first. Strategies of one level keep the user's order."""

    USER = enum.auto()
    AUTOCAST = enum.auto()
    CHECKPOINTS = enum.auto()
    TILES = enum.auto()
    LOGITS = enum.auto()
    ACTIVATIONS = enum.auto()
    CASTS = enum.auto()
    NO_GRAD = enum.auto()
    OPTIMIZER_STATE = enum.auto()
    WEIGHTS = enum.auto()


class Strategy(ABC):
    """A way to save memory. Subclass it as a frozen dataclass and write `hooks`."""

    _nesting = Nesting.USER

    @property
    def exact(self) -> bool:
        """Whether it keeps the plain loop's gradients, updates and buffers."""
        return True

    @abstractmethod
    def hooks(self, context: Context) -> Hooks:
        """Describe this strategy's parts. This must change nothing."""

    def __repr__(self) -> str:
        fields: Any = dataclasses.fields(self) if dataclasses.is_dataclass(self) else ()
        given = [
            f"{each.name}={as_code(getattr(self, each.name))}"
            for each in fields
            if getattr(self, each.name) != each.default
        ]
        return f"{type(self).__name__}({', '.join(given)})"


def as_code(value: object) -> str:
    """How a strategy's argument is written in Python. A module has no such spelling."""
    if isinstance(value, nn.Module):
        return f"<{type(value).__name__}>"
    return getattr(value, "__name__", None) or repr(value)
