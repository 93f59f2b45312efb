"""The workers of a DataLoader."""

from typing import Any

from lowmem._torch.lookup import private

LoaderIterator = private("torch.utils.data.dataloader:_BaseDataLoaderIter", "trials that read a loader")


def has_persistent_workers(loader: Any) -> bool:
    return getattr(loader, "_iterator", None) is not None


def forget_persistent_workers(loader: Any) -> None:
    loader._iterator = None


def workers_of(batches: Any) -> Any:
    """The processes behind a loader's iterator."""
    return getattr(batches, "_workers", ())
