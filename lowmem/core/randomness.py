"""Captures every source of random numbers that a model could draw from."""

import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from lowmem.core import devices


def generator_types() -> tuple[type, ...]:
    numpy_random = sys.modules.get("numpy.random")
    from_numpy = (numpy_random.Generator, numpy_random.RandomState) if numpy_random else ()
    return (torch.Generator, random.Random, *from_numpy)


def global_generators() -> list[Any]:
    """Python's and NumPy's, which are modules with a generator's methods."""
    return [source for source in (random, sys.modules.get("numpy.random")) if source is not None]


class RandomState:
    """The state, now, of torch's generators on some devices and of any other generators given."""

    def __init__(self, on: Iterable[torch.device], generators: Iterable[Any]) -> None:
        self._devices, self._generators = {devices.CPU, *on}, list(generators)
        self._restorers = [
            partial(devices.set_rng_state, device, devices.get_rng_state(device)) for device in self._devices
        ]
        self._restorers += [
            _restorer(each) for each in self._generators if not isinstance(each, random.SystemRandom)
        ]

    def restore(self) -> None:
        for restore in self._restorers:
            restore()

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Draw the same numbers again inside, and carry on afterwards as if none had been drawn."""
        present = RandomState(self._devices, self._generators)
        self.restore()
        try:
            yield
        finally:
            present.restore()


def _restorer(source: Any) -> "partial[Any]":
    if hasattr(type(source), "bit_generator"):
        return partial(setattr, source.bit_generator, "state", source.bit_generator.state)
    if hasattr(source, "getstate"):
        return partial(source.setstate, source.getstate())
    restore: Callable[[Any], Any] = source.set_state
    numpy_style = not isinstance(source, torch.Generator)
    return partial(restore, source.get_state(legacy=False) if numpy_style else source.get_state())
