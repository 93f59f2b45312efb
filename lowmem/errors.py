"""The errors, and checks of arguments. Each message says what happened, why, and what to do."""

import functools
import inspect
from numbers import Integral, Real
from typing import Any, TypeVar

_Class = TypeVar("_Class", bound=type)


class LowmemError(Exception):
    """Base of every error that lowmem raises."""


class ConfigError(LowmemError):
    """An argument, batch or loss that lowmem cannot work with."""


class ConflictError(LowmemError):
    """Two strategies or settings that cannot be used together."""


class BudgetError(LowmemError):
    """No plan fits the budget. `minimum_bytes` is the smallest budget that one does."""

    def __init__(self, message: str, minimum_bytes: int = 0) -> None:
        super().__init__(message)
        self.minimum_bytes = minimum_bytes


class BlockRefused(ConfigError):
    """A strategy cannot be used on `block`, one of the modules that it was given."""

    def __init__(self, message: str, block: object = None) -> None:
        super().__init__(message)
        self.block = block


class DamagedFile(ConfigError):
    """A file that is cut short, altered or of another kind."""


class DiskError(ConfigError):
    """A folder for offloaded or temporary tensors is full, missing or unusable."""


class ArgumentError(ConfigError, TypeError):
    """An argument that was given by position, where it needs its name or has no place."""


class LowmemWarning(UserWarning):
    """Training goes on, but saves nothing or differs from the plain loop."""


HALF_UPDATED = (
    "The step failed in the middle of an update, so some weights have been updated and others have not, "
    "and repeating it would update the first twice. Load the last saved state."
)


def is_repeatable(error: BaseException) -> bool:
    """Whether the step that raised it has changed no weight."""
    return HALF_UPDATED not in getattr(error, "__notes__", ())


def require_count(name: str, value: object) -> None:
    """Accept None or a whole number from 1 up."""
    if value is not None and (isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1):
        raise ConfigError(
            f"{name} is {value!r}, but it is a count. Give a whole number from 1 up, or leave it out."
        )


def require_function(name: str, value: object) -> None:
    """Accept None or something to call."""
    require_instance(name, value)
    if value is not None and not callable(value):
        raise ConfigError(f"{name} is {value!r}, which cannot be called. Pass a function or a module.")


def require_instance(name: str, value: object) -> None:
    if isinstance(value, type):
        raise ConfigError(
            f"{name} is the class {value.__name__}, where an instance belongs. "
            f"Build one by calling it: {value.__name__}(...)."
        )


def explains_positions(kind: _Class) -> _Class:
    """Make a class answer too many positional arguments with the call that was probably meant."""
    init = vars(kind)["__init__"]
    _, *parameters = inspect.signature(init).parameters.values()
    by_position = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    by_name = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]

    @functools.wraps(init)
    def checked(self: Any, /, *args: Any, **kwargs: Any) -> None:
        if len(args) > len(by_position):
            raise ArgumentError(_advice_on_positions(type(self).__name__, by_position, by_name, args))
        init(self, *args, **kwargs)

    kind.__init__ = checked  # type: ignore[misc]
    return kind


def _advice_on_positions(name: str, by_position: list[str], by_name: list[str], args: tuple[Any, ...]) -> str:
    shown = [repr(each) if isinstance(each, int | float | str | None) else "..." for each in args]
    first, extra = shown[: len(by_position)], shown[len(by_position) :]
    if not by_name:
        takes = f"only {' and '.join(by_position)}" if by_position else "no arguments"
        return (
            f"{name} takes {takes}. Write {name}({', '.join(first)}), "
            "and give the model and the optimizer to Trainer or lowmem.apply."
        )
    named = [f"{key}={value}" for key, value in zip(by_name, extra, strict=False)]
    calls = [named]
    if len(args) == 1 and len(by_name) > 1:  # Nothing tells which of the first two a lone value is for.
        calls.append([f"{by_name[1]}={extra[0]}"])
    fixes = " or ".join(f"{name}({', '.join([*first, *call])})" for call in calls)
    return f"{name} takes {', '.join(by_name)} by name only. Write {fixes}."


def require_share(share: object, what: str) -> float:
    """It is returned as a float, since NumPy's numbers have a repr that cannot be pasted."""
    if isinstance(share, bool) or not (isinstance(share, Real) and 0 < float(share) <= 1):
        raise ConfigError(
            f"share is {share!r}. Give the part of the {what} to offload, above 0 and at most 1, or "
            "leave it out to offload all."
        )
    return float(share)
