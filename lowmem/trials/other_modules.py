"""Counts the modules outside the model that a trial's step calls, such as a teacher or a frozen encoder."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lowmem._torch.compiling import COMPILED_CALL, is_compiled_in_place
from lowmem._torch.hooks import observer
from lowmem._torch.tensors import is_streamed
from lowmem.model.compiling import inside_compiled_code
from lowmem.model.footprint import bytes_on, memory_of, other_modules, tensors_of
from lowmem.model.patching import patched
from lowmem.step.setup import Setup
from lowmem.storage.window import Window


class OtherModules:
    """The modules that the user's code can reach beside its model and loss. A trial does not copy them.

    Attributes:
        called: Those of which the step has called any part.
    """

    def __init__(self, setup: Setup) -> None:
        self._own = {module for root in setup.modules for module in root.modules()}
        reached = other_modules(setup.model, setup.objective.user_code(setup.model))
        self._reached = [module for module in reached if module not in self._own]
        self.called: set[nn.Module] = set()

    def tensors(self) -> list[Tensor]:
        return tensors_of(*self._reached)

    def bytes_beyond(self, counted: list[Tensor], device: torch.device, *, with_meta: bool) -> int:
        """What the called ones hold on the device, less what they share with `counted`."""
        devices = [device, torch.device("meta")] if with_meta else [device]
        more = [*counted, *tensors_of(*self.called)]
        return sum(bytes_on(each, more) - bytes_on(each, counted) for each in devices) if self.called else 0

    def visiting_bytes(self, counted: list[Tensor], device: torch.device) -> int:
        """What the windows hold through which their streamed weights come, which a dry run does not see."""
        windows = _windows_of(set(tensors_of(*self.called)).difference(counted))
        return sum(each.size - each.largest for each in windows if each.device == device)

    @contextmanager
    def leaving_windows_empty(self) -> Iterator[None]:
        """Streamed weights that a trial has read would otherwise stay on the device."""
        idle = [each for each in _windows_of(self.tensors()) if each.used_for is None]
        try:
            yield
        finally:
            for window in idle:
                window.close()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Every part is watched, since a call such as `vae.encode(x)` goes straight to a child."""
        with ExitStack() as undo:
            for outer in self._reached:
                for module in set(outer.modules()) - self._own - inside_compiled_code(outer):
                    if is_compiled_in_place(module):
                        undo.enter_context(patched(module, COMPILED_CALL, [partial(self._call, outer)]))
                    else:  # A TorchScript module hides this method.
                        hook = partial(self._note, outer)
                        undo.enter_context(nn.Module.register_forward_pre_hook(module, hook))
            yield

    @observer
    def _note(self, outer: nn.Module, *_: Any) -> None:
        self.called.add(outer)

    def _call(self, outer: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._note(outer)
        return call(*args, **kwargs)


def _windows_of(tensors: Iterable[Tensor]) -> set[Window]:
    return {each.window for each in memory_of(list(tensors)) if is_streamed(each)}
