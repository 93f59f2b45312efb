"""Counts the work of a plain step, and models from it the time of a step under each choice.

No clock is read, so the same job always gets the same plan. The CPU's rates were fitted to the benchmarks.
The GPU's are those of a mid-range card's data sheet, and have not been measured.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from lowmem._torch.autograd import in_backward
from lowmem._torch.cpu import cpu_has_bf16
from lowmem._torch.modes import TorchDispatchMode
from lowmem._torch.modules import BatchNorm
from lowmem._torch.operators import flop_formulas
from lowmem.base.nested import tensors_in
from lowmem.base.tensors import size_in_bytes
from lowmem.planning.choices import Choice, ChoiceSpace
from lowmem.planning.memory_curve import MemoryCurve
from lowmem.trials.job import Job
from lowmem.trials.step_memory import CATEGORIES

# Fixed costs, in seconds.
_OPERATION, _CALL, _RECOMPUTED_CALL, _TILE_PASS, _PACKED_OPERATION = 4e-6, 2e-4, 3e-4, 1e-3, 5e-5
_ROW_CHUNKS, _TILES = 64, 16
_UNCOMPILED = 1.25  # The time of the passes without torch.compile, against that with it.


@dataclass
class Work:
    """The totals over the operators of one phase of a step."""

    operations: int = 0
    flops: int = 0
    bytes: int = 0  # Read and written.


class WorkCounter(TorchDispatchMode):
    """A mode that counts the work of forward, backward and the update apart."""

    def __init__(self) -> None:
        super().__init__()
        self.forward, self.backward, self.update = Work(), Work(), Work()
        self._formulas = flop_formulas()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if func.namespace != "aten":
            return output
        work = self.backward if in_backward() else self.forward if torch.is_grad_enabled() else self.update
        work.operations += 1
        if not func.is_view:
            work.bytes += sum(map(size_in_bytes, tensors_in((args, output))))
        if (formula := self._formulas.get(func.overloadpacket)) is not None:
            work.flops += formula(*args, **(kwargs or {}), out_val=output)
        return output


class _Rates(NamedTuple):
    """How much a device does in a second."""

    flops: float
    bytes: float
    offloaded_bytes: float
    in_16_bits: float  # The share of its time that arithmetic takes then.


def _rates(device: torch.device) -> _Rates:
    if device.type != "cpu":
        return _Rates(15e12, 400e9, 12e9, 0.5)
    threads = min(torch.get_num_threads(), 16)
    return _Rates(65e9 * threads, 6e9 * min(threads, 4), 1.5e9, 0.5 if cpu_has_bf16() else 10.0)


def _is_frozen(norm: BatchNorm, job: Job) -> bool:
    """Whether it is in eval mode beneath a model that trains, which `fit` leaves it in."""
    return job.setup.model.training and not norm.training and norm.running_mean is not None


class Costs:
    """The model of a step's time, from the plain step's `work` on a `share` of the samples."""

    def __init__(
        self, job: Job, space: ChoiceSpace, plain: MemoryCurve, work: WorkCounter, share: float
    ) -> None:
        self._space, self._rates = space, _rates(job.device)
        self._forward = self._seconds(work.forward, 1 / share)
        self._backward = self._seconds(work.backward, 1 / share)
        self.plain_seconds = self._forward + self._backward + self._seconds(work.update, 1.0)
        self._forward_operations = work.forward.operations
        self._operations = work.forward.operations + work.backward.operations
        self.all_operations = max(1, self._operations + work.update.operations)
        self._bytes = {name: plain.highest(name) for name in CATEGORIES}
        modules = list(job.setup.model.modules())
        self._layers = sum(next(each.children(), None) is None for each in modules)
        self._tensors = sum(weight.requires_grad for weight in job.setup.weights)
        self.has_batch_norm = any(
            isinstance(each, BatchNorm) and not _is_frozen(each, job) for each in modules
        )
        self._stopping_compiling = {
            how
            for how in ("blocks", "sequential", "tiles")
            if space.compilation.is_stopped_by(*space.strategies(Choice(how)))
        }
        self._measures_first = job.setup.max_grad_norm is not None

    def slowdown(self, choice: Choice) -> float:
        """The step's time, as a multiple of that with only the user's strategies."""
        rates, size = self._rates, self._bytes
        micro_batches = -(-self._space.samples // choice.piece) if choice.piece else 1
        # Each micro-batch runs every operation, reads the weights twice, and adds into the gradients.
        again = (
            _CALL
            + self._operations * _OPERATION
            + (2 * size["weights"] + 4 * size["gradients"]) / rates.bytes
        )
        recomputed, calls = self._recomputed(choice)
        compute = self._forward * (1 + recomputed) + self._backward
        if choice.recompute in self._stopping_compiling:
            compute *= _UNCOMPILED
        extra = compute * (rates.in_16_bits if choice.precision else 1) - self._forward - self._backward
        extra += (micro_batches - 1) * again + micro_batches * calls
        if choice.pack:
            rate = (
                rates.offloaded_bytes
                if choice.pack == "offload"
                else rates.bytes / (12 if choice.pack == "round" else 6)
            )
            share = 0.3 if choice.recompute else 1.0
            extra += share * (
                size["activations"] / rate + micro_batches * self._forward_operations * _PACKED_OPERATION
            )
        if choice.chunk:
            extra += 0.01 * self.plain_seconds + micro_batches * _TILE_PASS
        if choice.in_backward or choice.state or choice.precision == "half":
            extra += (self._tensors + min(_ROW_CHUNKS, size["weights"] / 2**17)) * _CALL / 2
        if choice.in_backward:
            extra += self._operations * 2 * _OPERATION + self._measures_first * (
                compute - self._forward + calls
            )
        if choice.state:
            extra += size["optimizer"] / (
                2 * rates.offloaded_bytes if choice.state == "offload" else rates.bytes / 12
            )
        return 1 + extra / self.plain_seconds

    def _recomputed(self, choice: Choice) -> tuple[float, float]:
        """How many more forwards it takes, and the seconds of Python that each micro-batch spends on them."""
        blocks = len(self._space.blocks)
        if choice.recompute == "blocks":
            share = choice.blocks / blocks if choice.blocks else 1.0
            calls = sum(map(len, self._space.blocks.values()))
            return 0.85 * share, share * (calls * _RECOMPUTED_CALL + self._layers * _PACKED_OPERATION)
        if choice.recompute == "sequential":
            return 0.86, (blocks + self._layers) / 2 * _RECOMPUTED_CALL
        if choice.recompute == "tiles":
            passes = 6 if self.has_batch_norm else 2
            calls_seconds = choice.effort * passes * _TILES * (_TILE_PASS + self._operations * _OPERATION)
            return 0.9 + 0.1 * choice.effort * self.has_batch_norm, calls_seconds
        return 0.0, 0.0

    def _seconds(self, work: Work, scale: float) -> float:
        return work.operations * _OPERATION + scale * (
            work.flops / self._rates.flops + work.bytes / self._rates.bytes
        )
