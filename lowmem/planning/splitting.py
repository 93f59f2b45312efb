"""Checks on real samples that pieces of a batch give the batch's own gradients and buffers.

This is `verify`'s comparison, on a sample of each gradient, so that no copy of them is needed.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from lowmem._torch.modules import is_persistent
from lowmem.base.constant_noise import ConstantNoise
from lowmem.base.cuda_settings import without_autotuning, without_tf32
from lowmem.base.findings import Inexact, collecting_findings
from lowmem.base.samples import count_samples
from lowmem.core.strategy import Context, Hooks, Strategy
from lowmem.model.compiling import all_eager
from lowmem.strategies.accumulation import GradientAccumulation
from lowmem.trials.borrowing import borrowing
from lowmem.trials.job import Job, staged, undisturbed

_KEPT_NUMBERS = 512
_TOLERANCE, _LOSSY_TOLERANCE = 1e-3, 0.1


@dataclass(frozen=True, repr=False)
class _InPlaceOfUpdate(Strategy):
    observe: Callable[[float | Tensor], None]

    def hooks(self, context: Context) -> Hooks:
        return Hooks(update=self.observe)


def pieces_add_up(job: Job) -> bool:
    """`job` has a few samples, and no accumulation of its own."""
    context = Context(model=job.setup.model, device=job.device)
    kept = tuple(each for each in job.strategies if each.hooks(context).update is None)
    samples = count_samples(job.batch)
    # Unequal pieces where it can be, since equal ones would fit any weights.
    pieces = GradientAccumulation(micro_batch_size=max(1, 2 * samples // 5))
    with collecting_findings() as caught, all_eager(), without_tf32(job.device), without_autotuning():
        try:
            split = _outline(dataclasses.replace(job, strategies=(*kept, pieces)))
            if any(isinstance(each, Inexact) for each in caught):
                return False
            whole = _outline(dataclasses.replace(job, strategies=kept))
        except Exception:  # The batch cannot be cut, or the model insists on its size.
            return False
    is_narrow = any(weight.element_size() < 4 for weight in job.setup.weights if weight.requires_grad)
    tolerance = _LOSSY_TOLERANCE if is_narrow or not all(each.exact for each in kept) else _TOLERANCE
    return all(_agree(*pair, tolerance) for pair in zip(whole, split, strict=True))


def _agree(expected: list[Tensor], actual: list[Tensor], tolerance: float) -> bool:
    floor = 0.01 * sum(float(each.norm()) ** 2 for each in expected) ** 0.5
    return len(expected) == len(actual) and all(
        first.shape != second.shape or (first - second).norm() <= tolerance * max(float(first.norm()), floor)
        for first, second in zip(expected, actual, strict=True)
    )


def _outline(job: Job) -> tuple[list[Tensor], list[Tensor]]:
    gradients: list[Tensor] = []

    def observe(factor: float | Tensor) -> None:
        gradients[:] = [
            _sketch(each.grad) * float(factor) for each in job.setup.weights if each.grad is not None
        ]

    watched = dataclasses.replace(job, strategies=(*job.strategies, _InPlaceOfUpdate(observe)))
    with (
        borrowing(job.device) as (make, _),
        undisturbed(job),
        staged(watched, make=make) as stage,
        ConstantNoise(),
    ):
        stage.update()
        owners = [each for module in job.setup.modules for each in module.modules()]
        buffers = [
            _sketch(buffer).nan_to_num(0, 0, 0)
            for owner in owners
            for name, buffer in owner.named_buffers(recurse=False)
            if is_persistent(owner, name)
        ]
    return gradients, buffers


def _sketch(tensor: Tensor) -> Tensor:
    """Evenly spaced numbers of it, and its norm."""
    flat = (tensor.coalesce().values() if tensor.is_sparse else tensor).detach().reshape(-1)
    some = flat[:: len(flat) // _KEPT_NUMBERS | 1]
    if not (flat.is_floating_point() or flat.is_complex()):
        return some.cpu().double()
    return torch.cat(
        [(some.abs() if some.is_complex() else some).cpu().double(), flat.norm().cpu().double()[None]]
    )
