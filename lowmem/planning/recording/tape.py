"""Notes each operator of a rehearsed forward: the memory that it makes and reads, and its work."""

import weakref
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lowmem._torch.autograd import active_pack_hook, in_custom_function, next_sequence_number
from lowmem._torch.modes import TorchDispatchMode
from lowmem._torch.operators import (
    BATCH_NORMS,
    costly_kind,
    draws_noise,
    flop_formulas,
    name_of,
    overwritten_by,
    written_arguments,
)
from lowmem.base.devices import kind_of
from lowmem.base.nested import tensors_in
from lowmem.base.tensors import storage_of
from lowmem.core.record import Buffer, Locality
from lowmem.measuring.calibration import Rates
from lowmem.measuring.workspaces import (
    backward_workspace_bytes,
    in_whole_blocks,
    workspace_bytes,
)
from lowmem.model.locality import overlap_share
from lowmem.planning.recording.hollow import Hollow

_DEVICE, _DETACH = torch.ops.prim.device.default, torch.ops.aten.detach.default


@dataclass(eq=False)
class Saved:
    """What autograd holds in place of an activation."""

    buffer: Buffer
    sequence: int  # That of the node which saves it.
    layout: tuple[tuple[int, ...], tuple[int, ...], torch.dtype, torch.device]


@dataclass
class BlockNotes:
    """What one block's forward did.

    Attributes:
        tick: Its first tick.
        sequence: The number of its first autograd node.
        hidden: The bytes that it made under another's checkpoint, which saves some of them in backward.
    """

    tick: int
    sequence: int
    operators: int = 0
    growing: float = 0.0
    fixed: float = 0.0
    hidden: int = 0
    norms: int = 0
    draws_noise: bool = False
    locality: Locality = field(default_factory=Locality)


class Tape(TorchDispatchMode):
    """A mode that runs a forward in about the memory of inference, since it keeps no saved tensor.

    Attributes:
        scratch: For each autograd node's number, the workspace that its backward will take.
        constant_nodes: The numbers of the nodes whose operands are all weights or made from weights.
        hidden_reads: For each storage that a custom Function read without a graph, the blocks where it did.
    """

    def __init__(
        self, device: torch.device, rates: Rates, largest: float, weights: list[Tensor], dry_mode: Any = None
    ) -> None:
        super().__init__()
        self.device, self._rates, self._hollow = device, rates, Hollow(largest, dry_mode)
        self._formulas = flop_formulas()
        self._weights = {id(storage): storage for storage in map(storage_of, weights) if storage is not None}
        self._protected: dict[int, Any] = {}
        self._live: dict[int, tuple[Buffer, Any]] = {}
        self._saved: list[weakref.ref[Saved]] = []
        self._is_between_blocks = True
        self.is_noting = False
        self.tick = -1
        self.buffers: list[Buffer] = []
        self.blocks: list[BlockNotes] = []
        self.scratch: Counter[int] = Counter()
        self.constant_nodes: set[int] = set()
        self.hidden_reads: defaultdict[int, list[int]] = defaultdict(list)
        self.score_sides: set[int] = set()
        self.is_differentiated = False

    @property
    def saved(self) -> list[Saved]:
        """What the graph still holds."""
        return [each for reference in self._saved if (each := reference()) is not None]

    @property
    def is_hidden(self) -> bool:
        """Whether what runs now is out of the saved-tensor hooks' sight."""
        return active_pack_hook() != self.pack or in_custom_function()

    def protect(self, tensor: Tensor) -> None:
        """Skip every write to this tensor's memory, which is the user's."""
        if (storage := storage_of(tensor)) is not None:
            self._protected[id(storage)] = storage

    def boundary(self) -> int:
        """End the present block, and return the number of the next."""
        self._is_between_blocks = True
        return len(self.blocks)

    def begin_block(self, sequence: int) -> None:
        self.tick += 1
        self.blocks.append(BlockNotes(self.tick, sequence))
        self._is_between_blocks = False

    def add(self, size: int, shape: Any, dtype: torch.dtype, grows: bool, last: int | None = None) -> Buffer:
        size = in_whole_blocks(size) if kind_of(self.device) == "cuda" else size
        self.buffers.append(Buffer(size, tuple(shape), dtype, grows, len(self.blocks) - 1, self.tick, last))
        return self.buffers[-1]

    def pack(self, tensor: Tensor) -> Any:
        if (entry := self._live.get(id(storage_of(tensor)))) is None or tensor.is_nested:
            return tensor.detach()
        layout = tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device
        saved = Saved(entry[0], next_sequence_number() - 1, layout)
        self._saved.append(weakref.ref(saved))
        return saved

    def unpack(self, saved: Any) -> Tensor:
        self.is_differentiated = True
        return self._hollow.like(*saved.layout) if isinstance(saved, Saved) else saved

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _DEVICE:
            return func(*args)
        kwargs = kwargs or {}
        inputs = _flat(args, kwargs)
        if written_arguments(func) and inputs and id(storage_of(inputs[0])) in self._protected:
            return args[0]
        output = self._hollow.run(func, args, kwargs, inputs)
        if self.is_noting and func is not _DETACH:  # Saving a tensor detaches it, inside another's node.
            self._note(func, args, kwargs, inputs, output)
        return output

    def _note(self, func: Any, args: Any, kwargs: Any, inputs: list[Tensor], output: Any) -> None:
        sequence = next_sequence_number() - 1
        if self._is_between_blocks:
            self.begin_block(sequence + (not _has_node(inputs)))
        self.tick += 1
        block, index, is_hidden = self.blocks[-1], len(self.blocks) - 1, self.is_hidden
        keys, grows, fixed_bytes, growing_bytes = set(), not inputs, 0, 0
        for tensor in inputs:
            keys.add(key := id(storage_of(tensor)))
            buffer = entry[0] if (entry := self._live.get(key)) else None
            if buffer is not None and buffer.block != index and index not in buffer.readers[-1:]:
                buffer.readers.append(index)
            if buffer.grows if buffer else key not in self._weights:
                grows, growing_bytes = True, growing_bytes + tensor.numel() * tensor.element_size()
            else:
                fixed_bytes += tensor.numel() * tensor.element_size()
                if is_hidden and buffer is None:
                    self.hidden_reads[key].append(index)
        if not grows and _has_node(inputs):
            self.constant_nodes.add(sequence)
        if grows and inputs:
            _note_locality(block.locality, func, args, kwargs, inputs)
        if func.is_view:
            return
        first_made, busy = len(self.buffers), block.fixed + block.growing
        made = self._note_outputs(output, keys, grows)
        results = self.buffers[first_made:]
        block.hidden += made * is_hidden
        block.operators += 1
        block.fixed += (fixed_bytes + made * (not grows)) / self._rates.bytes
        block.growing += (growing_bytes + made * grows) / self._rates.bytes
        self._note_kernel(func, args, kwargs, output, sequence)
        for buffer in results if costly_kind(func) else ():
            buffer.costly, buffer.seconds = (
                costly_kind(func),
                (block.fixed + block.growing - busy) / len(results),
            )
        for tensor in overwritten_by(func, args, kwargs):
            if entry := self._live.get(id(storage_of(tensor))):
                entry[0].costly = ""

    def _note_outputs(self, output: Any, input_keys: set[int], grows: bool) -> int:
        made = 0
        for tensor in (output,) if isinstance(output, Tensor) else tensors_in(output):
            storage = storage_of(tensor) if tensor.device.type == self.device.type else None
            if storage is not None and (key := id(storage)) not in input_keys and key not in self._live:
                buffer = self.add(
                    storage.nbytes(), () if tensor.is_nested else tensor.shape, tensor.dtype, grows
                )
                self._live[key] = buffer, weakref.ref(storage, partial(self._release, key))
                made += buffer.bytes
        return made

    def _note_kernel(self, func: Any, args: Any, kwargs: Any, output: Any, sequence: int) -> None:
        block, name = self.blocks[-1], name_of(func)
        block.norms += name in BATCH_NORMS and args[5] is True
        block.draws_noise |= draws_noise(func, args, kwargs)
        if name in ("bmm", "baddbmm") and output.shape[-1] == output.shape[-2]:
            self.score_sides.add(output.shape[-1])
        if (formula := self._formulas.get(func.overloadpacket)) is not None:
            rates, is_narrow = self._rates, next(tensors_in(output)).element_size() < 4
            rate = rates.convolution_flops if name == "convolution" else rates.flops
            block.growing += formula(*args, **kwargs, out_val=output) / (
                rates.half_flops if is_narrow else rate
            )
        if scratch := workspace_bytes(func, args, output, self.device):
            self.add(scratch, (), torch.uint8, grows=True, last=self.tick)
        if torch.is_grad_enabled():
            self.scratch[sequence] += backward_workspace_bytes(func, args, output, self.device)

    def _release(self, key: int, _: object) -> None:
        buffer = self._live.pop(key)[0]
        if self.is_noting:
            buffer.last = self.tick
        else:
            buffer.is_output = True

    def close(self) -> None:
        """Note no further release."""
        self._live.clear()


def _flat(args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """An operator's arguments are tensors or lists of them, so this is quicker than a general walk."""
    found = []
    for each in (*args, *kwargs.values()):
        if isinstance(each, Tensor):
            found.append(each)
        elif isinstance(each, list | tuple):
            found += [part for part in each if isinstance(part, Tensor)]
    return found


def _note_locality(locality: Locality, func: Any, args: Any, kwargs: Any, inputs: list[Tensor]) -> None:
    if locality.is_local:
        share, name = overlap_share(func, args, kwargs, inputs), name_of(func)
        locality.is_local, locality.overlap = share is not None, locality.overlap + (share or 0.0)
        locality.group_norms += name == "native_group_norm"
        locality.convolves |= name == "convolution"
        locality.can_join &= name in ("cat", "relu") or "pool" in name


def _has_node(inputs: list[Tensor]) -> bool:
    """Whether autograd has just made a node for this operator."""
    return torch.is_grad_enabled() and any(each.requires_grad for each in inputs)
