"""Errors and warnings. Each message says what happened, why, and what to do."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Integral
from pathlib import Path

import torch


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

    _inexact = False  # Whether it says that an exact strategy is not exact for this model or loss.


_LIBRARIES = (str(Path(__file__).parent), str(Path(torch.__file__).parent), contextlib.__file__)
_given: ContextVar[tuple[set[str], bool] | None] = ContextVar("given", default=None)
_muted: ContextVar[tuple[str, ...]] = ContextVar("muted", default=())


@contextmanager
def without_repeating(given: set[str], *, quiet: bool = False) -> Iterator[None]:
    """Inside, a warning that is already in `given` is dropped, and a new one is added to it.

    `quiet` drops them all, for a process whose warnings the main one gives too.
    """
    token = _given.set((given, quiet))
    try:
        yield
    finally:
        _given.reset(token)


@contextmanager
def with_every_warning() -> Iterator[None]:
    """For a trial, whose warnings must neither be dropped as repeats nor count as given."""
    given, muted = _given.set(None), _muted.set(())
    try:
        yield
    finally:
        _given.reset(given)
        _muted.reset(muted)


@contextmanager
def muting(*beginnings: str) -> Iterator[None]:
    token = _muted.set(beginnings)
    try:
        yield
    finally:
        _muted.reset(token)


def warn(message: str, *, inexact: bool = False) -> None:
    """Warn at the user's own line, however deep inside lowmem the cause was seen."""
    if message.startswith(_muted.get()):
        return
    if (settings := _given.get()) is not None:
        given, quiet = settings
        if quiet or message in given:
            return
        given.add(message)
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame, level = frame.f_back, level + 1
    warning = LowmemWarning(message)
    warning._inexact = inexact
    warnings.warn(warning, stacklevel=level)


class WarnOnce:
    """Gives each topic's warning a single time."""

    def __init__(self, *, inexact: bool = False) -> None:
        self._inexact = inexact
        self.given: set[str] = set()

    def __call__(self, topic: str, message: str) -> None:
        if topic not in self.given:
            self.given.add(topic)
            warn(message, inexact=self._inexact)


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
