"""Calculates the memory of a backward pass from its graph, without running it."""

import heapq
from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass
from itertools import count

import torch
from torch import Tensor

from lowmem._torch.autograd import Node, output_specs, sequence_number, unwrapped
from lowmem.base import graph
from lowmem.base.tensors import storage_of
from lowmem.core.record import Buffer, Gradient
from lowmem.planning.recording.tape import Tape

Edge = tuple[Node, int]  # A node, and the number of one of its forward's outputs.
# These hand their gradient on as it is, or as a view.
_PASSING = {"Add", "Clone", "Alias", "Expand", "Sum"}
_VIEWING = {"View", "UnsafeView", "ReshapeAlias", "T", "Transpose", "Permute", "Squeeze", "Unsqueeze", "Cat"}
# How many temporaries these make, each as large as the gradient that they get or give.
_TEMPORARIES = {"Pow": 2, "Div": 2, "Rsqrt": 2, "Sqrt": 1, "Log": 1, "Abs": 1, "Clamp": 1, "Sin": 1, "Cos": 2}
_TEMPORARIES |= {"Var": 2, "Std": 2, "LinalgVectorNorm": 2, "Logsumexp": 2, "Where": 1, "Erf": 3, "Max": 1}
_TEMPORARIES |= {f"ScaledDotProduct{each}Attention": 1 for each in ("Cudnn", "Efficient", "Flash")}
_TEMPORARIES |= {"ScaledDotProductFlashAttentionForCpu": 1}
_SAVED_SHARE = 0.6  # Of the bytes that a forward makes, about this share is saved for backward.


@dataclass
class _Waiting:
    """A gradient that waits for its node. Autograd adds to it in place only if nothing else refers to it."""

    buffer: Buffer
    is_own: bool


class BackwardModel:
    """Adds the gradients and temporaries of a backward from `roots` to a tape, in the engine's order.

    Attributes:
        starts: The first tick of each block's backward.
    """

    def __init__(self, tape: Tape, roots: list[Edge], first_node: int, names: dict[Tensor, str]) -> None:
        self._tape, self._first_node, self._names = tape, first_node, names
        self._sequences = [block.sequence for block in tape.blocks]
        self._waiting: dict[Edge, _Waiting] = {}
        self._specs: dict[Node, list[tuple[torch.Size, torch.dtype]]] = {}
        self._uses: dict[Tensor, list[int]] = {}
        self._ran: dict[int, tuple[int, int, str]] = {}
        self._block = len(tape.blocks)
        self.starts = [0] * len(tape.blocks)
        self._enter(len(tape.blocks) - 1)
        tape.tick += 1
        for root in roots:
            self._waiting[root] = _Waiting(self._new(root), True)
        self._run([node for node, _ in roots])
        self._enter(0)
        self._note_savers()

    @property
    def gradients(self) -> list[Gradient]:
        """A reentrant checkpoint hides its parameters from the graph, so their reads stand in."""
        found = []
        for parameter, name in self._names.items():
            blocks = self._uses.get(parameter) or self._tape.hidden_reads.get(id(storage_of(parameter)))
            if blocks:
                size = parameter.numel() * parameter.element_size()
                found.append(Gradient(name, size, max(blocks), min(blocks)))
        return found

    def _run(self, roots: list[Node]) -> None:
        def is_outside(node: Node) -> bool:
            return hasattr(node, "variable") or sequence_number(node) < self._first_node

        nodes = [node for node in graph.upstream(*roots, stop=is_outside) if not is_outside(node)]
        edges = {node: [edge for edge in node.next_functions if edge[0] is not None] for node in nodes}
        awaited, order = Counter(parent for each in edges.values() for parent, _ in each), count()
        ready = [(-sequence_number(node), next(order), node) for node in nodes if not awaited[node]]
        heapq.heapify(ready)
        while ready:
            node = heapq.heappop(ready)[-1]
            self._visit(node, edges[node])
            for parent, _ in edges[node]:
                awaited[parent] -= 1
                if not awaited[parent] and parent in edges:
                    heapq.heappush(ready, (-sequence_number(parent), next(order), parent))
        for waiting in self._waiting.values():
            waiting.buffer.last = self._tape.tick

    def _enter(self, block: int) -> None:
        """Go on to an earlier block. Each has a tick of its own, also if it has no node."""
        tape = self._tape
        while self._block > block:
            if self._block < len(tape.blocks) and (hidden := tape.blocks[self._block].hidden):
                recomputed = tape.add(int(_SAVED_SHARE * hidden), (), torch.uint8, grows=True, last=tape.tick)
                recomputed.first = self.starts[self._block] + (tape.tick > self.starts[self._block])
            self._block, tape.tick = self._block - 1, tape.tick + 1
            self.starts[self._block] = tape.tick

    def _visit(self, node: Node, edges: list[Edge]) -> None:
        tape, sequence, kind = self._tape, sequence_number(node), graph.kind(unwrapped(node))
        self._enter(max(0, bisect_right(self._sequences, sequence) - 1))
        tape.tick += 1
        self._ran[sequence] = self._ran[sequence_number(unwrapped(node))] = self._block, tape.tick, kind
        arrived = (self._waiting.pop((node, index), None) for index in range(len(self._specs_of(node))))
        incoming = [each for each in arrived if each is not None]
        for each in incoming:
            each.buffer.last = tape.tick
        largest = max((each.buffer for each in incoming), key=lambda each: each.bytes, default=None)
        extra = _TEMPORARIES.get(kind, 0)
        for edge in edges:
            shape = self._specs_of(edge[0])[edge[1]][0]
            is_reduced = largest is not None and shape.numel() < self._specs_of(node)[0][0].numel()
            if incoming and (kind in _VIEWING or (kind in _PASSING and not is_reduced)):
                is_own = incoming[0].is_own and len(edges) == 1 and kind in _PASSING
                self._deliver(edge, _Waiting(incoming[0].buffer, is_own))
                continue
            extra = max(extra, kind == "Mul" and is_reduced)  # The whole product is summed afterwards.
            self._deliver(edge, _Waiting(made := self._new(edge), True))
            largest = made if largest is None or made.bytes > largest.bytes else largest
        if largest is not None and extra:
            tape.add(extra * largest.bytes, largest.shape, largest.dtype, largest.grows, tape.tick)
        if graph.kind(node) == "CopySlices" and largest is not None:
            # An in-place change of a view saves its result only after it has renewed the view's node.
            self._ran[sequence + 1] = self._ran[sequence]
            # Autograd copies the view's part of the gradient out and back.
            shape, dtype = self._specs_of(unwrapped(node))[0]
            tape.add(2 * shape.numel() * dtype.itemsize, shape, dtype, largest.grows, tape.tick)
        if scratch := tape.scratch.get(sequence):
            tape.add(scratch, (), torch.uint8, grows=True, last=tape.tick)

    def _deliver(self, edge: Edge, gradient: _Waiting) -> None:
        earlier, parameter = self._waiting.get(edge), getattr(edge[0], "variable", None)
        if parameter in self._names:
            self._uses.setdefault(parameter, []).append(self._block)
            if earlier is None and not gradient.buffer.grows:
                gradient.buffer.bytes = 0  # It becomes `.grad`, which the solver counts apart.
        if earlier is None:
            self._waiting[edge] = gradient
            return
        for each in (earlier, gradient):
            each.buffer.last = self._tape.tick
        if not earlier.is_own:
            total = self._new(edge)
            self._waiting[edge] = _Waiting(total, True)
            if parameter in self._names:  # It takes the earlier one's place, which is counted already.
                self._waiting[edge] = _Waiting(earlier.buffer, True)

    def _new(self, edge: Edge) -> Buffer:
        node, (shape, dtype) = edge[0], self._specs_of(edge[0])[edge[1]]
        is_constant = getattr(node, "variable", None) in self._names
        is_constant = is_constant or sequence_number(node) in self._tape.constant_nodes
        return self._tape.add(shape.numel() * dtype.itemsize, shape, dtype, not is_constant, self._tape.tick)

    def _specs_of(self, node: Node) -> list[tuple[torch.Size, torch.dtype]]:
        if node not in self._specs:
            self._specs[node] = output_specs(node)
        return self._specs[node]

    def _note_savers(self) -> None:
        """A node that backward does not reach holds its tensors for as long as the output lives."""
        for saved in self._tape.saved:
            block = max(saved.buffer.block, bisect_right(self._sequences, saved.sequence) - 1)
            saved.buffer.savers.append(self._ran.get(saved.sequence, (block, self.starts[block], "")))
