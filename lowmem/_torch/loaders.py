"""The workers of a DataLoader."""

from typing import Any


def has_persistent_workers(loader: Any) -> bool:
    return getattr(loader, "_iterator", None) is not None


def forget_persistent_workers(loader: Any) -> None:
    loader._iterator = None


def workers_of(batches: Any) -> Any:
    """The processes behind a loader's iterator."""
    return getattr(batches, "_workers", ())
