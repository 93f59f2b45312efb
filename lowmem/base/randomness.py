"""Captures every source of random numbers that a model could draw from."""

import random
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from lowmem.base import devices
from lowmem.base.nested import map_leaves


def generator_types() -> tuple[type, ...]:
    numpy_random = sys.modules.get("numpy.random")
    from_numpy = (numpy_random.Generator, numpy_random.RandomState) if numpy_random else ()
    return (torch.Generator, random.Random, *from_numpy)


def global_generators() -> list[Any]:
    """Python's and NumPy's, which are modules with a generator's methods."""
    return [source for source in (random, sys.modules.get("numpy.random")) if source is not None]


def has_cudnn_dropout(module: torch.nn.Module) -> bool:
    """Whether cuDNN would draw its masks, from a state that it seeds anew when the generator is set."""
    return (
        isinstance(module, torch.nn.RNNBase)
        and module.training
        and module.dropout > 0
        and module.num_layers > 1
    )


class RandomState:
    """The state, now, of torch's generators on some devices and of any other generators given."""

    def __init__(self, on: Iterable[torch.device], generators: Iterable[Any]) -> None:
        self._devices = {devices.CPU, *on}
        self._generators = [each for each in generators if not isinstance(each, random.SystemRandom)]
        self._of_devices = {device: devices.get_rng_state(device) for device in self._devices}
        self._of_generators = [generator_state(each) for each in self._generators]

    def restore(self) -> None:
        for device, state in self._of_devices.items():
            devices.set_rng_state(device, state)
        for generator, state in zip(self._generators, self._of_generators, strict=True):
            _set_generator_state(generator, state)

    def state_dict(self) -> dict[str, Any]:
        """Plain lists and tensors, which load with weights_only."""
        pairs = zip(self._labels(), self._of_generators, strict=True)
        return {
            **{device.type: state for device, state in self._of_devices.items()},
            **{label: map_leaves(without_numpy, state) for label, state in pairs},
        }

    def load_state_dict(self, saved: dict[str, Any]) -> "RandomState":
        """Take on what was saved for the same kinds of device and generator. `restore` then applies it."""
        self._of_devices = {device: saved.get(device.type, own) for device, own in self._of_devices.items()}
        pairs = zip(self._labels(), self._of_generators, strict=True)
        self._of_generators = [saved.get(label, own) for label, own in pairs]
        return self

    def _labels(self) -> Iterator[str]:
        seen: Counter[str] = Counter()
        for each in self._generators:
            kind = getattr(each, "__name__", None) or f"{type(each).__name__}{getattr(each, 'device', '')}"
            kind = kind.partition(":")[0]  # Which GPU it is on does not matter.
            seen[kind] += 1
            yield f"{kind}#{seen[kind]}"

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Draw the same numbers again inside, and carry on afterwards as if none had been drawn."""
        present = RandomState(self._devices, self._generators)
        self.restore()
        try:
            yield
        finally:
            present.restore()


def draws_undone() -> AbstractContextManager[None]:
    """Undo draws from Python's generator. Importing rich makes one, which would shift a seeded run."""
    return RandomState((), [random]).rewound()


def reseed(*salt: int) -> None:
    """Move the global generators to a stream of their own, which follows from their state and `salt`."""
    seed = random.Random(repr((int(torch.randint(2**62, (), device="cpu")), salt))).getrandbits(32)
    torch.manual_seed(seed)
    for source in global_generators():
        source.seed(seed)


def generator_state(source: Any) -> Any:
    if hasattr(type(source), "bit_generator"):
        return source.bit_generator.state
    if hasattr(source, "getstate"):
        return source.getstate()
    return source.get_state() if isinstance(source, torch.Generator) else source.get_state(legacy=False)


def _set_generator_state(source: Any, state: Any) -> None:
    if hasattr(type(source), "bit_generator"):
        source.bit_generator.state = state
    elif hasattr(source, "getstate"):
        source.setstate(state)
    elif isinstance(state, dict):  # NumPy reads a list twenty times as fast as its own array.
        source.set_state(
            {**state, "state": {key: without_numpy(each) for key, each in state["state"].items()}}
        )
    else:
        source.set_state(state)


def without_numpy(leaf: Any) -> Any:
    return leaf.tolist() if type(leaf).__module__ == "numpy" else leaf
