"""Replays a marked log of allocations, to find what held memory at each point of a step."""

from bisect import bisect_right
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lowmem.measuring.allocation_log import Allocation, Overhead

CATEGORIES = ("weights", "gradients", "optimizer", "activations", "batch", "other")


class Phase(NamedTuple):
    """A phase begins: "start", "forward", "backward", "update" or "end"."""

    name: str


class Enter(NamedTuple):
    """A module's forward begins."""

    module: str
    kind: str
    sequence: int  # Autograd numbers its nodes as it makes them, and runs them in reverse.


class Leave(NamedTuple):
    """The innermost module's forward ends, with an output of this shape."""

    sequence: int
    shape: tuple[int, ...] | None


class NodeRuns(NamedTuple):
    """Backward runs the node with this number."""

    sequence: int


class Label(NamedTuple):
    """The blocks now at these addresses belong to this category, for their whole lives."""

    category: str
    addresses: list[int | None]


class Totals(NamedTuple):
    """The last event of a log, with the figures that its allocations do not show."""

    offloaded: int  # The most that was held off the device at once.
    cuda: dict[str, int] | None


@dataclass(frozen=True)
class Moment:
    """One point of a timeline.

    Attributes:
        phase: "start", "forward", "backward", "update" or "end".
        module: A module's name; "" is the model itself, and None is outside it, as in the loss.
        event: "before" or "after" that module's forward or backward, "begin" of a phase, or "peak",
            the highest point of a phase.
    """

    phase: str
    module: str | None
    event: str
    bytes: int
    breakdown: dict[str, int]


def describe_place(moment: Moment) -> str:
    if moment.phase == "update":
        return "in the optimizer's update"
    where = {None: "the loss", "": "the model's own code"}.get(moment.module, moment.module)
    return f"in the {moment.phase} of {where}" if moment.phase in ("forward", "backward") else "between steps"


@dataclass
class ModuleCall:
    """One call of a module in forward.

    Attributes:
        change_bytes: Memory after the call, less memory before it.
        kept_bytes: What the call allocated that is still held when backward begins.
    """

    name: str
    kind: str
    depth: int
    output_shape: tuple[int, ...] | None = None
    change_bytes: int = 0
    kept_bytes: int = 0


@dataclass(eq=False)
class _MemoryBlock:
    """One allocated block, and the module call that made it."""

    size: int
    category: str
    operation: int | None
    maker: "_CallNode | None" = None


@dataclass(eq=False)
class _CallNode:
    """A module call's place in the tree of calls and in the autograd graph."""

    row: ModuleCall
    parent: "_CallNode | None"
    first_node: int
    bytes_before: int
    has_nodes: bool = False


@dataclass
class _ForwardPass:
    """One forward and its backward."""

    calls: list[_CallNode] = field(default_factory=list)
    owners: list[tuple[int, _CallNode | None]] = field(
        default_factory=list
    )  # Each made the nodes from there on.
    made: set[_MemoryBlock] = field(default_factory=set)


def overhead_in(events: list[Any]) -> int:
    return sum(event.size for event in events if isinstance(event, Overhead))


@dataclass(frozen=True)
class BlockChange:
    """A block was allocated, or with a negative size freed."""

    block: _MemoryBlock
    size: int


def with_blocks(events: list[Any]) -> list[Any]:
    """Pair allocations with their frees, and give each block its category."""
    live: dict[int | None, _MemoryBlock] = {}
    phase, resolved = "start", []
    for event in events:
        if isinstance(event, Allocation):
            if (block := live.pop(event.address, None)) is not None:
                resolved.append(BlockChange(block, -block.size))
                if block.operation is not None and block.operation == event.operation:
                    block.category = "other"  # A kernel's workspace.
            if event.size > 0:
                category = "activations" if phase in ("forward", "backward") else "other"
                live[event.address] = _MemoryBlock(event.size, category, event.operation)
                resolved.append(BlockChange(live[event.address], event.size))
        elif isinstance(event, Label):
            for block in filter(None, map(live.get, event.addresses)):
                block.category, block.operation = event.category, None
        else:
            phase = event.name if isinstance(event, Phase) else phase
            resolved.append(event)
    return resolved


class StepMemory:
    """The memory of the last step in a log.

    Attributes:
        modules: The calls of the forward that holds the peak.
        highest: Each category's own highest point.
        overhead: The part of "other" that is the same for any batch.
    """

    peak: Moment

    def __init__(self, events: list[Any]) -> None:
        self.offloaded, self.cuda = events[-1]
        self.overhead = overhead_in(events)
        self.highest = dict.fromkeys(CATEGORIES, 0)
        self.timeline: list[Moment] = []
        self._held = dict.fromkeys(CATEGORIES, 0) | {"other": self.overhead}
        self._phase = "start"
        self._pass = _ForwardPass()
        self._call: _CallNode | None = None
        self._awaiting_backward: list[_CallNode] = []
        self._phase_peak: tuple[int, Moment] | None = None
        self._peak_pass: _ForwardPass | None = None
        self._replay(with_blocks(events))
        self.modules = [call.row for call in (self._peak_pass or self._pass).calls or self._pass.calls]

    def _replay(self, events: list[Any]) -> None:
        start = max(index for index, event in enumerate(events) if event == Phase("start"))
        for event in events[:start]:
            if isinstance(event, BlockChange):
                self._held[event.block.category] += event.size
        for event in events[start : events.index(Phase("end"), start) + 1]:
            self._read(event)

    def _read(self, event: Any) -> None:
        if isinstance(event, BlockChange):
            self._change(event.block, event.size)
        elif isinstance(event, Phase):
            self._begin(event.name)
        elif isinstance(event, Enter):
            self._enter(event)
        elif isinstance(event, Leave):
            self._leave(event)
        elif isinstance(event, NodeRuns) and self._phase == "backward":
            self._finish_backward_above(event.sequence)
            position = bisect_right(self._pass.owners, event.sequence, key=lambda owner: owner[0])
            self._call = self._pass.owners[position - 1][1] if position else None

    def _now(self, event: str, call: _CallNode | None) -> Moment:
        name = call.row.name if call else None
        return Moment(self._phase, name, event, sum(self._held.values()), dict(self._held))

    def _change(self, block: _MemoryBlock, size: int) -> None:
        self._held[block.category] += size
        if size < 0:
            self._pass.made.discard(block)
            return
        if self._phase == "forward":
            block.maker = self._call
            self._pass.made.add(block)
        self._note_peak()

    def _note_peak(self) -> None:
        for category, size in self._held.items():
            self.highest[category] = max(self.highest[category], size)
        total = sum(self._held.values())
        if self._phase_peak is None or total > self._phase_peak[1].bytes:
            self._phase_peak = len(self.timeline), self._now("peak", self._call)
            if self._peak_pass is None or total > self.peak.bytes:
                self.peak, self._peak_pass = self._phase_peak[1], self._pass

    def _begin(self, phase: str) -> None:
        self._finish_backward_above(-1)
        if self._phase_peak is not None and self._phase != "start":
            self.timeline.insert(*self._phase_peak)
        if phase == "forward":
            self._pass = _ForwardPass()
        elif phase == "backward":
            self._count_kept()
            with_nodes = [call for call in self._pass.calls if call.has_nodes]
            self._awaiting_backward = sorted(with_nodes, key=lambda call: (call.first_node, call.row.depth))
        self._phase, self._call, self._phase_peak = phase, None, None
        self.timeline.append(self._now("begin", None))
        if phase != "start":
            self._note_peak()

    def _count_kept(self) -> None:
        for block in self._pass.made:
            call = block.maker
            while call is not None:
                call.row.kept_bytes += block.size
                call = call.parent

    def _enter(self, event: Enter) -> None:
        row = ModuleCall(event.module, event.kind, self._call.row.depth + 1 if self._call else 0)
        call = _CallNode(row, self._call, event.sequence, sum(self._held.values()))
        self._pass.calls.append(call)
        self.timeline.append(self._now("before", call))
        self._switch_to(call, event.sequence)

    def _leave(self, event: Leave) -> None:
        if (call := self._call) is not None:
            call.row.output_shape = event.shape
            call.row.change_bytes = sum(self._held.values()) - call.bytes_before
            call.has_nodes = event.sequence > call.first_node
            self.timeline.append(self._now("after", call))
            self._switch_to(call.parent, event.sequence)

    def _switch_to(self, call: _CallNode | None, sequence: int) -> None:
        self._call = call
        self._pass.owners.append((sequence, call))

    def _finish_backward_above(self, sequence: int) -> None:
        while self._awaiting_backward and self._awaiting_backward[-1].first_node > sequence:
            self.timeline.append(self._now("after", self._awaiting_backward.pop()))
