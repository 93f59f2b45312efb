"""What lowmem notices while training goes on. Code reads a finding's type and fields, and never its text."""

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from lowmem.errors import LowmemWarning


@dataclass(frozen=True)
class NoSaving:
    """A strategy saves next to nothing on this model."""

    strategy: object
    reason: str

    def __str__(self) -> str:
        return f"{self.strategy!r} saves next to nothing: {self.reason}"


@dataclass(frozen=True)
class NotSplit:
    """A strategy that splits batches was given one too small to split."""

    strategy: object

    def __str__(self) -> str:
        return (
            f"{self.strategy!r} saves nothing, since it runs this batch whole. "
            "Set micro_batch_size below the batch size, or steps above 1."
        )


@dataclass(frozen=True)
class Inexact:
    """An exact strategy is not exact for this model or loss."""

    cause: str
    remedy: str
    strategy: object = None

    def __str__(self) -> str:
        lead = "" if self.strategy is None else f"{self.strategy!r} changes what this model learns: "
        return f"{lead}{self.cause} {self.remedy}"


Finding = NoSaving | NotSplit | Inexact | str  # A string is for the user alone, and no code acts on it.

_LIBRARIES = (str(Path(__file__).parents[1]), str(Path(torch.__file__).parent), contextlib.__file__)
_filters: ContextVar[tuple[Callable[[Finding], bool], ...]] = ContextVar("filters", default=())


def warn(finding: Finding) -> None:
    """Warn at the user's own line, however deep inside lowmem the cause was seen."""
    if not all(keeps(finding) for keeps in _filters.get()):
        return
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame, level = frame.f_back, level + 1
    warning = LowmemWarning(str(finding))
    vars(warning)["finding"] = finding
    warnings.warn(warning, stacklevel=level)


class WarnOnce:
    """Gives each topic's warning a single time."""

    def __init__(self) -> None:
        self.given: set[str] = set()

    def __call__(self, topic: str, finding: Finding) -> None:
        if topic not in self.given:
            self.given.add(topic)
            warn(finding)


@contextmanager
def warning_only_if(keeps: Callable[[Finding], bool]) -> Iterator[None]:
    """Inside, drop the findings for which `keeps` is false. The innermost filter is asked first."""
    token = _filters.set((keeps, *_filters.get()))
    try:
        yield
    finally:
        _filters.reset(token)


@contextmanager
def collecting_findings() -> Iterator[list[Finding]]:
    """For a trial that the user did not ask for. Every finding goes into the list, and nothing is shown."""
    found: list[Finding] = []

    def collect(warning: Any, *_: Any) -> None:
        found.append(getattr(warning, "finding", str(warning)))

    token = _filters.set(())
    try:
        # The warnings module carries them, since a GPU's backward runs on another thread.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            warnings.simplefilter("always", LowmemWarning)
            warnings.showwarning = collect  # type: ignore[assignment]
            yield found
    finally:
        _filters.reset(token)
