"""Gives each process its batches of an epoch, from any point in it.

Processes that hold the same data take its batches in turn, from one order that they all share.
Data that differs between them is taken to be divided already.
"""

import copy
import hashlib
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from lowmem.core.batches import map_leaves
from lowmem.core.processes import Processes
from lowmem.core.randomness import RandomState, generator_types, global_generators, reseed

END: Any = object()


def parts_of(data: Any) -> list[Any]:
    """The data, its samplers and, last, its dataset."""
    batch_sampler = getattr(data, "batch_sampler", None)
    parts = [data, getattr(data, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None)]
    return list(
        {id(part): part for part in [*parts, getattr(data, "dataset", None)] if part is not None}.values()
    )


def generators_in(parts: Iterable[Any]) -> list[Any]:
    values = (value for part in parts for value in getattr(part, "__dict__", {}).values())
    return list(dict.fromkeys(value for value in values if isinstance(value, generator_types())))


class Dealer:
    """Attributes:
    is_divided: Whether each process holds data of its own. Known once an epoch has been opened.
    """

    def __init__(self, data: Any, processes: Processes, each_sample_once: bool) -> None:
        self._data, self._processes = data, processes
        self._by_index = (
            type(data).__iter__ is DataLoader.__iter__ and not isinstance(data.dataset, IterableDataset)
            if isinstance(data, DataLoader)
            else False
        )
        if each_sample_once and processes.count > 1 and self._by_index:
            self._data = _without_padding(data)
        self._picking: DataLoader[Any] | None = None
        self._order = _SharedOrder()
        self._has_compared = processes.count == 1
        self.is_divided = False

    @property
    def has_live_workers(self) -> bool:
        return getattr(self._data if self._picking is None else self._picking, "_iterator", None) is not None

    def set_live_workers(self, live: bool) -> None:
        """A loader draws its workers' seed only as it starts them, which shifts the next shuffle."""
        if getattr(self._data, "persistent_workers", False):
            loader = self._picker(slice(0)) if self._by_index and self._processes.count > 1 else self._data
            loader._iterator = None
            if live:
                iter(loader)

    def open(self, skip: int) -> Iterator[Any]:
        """This process's batches, after `skip` batches of all processes together."""
        processes, self._order.state = self._processes, None
        if processes.count > 1:
            deciding = [
                part for part in parts_of(self._data) if not self._by_index or part is not self._data.dataset
            ]
            own = RandomState((), [*global_generators(), *generators_in(deciding)])
            own.load_state_dict(processes.from_main(own.state_dict())).restore()
        batches = self._open_by_index(skip) if self._by_index else self._open_stream(skip)
        self._has_compared = True
        if processes.count > 1:
            self._order.state = RandomState((), global_generators())
            if not processes.is_main:  # Or every process would draw the same dropout masks.
                reseed(processes.rank)
        return batches

    def _open_stream(self, skip: int) -> Iterator[Any]:
        batches = iter(self._data)
        if self._processes.count == 1:
            return _advanced(batches, skip)
        first = list(islice(batches, 1))
        if not self._has_compared:
            self.is_divided = _differ(self._processes.exchange(_fingerprint(first)))
        batches = chain(iter(first), self._order.drawing(batches))
        skip, turns = self._share(skip)
        return islice(_advanced(batches, skip), turns.start, None, turns.step)

    def _open_by_index(self, skip: int) -> Iterator[Any]:
        count = self._processes.count
        if not self._has_compared:
            self.is_divided = any(
                map(_differ, zip(*self._processes.exchange(_describe(self._data)), strict=True))
            )
        # Workers draw from generators of their own, which only loading the same samples again can wind on.
        reloaded = skip // count if self._data.num_workers and skip % count == 0 else 0
        if count == 1 and skip == reloaded:
            return _advanced(iter(self._data), skip)
        skip, turns = self._share(0 if reloaded else skip)
        loader = self._picker(turns, skip)
        batches = iter(loader)
        _index_source(loader).start()
        return _advanced(batches, reloaded)

    def _share(self, skip: int) -> tuple[int, slice]:
        rank, count = self._processes.rank, self._processes.count
        return (skip // count, slice(0, None, 1)) if self.is_divided else (skip, slice(rank, None, count))

    def _picker(self, turns: slice, skip: int = 0) -> "DataLoader[Any]":
        """A copy of the loader that loads only this process's batches. It lasts, as its workers may."""
        loader = self._picking
        if loader is None:
            loader = _with_indices(self._data, _Picks(self._order, _index_source(self._data)))
            if not self._processes.is_main:
                loader.worker_init_fn = partial(_start_worker, self._processes.rank, loader.worker_init_fn)
            self._picking = loader if self._processes.count > 1 else None
        picks = _index_source(loader)
        picks.turns, picks.skip = turns, skip
        return loader


class _SharedOrder:
    """Global generators that only decide the data's order, so that they stay the same in all processes."""

    def __init__(self) -> None:
        self.state: RandomState | None = None  # None while the real ones are still the same.

    def drawing(self, items: Iterator[Any]) -> Iterator[Any]:
        while True:
            with self._entered():
                item = [next(items, END)]
            if item[0] is END:
                return
            yield item.pop()

    @contextmanager
    def _entered(self) -> Iterator[None]:
        if self.state is None:
            yield
            return
        with self.state.rewound():
            yield
            self.state = RandomState((), global_generators())


class _Picks:
    """Stands in for a loader's sampler, and gives some of its batches of indices."""

    def __init__(self, order: _SharedOrder, sampler: Iterable[Any]) -> None:
        self._order, self._sampler = order, sampler
        self.turns, self.skip = slice(None), 0
        self._indices: Iterator[Any] | None = None

    def start(self) -> None:
        """Shuffle now, while the generators are those of the epoch's start."""
        if self._indices is None:
            indices = self._order.drawing(iter(self._sampler))
            indices = _advanced(indices, self.skip) if self.skip else chain(list(islice(indices, 1)), indices)
            self._indices = islice(indices, self.turns.start, self.turns.stop, self.turns.step)

    def __iter__(self) -> "_Picks":
        self._indices = None
        return self

    def __next__(self) -> Any:
        self.start()
        assert self._indices is not None
        return next(self._indices)


def _advanced(items: Iterator[Any], count: int) -> Iterator[Any]:
    deque(islice(items, count), maxlen=0)
    return items


def _index_source(loader: "DataLoader[Any]") -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler


def _with_indices(loader: "DataLoader[Any]", indices: Iterable[Any]) -> "DataLoader[Any]":
    other = copy.copy(loader)
    vars(other).update(
        {"sampler" if loader.batch_sampler is None else "batch_sampler": indices, "_iterator": None}
    )
    return other


def _without_padding(loader: "DataLoader[Any]") -> "DataLoader[Any]":
    """DistributedSampler repeats or drops samples to give every process as many."""
    sampler: Any = loader.sampler
    if not isinstance(sampler, DistributedSampler) or loader.batch_size is None:
        return loader
    own = range(len(sampler.dataset))[sampler.rank :: sampler.num_replicas]  # type: ignore[arg-type]
    return _with_indices(loader, BatchSampler(own, loader.batch_size, drop_last=False))


def _start_worker(rank: int, users_own: Any, worker: int) -> None:
    reseed(rank)
    if users_own is not None:
        users_own(worker)


def _describe(loader: "DataLoader[Any]") -> tuple[str | None, str | None]:
    """The first indices, and the sample at one of them unless that varies from one reading to the next."""
    start = RandomState((), [*global_generators(), *generators_in(parts_of(loader))])
    with start.rewound():
        first = list(islice(_index_source(loader), 1))
    readings = set()
    for _ in range(2):
        with start.rewound(), suppress(Exception):  # The loader reports a bad dataset better.
            readings.add(
                _fingerprint(loader.dataset[first[0] if loader.batch_sampler is None else first[0][0]])
            )
    return _fingerprint(first), readings.pop() if len(readings) == 1 else None


def _differ(fingerprints: Iterable[str | None]) -> bool:
    return len(set(fingerprints) - {None}) > 1


def _fingerprint(batch: Any) -> str:
    digest = hashlib.sha256()

    def add(leaf: Any) -> Any:
        if isinstance(leaf, Tensor) and not leaf.is_nested:
            dense = leaf.detach().to_dense().cpu().reshape(-1)
            digest.update(dense.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().data)
        elif isinstance(leaf, str | bytes | int | float):
            digest.update(repr(leaf).encode())
        elif callable(getattr(leaf, "tobytes", None)):  # An array or an image.
            digest.update(leaf.tobytes())
        return leaf

    map_leaves(add, batch)
    return digest.hexdigest()
