"""Flattens a traced forward into a chain of layers, between any two of which a cut can be made."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from torch import nn

from lowmem._torch.tensors import local
from lowmem.base.tensors import size_in_bytes
from lowmem.base.units import holds_units, lie_apart
from lowmem.model.trace import Activation, Call, Operation, bytes_of

# A module, and how many times it was called before at the level of the chain.
CallKey = tuple[nn.Module, int]


@dataclass(eq=False)
class Layer:
    """A module's call, together with the functions that follow it."""

    key: CallKey
    call: Call
    saved: list[Activation]
    gradient_bytes: int = 0  # This counts the parameters that no earlier layer uses.
    eligible: bool = True  # Whether the strategy may recompute it.
    operations: list[Operation] = field(default_factory=list)
    follows_fence: bool = False  # Whether a unit of a sharded model ends or begins just before it.

    @property
    def inputs(self) -> list[Activation]:
        return self.call.inputs

    @property
    def outputs(self) -> list[Activation]:
        return self.call.outputs


def flatten(
    root: Call,
    blocks: set[nn.Module],
    eligible: Callable[[nn.Module], bool],
    opens: Callable[[Call], bool | None] = lambda _: None,
) -> list[Layer]:
    """The chain of `root`. Modules that are not eligible are opened, to reach those that are.

    Where `opens` gives an answer for a call, that holds in place of the usual rules.
    """
    layers: list[Layer] = []
    calls: Counter[nn.Module] = Counter()
    counted: set[nn.Parameter] = set()
    weighted: list[nn.Module] = []
    total = bytes_of(root.saved())

    def add(call: Call) -> None:
        trained = [each for each in call.module.parameters() if each.requires_grad and each not in counted]
        counted.update(trained)
        key, gradients = (call.module, calls[call.module]), sum(map(size_in_bytes, map(local, trained)))
        layers.append(Layer(key, call, list(dict.fromkeys(call.saved())), gradients, eligible(call.module)))
        if next(call.module.parameters(), None) is not None:  # One without weights may serve in any unit.
            layers[-1].follows_fence = bool(weighted) and lie_apart(weighted[-1], call.module)
            weighted.append(call.module)

    def should_open(call: Call) -> bool:
        if not (call.divisible and call.children):
            return False
        if holds_units(call.module):
            return True
        if (answer := opens(call)) is not None:
            return answer
        inner = [module for module in call.module.modules() if module is not call.module]
        if not eligible(call.module):
            return any(map(eligible, inner))
        return _is_series(call) or not blocks.isdisjoint(inner) or 2 * bytes_of(call.saved()) > total

    pending = [_events(root)] if root.divisible else []
    while pending:
        event = next(pending[-1], None)
        if event is None:
            pending.pop()
        elif isinstance(event, Call):
            if should_open(event):
                pending.append(_events(event))
            else:
                add(event)
            calls[event.module] += 1
        elif layers and isinstance(event, Operation):
            layers[-1].operations.append(event)
        elif layers and isinstance(event, Activation):
            layers[-1].saved.append(event)
    output_bytes = max((activation.size for activation in root.outputs), default=0)
    # The loss usually saves a tensor as large as the output, as log-softmax does.
    if layers and all(activation.size < output_bytes for activation in layers[-1].saved):
        layers[-1].saved.append(Activation(output_bytes))
    return layers


def _events(call: Call) -> Iterator[Activation | Call | Operation]:
    """What happened in a call, in order, without what happened inside the calls that it made."""
    yield from call.operations.get(0, ())
    children = 0
    for event in call.body:
        yield event
        if isinstance(event, Call):
            children += 1
            yield from call.operations.get(children, ())


def _is_series(call: Call) -> bool:
    """Whether each child takes only what the one before it gave, with no other work between."""
    flowing = set(call.inputs)
    for event in call.body:
        if not isinstance(event, Call) or not flowing.issuperset(event.inputs):
            return False
        flowing = set(event.outputs)
    return flowing.issuperset(call.outputs)
