"""The device memory that an optimizer's state and step take, by arithmetic. No step of the user's runs.

Each figure is an upper bound for torch's Adam family and SGD, and a stated guess for other optimizers.
Gradients are in none of them.
"""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from lowmem.base.devices import kind_of
from lowmem.base.nested import tensors_in
from lowmem.base.optimizers import members_of
from lowmem.base.tensors import size_in_bytes
from lowmem.chunked_update.fusing import can_fuse
from lowmem.chunked_update.known_optimizers import (
    Granularity,
    beneath_accelerate,
    granularity,
    known_class,
    packs_own_state,
)
from lowmem.chunked_update.offloaded_share import SMALLEST_PACKED, staying_moments
from lowmem.chunked_update.optimizer_step import chunk_limit
from lowmem.chunked_update.optimizer_traits import moments
from lowmem.chunked_update.state_codec import cut_rows
from lowmem.storage import eight_bit
from lowmem.storage.optimizer_state import is_per_element

_MIB = 2**20
_BLOCK = 512  # CUDA's allocator hands out multiples of this.
_SCALARS = 8 * _BLOCK  # For the few numbers that a step makes tensors of.
_GUESSED_MOMENTS = 2
_USUAL_TRAFFIC, _ADAM_TRAFFIC, _FUSED_ADAM_TRAFFIC = 10, 20, 7
_IN_TRANSIT = 3  # One row chunk's state arrives, one is in use and one leaves.
_FETCHED = 2  # A streamed weight and its gradient.


class _Temporaries(NamedTuple):
    """How many temporaries of a tensor's size a step holds.

    Attributes:
        together: Of every tensor of a group at once, in a foreach step.
        alone: Of the tensor that a for-loop is at.
        lingering: Of the tensor before that one, which a variable still refers to.
    """

    together: int
    alone: int
    lingering: int


class _Portion(NamedTuple):
    """A parameter, or some rows of one, as a step sees it."""

    param: Tensor
    size: int
    optimizer: Optimizer
    group: dict[str, Any]


def state_bytes(optimizer: Optimizer, share: float = 0.0) -> int:
    """The state that stays on the device in steady training, when `share` of it is offloaded.

    Of an optimizer that lowmem does not know, it counts the state that a parameter has. For one without
    any, it guesses two moments as Adam has. Those of an 8-bit optimizer always count as that, in 8 bits.
    The allocator's rounding is that of the device which the parameters are on now.
    """
    total = 0
    for member in _members(optimizer):
        sizes = _moment_bytes(member)
        staying: Mapping[Tensor, Any] = staying_moments(sizes, share) if share else sizes
        for param, group in _trained(member):
            kept = sizes[param] if packs_own_state(member) else staying.get(param, ())
            total += sum(_allocated(sizes[param][name], param.device) for name in kept)
            total += _other_state_bytes(member, param, group, bool(sizes[param]))
    return total


def plain_scratch_bytes(optimizer: Optimizer, device: torch.device) -> int:
    """The temporaries of the optimizer's own step.

    Beyond Adam, AdamW and SGD, it guesses three of each tensor of a group in a foreach step, and otherwise
    four of one tensor and two of the one before.
    """
    return max(_step_bytes(_whole(member), device) for member in _members(optimizer))


def chunked_scratch_bytes(
    optimizer: Optimizer, device: torch.device, *, offloads: bool, window: int = 0
) -> int:
    """The temporaries of a chunked update, with the state that it has brought to the device.

    It holds for any share that is offloaded, in pinned memory or in files, and for the first step. `window`
    is the size of the window of streamed weights, if they train.
    """
    sizes = {param: each for member in _members(optimizer) for param, each in _moment_bytes(member).items()}
    limit, most = chunk_limit(optimizer, device, window, is_bare=not offloads), 0

    def state_of(portion: _Portion) -> int:
        if portion.size == size_in_bytes(portion.param) and (
            not offloads or portion.param.numel() < SMALLEST_PACKED
        ):
            return 0  # The optimizer works on the state that stays.
        parts = (
            size * portion.size // size_in_bytes(portion.param) for size in sizes[portion.param].values()
        )
        return sum(_allocated(size, device) for size in parts)

    steps = list(_chunk_steps(optimizer, limit))
    states = [sum(map(state_of, step)) for step in steps]
    for index, step in enumerate(steps):
        is_small = sum(each.size // each.param.element_size() for each in step) <= 2 * limit
        reach = _IN_TRANSIT // 2 if offloads and kind_of(device) == "cuda" and is_small else 0
        held = sum(states[max(0, index - reach) : index + reach + 1])
        if granularity(step[0].optimizer) is Granularity.WHOLE and not _is_foreach(step[0], device):
            # Its state is packed again once the optimizer has moved on.
            largest = sorted(map(state_of, step))[-2:]
            held = min(held, sum(largest) + _GUESSED_MOMENTS * limit * step[0].param.element_size())
        held += _FETCHED * sum(each.size for each in step) * bool(window)
        most = max(most, held + _step_bytes(step, device))
    return most


def update_traffic(optimizer: Optimizer | None, device: torch.device, *, is_chunked: bool) -> float:
    """How many times the gradients' bytes an update reads and writes. Adam's row chunks may be fused."""
    if optimizer is None or not all(can_fuse(each, device) for each in _members(optimizer)):
        return _USUAL_TRAFFIC
    return _FUSED_ADAM_TRAFFIC if is_chunked else _ADAM_TRAFFIC


def is_scratch_guessed(optimizer: Optimizer) -> bool:
    kinds = map(known_class, _members(optimizer))
    return not all(kind in (optim.Adam, optim.AdamW, optim.SGD) for kind in kinds)


def row_chunk_count(
    optimizer: Optimizer, device: torch.device, window: int = 0, *, offloads: bool = True
) -> int:
    """How many times a chunked update runs the optimizer's step."""
    return sum(
        1 for _ in _chunk_steps(optimizer, chunk_limit(optimizer, device, window, is_bare=not offloads))
    )


def _members(optimizer: Optimizer) -> list[Optimizer]:
    return [beneath_accelerate(member) for member in members_of(optimizer)]


def _trained(optimizer: Optimizer) -> Iterator[tuple[Tensor, dict[str, Any]]]:
    for group in optimizer.param_groups:
        yield from ((each, group) for each in group["params"] if each.requires_grad and not is_lazy(each))


def _moment_bytes(optimizer: Optimizer) -> dict[Tensor, dict[str, int]]:
    """The bytes of each moment. Where their names are unknown, "" stands for them all."""
    params = [param for param, _ in _trained(optimizer)]
    if (names := moments(optimizer)) is not None:
        return {param: dict.fromkeys(names, size_in_bytes(param)) for param in params}

    is_narrow = packs_own_state(optimizer) and type(optimizer).__name__.endswith(("8bit", "4bit", "Fp8"))

    def unnamed(param: Tensor) -> int:
        if is_narrow and param.numel() >= SMALLEST_PACKED:
            return int(_GUESSED_MOMENTS * param.numel() * (1 + 4 / eight_bit.BLOCK))
        if state := optimizer.state.get(param):
            return sum(size_in_bytes(each) for each in tensors_in(state) if is_per_element(each, param))
        return _GUESSED_MOMENTS * size_in_bytes(param)

    return {param: {"": unnamed(param)} for param in params}


def _other_state_bytes(optimizer: Optimizer, param: Tensor, group: dict[str, Any], has_moments: bool) -> int:
    """Counters, and factors such as Adafactor's, which never leave the device."""
    if state := optimizer.state.get(param):
        others = (each for each in tensors_in(state) if each.device == param.device)
        # A vector has a moment even where a matrix has only factors.
        sizes = [size_in_bytes(each) for each in others if not (has_moments and is_per_element(each, param))]
    else:
        has_counter = kind_of(param.device) == "cpu" or group.get("fused") or group.get("capturable")
        sizes = [4] if has_counter and not isinstance(optimizer, optim.SGD) else []
        if not has_moments and granularity(optimizer) is Granularity.TENSORS:
            sizes += [size_in_bytes(param) // max(1, length) for length in (1, *param.shape)[-2:]]
    return sum(_allocated(size, param.device) for size in sizes)


def _whole(optimizer: Optimizer) -> list[_Portion]:
    return [_Portion(param, size_in_bytes(param), optimizer, group) for param, group in _trained(optimizer)]


def _chunk_steps(optimizer: Optimizer, limit: int) -> Iterator[list[_Portion]]:
    """What each step of `ChunkedOptimizerStep` holds, if every trained parameter has a gradient."""
    for member in _members(optimizer):
        found, waiting, size = granularity(member), list[_Portion](), 0
        for whole in _whole(member):
            param = whole.param
            for rows in cut_rows(param, limit, aligned=False) if found is Granularity.ROWS else [None]:
                count = (
                    param.numel() if rows is None else param.numel() // len(param) * (rows.stop - rows.start)
                )
                if waiting and size + count > limit and found is not Granularity.WHOLE:
                    yield waiting
                    waiting, size = [], 0
                waiting.append(whole._replace(size=count * param.element_size()))
                size += count
                if 2 * size > limit and found is not Granularity.WHOLE:
                    yield waiting
                    waiting, size = [], 0
        if waiting:
            yield waiting


def _step_bytes(portions: list[_Portion], device: torch.device) -> int:
    """The temporaries of one step over these. Groups take their turns, and so do dtypes in a foreach step."""
    turns: dict[tuple[int, torch.dtype | None], list[_Portion]] = {}
    for each in portions:
        turns.setdefault(
            (id(each.group), each.param.dtype if _is_foreach(each, device) else None), []
        ).append(each)
    most, earlier = 0, dict[int, int]()
    for (group, _), turn in turns.items():
        sizes = [_allocated(each.size, device) for each in turn]
        counts = _temporaries(turn[0].optimizer, turn[0].group)
        if _is_foreach(turn[0], device):
            # The last dtype's temporaries are still referred to.
            most = max(most, counts.together * sum(sizes) + earlier.get(group, 0))
            earlier[group] = counts.together * sum(sizes)
        else:
            pairs = pairwise([0, *sizes])
            most = max(most, *(counts.lingering * before + counts.alone * size for before, size in pairs))
    return most + _SCALARS


def _is_foreach(portion: _Portion, device: torch.device) -> bool:
    choice = portion.group.get("foreach", False)
    return kind_of(device) != "cpu" and portion.group.get("fused") is None if choice is None else bool(choice)


def _temporaries(optimizer: Optimizer, group: dict[str, Any]) -> _Temporaries:
    kind = known_class(optimizer)
    if group.get("fused") and kind is not None:
        return _Temporaries(0, 0, 0)
    negates = bool(group.get("maximize"))
    decays = bool(group.get("weight_decay")) and not (
        kind is optim.AdamW or group.get("decoupled_weight_decay")
    )
    if kind in (optim.Adam, optim.AdamW):  # The root of the second moment, and that over its correction.
        return _Temporaries(1, 2 + (negates or decays), 1)
    if kind is optim.SGD:  # Each of these makes a gradient from the one before.
        copies = negates + decays + bool(group.get("nesterov"))
        return _Temporaries(negates or decays, min(copies, 2), negates)
    return _Temporaries(3, 4, 2)


def _allocated(size: int, device: torch.device) -> int:
    """With CUDA's rounding. Its allocator also leaves a remainder of up to 1 MiB in a large block."""
    if kind_of(device) != "cuda":
        return size
    return size + -size % _BLOCK + (min(_MIB, size // 16) if size > _MIB else 0)
