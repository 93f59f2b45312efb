"""Finds the fastest settings and options whose calculated peak fits a limit. It runs nothing.

A step's peak is the highest, over its blocks, of what all earlier blocks keep plus that block's own peak.
For each combination of settings, one walk along the blocks follows the paths that no other beats in both the
bytes kept and the time. The solver knows no strategy: all that it chooses from comes from the offers.
"""

import math
import traceback
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import NamedTuple

import numpy as np

from lowmem.core.options import OFFERS, Chain, Offer, Option, Reluctance, Setting, Situation, StepCosts
from lowmem.core.record import CallRecord
from lowmem.core.strategy import Strategy
from lowmem.errors import ConfigError, ConflictError, DiskError

_WORTHWHILE = 0.1
# How many paths go on from each block. A model with few options can afford more.
_FEWEST_PATHS, _MOST_PATHS, _STEPS_OF_A_WALK = 8, 96, 20_000
_PRECISION = 0.005
_UPDATE_TRAFFIC = 10  # An update reads and writes about this many times the gradients' bytes.

_Settings = tuple[tuple[Offer, Setting], ...]


@dataclass(frozen=True)
class Solution:
    """A plan, with its calculated figures.

    Attributes:
        strategies: Those that it adds to the user's.
        uses: For each of those, its offer and its setting, if it is one.
        breakdown: The bytes at the peak, by category.
        floor: The part of the peak that follows from the sizes of weights, gradients and state alone.
        pass_peak: The peak of forward and backward alone.
        kept: What the forward's calls keep for backward.
        loss_rise: How far memory rises between the end of the model's forward and the start of its backward.
        offloaded: What forward moves off the device, and whether that takes in what the loss saves.
    """

    strategies: tuple[Strategy, ...]
    uses: tuple[tuple[Offer, Setting | None], ...]
    options: tuple[Option, ...]
    step: StepCosts
    seconds: float
    breakdown: dict[str, int]
    floor: float
    pass_peak: float
    kept: float
    loss_rise: float
    offloaded: tuple[float, bool]

    @property
    def peak(self) -> int:
        return sum(self.breakdown.values())

    @property
    def settings(self) -> dict[Offer, Setting]:
        return {offer: setting for offer, setting in self.uses if setting is not None}

    @property
    def of_step(self) -> dict[Offer, Setting]:
        """The settings that change more than the forward."""
        return {offer: setting for offer, setting in self.settings.items() if setting.step}


@dataclass
class RuledOut:
    """What has been seen not to work for a job.

    Attributes:
        entries: Offers, and pairs of an offer and a module.
        failure: The latest error that the user could do something about.
    """

    entries: set[Hashable] = field(default_factory=set)
    failure: str = ""

    def add(self, entry: Hashable, error: Exception | None = None) -> None:
        self.entries.add(entry)
        if error is not None and (
            isinstance(error, DiskError) or not isinstance(error, ConfigError | ConflictError)
        ):
            self.failure = "".join(traceback.format_exception_only(error)).strip()

    def has(self, option: Option) -> bool:
        if not self.entries or option.span is None:
            return False
        modules = [call.module for call in option.span.calls]
        return any((offer, module) in self.entries for offer in option.offers for module in modules)


class _Move(NamedTuple):
    """An option, with the gradients in its peak. `lasting` bytes count at every block, also earlier ones."""

    end: int
    kept: float
    lasting: float
    peak: float
    gradients: float
    option: Option


class _Walk(NamedTuple):
    """The moves up to some block, as a linked list, with their totals."""

    kept: float
    lasting: float
    peak: float
    seconds: float
    reserve: float
    move: _Move | None
    before: "_Walk | None"


class _Course:
    """The blocks of all calls in a row, with the moves that begin at each."""

    def __init__(self, chains: list[Chain], options: list[list[Option]], step: StepCosts) -> None:
        self.moves: list[list[_Move]] = []
        sizes = [{each.name: each.bytes for each in chain.record.timeline.gradients} for chain in chains]
        self.gradients = step.gradient_share * sum({k: v for each in sizes for k, v in each.items()}.values())
        for index, (chain, of_chain) in enumerate(zip(chains, options, strict=True)):
            later = {name: size for each in sizes[index + 1 :] for name, size in each.items()}
            held, first = _GradientsHeld(chain.record, later, step), len(self.moves)
            self.moves += [[] for _ in range(chain.record.timeline.blocks)]
            for option in of_chain:
                gradients = self.gradients * step.accumulates + held(option)
                backward = option.backward_peak + gradients + step.update_bytes * step.frees_gradients
                forward = option.forward_peak + self.gradients * step.accumulates
                # A backward that only measures frees nothing.
                kept = option.kept * (step.backwards == 1)
                lasting = option.kept * chain.record.repeats - kept
                at_peak = gradients if backward > forward else self.gradients * step.accumulates
                move = _Move(first + option.end, kept, lasting, max(forward, backward), at_peak, option)
                self.moves[first + option.start].append(move)

    def fastest(self, room: float, width: int | None = None) -> _Walk | None:
        width = width or min(max(_STEPS_OF_A_WALK // sum(map(len, self.moves)), _FEWEST_PATHS), _MOST_PATHS)
        reached: list[list[_Walk]] = [[] for _ in range(len(self.moves) + 1)]
        reached[0].append(_Walk(0.0, 0.0, 0.0, 0.0, 0.0, None, None))
        for start, moves in enumerate(self.moves):
            paths, reached[start] = _front(reached[start], width), []
            for move in moves if paths else ():
                option, onward = move.option, reached[move.end]
                for path in paths:
                    peak = max(path.peak, path.kept + move.peak)
                    lasting = path.lasting + move.lasting + max(0.0, option.reserve - path.reserve)
                    if peak + lasting <= room:
                        seconds, reserve = path.seconds + option.seconds, max(path.reserve, option.reserve)
                        onward.append(
                            _Walk(path.kept + move.kept, lasting, peak, seconds, reserve, move, path)
                        )
        return min(reached[-1], key=lambda path: path.seconds, default=None)

    def plain(self) -> _Walk:
        """Each block's first move is the one that adds no strategy."""
        path = _Walk(0.0, 0.0, 0.0, 0.0, 0.0, None, None)
        for move, *_ in self.moves:
            reserve, peak = max(path.reserve, move.option.reserve), max(path.peak, path.kept + move.peak)
            lasting, seconds = path.lasting + move.lasting + reserve - path.reserve, move.option.seconds
            path = _Walk(path.kept + move.kept, lasting, peak, path.seconds + seconds, reserve, move, path)
        return path

    def lowest(self) -> _Walk:
        best, low = self.plain(), 0.0
        while (high := best.peak + best.lasting) - low > max(1.0, _PRECISION * high):
            found = self.fastest(middle := (low + high) / 2, width=2)
            best, low = (best, middle) if found is None else (found, low)
        return best


def _front(paths: list[_Walk], width: int) -> list[_Walk]:
    """An even spread of the paths that no other beats, and the one with the most room below its peak."""
    front: list[_Walk] = []
    for path in sorted(paths, key=lambda path: (path.kept + path.lasting, path.seconds)):
        if not front or path.seconds < front[-1].seconds:
            front.append(path)
    if len(front) > width:
        front = [front[index * (len(front) - 1) // (width - 1)] for index in range(width)]
    roomiest = min(paths, key=lambda path: (path.peak + path.lasting, path.kept), default=None)
    return front if roomiest is None or any(each is roomiest for each in front) else [*front, roomiest]


class _GradientsHeld:
    """The parameters' gradients during an option's backward, beyond those of earlier micro-batches.

    Autograd sums the parts that several calls give a parameter before it adds them to an earlier gradient.
    """

    def __init__(self, record: CallRecord, of_later_calls: dict[str, int], step: StepCosts) -> None:
        self._step, blocks = step, record.timeline.blocks
        # A gradient is there from the block that begins it, down to the first block or until it is used.
        self._whole, self._chunked = np.zeros((2, blocks + 1)), np.zeros((2, blocks + 1))
        self._largest, names = np.zeros(blocks), {each.name for each in record.timeline.gradients}
        unadded = (size for name, size in of_later_calls.items() if name in names or not step.accumulates)
        self._base = 0.0 if step.frees_gradients else sum(unadded)
        for each in record.timeline.gradients:
            is_repeated = record.repeats > 1 or each.name in of_later_calls
            if step.accumulates or is_repeated:  # A new part is made whole before it is added.
                self._largest[each.begun] = max(self._largest[each.begun], each.bytes)
            if each.name in of_later_calls and not step.frees_gradients:
                continue
            if step.accumulates and not is_repeated:
                continue
            is_chunked = each.name in step.never_whole and each.begun == each.complete and not is_repeated
            totals = self._chunked if is_chunked else self._whole
            totals[0, each.complete + 1 if step.frees_gradients and not is_repeated else 0] += each.bytes
            totals[1, blocks - 1 if is_repeated else each.begun + 1] += each.bytes
        self._whole, self._chunked = (
            np.cumsum(each, axis=1).tolist() for each in (self._whole, self._chunked)
        )

    def __call__(self, option: Option) -> float:
        held = float(self._largest[option.start : option.end].max())
        # A strategy that runs a block again hands over all of the block's gradients at once.
        for lasting, begun in (self._whole, *[self._chunked] * bool(option.offers)):
            held += lasting[option.end] - begun[option.start]
        return (held + self._base) * self._step.gradient_share


class Solver:
    """The plans for one situation.

    Args:
        given: The user's strategies.
        margin: How much more than calculated the activations may take.
        fixed: If it is too late to change more than the forward, the other settings that are in use.
        more: Offers beside the registered ones.
    """

    def __init__(
        self,
        situation: Situation,
        step: StepCosts,
        given: Sequence[Strategy],
        ruled_out: RuledOut,
        margin: float = 0.0,
        fixed: Mapping[Offer, Setting] | None = None,
        more: Sequence[Offer] = (),
    ) -> None:
        self._situation, self._step, self._ruled_out, self._margin = situation, step, ruled_out, margin
        self._fixed = fixed or {}
        self._given: list[tuple[Offer, Setting]] = []
        self._offers: dict[Offer, list[Setting]] = {}
        for offer in sorted([*OFFERS, *more], key=lambda offer: offer.rank):
            own = [each for each in given if isinstance(each, offer.kind)]
            self._given += [(offer, found) for each in own if (found := offer.setting_for(each, situation))]
            if offer in self._fixed:
                self._offers[offer] = [self._fixed[offer]]
            elif not own and offer not in ruled_out.entries:
                self._offers[offer] = [
                    each for each in offer.settings(situation) if fixed is None or not each.step
                ]
        self._chains: dict[Hashable, list[Chain]] = {}
        self._options: dict[Hashable, list[list[Option]]] = {}
        self._courses: dict[Hashable, _Course] = {}
        self._too_little: dict[_Course, float] = {}

    def plain(self) -> Solution:
        """The step with nothing added that can be left out."""
        settings = next(self._combinations(Reluctance.NONE))
        return self._solution(settings, self._course(settings, None).plain())

    def fastest(self, limit: float, most: Reluctance = Reluctance.LAST_RESORT) -> Solution | None:
        """None if nothing fits."""
        if (plain := self.plain()).peak <= limit:
            return plain
        for level in (each for each in Reluctance if each <= most):
            best = None
            fitted: dict[Hashable, float] = {}
            for seconds, settings in sorted(self._timed(level), key=lambda pair: pair[0]):
                if best is not None and seconds >= best.seconds:
                    break
                # Where a plan fits already, a setting that frees only a little more is not worth its time.
                of_forward, fixed = self._of_forward(settings), self._fixed_bytes(settings)
                if fitted.get(of_forward, math.inf) - fixed < _WORTHWHILE * (limit - fixed):
                    continue
                if (found := self._fastest_with(settings, level, limit)) is not None:
                    fitted[of_forward] = fixed
                best = found if found and (best is None or found.seconds < best.seconds) else best
            if best is not None:
                return best
        return None

    def smallest(self, most: Reluctance = Reluctance.LAST_RESORT) -> Solution:
        """The lowest peak. Only the strongest setting of each offer can give that."""
        lowest: dict[_Course, _Walk] = {}
        found = []
        for settings in self._combinations(most, strongest_only=True):
            if (course := self._course(settings, most)) not in lowest:
                lowest[course] = course.lowest()
            found.append(self._solution(settings, lowest[course]))
        return min(found, key=lambda each: (each.peak, each.seconds))

    def peak_without(self, solution: Solution, offer: Offer) -> int:
        """The plan's peak with one of its strategies taken away."""
        settings = tuple((each, setting) for each, setting in solution.uses if setting and each is not offer)
        left = {
            (each.span.name, each.argument, *(o for o in each.offers if o is not offer))
            for each in solution.options
            if each.span
        }
        chains = self._chains_with(settings)
        options = [
            [each for each in found if not each.span or (each.span.name, each.argument, *each.offers) in left]
            for found in (self._options_of(chain, settings, Reluctance.LAST_RESORT) for chain in chains)
        ]
        return self._solution(settings, _Course(chains, options, self._step_with(settings)).lowest()).peak

    def _fastest_with(self, settings: _Settings, level: Reluctance, limit: float) -> Solution | None:
        step = self._step_with(settings)
        room = (limit - sum(step.held.values())) / (1 + self._margin)
        if room <= 0 or self._update_peak(settings, step) > limit:
            return None
        if room <= self._too_little.get(course := self._course(settings, level), 0.0):
            return None
        if (path := course.fastest(room)) is None:
            self._too_little[course] = room
            return None
        return self._solution(settings, path)

    def _combinations(self, level: Reluctance, strongest_only: bool = False) -> Iterator[_Settings]:
        choices = []
        for offer, offered in self._offers.items():
            allowed = [(offer, each) for each in offered if each.reluctance <= level or offer in self._fixed]
            lasts = any(isinstance(each, offer.kind) for each in self._situation.lasting)
            is_needed = allowed and (lasts or offer in self._fixed)
            choices.append([*[None] * (not is_needed), *allowed[-1 if strongest_only else 0 :]])
        for combination in product(*choices):
            settings = tuple(filter(None, combination))
            if not ((step := self._step_with(settings)).accumulates and step.frees_gradients and settings):
                yield settings

    def _timed(self, level: Reluctance) -> Iterator[tuple[float, _Settings]]:
        return ((self._seconds(settings), settings) for settings in self._combinations(level))

    def _all(self, settings: _Settings) -> list[Setting]:
        return [each for _, each in sorted((*self._given, *settings), key=lambda pair: pair[0].rank)]

    def _step_with(self, settings: _Settings) -> StepCosts:
        step = self._step
        for setting in self._all(settings):
            step = setting.step(step) if setting.step else step
        seen = None if step.frees_gradients else self._situation.seen_update_bytes.get(step.is_update_chunked)
        return step if seen is None else replace(step, update_bytes=seen, is_update_guessed=False)

    def _chains_with(self, settings: _Settings) -> list[Chain]:
        changes = tuple(each.record for each in self._all(settings) if each.record)
        if changes not in self._chains:
            records = self._situation.records
            for change in changes:
                records = list(map(change, records))
            self._chains[changes] = [Chain(each, self._situation, self._step) for each in records]
        return self._chains[changes]

    def _seconds(self, settings: _Settings) -> float:
        """The step's time without any option. Backward takes twice as long as forward."""
        step, chains = self._step_with(settings), self._chains_with(settings)
        forward = sum(each.seconds(0, each.record.timeline.blocks) * each.record.repeats for each in chains)
        gradients = sum(each.gradient_bytes(0, each.record.timeline.blocks) for each in chains)
        update = step.update_seconds + _UPDATE_TRAFFIC * gradients / self._situation.bandwidth
        return (
            step.passes * forward * (1 + 2 * step.backwards)
            + update
            + sum(each.seconds for each in self._all(settings))
        )

    def _of_forward(self, settings: _Settings) -> tuple[Setting, ...]:
        return tuple(each for each in self._all(settings) if each.record or each.option)

    def _fixed_bytes(self, settings: _Settings) -> float:
        step = self._step_with(settings)
        return sum(step.held.values()) + (
            0.0 if step.frees_gradients else self._course(settings, None).gradients
        )

    def _update_peak(self, settings: _Settings, step: StepCosts) -> float:
        gradients = 0.0 if step.frees_gradients else self._course(settings, None).gradients
        outputs = step.holds_output * sum(each.record.output_bytes for each in self._chains_with(settings))
        return sum(step.held.values()) + max(gradients + step.update_bytes + outputs, step.between_bytes)

    def _course(self, settings: _Settings, level: Reluctance | None) -> _Course:
        """With no `level`, it has only the options that add no strategy."""
        step = self._step_with(settings)
        of_forward = self._of_forward(settings), level
        key = of_forward, step.accumulates, step.frees_gradients and step.update_bytes, step.gradient_share
        if key not in self._courses:
            chains = self._chains_with(settings)
            if of_forward not in self._options:
                self._options[of_forward] = [self._options_of(each, settings, level) for each in chains]
            self._courses[key] = _Course(chains, self._options[of_forward], step)
        return self._courses[key]

    def _options_of(self, chain: Chain, settings: _Settings, level: Reluctance | None) -> list[Option]:
        options = [chain.plain(index, index + 1) for index in range(chain.record.timeline.blocks)]
        if level is not None:
            offers = [offer for offer in self._offers if offer not in dict(settings)]
            own = [each for offer in offers for each in offer.options(chain)]
            plain = [chain.plain(span.start, span.end, span) for span in chain.spans if len(span.calls) == 1]
            variants = [offer.variant(chain, each) for offer in offers for each in (*plain, *own)]
            offered = (each for each in (*own, *variants) if each is not None)
            options += [
                each for each in offered if each.reluctance <= level and not self._ruled_out.has(each)
            ]
        for setting in self._all(settings):
            options = [setting.option(chain, each) for each in options] if setting.option else options
        return options

    def _solution(self, settings: _Settings, path: _Walk) -> Solution:
        step, links = self._step_with(settings), []
        link: _Walk | None = path
        while link is not None and link.move is not None and link.before is not None:
            links.append((link.before.kept + link.move.peak, link.move))
            link = link.before
        options = tuple(move.option for _, move in reversed(links))
        highest = max(links, key=lambda pair: pair[0])[1]
        held, chains = sum(step.held.values()), self._chains_with(settings)
        pass_peak, update_peak = held + path.peak + path.lasting, self._update_peak(settings, step)
        breakdown = {"gradients": highest.gradients, **step.held}
        breakdown["activations"] = (path.peak + path.lasting) * (1 + self._margin) - highest.gradients
        if update_peak > sum(breakdown.values()):
            breakdown["gradients"] = 0.0 if step.frees_gradients else self._course(settings, None).gradients
            breakdown["other"] += step.update_bytes
            breakdown["activations"] = 0.0
            breakdown["activations"] = max(0.0, update_peak - sum(breakdown.values()))
        uses, strategies = self._strategies(settings, options)
        loss = options[-1]
        return Solution(
            strategies,
            uses,
            options,
            step,
            self._seconds(settings)
            + step.passes * path.seconds * max(each.record.repeats for each in chains),
            {name: math.floor(size) for name, size in breakdown.items()},
            update_peak - step.update_bytes * step.is_update_guessed,
            pass_peak,
            path.kept + path.lasting,
            max(loss.forward_peak, loss.backward_peak) - chains[-1].carried[-1],
            (sum(each.offloaded for each in options), any(each.option for each in self._all(settings))),
        )

    def _strategies(
        self, settings: _Settings, options: Sequence[Option]
    ) -> tuple[tuple[tuple[Offer, Setting | None], ...], tuple[Strategy, ...]]:
        uses: list[tuple[Offer, Setting | None]] = []
        strategies = []
        for offer in self._offers:
            if (setting := dict(settings).get(offer)) is not None:
                uses.append((offer, setting))
                strategies.append(setting.strategy)
            names: defaultdict[Hashable, dict[str, None]] = defaultdict(dict)
            for each in options:
                if each.span is not None and offer in each.offers:
                    names[each.argument if each.offers[0] is offer else None][each.span.name] = None
            uses += [(offer, None)] * len(names)
            strategies += [offer.strategy(list(chosen), argument) for argument, chosen in names.items()]
        return tuple(uses), tuple(strategies)
