"""What a strategy offers to a budget. The solver knows strategies only through these types.

An `Option` is one way to run some blocks. A `Setting` holds for the whole step. A strategy's folder defines
an `Offer` that gives either, and registers it with `offered`.
"""

import enum
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

from torch import nn

from lowmem.base.devices import kind_of
from lowmem.core.record import CallRecord, RecordedCall
from lowmem.core.strategy import Context, Strategy

if TYPE_CHECKING:
    from lowmem.core.chain import Chain

_Value = TypeVar("_Value")


class Reluctance(enum.IntEnum):
    """A plan uses a higher level only if none fits with the lower ones, or only a very slow one."""

    NONE = enum.auto()
    COARSE = enum.auto()  # It acts on more blocks than it needs to.
    DOUBTFUL = enum.auto()  # It may turn out not to work, or stops compiling.
    LAST_RESORT = enum.auto()  # It draws other dropout masks, or tries the user's loss.


class NamedSpan(NamedTuple):
    """A module's call, or a run of siblings' calls, which one name stands for."""

    name: str
    calls: tuple[RecordedCall, ...]
    start: int
    end: int


class Option(NamedTuple):
    """One way to run the blocks from `start` up to `end`. No figure counts the parameters' gradients.

    Attributes:
        kept: The bytes that stay from their forward until their backward.
        forward_peak: The most bytes during their forward, beyond what earlier blocks keep.
        backward_peak: The same for their backward.
        seconds: The time that it adds to the step.
        span: The name for these blocks, if they have one.
        offers: The strategies that must be given that name.
        argument: What the first of them must be given too, such as a size.
        reserve: Bytes that its strategy may hold at any time. Only the largest of a plan counts.
        offloaded: The bytes that it keeps off the device.
        unsaved: The part of `kept` that no saved-tensor hook sees.
    """

    start: int
    end: int
    kept: float
    forward_peak: float
    backward_peak: float
    seconds: float = 0.0
    span: NamedSpan | None = None
    offers: tuple["Offer", ...] = ()
    argument: Hashable = None
    reserve: float = 0.0
    offloaded: float = 0.0
    unsaved: float = 0.0
    reluctance: Reluctance = Reluctance.NONE


@dataclass(frozen=True)
class Situation:
    """The job, as far as an offer may depend on it.

    Attributes:
        records: The calls that one forward makes.
        launch_seconds: The host's time for one operator.
        bandwidth: The bytes that the device's memory moves in a second.
        link: The bytes that leave or reach the device in a second.
        weight_bytes: Those of the model.
        time_in_16_bits: The time of arithmetic in 16 bits, against that in 32.
        runs_backward: Whether lowmem runs backward and the update, and not another loop.
        samples: How many samples the batch has, or 0 if it is too late to split it.
        moved_bytes: Those of the batch that come from the host.
        can_split: Proves that micro-batches are exact, which takes some seconds.
        may_try_loss: Whether that proof would run no code of the user's, or the user has asked for trials.
        has_users_loss: Whether code of the user's, which is not rehearsed, gets the model's output.
        drops_output: Whether that code has been seen to let go of the output before backward.
        is_differentiated: Whether the step may differentiate through the model's backward.
        compiled: The modules inside compiled code, which a wrapper would make run uncompiled.
        is_one_graph: Whether one compiled graph holds all the activations at once.
        seen_update_bytes: The temporaries that a real update took, by whether it was chunked.
        infers: Whether the call makes no graph, so that only forward counts.
        lasting: The strategies in use whose effect is too costly to undo.
    """

    context: Context
    records: Sequence[CallRecord]
    launch_seconds: float
    bandwidth: float
    link: float
    weight_bytes: int
    time_in_16_bits: float = 1.0
    runs_backward: bool = False
    samples: int = 0
    moved_bytes: int = 0
    can_split: Callable[[], bool] = lambda: False
    may_try_loss: bool = False
    clips: bool = False
    has_users_loss: bool = True
    drops_output: bool = False
    is_differentiated: bool = False
    compiled: frozenset[nn.Module] = frozenset()
    is_one_graph: bool = False
    seen_update_bytes: Mapping[bool, int] = field(default_factory=dict)
    lasting: Sequence[Strategy] = ()
    lossy: bool = False
    infers: bool = False
    known: dict[Hashable, Any] = field(default_factory=dict)

    def together(self, first: float, second: float) -> float:
        """A GPU computes while the host launches or a copy runs, so the longer of two times counts most."""
        return first + second if kind_of(self.context.device) == "cpu" else math.hypot(first, second)

    def once(self, key: Hashable, calculate: Callable[[], _Value]) -> _Value:
        """For a figure that depends on the model and the optimizer alone, and takes a walk over them."""
        if key not in self.known:
            self.known[key] = calculate()
        return self.known[key]


@dataclass(frozen=True)
class StepCosts:
    """The costs of a step that belong to no block.

    Attributes:
        held: The bytes that are there throughout, by category.
        update_bytes: The optimizer's temporaries.
        is_update_guessed: Whether that figure is a guess.
        is_update_chunked: Whether the update runs in row chunks.
        update_traffic: How many times the gradients' bytes the update reads and writes.
        update_seconds: The host's time for row chunks.
        host_seconds: More of the host's time in each pass, which a busy GPU hides.
        between_bytes: The most that the loop takes between an update and its next call of the model.
        passes: How many micro-batches run.
        backwards: How many times backward runs for each.
        accumulates: Whether earlier gradients are there during forward.
        gradient_share: The gradients' size, against that in the records.
        frees_gradients: Whether each gradient is used and freed during backward.
        never_whole: The names of the parameters whose gradient then takes no memory of its own.
        parked: The names of the parameters whose gradient leaves the device once it is complete.
        never_formed: Those among them whose gradient is never on the device whole.
        window_bytes: The part of the held weights that is room for visiting ones.
        update_window: The same, if the update brings weights through it.
        streaming_seconds: The time that weights take to travel, for each micro-batch.
        holds_output: Whether the caller keeps the model's output through backward and the update.
        unseen_outputs: How many tensors like that output it holds throughout, which `held` leaves out.
    """

    held: Mapping[str, float]
    update_bytes: float = 0.0
    is_update_guessed: bool = False
    is_update_chunked: bool = False
    update_traffic: float = 0.0
    between_bytes: float = 0.0
    update_seconds: float = 0.0
    host_seconds: float = 0.0
    passes: int = 1
    backwards: int = 1
    accumulates: bool = False
    gradient_share: float = 1.0
    frees_gradients: bool = False
    never_whole: frozenset[str] = frozenset()
    parked: frozenset[str] = frozenset()
    never_formed: frozenset[str] = frozenset()
    window_bytes: int = 0
    update_window: int = 0
    streaming_seconds: float = 0.0
    holds_output: bool = False
    unseen_outputs: int = 0

    def holding(self, category: str, size: float) -> dict[str, float]:
        return {**self.held, category: size}


@dataclass(frozen=True, eq=False)
class Setting:
    """A strategy for the whole step, with what it does to the step's costs.

    Attributes:
        step: Changes the costs that belong to no block.
        record: Changes the record of each call.
        option: Changes every option.
        seconds: Time that it adds beyond those changes.
        check: Says whether it really works. It is called only for a setting that has been chosen.
        comes_last: Whether it is worth a try only once all else that `lasts` is at its strongest.
    """

    strategy: Strategy
    step: Callable[[StepCosts], StepCosts] | None = None
    record: Callable[[CallRecord], CallRecord] | None = None
    option: Callable[["Chain", Option], Option] | None = None
    seconds: float = 0.0
    check: Callable[[], bool] | None = None
    reluctance: Reluctance = Reluctance.NONE
    comes_last: bool = False


@dataclass(frozen=True, eq=False)
class Remedy:
    """One way to use an offer that a report may advise.

    Attributes:
        offer: Its options are the ones to choose from, unless there is a `setting`.
        name: The subject of a sentence about it.
        effect: A sentence that says what it does.
        unnamed: A strategy that finds blocks as good as the chosen options by itself, and so is shorter.
        replaces: The strategy of the user's whose place it takes.
        inexact: Why it would change this model's training, though its strategy is exact.
        shrinks_state: Whether it acts on weights, gradients or the optimizer's state.
    """

    offer: "Offer"
    name: str
    effect: str
    setting: Setting | None = None
    unnamed: Strategy | None = None
    replaces: Strategy | None = None
    inexact: str = ""
    shrinks_state: bool = False
    stops_compiling: bool = False

    @property
    def strategy(self) -> Strategy | None:
        """None if it depends on the options that are chosen."""
        return self.unnamed if self.setting is None else self.setting.strategy


class Offer:
    """What one class of strategy offers. Every method is optional.

    Attributes:
        kind: That class.
        rank: Its place in a plan's list, which is also the order in which settings take effect.
        needs_trial: Whether a plan that uses it must first be rehearsed, since it may not suit the model.
        lasts: Whether its effect is too costly to undo for a smaller batch.
        offloads: Whether it may need a disk.
        precedes_model: Whether it acts on what a step does before calling the model, and so before a plan.
        helps_inference: Whether it can lower the peak of a forward without gradients.
        name: For reports, the subject of a sentence about it. By default, it is the name of `kind`.
        effect: For reports, a sentence that says what it does.
    """

    kind: ClassVar[type[Strategy]]
    rank: ClassVar[int] = 0
    needs_trial: ClassVar[bool] = False
    lasts: ClassVar[bool] = False
    offloads: ClassVar[bool] = False
    precedes_model: ClassVar[bool] = False
    helps_inference: ClassVar[bool] = False
    name: ClassVar[str] = ""
    effect: ClassVar[str] = ""

    def options(self, chain: "Chain") -> Iterable[Option]:
        """Its ways to run blocks. Each has a `span`, and this offer among its `offers`."""
        return ()

    def variant(self, chain: "Chain", option: Option) -> Option | None:
        """What it would make of the plain option for a span, or of another strategy's."""
        return None

    def strategy(self, names: Sequence[str], argument: Any) -> Strategy:
        """The strategy for the spans that were chosen with this argument."""
        raise NotImplementedError

    def settings(self, situation: Situation) -> Iterable[Setting]:
        """From the weakest to the strongest. A plan has at most one, and then none of its options."""
        return ()

    def for_trial(self, strategy: Strategy) -> Strategy:
        """What is rehearsed in its place. A rehearsal lacks the savings of the plan's other strategies."""
        return strategy

    def opening(self, context: Context, limit: int | None) -> Strategy | None:
        """What a job needs before its first plan, as to reach the device at all. "min" has no `limit`."""
        return None

    def setting_for(self, strategy: Strategy, situation: Situation) -> Setting | None:
        """The effect of an instance that the user gave, unless a rehearsal under it shows that."""
        return None

    def remedies(self, situation: Situation, given: Sequence[Strategy]) -> Iterable[Remedy]:
        """What a report may advise beside the user's strategies: its strongest setting, or its options."""
        settings = list(self.settings(situation))
        if settings or self.has_options:
            strongest = settings[-1] if settings else None
            shrinks_state = strongest is not None and strongest.step is not None
            name = self.name or self.kind.__name__
            yield Remedy(self, name, self.effect, strongest, shrinks_state=shrinks_state)

    @property
    def has_options(self) -> bool:
        return type(self).strategy is not Offer.strategy


OFFERS: list[Offer] = []
_Offer = TypeVar("_Offer", bound=type[Offer])


def offered(offer: _Offer) -> _Offer:
    OFFERS.append(offer())
    return offer
