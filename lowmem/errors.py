"""The errors, and checks of arguments. Each message says what happened, why, and what to do."""

from numbers import Integral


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


class DamagedFile(ConfigError):
    """A file that is cut short, altered or of another kind."""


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
