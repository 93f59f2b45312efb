"""Turns a marked log of allocations into the account of one steady step."""

from bisect import bisect_right
from dataclasses import dataclass, field, replace
from typing import Any

from lowmem.measuring.allocation_log import Allocation, Overhead
from lowmem.trials.recording import Enter, Label, Leave, NodeRuns, Offloaded, Phase

CATEGORIES = ("weights", "gradients", "optimizer", "activations", "batch", "other")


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


@dataclass
class StepMemory:
    peak: Moment
    timeline: list[Moment]
    modules: list[ModuleCall]
    highest: dict[str, int]  # Each category's own highest point.
    offloaded: int = 0
    overhead: int = 0  # The part of "other" that is the same for any batch.


@dataclass(eq=False)
class _Block:
    size: int
    category: str
    operation: int | None
    maker: "_Call | None" = None


@dataclass(eq=False)
class _Call:
    row: ModuleCall
    parent: "_Call | None"
    first_node: int
    bytes_before: int
    has_nodes: bool = False


@dataclass
class _Pass:
    """One forward and its backward."""

    calls: list[_Call] = field(default_factory=list)
    node_starts: list[int] = field(default_factory=list)
    node_owners: list[_Call | None] = field(default_factory=list)
    made: set[_Block] = field(default_factory=set)


def summarize(events: list[Any]) -> StepMemory:
    events = with_blocks(events)
    start = max(index for index, event in enumerate(events) if event == Phase("start"))
    ledger = _Ledger()
    ledger.held["other"] = overhead = overhead_in(events)
    for event in events[:start]:
        if isinstance(event, Change):
            ledger.held[event.block.category] += event.size
    for event in events[start:]:
        ledger.read(event)
        if event == Phase("end"):
            break
    offloaded = max((event.size for event in events if isinstance(event, Offloaded)), default=0)
    return replace(ledger.result(), offloaded=offloaded, overhead=overhead)


def overhead_in(events: list[Any]) -> int:
    return sum(event.size for event in events if isinstance(event, Overhead))


@dataclass(frozen=True)
class Change:
    block: _Block
    size: int


def with_blocks(events: list[Any]) -> list[Any]:
    """Pair allocations with their frees, and give each block its category."""
    live: dict[int | None, _Block] = {}
    phase, resolved = "start", []
    for event in events:
        if isinstance(event, Allocation):
            if (block := live.pop(event.address, None)) is not None:
                resolved.append(Change(block, -block.size))
                if block.operation is not None and block.operation == event.operation:
                    block.category = "other"  # A kernel's workspace.
            if event.size > 0:
                category = "activations" if phase in ("forward", "backward") else "other"
                live[event.address] = _Block(event.size, category, event.operation)
                resolved.append(Change(live[event.address], event.size))
        elif isinstance(event, Label):
            for block in filter(None, map(live.get, event.addresses)):
                block.category = event.category
        else:
            phase = event.name if isinstance(event, Phase) else phase
            resolved.append(event)
    return resolved


class _Ledger:
    def __init__(self) -> None:
        self.held = dict.fromkeys(CATEGORIES, 0)
        self._highest = dict.fromkeys(CATEGORIES, 0)
        self._timeline: list[Moment] = []
        self._phase = "start"
        self._pass = _Pass()
        self._call: _Call | None = None
        self._awaiting_backward: list[_Call] = []
        self._phase_peak: tuple[int, Moment] | None = None
        self._peak: tuple[Moment, _Pass] | None = None

    def read(self, event: Any) -> None:
        if isinstance(event, Change):
            self._change(event.block, event.size)
        elif isinstance(event, Phase):
            self._begin(event.name)
        elif isinstance(event, Enter):
            self._enter(event)
        elif isinstance(event, Leave):
            self._leave(event)
        elif isinstance(event, NodeRuns) and self._phase == "backward":
            self._finish_backward_above(event.sequence)
            position = bisect_right(self._pass.node_starts, event.sequence)
            self._call = self._pass.node_owners[position - 1] if position else None

    def result(self) -> StepMemory:
        assert self._peak is not None
        peak, of_pass = self._peak
        rows = [call.row for call in of_pass.calls or self._pass.calls]
        return StepMemory(peak, self._timeline, rows, self._highest)

    def _now(self, event: str, call: _Call | None) -> Moment:
        name = call.row.name if call else None
        return Moment(self._phase, name, event, sum(self.held.values()), dict(self.held))

    def _change(self, block: _Block, size: int) -> None:
        self.held[block.category] += size
        if size < 0:
            self._pass.made.discard(block)
            return
        if self._phase == "forward":
            block.maker = self._call
            self._pass.made.add(block)
        self._note_height()

    def _note_height(self) -> None:
        for category, size in self.held.items():
            self._highest[category] = max(self._highest[category], size)
        total = sum(self.held.values())
        if self._phase_peak is None or total > self._phase_peak[1].bytes:
            self._phase_peak = len(self._timeline), self._now("peak", self._call)
            if self._peak is None or total > self._peak[0].bytes:
                self._peak = self._phase_peak[1], self._pass

    def _begin(self, phase: str) -> None:
        self._finish_backward_above(-1)
        if self._phase_peak is not None and self._phase != "start":
            self._timeline.insert(*self._phase_peak)
        if phase == "forward":
            self._pass = _Pass()
        elif phase == "backward":
            self._count_kept()
            with_nodes = [call for call in self._pass.calls if call.has_nodes]
            self._awaiting_backward = sorted(with_nodes, key=lambda call: (call.first_node, call.row.depth))
        self._phase, self._call, self._phase_peak = phase, None, None
        self._timeline.append(self._now("begin", None))
        if phase != "start":
            self._note_height()

    def _count_kept(self) -> None:
        for block in self._pass.made:
            call = block.maker
            while call is not None:
                call.row.kept_bytes += block.size
                call = call.parent

    def _enter(self, event: Enter) -> None:
        row = ModuleCall(event.module, event.kind, self._call.row.depth + 1 if self._call else 0)
        call = _Call(row, self._call, event.sequence, sum(self.held.values()))
        self._pass.calls.append(call)
        self._timeline.append(self._now("before", call))
        self._switch_to(call, event.sequence)

    def _leave(self, event: Leave) -> None:
        if (call := self._call) is not None:
            call.row.output_shape = event.shape
            call.row.change_bytes = sum(self.held.values()) - call.bytes_before
            call.has_nodes = event.sequence > call.first_node
            self._timeline.append(self._now("after", call))
            self._switch_to(call.parent, event.sequence)

    def _switch_to(self, call: _Call | None, sequence: int) -> None:
        self._call = call
        self._pass.node_starts.append(sequence)
        self._pass.node_owners.append(call)

    def _finish_backward_above(self, sequence: int) -> None:
        while self._awaiting_backward and self._awaiting_backward[-1].first_node > sequence:
            self._timeline.append(self._now("after", self._awaiting_backward.pop()))
