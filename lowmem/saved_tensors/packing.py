"""What the `pack` part of a strategy is handed, and what it gives back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

Restore = Callable[[], Tensor]
Keep = Callable[[Tensor], Restore]


@dataclass(frozen=True)
class NodeFacts:
    """Facts about an autograd node. The node itself would form a cycle with what it saved.

    Attributes:
        kind: `Relu` for `ReluBackward0`. Empty where it is not known.
        settings: What it saved beside tensors, such as `kernel_size`.
        shapes: The shape of each tensor that it saved, by name.
        needs_grad: Whether each of its operands gets a gradient.
    """

    kind: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    needs_grad: tuple[bool, ...] = ()


@dataclass(eq=False, slots=True)
class Use:
    """One view of an activation, which one operation saved. Its fields are not public.

    Attributes:
        order: Counts up with each save. Backward asks in about the reverse order.
        name: What the operation calls it, such as `self` or `result`.
    """

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    requires_grad: bool
    order: int
    name: str = ""
    operation: NodeFacts = field(default_factory=NodeFacts)


class Packer(Protocol):
    """Stores activations from the time that only backward needs them."""

    @property
    def moves(self) -> bool:
        """True if it takes tensors off the device. It then comes after one that shrinks them."""

    def pack(self, tensor: Tensor, uses: Sequence[Use], keep: Keep, /) -> Sequence[Restore]:
        """Return, for each use, a function that gives `tensor` back. Uses may share one.

        `tensor` is an activation's whole storage, flat. `keep` hands a flat tensor on to the next packer.
        """
