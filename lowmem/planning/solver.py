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
from typing import Any

from lowmem.core.chain import Chain
from lowmem.core.options import OFFERS, Offer, Option, Reluctance, Setting, Situation, StepCosts
from lowmem.core.strategy import Strategy
from lowmem.errors import ConfigError, ConflictError, DiskError
from lowmem.planning.course import Course, Walk

_WORTHWHILE = 0.1
# A plan that is this slow gives way to a more doubtful one that takes this share of its time.
_SLOW, _MUCH_FASTER = 3.0, 0.6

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
        samples: How many the batch has.
        loss_share: The part that is there at once of what the user's loss was learned to take.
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
    samples: int
    loss_share: float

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
            effects = (offer.setting_for(each, situation) for each in own if not situation.infers)
            self._given += [(offer, each) for each in effects if each]
            if offer in self._fixed:
                self._offers[offer] = [self._fixed[offer]]
            elif (
                not own and offer not in ruled_out.entries and (offer.helps_inference or not situation.infers)
            ):
                settings = () if situation.infers else offer.settings(situation)
                self._offers[offer] = [each for each in settings if fixed is None or not each.step]
        self._chains: dict[Hashable, list[Chain]] = {}
        self._options: dict[Hashable, list[list[Option]]] = {}
        self._courses: dict[Hashable, Course] = {}
        self._too_little: dict[Course, float] = {}

    def plain(self) -> Solution:
        """The step with nothing added that can be left out."""
        settings = next(self._combinations(Reluctance.NONE))
        return self._solution(settings, self._course(settings, None).plain())

    def fastest(self, limit: float, most: Reluctance = Reluctance.LAST_RESORT) -> Solution | None:
        """None if nothing fits."""
        if (plain := self.plain()).peak <= limit:
            return plain
        best = None
        for level in (each for each in Reluctance if each <= most):
            if best is not None and (best.seconds < _SLOW * plain.seconds or level > Reluctance.DOUBTFUL):
                break
            to_beat = math.inf if best is None else _MUCH_FASTER * best.seconds
            best = self._fastest_at(level, limit, to_beat) or best
        return best

    def _fastest_at(self, level: Reluctance, limit: float, to_beat: float) -> Solution | None:
        best = None
        fitted: dict[Hashable, float] = {}
        for seconds, settings in sorted(self._timed(level), key=lambda pair: pair[0]):
            if seconds >= to_beat:
                break
            # Where a plan fits already, a setting that frees only a little more is not worth its time.
            of_forward, fixed = self._of_forward(settings), self._fixed_bytes(settings)
            if fitted.get(of_forward, math.inf) - fixed < _WORTHWHILE * (limit - fixed):
                continue
            if (found := self._fastest_with(settings, level, limit)) is not None:
                fitted[of_forward] = fixed
                if found.seconds < to_beat:
                    best, to_beat = found, found.seconds
        return best

    def smallest(self, most: Reluctance = Reluctance.LAST_RESORT) -> Solution:
        """The lowest peak. Only the strongest setting of each offer can give that."""
        lowest: dict[Course, Walk] = {}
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
        return self._solution(settings, Course(chains, options, self._step_with(settings)).lowest()).peak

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
            if any(each.comes_last for _, each in settings) and not self._is_spent(combination, choices):
                continue
            if not ((step := self._step_with(settings)).accumulates and step.frees_gradients and settings):
                yield settings

    def _is_spent(self, combination: Sequence[Any], choices: Sequence[Sequence[Any]]) -> bool:
        """Whether each offer that offloads for good is at its strongest, but for one that comes last."""
        return all(
            chosen is offered[-1]
            or not offer.offloads
            or not offer.lasts
            or (chosen and chosen[1].comes_last)
            for offer, chosen, offered in zip(self._offers, combination, choices, strict=True)
        )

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
        """The step's time without any option."""
        step, chains = self._step_with(settings), self._chains_with(settings)
        gradients = sum(each.gradient_bytes(0, each.record.timeline.blocks) for each in chains)
        in_backward = step.update_seconds * step.frees_gradients
        update = (
            step.update_seconds - in_backward + step.update_traffic * gradients / self._situation.bandwidth
        )
        one_pass = self._situation.together(
            self._pass_seconds(settings, step), step.host_seconds + in_backward
        )
        if step.streaming_seconds:
            one_pass = self._situation.together(one_pass, step.streaming_seconds)
        return step.passes * one_pass + update + sum(each.seconds for each in self._all(settings))

    def _pass_seconds(self, settings: _Settings, step: StepCosts) -> float:
        """Backward takes twice as long as forward."""
        chains = self._chains_with(settings)
        forward = sum(each.seconds(0, each.record.timeline.blocks) * each.record.repeats for each in chains)
        return forward * (1 + 2 * step.backwards)

    def _of_forward(self, settings: _Settings) -> Hashable:
        return tuple((each.record, each.option) for each in self._all(settings) if each.record or each.option)

    def _fixed_bytes(self, settings: _Settings) -> float:
        step = self._step_with(settings)
        return sum(step.held.values()) + (
            0.0 if step.frees_gradients else self._course(settings, None).gradients
        )

    def _update_peak(self, settings: _Settings, step: StepCosts) -> float:
        gradients = 0.0 if step.frees_gradients else self._course(settings, None).gradients
        outputs = step.holds_output * sum(each.record.output_bytes for each in self._chains_with(settings))
        return sum(step.held.values()) + max(gradients + step.update_bytes + outputs, step.between_bytes)

    def _course(self, settings: _Settings, level: Reluctance | None) -> Course:
        """With no `level`, it has only the options that add no strategy."""
        step = self._step_with(settings)
        of_forward = self._of_forward(settings), level
        key: Hashable = (
            of_forward,
            step.accumulates,
            step.frees_gradients and step.update_bytes,
            step.gradient_share,
        )
        link_is_busy = bool(step.streaming_seconds) and self._link_is_busy(settings, step)
        key = key, step.parked, step.never_formed, link_is_busy
        if key not in self._courses:
            chains = self._chains_with(settings)
            if of_forward not in self._options:
                self._options[of_forward] = [self._options_of(each, settings, level) for each in chains]
            options = self._options[of_forward]
            if link_is_busy:
                options = [list(map(self._behind_the_weights, each)) for each in options]
            self._courses[key] = Course(chains, options, step)
        return self._courses[key]

    def _link_is_busy(self, settings: _Settings, step: StepCosts) -> bool:
        """Whether a GPU waits for its weights in any case."""
        is_gpu = self._situation.context.device.type == "cuda"
        return is_gpu and step.streaming_seconds > self._pass_seconds(settings, step)

    def _behind_the_weights(self, option: Option) -> Option:
        """Activations come back over the same link as the weights, so no compute hides that copy."""
        return option._replace(seconds=option.seconds + option.offloaded / self._situation.link)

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

    def _solution(self, settings: _Settings, path: Walk) -> Solution:
        step, links = self._step_with(settings), []
        link: Walk | None = path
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
            max(self._situation.samples, *(each.samples for each in self._situation.records)),
            chains[-1].record.loss_share,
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
