"""`verify`: compares one update under some strategies with the plain one."""

import dataclasses
import math
import sys
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lowmem.base.devices import Device, free_bytes, is_out_of_memory
from lowmem.base.findings import collecting_findings
from lowmem.base.optimizers import OptimizerArgument
from lowmem.base.randomness import has_cudnn_dropout
from lowmem.base.samples import count_samples, split_evenly
from lowmem.core.strategy import Context, Hooks, Strategy
from lowmem.errors import ConfigError
from lowmem.reports.observed_update import ObservedUpdate, named_parameters, observe
from lowmem.strategies.accumulation import GradientAccumulation
from lowmem.trials.job import Altered, Job
from lowmem.trials.recording import Untraceable, step_memory

_FEWEST_SAMPLES = 4  # BatchNorm needs two samples in each of two micro-batches.
_LOSSY_TOLERANCE = 0.1
_EXACT_TOLERANCE = {torch.float64: 1e-8, torch.float32: 1e-3}


@dataclass(frozen=True)
class Verdict:
    """How one update under some strategies differs from the plain one. Errors are relative, in the 2-norm.

    Attributes:
        ok: Whether every error is within `tolerance`.
        grad_error: The error of all gradients together.
        update_error: The error of the changes to the weights, beyond the weights' own rounding.
        buffer_error: The error of the buffer that differs most.
        first_difference: The module where a difference first shows. "" is the model itself.
        other_masks: Whether the strategies draw other dropout masks or noise, and differ in nothing
            else. The errors are then from a run with constants in place of that randomness.
        samples: How many of the batch's samples were used.
        reason: The verdict as a sentence.
    """

    ok: bool
    grad_error: float
    update_error: float
    buffer_error: float
    tolerance: float
    first_difference: str | None
    other_masks: bool
    samples: int
    reason: str

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return (
            f"{self.reason}\nRelative error on {self.samples} samples: gradients {self.grad_error:.2g}, "
            f"updates {self.update_error:.2g}, buffers {self.buffer_error:.2g}; "
            f"the tolerance is {self.tolerance:g}."
        )

    def to_dict(self) -> dict[str, Any]:
        """The fields, ready for JSON, where an error that is not finite becomes None."""
        return {key: None if value == math.inf else value for key, value in asdict(self).items()}


def verify(
    model: nn.Module,
    batch: Any,
    strategies: Iterable[Strategy],
    *,
    loss_fn: Callable[..., Any] | None = None,
    forward_fn: Callable[[Any, Any], Any] | None = None,
    optimizer: OptimizerArgument = None,
    max_grad_norm: float | None = None,
    device: Device = None,
) -> Verdict:
    """Make one update with and without the strategies, and compare gradients, updates and buffers.

    Where the plain step does not fit, it uses a slice of the batch. Weights, buffers, the optimizer
    and random state stay as they were.
    """
    return verify_job(Job.of(model, batch, strategies, loss_fn, forward_fn, optimizer, max_grad_norm, device))


def verify_job(whole: Job, most_samples: int | None = None) -> Verdict:
    whole.require_values()
    samples = min(count_samples(whole.batch), most_samples or sys.maxsize)
    with collecting_findings():  # The verdict says what their warnings would.
        while True:
            job, is_smallest = _sliced(whole, samples), samples <= _FEWEST_SAMPLES
            try:
                if is_smallest or _may_fit(job):
                    return _verdict(job)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if is_smallest:
                    raise ConfigError(
                        f"verify needs one plain step, which runs out of memory even on {samples} samples. "
                        "Pass device='cpu', or use smaller samples or a smaller model."
                    ) from None
            samples = max(_FEWEST_SAMPLES, samples // 2)


def _may_fit(job: Job) -> bool:
    """A GPU raises when it is full, but the operating system may kill a process that fills a CPU's memory."""
    if job.device.type != "cpu":
        return True
    try:
        memory = step_memory(job.under([]), real=False)
    except Untraceable:
        return True
    copies_on_host = 4 * memory.highest["weights"]
    return memory.peak.bytes + copies_on_host < 0.8 * free_bytes(job.device)


def _sliced(job: Job, samples: int) -> Job:
    total = count_samples(job.batch)
    if samples >= total:
        return job
    split: Callable[[Any, int], Iterable[Any]] = split_evenly
    strategies = list(job.strategies)
    for index, strategy in enumerate(strategies):
        if isinstance(strategy, GradientAccumulation) and strategy.micro_batch_size:
            split = strategy.split_fn or split
            # The slice must still be split, or it would pass whatever splitting does.
            strategies[index] = dataclasses.replace(
                strategy, micro_batch_size=min(strategy.micro_batch_size, samples // 2)
            )
    return dataclasses.replace(job, batch=next(iter(split(job.batch, samples))), strategies=tuple(strategies))


def _verdict(job: Job) -> Verdict:
    verdict = _compare_updates(job, constant_noise=False)
    setup = job.setup
    context = Context(model=setup.model, device=job.device, optimizer=setup.optimizer)
    splits = any(_without_splitting(hooks := each.hooks(context)) != hooks for each in job.strategies)
    accumulation = job.accumulation
    if (
        accumulation
        and len(job.micro_batch_sizes) == 1
        and min(accumulation.steps or 1, verdict.samples) == 1
    ):
        return dataclasses.replace(
            verdict, reason=f"{verdict.reason} But this batch is too small to be split."
        )
    # A checkpoint has to seed cuDNN's masks itself, so they are not the plain step's.
    reseeds = job.device.type == "cuda" and any(map(has_cudnn_dropout, setup.model.modules()))
    if verdict.ok or not (splits or reseeds or not all(each.exact for each in job.strategies)):
        return verdict
    noiseless = _compare_updates(job, constant_noise=True)
    if not noiseless.ok:
        return noiseless
    # Constant noise would also hide a recomputation that draws anew, so check that apart.
    exact = tuple(Altered(each, _without_splitting) for each in job.strategies if each.exact)
    unsplit = (
        noiseless
        if reseeds
        else _compare_updates(dataclasses.replace(job, strategies=exact), constant_noise=False)
    )
    if not unsplit.ok:
        return unsplit
    reason = (
        f"{noiseless.reason} Only the dropout masks or noise differ, and they follow the same distribution."
    )
    return dataclasses.replace(noiseless, other_masks=True, reason=reason)


def _without_splitting(hooks: Hooks) -> Hooks:
    return dataclasses.replace(hooks, split=None, batches_per_update=None)


def _compare_updates(job: Job, constant_noise: bool) -> Verdict:
    plain, ours = (
        observe(job.under([]), constant_noise=constant_noise),
        observe(job, constant_noise=constant_noise),
    )
    if not all(gradient.isfinite().all() for gradient in plain.gradients.values()):
        raise ConfigError(
            "The plain step's gradients are not finite, so there is nothing to compare with. "
            "Check the batch and the loss for NaN or infinity."
        )
    start, exact = named_parameters(job), all(each.exact for each in job.strategies)
    dtypes = {weight.dtype for weight in start.values() if weight.is_floating_point()}
    tolerance = max(_EXACT_TOLERANCE.get(each, 0.05) for each in dtypes) if exact else _LOSSY_TOLERANCE
    gradients, buffers = (
        _Differences(plain.gradients, ours.gradients),
        _Differences(plain.buffers, ours.buffers),
    )
    updates = _update_errors(plain, ours, start, tolerance)
    buffer_error = max(buffers.each(floor=1e-4).values(), default=0.0)
    # One small tensor that is wrong would vanish in the total.
    culprits = gradients.over(tolerance * (1 if exact else 5), floor=0.01 * gradients.size)
    worst = max(gradients.total, buffer_error, updates.total if exact else updates.total / 5)
    ok = not culprits and worst <= tolerance
    where: str | None = None
    reason = "The same training." if exact else "Close to plain training, as lossy strategies are."
    if not ok:
        where, reason = _first_difference(plain, ours, culprits, buffers, updates, tolerance)
        reason = f"{'Not the same training' if exact else 'Lossy beyond the tolerance'}. {reason}"
    samples = count_samples(job.batch)
    return Verdict(ok, gradients.total, updates.total, buffer_error, tolerance, where, False, samples, reason)


class _Differences:
    """The norms of some tensors, and of their differences from others."""

    def __init__(self, expected: dict[str, Tensor], actual: dict[str, Tensor]) -> None:
        self.norms: dict[str, tuple[float, float]] = {}
        for name in {**expected, **actual}:
            self.add(name, expected.get(name, torch.zeros(())), actual.get(name, torch.zeros(())))

    def add(self, name: str, expected: Tensor, actual: Tensor) -> None:
        if expected.ndim and actual.ndim and expected.shape != actual.shape:
            return  # A cache, sized by the batch.
        # A mask's infinities are no difference where both have them.
        difference = float(torch.where(expected == actual, 0, actual - expected).norm())
        self.norms[name] = (
            float(expected.nan_to_num(0, 0, 0).norm()),
            math.inf if math.isnan(difference) else difference,
        )

    @property
    def size(self) -> float:
        return math.hypot(*(size for size, _ in self.norms.values()))

    @property
    def total(self) -> float:
        return math.hypot(*(difference for _, difference in self.norms.values())) / (self.size or 1.0)

    def each(self, floor: float) -> dict[str, float]:
        return {
            name: difference / (max(size, floor) or 1.0) for name, (size, difference) in self.norms.items()
        }

    def over(self, tolerance: float, floor: float) -> list[str]:
        return [name for name, error in self.each(floor).items() if error > tolerance]


def _update_errors(
    plain: ObservedUpdate, ours: ObservedUpdate, start: dict[str, Tensor], tolerance: float
) -> _Differences:
    errors = _Differences({}, {})
    squares = sum(float(gradient.norm()) ** 2 for gradient in plain.gradients.values())
    typical = math.sqrt(squares / max(1, sum(gradient.numel() for gradient in plain.gradients.values())))
    for name, expected in plain.weights.items():
        actual = ours.weights[name]
        limits = torch.finfo(actual.dtype)
        rounding = 2 * limits.eps * expected.abs().clamp(min=limits.tiny)
        excess = ((actual - expected).abs() - rounding).clamp(min=0)
        if name in plain.gradients and name in ours.gradients:
            # Adam turns a gradient that is only rounding noise into a full step of either sign.
            gradient = plain.gradients[name]
            noise = (ours.gradients[name] - gradient).abs()
            is_noise = (noise > tolerance * gradient.abs()) & (noise < tolerance * typical)
            excess = excess.masked_fill(is_noise, 0)
        step = (expected - start[name].detach().cpu()).abs()
        errors.add(name, step, step + excess)
    return errors


def _first_difference(
    plain: ObservedUpdate,
    ours: ObservedUpdate,
    culprits: list[str],
    buffers: _Differences,
    updates: _Differences,
    tolerance: float,
) -> tuple[str | None, str]:
    shared = {name: row for name, row in ours.outputs.items() if name in plain.outputs}
    outputs = _Differences({name: plain.outputs[name] for name in plain.outputs if name in shared}, shared)
    order = {name: index for index, name in enumerate(plain.outputs)}

    def owners(names: Iterable[str]) -> list[str]:
        return sorted((name.rpartition(".")[0] for name in names), key=lambda name: order.get(name, -1))

    in_gradients = "the outputs agree, but its gradients differ, so look at the loss or backward"
    for names, what in (
        (outputs.over(tolerance, 1e-4), "its output differs"),
        (owners(buffers.over(tolerance, 1e-4)), "its buffers differ"),
        (owners(culprits)[::-1], in_gradients),
        (owners(updates.over(tolerance, 0.01 * updates.size)), "the gradients agree, but its update differs"),
    ):
        if names:
            return names[0], f"The first module to differ is {names[0] or 'the model'!r}: {what}."
    return None, "The gradients differ a little everywhere."
