"""Modes that see every operator or torch function, and fake tensors, which have shapes but no memory."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lowmem._torch.lookup import private
from lowmem._torch.tensors import FakeTensor as FakeTensor
from lowmem._torch.tensors import OffDevice

_FAKE, _DISPATCH = "torch._subclasses.fake_tensor", "torch.utils._python_dispatch"
_DRY_RUNS, _WATCHING = "estimates and budgets", "watching the operators of a forward"

TorchDispatchMode = private(f"{_DISPATCH}:TorchDispatchMode", _WATCHING)
without_dispatch_modes = private(f"{_DISPATCH}:_disable_current_modes", _WATCHING)
current_function_mode = private("torch.overrides:_get_current_function_mode", _WATCHING)
without_top_function_mode = private("torch.overrides:_pop_mode_temporarily", _WATCHING)
DisableTorchFunction = private("torch._C:DisableTorchFunction", _WATCHING)
DisableTorchFunctionSubclass = private("torch._C:DisableTorchFunctionSubclass", "tiles and ChunkedLoss")
no_dispatch = private("torch._C:_DisableTorchDispatch", "OffloadWeights")

FakeTensorMode = private(f"{_FAKE}:FakeTensorMode", _DRY_RUNS)
without_fake_mode = private(f"{_FAKE}:unset_fake_temporarily", _DRY_RUNS)
active_fake_mode = private("torch._guards:detect_fake_mode", _DRY_RUNS)
NEEDS_VALUES = tuple(
    private(f"{_FAKE}:{name}", _DRY_RUNS)
    for name in ("DataDependentOutputException", "DynamicOutputShapeException")
)
_FOREACH_TYPES: list[Any] = [
    private(f"{module}:_foreach_supported_types", _DRY_RUNS)
    for module in ("torch.optim.optimizer", "torch.utils._foreach_utils")
]


def is_fake(tensor: object) -> bool:
    return isinstance(tensor, FakeTensor)


def has_values(tensor: Tensor) -> bool:
    """False in a dry run, and on the meta device."""
    return fake_mode_of(tensor) is None and not tensor.is_meta


def fake_mode_of(tensor: Tensor) -> Any:
    """That of a fake tensor, or of a streamed one whose values are fake. Otherwise None."""
    values: Any = tensor.host_values() if isinstance(tensor, OffDevice) else tensor
    return values.fake_mode if isinstance(values, FakeTensor) else None


def active_fake_mode_for(tensors: list[Tensor]) -> Any:
    """The fake mode that is on, or else that of one of these tensors."""
    mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    return mode or next((each.fake_mode for each in tensors if isinstance(each, FakeTensor)), None)


def has_wrappers(types: Iterable[Any]) -> bool:
    """Whether an operator's arguments run it themselves. A mode sees what they run if it declines."""
    return any(
        each is not FakeTensor and each.__torch_dispatch__ is not Tensor.__torch_dispatch__ for each in types
    )


def fake_mode() -> Any:
    return FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)


@contextmanager
def faking() -> Iterator[None]:
    """Inside, every new tensor is fake. Real ones can be read, and are never written."""
    with quiet_fake_tensors(), fake_mode():
        yield


@contextmanager
def quiet_fake_tensors() -> Iterator[None]:
    """FakeTensorMode would print a traceback for an operator that fails, beside raising the error."""
    logger = logging.getLogger(_FAKE)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


@contextmanager
def fake_tensors_in_foreach_kernels() -> Iterator[None]:
    """On a GPU, torch steps all weights at once, with temporaries for all, if it knows their type."""
    for table in _FOREACH_TYPES:
        table.append(FakeTensor)
    try:
        yield
    finally:
        for table in _FOREACH_TYPES:
            table.remove(FakeTensor)
