"""Gives each process its batches of an epoch, from any point in it.

Processes that hold the same data take its batches in turn, from one order that they all share.
Data that differs between them is taken to be divided already.
"""

import copy
import hashlib
import os
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset

from lowmem._torch.loaders import forget_persistent_workers, has_persistent_workers, workers_of
from lowmem.base.nested import children
from lowmem.base.randomness import RandomState, generator_types, global_generators, reseed
from lowmem.distributed.processes import Processes

END: Any = object()  # It follows an epoch's last batch.
_READINGS = 6
_DEEPEST_OBJECT = 3


def parts_of(data: Any) -> list[Any]:
    """Return the data, its samplers and its datasets."""
    batch_sampler = getattr(data, "batch_sampler", None)
    parts = [data, getattr(data, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None)]
    return list({id(part): part for part in [*parts, *_datasets(data)] if part is not None}.values())


def _datasets(data: Any) -> list[Any]:
    inner = getattr(data, "dataset", None)
    return [] if inner is None or inner is data else [inner, *_datasets(inner)]


def generators_in(parts: Iterable[Any]) -> list[Any]:
    values = (value for part in parts for value in getattr(part, "__dict__", {}).values())
    return list(dict.fromkeys(value for value in values if isinstance(value, generator_types())))


class DataSharder:
    """Opens an epoch of some data, and gives this process its batches of it.

    Attributes:
        is_divided: Whether each process holds data of its own. It is known once an epoch has been opened.
    """

    def __init__(self, data: Any, processes: Processes, each_sample_once: bool) -> None:
        self._data, self._processes = data, processes
        is_plain_loader = isinstance(data, DataLoader) and type(data).__iter__ is DataLoader.__iter__
        self._by_index = is_plain_loader and not isinstance(data.dataset, IterableDataset)
        if each_sample_once and processes.count > 1 and self._by_index:
            self._data = _without_padding(data)
        self._own_loader: DataLoader[Any] | None = None
        self._order = _SharedOrder()
        declared = getattr(data, "is_divided", None)
        self._has_compared = processes.count == 1 or isinstance(declared, bool)
        self.is_divided = declared is True

    @property
    def has_live_workers(self) -> bool:
        return has_persistent_workers(self._data if self._own_loader is None else self._own_loader)

    def set_live_workers(self, live: bool) -> None:
        """A loader draws its workers' seed only as it starts them, which shifts the next shuffle."""
        if getattr(self._data, "persistent_workers", False):
            loader = (
                self._loader_for(slice(0)) if self._by_index and self._processes.count > 1 else self._data
            )
            forget_persistent_workers(loader)
            if live:
                iter(loader)

    def open(self, skip: int) -> Iterator[Any]:
        """Return this process's batches, after `skip` batches of all processes together."""
        processes, self._order.state = self._processes, None
        if processes.count == 1:
            return self._open_by_index(skip) if self._by_index else self._open_stream(skip)
        own, own_seed = RandomState((), global_generators()), torch.get_rng_state()
        samples_only = _datasets(self._data) if self._by_index else []
        deciding = [part for part in parts_of(self._data) if not any(part is each for each in samples_only)]
        _as_in_main(deciding, processes).restore()
        seeded_alike = torch.equal(own_seed, torch.get_rng_state())
        batches = self._open_by_index(skip) if self._by_index else self._open_stream(skip)
        self._order.state, self._has_compared = RandomState((), global_generators()), True
        if not processes.is_main:
            own.restore()
            if seeded_alike:  # Every process would draw the same dropout masks.
                reseed(processes.rank)
        return batches

    def _open_stream(self, skip: int) -> Iterator[Any]:
        batches = _started(self._data)
        if self._processes.count == 1:
            return _advanced(batches, skip)
        first = list(islice(batches, 1))
        if not self._has_compared:
            self.is_divided = _differs_between(self._processes, _fingerprint(first))
        batches = chain(iter(first), self._order.drawing(batches))
        skip, turns = self._own_turns(skip)
        return islice(_advanced(batches, skip), turns.start, None, turns.step)

    def _open_by_index(self, skip: int) -> Iterator[Any]:
        count = self._processes.count
        if not self._has_compared:
            start = _as_in_main(parts_of(self._data), self._processes)
            with start.rewound():
                first = next(iter(_index_source(self._data)), None)
            sample = _fingerprint_of_sample(self._data, first, start)
            self.is_divided = _differs_between(self._processes, _fingerprint(first), sample)
        # Workers draw from generators of their own, which only loading the same samples again can advance.
        reloaded = skip // count if self._data.num_workers and skip % count == 0 else 0
        if count == 1 and skip == reloaded:
            return _advanced(_started(self._data), skip)
        skip, turns = self._own_turns(0 if reloaded else skip)
        loader = self._loader_for(turns, skip)
        batches = _started(loader)
        _index_source(loader).start()
        return _advanced(batches, reloaded)

    def _own_turns(self, skip: int) -> tuple[int, slice]:
        rank, count = self._processes.rank, self._processes.count
        return (skip // count, slice(0, None, 1)) if self.is_divided else (skip, slice(rank, None, count))

    def _loader_for(self, turns: slice, skip: int = 0) -> "DataLoader[Any]":
        """Copy the loader to load only this process's batches. The copy is kept, as its workers may be."""
        loader = self._own_loader
        if loader is None:
            loader = _with_indices(self._data, _OwnIndices(self._order, _index_source(self._data)))
            if not self._processes.is_main:
                loader.worker_init_fn = partial(_start_worker, self._processes.rank, loader.worker_init_fn)
            self._own_loader = loader if self._processes.count > 1 else None
        indices = _index_source(loader)
        indices.turns, indices.skip = turns, skip
        return loader


class _SharedOrder:
    """Global generators that only decide the data's order, so that they stay the same in all processes."""

    def __init__(self) -> None:
        self.state: RandomState | None = None  # It is None while the real ones are still the same.

    def drawing(self, items: Iterator[Any]) -> Iterator[Any]:
        while True:
            with nullcontext() if self.state is None else self.state.rewound():
                item = [next(items, END)]
                if self.state is not None:
                    self.state = RandomState((), global_generators())
            if item[0] is END:
                return
            yield item.pop()  # A local name would keep the batch alive while this generator waits.


class _OwnIndices:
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

    def __iter__(self) -> "_OwnIndices":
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
    vars(other)["sampler" if loader.batch_sampler is None else "batch_sampler"] = indices
    forget_persistent_workers(other)
    return other


def _without_padding(loader: "DataLoader[Any]") -> "DataLoader[Any]":
    """DistributedSampler repeats or drops samples to give every process as many."""
    batches: Any = loader.batch_sampler
    if type(batches) is not BatchSampler or not isinstance(sampler := batches.sampler, DistributedSampler):
        return loader
    own = range(len(sampler.dataset))[sampler.rank :: sampler.num_replicas]  # type: ignore[arg-type]
    return _with_indices(loader, BatchSampler(own, batches.batch_size, drop_last=False))


def _started(data: Iterable[Any]) -> Iterator[Any]:
    """A loader's workers leave the process group, whose SIGTERM would kill them before the run is saved."""
    batches = iter(data)
    for worker in workers_of(batches) if hasattr(os, "setpgid") else ():
        with suppress(OSError):  # One that was not forked cannot be moved.
            os.setpgid(worker.pid, worker.pid)
    return batches


def _as_in_main(parts: Iterable[Any], processes: Processes) -> RandomState:
    own = RandomState((), [*global_generators(), *generators_in(parts)])
    return own.load_state_dict(processes.from_main(own.state_dict()))


def _start_worker(rank: int, users_own: Any, worker: int) -> None:
    reseed(rank)
    if users_own is not None:
        users_own(worker)


def _differs_between(processes: Processes, *fingerprints: str | None) -> bool:
    """A fingerprint of None could not be taken, and is left out."""
    return any(len(set(each) - {None}) > 1 for each in zip(*processes.exchange(fingerprints), strict=True))


def _fingerprint_of_sample(loader: "DataLoader[Any]", indices: Any, start: RandomState) -> str | None:
    """Return None if it varies from one reading to the next, as with an augmentation's own generator."""
    readings = set()
    for _ in range(_READINGS):
        with start.rewound(), suppress(Exception):  # The loader reports a bad dataset better.
            one = loader.dataset[indices] if loader.batch_sampler is None else [loader.dataset[indices[0]]]
            readings.add(_fingerprint(loader.collate_fn(one)))
    return readings.pop() if len(readings) == 1 else None


def _fingerprint(batch: Any) -> str:
    digest = hashlib.sha256()
    for content in _contents(batch, _DEEPEST_OBJECT):
        digest.update(content)
    return digest.hexdigest()


def _contents(node: Any, depth: int) -> Iterable[Any]:
    if isinstance(node, Tensor):
        for part in node.unbind() if node.is_nested else [node]:
            flat = part.detach().to_dense().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
            yield flat.view(torch.uint8).numpy().data
    elif isinstance(node, str | bytes | int | float):
        yield repr(node).encode()
    elif (parts := children(node)) is not None:
        for part in parts:
            yield from _contents(part, depth)
    elif callable(getattr(node, "tobytes", None)):  # It is an array or an image.
        yield node.tobytes()
    elif depth:
        yield from _contents(getattr(node, "__dict__", {}), depth - 1)
