"""Models the time of a step under each choice.

No clock is read, so the same job always gets the same plan. The CPU's rates were fitted to the benchmarks.
The GPU's are those of a mid-range card's data sheet, and have not been measured.
"""

from typing import NamedTuple

import torch

from lowmem._torch.cpu import cpu_has_bf16
from lowmem._torch.modules import BatchNorm
from lowmem.measuring.work import Work
from lowmem.planning.choices import Choice, ChoiceSpace
from lowmem.planning.predictor import Predictor
from lowmem.trials.job import Job


class _Rates(NamedTuple):
    flops: float
    bytes: float
    offloaded_bytes: float
    in_16_bits: float  # The share of its time that arithmetic takes then.


_OPERATION, _PIECE, _RECOMPUTED_CALL, _TILE_PASS, _PACKED_OPERATION = 4e-6, 2e-4, 3e-4, 1e-3, 5e-5
_PIECES_OF_UPDATE, _TILES = 64, 16
_UNCOMPILED = 1.25  # The time of the passes without torch.compile, against that with it.


def _rates(device: torch.device) -> _Rates:
    if device.type != "cpu":
        return _Rates(15e12, 400e9, 12e9, 0.5)
    threads = min(torch.get_num_threads(), 16)
    return _Rates(65e9 * threads, 6e9 * min(threads, 4), 1.5e9, 0.5 if cpu_has_bf16() else 10.0)


def _is_frozen(norm: BatchNorm, job: Job) -> bool:
    """In eval mode beneath a model that trains, which `fit` leaves it in."""
    return job.setup.model.training and not norm.training and norm.running_mean is not None


class Costs:
    def __init__(self, job: Job, levers: ChoiceSpace, trials: Predictor) -> None:
        self._space, self._rates, work = levers, _rates(job.device), trials.work
        self._forward, self._backward = (
            self._seconds(each, 1 / trials.share) for each in (work.forward, work.backward)
        )
        self.plain_seconds = self._forward + self._backward + self._seconds(work.update, 1.0)
        self._forward_operations = work.forward.operations
        self.operations = work.forward.operations + work.backward.operations
        self.all_operations = max(1, self.operations + work.update.operations)
        self._bytes = {
            name: trials.plain.highest(name) for name in ("weights", "gradients", "optimizer", "activations")
        }
        modules = list(job.setup.model.modules())
        self._layers = sum(next(each.children(), None) is None for each in modules)
        self._tensors = sum(weight.requires_grad for weight in job.setup.weights)
        self.has_batch_norm = any(
            isinstance(each, BatchNorm) and not _is_frozen(each, job) for each in modules
        )
        self._stopping_compiling = {
            how
            for how in ("blocks", "sequential", "tiles")
            if levers.compilation.is_stopped_by(*levers.strategies(Choice(how)))
        }
        self._measures_first = job.setup.max_grad_norm is not None

    def slowdown(self, choice: Choice) -> float:
        """Against the step with only the user's strategies."""
        rates, size = self._rates, self._bytes
        pieces = -(-self._space.samples // choice.piece) if choice.piece else 1
        # Each piece runs every operation, reads the weights twice, and adds into the gradients.
        again = (
            _PIECE
            + self.operations * _OPERATION
            + (2 * size["weights"] + 4 * size["gradients"]) / rates.bytes
        )
        recomputed, calls = self._recomputed(choice)
        compute = self._forward * (1 + recomputed) + self._backward
        if choice.recompute in self._stopping_compiling:
            compute *= _UNCOMPILED
        extra = compute * (rates.in_16_bits if choice.precision else 1) - self._forward - self._backward
        extra += (pieces - 1) * again + pieces * calls
        if choice.pack:
            rate = (
                rates.offloaded_bytes
                if choice.pack == "offload"
                else rates.bytes / (12 if choice.pack == "round" else 6)
            )
            share = 0.3 if choice.recompute else 1.0
            extra += share * (
                size["activations"] / rate + pieces * self._forward_operations * _PACKED_OPERATION
            )
        if choice.chunk:
            extra += 0.01 * self.plain_seconds + pieces * _TILE_PASS
        if choice.in_backward or choice.state or choice.precision == "half":
            extra += (self._tensors + min(_PIECES_OF_UPDATE, size["weights"] / 2**17)) * _PIECE / 2
        if choice.in_backward:
            extra += self.operations * 2 * _OPERATION + self._measures_first * (
                compute - self._forward + calls
            )
        if choice.state:
            extra += size["optimizer"] / (
                2 * rates.offloaded_bytes if choice.state == "offload" else rates.bytes / 12
            )
        return 1 + extra / self.plain_seconds

    def _recomputed(self, choice: Choice) -> tuple[float, float]:
        """How many more forwards it takes, and the seconds of Python that each piece spends on them."""
        blocks = len(self._space.blocks)
        if choice.recompute == "blocks":
            share = choice.blocks / blocks if choice.blocks else 1.0
            calls = sum(map(len, self._space.blocks.values()))
            return 0.85 * share, share * (calls * _RECOMPUTED_CALL + self._layers * _PACKED_OPERATION)
        if choice.recompute == "sequential":
            return 0.86, (blocks + self._layers) / 2 * _RECOMPUTED_CALL
        if choice.recompute == "tiles":
            passes = 6 if self.has_batch_norm else 2
            calls_seconds = choice.effort * passes * _TILES * (_TILE_PASS + self.operations * _OPERATION)
            return 0.9 + 0.1 * choice.effort * self.has_batch_norm, calls_seconds
        return 0.0, 0.0

    def _seconds(self, work: Work, scale: float) -> float:
        return work.operations * _OPERATION + scale * (
            work.flops / self._rates.flops + work.bytes / self._rates.bytes
        )
