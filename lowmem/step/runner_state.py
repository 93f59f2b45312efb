"""The saved form of a runner's state. Its keys are a released format, whatever the classes call them."""

from typing import Any, NotRequired, TypedDict, cast

from torch import Tensor

from lowmem.core.strategy import Stateful, Strategy
from lowmem.errors import ConfigError
from lowmem.loss.counts import Guard
from lowmem.step.window import AccumulationWindow, RunningLoss

VERSION = 1


class SavedLoss(TypedDict):
    """The loss of the micro-batches so far. `RunningLoss` explains its fields, in this order."""

    weighted_sum: Tensor | float
    total_weight: float
    constant: float | None
    pieces: int
    guard: NotRequired[list[float] | None]  # A clamped divisor's excess, offset and floor.


class SavedWindow(TypedDict):
    """An accumulation window. Between updates it is empty."""

    tally: SavedLoss
    batches: int
    samples: int
    unit: float  # The gradients are those of the weighted sum of the losses, divided by this.
    scalars: dict[str, list[Any]]  # Each logged name's sum, and its count of samples.


class RunnerState(TypedDict):
    """What `Runner.state_dict` returns."""

    version: int
    updates: int
    scaler: dict[str, Any] | None  # The state dict of torch's GradScaler.
    strategies: dict[str, dict[str, Any]]  # By class name, with "#1", "#2" and so on where that repeats.
    window: SavedWindow
    gradients: list[Tensor | None]  # In the optimizer's order. It is empty between updates.
    bucket_unit: NotRequired[float]  # Only several processes have one, and earlier releases had none.


def require_runner_state(state: Any) -> RunnerState:
    if not isinstance(state, dict) or state.get("version") != VERSION:
        raise ConfigError(
            f"This is not a runner's state of version {VERSION}. Pass what Runner.state_dict() "
            "returned, and upgrade lowmem if a newer release saved it."
        )
    return cast(RunnerState, state)


def saved_window(window: AccumulationWindow) -> SavedWindow:
    loss = window.read().running
    return SavedWindow(
        tally=SavedLoss(
            weighted_sum=loss.weighted_sum,
            total_weight=loss.total_share,
            constant=loss.constant,
            pieces=loss.micro_batches,
            guard=list(loss.guard) if loss.guard else None,
        ),
        batches=window.batches,
        samples=window.samples,
        unit=window.unit,
        scalars={name: list(entry) for name, entry in window.scalars.items()},
    )


def loaded_window(saved: SavedWindow) -> AccumulationWindow:
    loss = saved["tally"]
    running = RunningLoss(loss["weighted_sum"], loss["total_weight"], loss["constant"], loss["pieces"])
    running.guard = Guard(*guard) if (guard := loss.get("guard")) else None
    scalars = {name: list(entry) for name, entry in saved["scalars"].items()}
    return AccumulationWindow(running, saved["batches"], saved["samples"], saved["unit"], scalars)


def load_gradients(saved: list[Tensor | None], parameters: list[Tensor], same_scaling: bool) -> None:
    fits = len(saved) == len(parameters) and all(
        gradient is None or gradient.shape == p.shape for gradient, p in zip(saved, parameters, strict=True)
    )
    if not (fits and same_scaling):
        raise ConfigError(
            "The state holds gradients of an unfinished update, made with other parameters or another "
            "precision. Load it under the same set-up, or call flush() before saving."
        )
    for parameter, gradient in zip(parameters, saved, strict=True):
        parameter.grad = None if gradient is None else gradient.to(parameter, copy=True)


def by_saved_name(states: list[tuple[Strategy, Stateful]]) -> dict[str, Stateful]:
    names = [type(strategy).__name__ for strategy, _ in states]
    return {
        name if names.count(name) == 1 else f"{name}#{names[: index + 1].count(name)}": state
        for index, (name, (_, state)) in enumerate(zip(names, states, strict=True))
    }


def load_strategy_states(saved: dict[str, dict[str, Any]], states: list[tuple[Strategy, Stateful]]) -> None:
    # Release 0.1 saved one state for each class: that of the instance whose repr sorts last.
    unnumbered = {
        type(each).__name__: state for each, state in sorted(states, key=lambda pair: repr(pair[0]))
    }
    for name, state in (unnumbered | by_saved_name(states)).items():
        if name in saved:
            state.load_state_dict(saved[name])
