"""Turns off, for a while, two of torch's global settings that would mislead a comparison or a measurement."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch


@contextmanager
def without_tf32(device: torch.device) -> Iterator[None]:
    """Turn off TF32, whose 10 bits would make the mere order of a sum show as a difference of 1e-3."""
    backends: Any = torch.backends
    with ExitStack() as undo:
        if device.type == "cuda":
            kernels = backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul
            for each in (*kernels, backends.mkldnn.matmul):
                undo.callback(_put_back, each, each.fp32_precision)
            # torch has older flags for the same, and raises on reading one that disagrees with the newer.
            with suppress(RuntimeError):
                undo.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
                backends.cudnn.allow_tf32 = False
            with suppress(RuntimeError):
                undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
                torch.set_float32_matmul_precision("highest")
            for each in kernels:
                each.fp32_precision = "ieee"
        yield


def _put_back(kernels: Any, precision: str) -> None:
    kernels.fp32_precision = "none"  # It then follows the general setting, as it may have before.
    if kernels.fp32_precision != precision:
        kernels.fp32_precision = precision


@contextmanager
def without_autotuning() -> Iterator[None]:
    """Turn off `cudnn.benchmark`, which tries each new shape in the largest workspace that fits."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, False
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before
