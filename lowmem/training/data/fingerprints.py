"""Tells whether the processes hold the same data."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from lowmem.base.nested import children
from lowmem.base.randomness import RandomState
from lowmem.distributed.processes import Processes

_READINGS = 6
_DEEPEST_OBJECT = 3


def differs_between(processes: Processes, *fingerprints: str | None) -> bool:
    """None stands for what could not be told."""
    return any(len(set(each) - {None}) > 1 for each in zip(*processes.exchange(fingerprints), strict=True))


def of_first_sample(loader: "DataLoader[Any]", indices: Any, start: RandomState) -> str | None:
    """None if it varies from one reading to the next, as with an augmentation's own generator."""
    readings = set()
    for _ in range(_READINGS):
        with start.rewound(), suppress(Exception):  # The loader reports a bad dataset better.
            one = loader.dataset[indices] if loader.batch_sampler is None else [loader.dataset[indices[0]]]
            readings.add(fingerprint(loader.collate_fn(one)))
    return readings.pop() if len(readings) == 1 else None


def fingerprint(batch: Any) -> str:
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
    elif callable(getattr(node, "tobytes", None)):  # An array or an image.
        yield node.tobytes()
    elif depth:
        yield from _contents(getattr(node, "__dict__", {}), depth - 1)
