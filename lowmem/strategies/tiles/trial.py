"""Runs a program once as a trial, notes what tiling must know, and refuses what it cannot tile."""

import pickle
import random
import weakref
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lowmem._torch.autograd import active_pack_hook
from lowmem._torch.hooks import is_from_torch, is_observer, observer
from lowmem._torch.modes import TorchDispatchMode, has_values
from lowmem._torch.modules import FORWARD_PRE_HOOKS
from lowmem._torch.operators import COLLECTIVE_NAMESPACES, PADDING_FUNCTIONS
from lowmem._torch.tensors import is_weight, version
from lowmem.base import graph
from lowmem.base.constant_noise import ConstantNoise
from lowmem.base.nested import tensors_in
from lowmem.base.randomness import generator_state
from lowmem.base.samples import is_time_first
from lowmem.base.tensors import size_in_bytes, storage_of
from lowmem.model.replay.attributes import tensors_near
from lowmem.strategies.tiles.norms import Moments, NormCall, NormOverride
from lowmem.strategies.tiles.product_cache import PRODUCTS
from lowmem.strategies.tiles.program import Program, Slot, Untileable
from lowmem.strategies.tiles.sandbox import Sandbox, tile_graph
from lowmem.strategies.tiles.slabs.axis_trace import AxisTrace

_SPLITS = ("split", "chunk", "tensor_split")
_LOOKUPS = ("embedding", "embedding_bag")
_BY_DIMENSION = (
    *("index_select", "index_add", "index_copy", "index_fill", "index_reduce"),
    *("gather", "scatter", "scatter_add", "scatter_reduce"),
)


@dataclass(frozen=True)
class NormFacts:
    """What a trial saw of one BatchNorm call."""

    count: int  # The number of values in each channel.
    after: int  # The latest BatchNorm that its input depends on, or -1.
    passes_gradient: bool


@dataclass
class Trial:
    """What one run of a program on a few samples did."""

    result: Any = None
    values: dict[Slot, Tensor] = field(default_factory=dict)
    changed: list[Slot] = field(default_factory=list)  # The inputs that were written in place.
    state: list[Any] = field(default_factory=list)  # The modules' tensors and numbers afterwards.
    norms: list[NormFacts] = field(default_factory=list)
    draws: list[int] = field(default_factory=list)  # The size of each random draw.
    lengths: list[int] = field(default_factory=list)  # The lengths that time-first layers took.
    product_bytes: list[int] = field(default_factory=list)
    saved_bytes: int = 0


def run_trial(
    program: Program,
    sandbox: Sandbox,
    inputs: list[Tensor],
    moments: list[Moments],
    lend: Callable[[int, Tensor], Tensor],
    trace: AxisTrace | None = None,
) -> Trial:
    """The first trial fills `moments` and later ones use them, so that BatchNorm links no samples.

    With a `trace`, the program is to be cut into slabs.
    """
    trial, functions = Trial(), _FunctionCheck()
    watcher, own = _OperatorWatcher(trial), {id(tensor) for tensor in inputs}
    saved: weakref.WeakSet[Any] = weakref.WeakSet()
    sizes: list[int] = []  # The graph holds `pack`, which must not hold the trial and so the graph.

    def pack(tensor: Tensor) -> None:
        storage = storage_of(tensor)
        if storage is not None and storage not in saved and not is_weight(tensor):
            saved.add(storage)
            sizes.append(storage.nbytes())

    def note_weight(index: int, stand_in: Tensor) -> Tensor:
        weight = lend(index, stand_in)
        own.add(id(weight))
        return weight

    def normalize(index: int, call: NormCall) -> Tensor:
        if active_pack_hook() is not pack:
            raise Untileable("it checkpoints its BatchNorm itself")
        functions.require_whole_batch(call.input)
        if index == len(moments):
            moments.append(Moments(call.input))
            # So few samples may nearly agree, and dividing by that variance would magnify rounding.
            moments[index].variance += moments[index].variance.mean()
        count = call.input.numel() // call.input.shape[1]
        trial.norms.append(NormFacts(count, watcher.latest_norm(call.input), call.input.requires_grad))
        output = call.normalize(moments[index])
        watcher.mark(output, index)
        return output

    constant_noise = ConstantNoise() if has_values(inputs[0]) else nullcontext()
    with sandbox.random_state().rewound(), sandbox.entered(note_weight), tile_graph(pack):
        copies = [tensor if is_weight(tensor) else tensor.clone() for tensor in inputs]
        versions, others = list(map(version, copies)), _other_generators(sandbox)
        for module in filter(is_time_first, program.modules):
            # The sandbox drops this with all else that is written to the module.
            vars(module)[FORWARD_PRE_HOOKS] = vars(module)[FORWARD_PRE_HOOKS].copy()
            module.register_forward_pre_hook(
                observer(lambda _, args: trial.lengths.extend(map(len, tensors_in(args[:1]))))
            )
        following = nullcontext() if trace is None else trace.following(copies)
        norms = NormOverride(normalize, trace is not None, trace)
        with BoundsCheck(), constant_noise, watcher, functions, following, norms:
            trial.result, trial.values = program.run(copies, watch_arguments=True)
        if _other_generators(sandbox) != others:
            raise Untileable("it draws from Python's or NumPy's generator, perhaps once for the whole batch")
        pairs = zip(program.inputs, copies, versions, strict=True)
        trial.changed = [slot for slot, tensor, before in pairs if version(tensor) != before]
        _check_graph(trial, own)
        trial.state, trial.saved_bytes = _state_of(program.modules), sum(sizes)
    if sandbox.snapshot.leaks.count:
        raise Untileable("it keeps a tensor outside itself, as in a global list")
    return trial


class _OperatorWatcher(TorchDispatchMode):
    """Notes random draws and products, and which BatchNorm each tensor depends on."""

    def __init__(self, trial: Trial) -> None:
        super().__init__()
        self._trial = trial
        self._after: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def latest_norm(self, value: Any) -> int:
        storages = [storage for storage in map(storage_of, tensors_in(value)) if storage is not None]
        return max((self._after.get(storage, -1) for storage in storages), default=-1)

    def mark(self, value: Any, norm: int) -> None:
        for storage in map(storage_of, tensors_in(value)):
            if storage is not None:
                self._after[storage] = norm

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace in COLLECTIVE_NAMESPACES:
            raise Untileable("it talks to other processes, as SyncBatchNorm does")
        if func.overloadpacket is torch.ops.aten.randperm:
            raise Untileable("it draws a permutation, which may shuffle the samples")
        output = func(*args, **(kwargs or {}))
        if (first := next(tensors_in(output), None)) is not None:
            self.mark(output, self.latest_norm((args, kwargs)))
            if torch.Tag.nondeterministic_seeded in func.tags:
                self._trial.draws.append(first.numel())
            if func in PRODUCTS:
                self._trial.product_bytes.append(size_in_bytes(first))
        return output


def _check_graph(trial: Trial, own: set[int]) -> None:
    seen = list(graph.upstream(*(tensor.grad_fn for tensor in trial.values.values())))
    leaves = [node.variable for node in seen if hasattr(node, "variable")]
    leaves += [tensor for tensor in trial.values.values() if tensor.is_leaf and tensor.requires_grad]
    if any(id(leaf) not in own for leaf in leaves):
        raise Untileable(
            "it uses a tensor that needs a gradient, and is neither an argument nor its own weight"
        )
    if trial.norms and any(graph.kind(node) == "CheckpointFunction" for node in seen):
        raise Untileable("it checkpoints its BatchNorm itself")


def _other_generators(sandbox: Sandbox) -> list[Any]:
    """The states of those that are not torch's, in a form that can be compared."""
    others = (
        each for each in sandbox.generators if not isinstance(each, torch.Generator | random.SystemRandom)
    )
    return [pickle.dumps(generator_state(each)) for each in others]


def _state_of(modules: list[nn.Module]) -> list[Any]:
    values = (value for module in modules for value in vars(module).values())
    numbers = [value for value in values if isinstance(value, int | float | torch.Size)]
    return [*(tensor.detach() for module in modules for tensor in tensors_near(module)), *numbers]


class _FunctionCheck(TorchFunctionMode):
    """Refuses links between samples that only a larger batch than a trial's, or a backward, would show."""

    def __init__(self) -> None:
        super().__init__()
        self._first_groups: list[Any] = []

    def require_whole_batch(self, tensor: Tensor) -> None:
        if any(storage_of(tensor) is storage for storage in self._first_groups):
            raise Untileable("its BatchNorm runs on groups of samples, as ghost BatchNorm does")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in PADDING_FUNCTIONS:  # The first few are often equally long.
            raise Untileable("it pads sequences to the longest, which differs from tile to tile")
        if func is Tensor.register_hook and not (is_observer(args[1]) or is_from_torch(args[1])):
            raise Untileable("a tensor inside it has a hook, which would be handed the gradients of tiles")
        if name in _LOOKUPS and kwargs.get("scale_grad_by_freq"):
            raise Untileable("its embedding scales gradients by each index's frequency in the whole batch")
        output = func(*args, **kwargs)
        if args and _takes_first_group(name, args, kwargs, output):
            self._first_groups.append(storage_of(args[0]))
        return output


def _takes_first_group(name: str, args: Any, kwargs: dict[str, Any], output: Any) -> bool:
    """Whether this cuts the samples into groups, of which the first has room for all of a trial's."""
    if name in _SPLITS:
        return len(output) == 1 and (args[2] if len(args) > 2 else kwargs.get("dim", 0)) == 0
    if name != "__getitem__":
        return False
    rows = args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
    return isinstance(rows, slice) and isinstance(rows.stop, int) and rows.stop > len(args[0])


class BoundsCheck(TorchDispatchMode):
    """Raises at an index that points past the few samples of a trial, as a graph's edges do.

    A CPU would raise by itself. A GPU would assert in the kernel, after which the process cannot use it.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for index, length in _indices(func.overloadpacket.__name__.strip("_"), args):
            if has_values(index) and bool(((index >= length) | (index < -length)).any()):
                raise IndexError(f"an index points outside a dimension of size {length}")
        return func(*args, **(kwargs or {}))


def _indices(name: str, args: Any) -> Iterator[tuple[Tensor, int]]:
    if name in _BY_DIMENSION and args[0].ndim:
        yield args[2], args[0].shape[args[1]]
    elif name == "embedding":
        yield args[1], args[0].shape[0]
    elif name in ("index", "index_put", "index_put_impl"):
        dim = 0
        for index in args[1]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask:
                yield index, args[0].shape[dim]
            dim += index.ndim if is_mask else 1
