"""Autocast as it was when a call first ran."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class AutocastState:
    settings: frozenset[tuple[str, torch.dtype, bool]]

    @classmethod
    def now(cls, devices: Iterable[torch.device]) -> "AutocastState":
        kinds = filter(torch.amp.is_autocast_available, {"cpu", *(device.type for device in devices)})
        return cls(frozenset((k, torch.get_autocast_dtype(k), torch.is_autocast_enabled(k)) for k in kinds))

    @property
    def enabled(self) -> bool:
        return any(enabled for _, _, enabled in self.settings)

    @contextmanager
    def restored(self) -> Iterator[None]:
        with ExitStack() as stack:
            for kind, dtype, enabled in self.settings:
                if enabled or torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
            yield
