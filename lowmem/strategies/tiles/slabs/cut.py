"""Cuts a program's inputs into overlapping slabs, if its operators prove that this gives the same result.

Each slab owns a run of positions, and reaches so far beyond them that every output and every norm's input is
right there. All slabs are equally long. So two runs on fake tensors are a proof: one on the whole input, and
one on a slab, which must take the same steps.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from fractions import Fraction
from itertools import pairwise

import torch
from torch import Tensor, nn

from lowmem._torch.autograd import custom_function_of
from lowmem._torch.modes import fake_mode, is_fake, quiet_fake_tensors, without_dispatch_modes
from lowmem._torch.tensors import is_weight
from lowmem.base import graph
from lowmem.base.devices import is_out_of_memory
from lowmem.base.nested import leaves_of
from lowmem.base.tensors import size_in_bytes
from lowmem.model.locality import Axis, NotLocal
from lowmem.strategies.tiles.program import Program, Slot, Untileable, slots_in
from lowmem.strategies.tiles.sandbox import Sandbox
from lowmem.strategies.tiles.slabs.axis_trace import AxisTrace
from lowmem.strategies.tiles.splitting import Added, Cut, Part
from lowmem.strategies.tiles.tileability import MOST_TILES, TILE_SHARE, ProgramFacts, agree
from lowmem.strategies.tiles.trial import Trial, run_trial


class Slabs(Cut):
    """Where each slab lies in every tensor. Tile `range(i, i + 1)` is slab i.

    Args:
        whole: The trace of the whole input.
        axes: Those of the inputs as they arrive, and of the results.
        owned_length: Given the overlap, it says about how many positions of the first input a slab owns.

    Attributes:
        holds_once: Whether the next call may take other steps, although no setting has changed.
    """

    def __init__(
        self, whole: AxisTrace, trial: Trial, axes: dict[Slot, Axis], owned_length: Callable[[int], int]
    ) -> None:
        self._axes, self._norms, self._wraps, length = axes, whole.norms, whole.wraps, whole.length
        self._shapes = {slot: each.shape for slot, each in trial.values.items()}
        self.shared = frozenset(trial.values.keys() - axes.keys())
        self.shares_draws, self.holds_once = whole.draws[1], whole.reads_values
        # A slab must begin on a position of every tensor, and end as the whole does.
        unit = math.lcm(*(each.scale.denominator for each in whole.every))
        needed = [*axes.values(), *whole.norms]
        before = _rounded_up(max(each.left / each.scale for each in needed), unit)
        beyond = max(length - (each.length - each.right) / each.scale for each in needed)
        after = max(0, _rounded_up(beyond, unit))
        is_even = not (length % unit or any(whole.surplus(each) or each.meets_edge for each in needed))
        if whole.wraps and not is_even:
            raise Untileable(
                "it mixes circular padding with other padding, or its strides do not divide its input"
            )
        if whole.draws[0] and (before + after or whole.draws[1]):
            raise Untileable(
                "it draws random numbers, such as dropout's, that overlapping slabs would not share"
            )
        if before + after and (function := _own_backward(trial)):
            raise Untileable(
                f"the backward of its {function.__name__} would get partial gradients where slabs overlap"
            )
        owned = max(unit, owned_length(before + after) // unit * unit)
        owned = _rounded_up(Fraction(length, -(-length // owned)), unit)
        shortest = max(
            length - (each.length - each.left - each.right - 2) / each.scale for each in whole.every
        )
        wanted = max(before + owned + after, math.ceil(shortest))
        self._whole_length, self._before = length, before
        self.length = wanted + (length - wanted) % unit
        if self.length >= length and not whole.wraps:
            self.length, owned = length, length
        bounds = [0, *range(owned, length - after * (not whole.wraps), owned), length]
        self.units, self._runs = len(bounds) - 1, list(pairwise(bounds))

    @property
    def share(self) -> float:
        """A slab's length, against that of the whole."""
        return self.length / self._whole_length

    def part(self, slot: Slot, whole: Tensor, tile: range) -> Tensor:
        if slot in self.shared:
            return whole
        pieces = [each.of(whole) for each in self._reach(self._axes[slot], tile)]
        # Kernels would copy a slab with gaps for each operator that reads it.
        return torch.cat(pieces, self._axes[slot].dim) if pieces[1:] else _without_gaps(pieces[0])

    def gradient(self, slot: Slot) -> Added:
        return Added(self._shapes[slot], lambda tile: self._reach(self._axes[slot], tile))

    def shape(self, slot: Slot, tile: range | None) -> tuple[int, ...]:
        shape = list(self._shapes[slot])
        if tile is not None and slot not in self.shared:
            shape[self._axes[slot].dim] = self.length_in(self._axes[slot])
        return tuple(shape)

    def in_whole(self, slot: Slot, tile: range) -> Part:
        return self._owned(self._axes[slot], tile)

    def in_tile(self, slot: Slot, tile: range) -> Part:
        return self._owned(self._axes[slot], tile, self._start(tile))

    def in_norm(self, index: int, tile: range) -> Part:
        return self._owned(self._norms[index], tile, self._start(tile))

    def length_in(self, axis: Axis) -> int:
        return int(axis.length - (self._whole_length - self.length) * axis.scale)

    def _start(self, tile: range) -> int:
        start = self._runs[tile.start][0] - self._before
        return start if self._wraps else max(0, min(start, self._whole_length - self.length))

    def _owned(self, axis: Axis, tile: range, origin: int = 0) -> Part:
        first, last = self._runs[tile.start]
        start, end = (
            int(first * axis.scale),
            axis.length if tile.stop == self.units else int(last * axis.scale),
        )
        return Part(axis.dim, start - int(origin * axis.scale), end - start)

    def _reach(self, axis: Axis, tile: range) -> list[Part]:
        """What the slab covers. Under circular padding, it goes on at the other end."""
        start, missing, pieces = int(self._start(tile) * axis.scale) % axis.length, self.length_in(axis), []
        while missing:
            pieces.append(Part(axis.dim, start, min(missing, axis.length - start)))
            start, missing = 0, missing - pieces[-1].length
        return pieces


def _own_backward(trial: Trial) -> type | None:
    """A user's autograd Function. Parts of a gradient add up only through a backward that is linear."""
    nodes = graph.upstream(*(each.grad_fn for each in trial.values.values()))
    functions = filter(None, map(custom_function_of, nodes))
    return next((each for each in functions if not each.__module__.startswith(("torch.", "lowmem."))), None)


def find_slabs(program: Program, inputs: list[Tensor], dim: int | None, size: int | None) -> ProgramFacts:
    """The facts for cutting `dim` of the first input, or else its longest dimension that can be cut."""
    first = next((each for each in inputs if each.ndim > 1 and not is_weight(each)), None)
    if first is None or (dim is not None and not (-first.ndim <= dim < first.ndim and first.shape[dim] > 1)):
        raise Untileable(f"its first input has no dimension {'to cut' if dim is None else f'{dim} to cut'}")
    longest = sorted(
        (each for each in range(1, first.ndim) if first.shape[each] > 1), key=lambda d: -first.shape[d]
    )
    found, reasons = [], []
    for each in longest if dim is None else [dim % first.ndim]:
        for axes in _guesses(inputs, first, each):
            try:
                found.append(_examined(program, inputs, first.shape[each], axes, size))
            except (Untileable, NotLocal) as reason:
                reasons.append(str(reason))
                continue
            if found[-1].cut.units > 1:
                return found[-1]
            break
    if not found:
        raise Untileable(reasons[0] if reasons else "its first input has no dimension to cut")
    return found[0]


def _guesses(inputs: list[Tensor], first: Tensor, dim: int) -> Iterator[list[Axis | None]]:
    """Which inputs have the dimension. A skip connection has it at another resolution."""

    def axis_in(tensor: Tensor, at_any_scale: bool) -> Axis | None:
        if is_weight(tensor) or tensor.ndim <= dim or (length := tensor.shape[dim]) == 1:
            return None
        if length != first.shape[dim] and not (at_any_scale and tensor.ndim == first.ndim):
            return None
        ratio = length / first.shape[dim]
        return Axis(dim, length, Fraction(round(ratio)) if ratio >= 1 else Fraction(1, round(1 / ratio)))

    guesses = [tuple(axis_in(each, at_any_scale) for each in inputs) for at_any_scale in (True, False)]
    guesses.append(tuple(axis_in(each, False) if each.ndim == first.ndim else None for each in inputs))
    return map(list, dict.fromkeys(guesses))


def _examined(
    program: Program, inputs: list[Tensor], length: int, axes: list[Axis | None], size: int | None
) -> ProgramFacts:
    whole = AxisTrace(length, axes)
    trial = _run(program, inputs, axes, whole)
    results = [*slots_in(trial.result), *trial.changed]
    if any(axes[program.inputs.index(slot)] is None for slot in trial.changed):
        raise Untileable("it writes in place into an input that all slabs share")
    found = {slot: axis for slot, each in trial.values.items() if (axis := whole.axis_of(each)) is not None}
    # A value from the middle of a run may be asked for later, so every step's result counts.
    found = {slot: axis.alone() for slot, axis in found.items()}
    if found.keys().isdisjoint(results):
        raise Untileable("what it returns does not have the cut dimension")
    weights = (each for module in program.modules for each in module.parameters(recurse=False))
    staying = sum(
        map(size_in_bytes, [*weights, *(trial.values[slot] for slot in {*program.inputs, *results})])
    )
    count = min(MOST_TILES, max(2, math.ceil(trial.saved_bytes / (TILE_SHARE * staying))))
    # Where the overlap outweighs what a slab owns, thinner ones cost much time and save little.
    slabs = Slabs(whole, trial, found, lambda overlap: size or max(-(-length // count), 2 * overlap))
    if slabs.length == length:
        return ProgramFacts(trial, 1, slabs)
    axes = [axis and replace(axis, length=slabs.length_in(axis)) for axis in axes]
    other = _run(program, inputs, axes, slab := AxisTrace(slabs.length, axes))
    is_same = whole.steps == slab.steps and trial.changed == other.changed
    if not (is_same and agree(leaves_of(trial.result), leaves_of(other.result), 0.0)):
        raise Untileable("what it does depends on the length of the cut dimension")
    if not agree(trial.state, other.state, 1e-5):
        raise Untileable("it keeps something of its input in a buffer or an attribute")
    return ProgramFacts(other, 1, slabs)


def _run(program: Program, inputs: list[Tensor], axes: list[Axis | None], trace: AxisTrace) -> Trial:
    sandbox = Sandbox(program, inputs)
    with without_values(program.modules) as fake:
        fakes = [fake(each, axis) for each, axis in zip(inputs, axes, strict=True)]
        try:
            return run_trial(program, sandbox, fakes, [], lambda _, weight: weight, trace)
        except Exception as error:
            if isinstance(error, Untileable) or is_out_of_memory(error):
                raise
            cause = f"{type(error).__name__}: {(str(error).splitlines() or [''])[0][:200]}"
            raise Untileable(f"it does not run on a slab's shapes alone ({cause})") from error


@contextmanager
def without_values(modules: list[nn.Module]) -> Iterator[Callable[..., Tensor]]:
    """Gives a maker of fake inputs, for a run that no meter or rehearsal sees. Weights stay as they are."""
    weights = (each for module in modules for each in module.parameters(recurse=False))
    of_dry_run = next((each.fake_mode for each in weights if is_fake(each)), None)  # type: ignore[attr-defined]
    mode = of_dry_run or fake_mode()

    def fake(tensor: Tensor, axis: Axis | None = None) -> Tensor:
        shape = [axis.length if axis and dim == axis.dim else size for dim, size in enumerate(tensor.shape)]
        with mode:
            made = torch.empty_permuted(shape, tensor.dim_order(), dtype=tensor.dtype, device=tensor.device)
        trains = tensor.requires_grad
        return nn.Parameter(made, trains) if is_weight(tensor) else made.requires_grad_(trains)

    with (
        without_dispatch_modes(),
        quiet_fake_tensors(),
        torch.inference_mode(False),
        of_dry_run or nullcontext(),
    ):
        yield fake


def _without_gaps(part: Tensor) -> Tensor:
    is_dense = part.permute(part.dim_order()).is_contiguous()
    return part if is_dense else part.detach().clone()


def _rounded_up(value: Fraction | int, unit: int) -> int:
    return math.ceil(value / unit) * unit
