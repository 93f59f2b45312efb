"""Describes a job to the solver: what it holds on the device, and what its loop allows."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import nn

from lowmem._torch.modes import active_fake_mode
from lowmem._torch.tensors import is_streamed
from lowmem.base.devices import kind_of
from lowmem.base.nested import held_tensors, tensors_in
from lowmem.base.samples import count_samples
from lowmem.base.tensors import size_in_bytes
from lowmem.chunked_update.footprint import (
    is_scratch_guessed,
    plain_scratch_bytes,
    state_bytes,
    update_traffic,
)
from lowmem.core.options import Situation, StepCosts
from lowmem.core.record import CallRecord
from lowmem.core.strategy import Context, Placement, Strategy
from lowmem.loss.probe import Adding
from lowmem.loss.split_proof import prove_split
from lowmem.measuring.calibration import rates_of
from lowmem.measuring.workspaces import cublas_workspaces, held_by_cublas
from lowmem.model.buffers import BufferGuard
from lowmem.model.compiling import inside_compiled_code, is_one_graph
from lowmem.model.footprint import bytes_on, other_modules, streamed_for
from lowmem.planning.budgets import usable_bytes
from lowmem.planning.chooser import Problem
from lowmem.planning.recording.rehearsal import Rehearser
from lowmem.step.setup import Setup
from lowmem.storage.store import is_offloaded

_LOGS = 2**12  # The losses that a Trainer holds for its history.
# CUDA's allocator rounds scalars up, and may hand out a cached block up to 1 MiB larger than was asked.
_SCALARS_ON_CUDA, _SLACK_ON_CUDA = 2**16, 0.01
_SMALLEST_HOLLOW, _LARGEST_REAL, _REAL_SHARE = 2**16, 2**22, 1 / 12
_ROOM_WITHOUT_A_LIMIT = 2**25


def spare_bytes(device: torch.device, size: float) -> int:
    """Room for what training holds beside a step of this size."""
    return _SCALARS_ON_CUDA + int(_SLACK_ON_CUDA * size) if kind_of(device) == "cuda" else _LOGS


class JobFacts:
    """The facts that hold for a job as long as its weights, their device and its optimizer stay the same.

    Args:
        called: The modules outside the model that the loop calls. The list may grow.
        placement: Gives the one that is in use.
    """

    def __init__(
        self,
        setup: Setup,
        context: Context,
        given: Sequence[Strategy],
        limit: int | None,
        called: list[nn.Module],
        placement: Callable[[], Placement | None] = lambda: None,
    ) -> None:
        self._setup, self.context, device = setup, context, context.device
        self._called, self._placement = called, placement
        self._limit = math.inf if limit is None else limit
        self._reached = other_modules(setup.model, setup.objective.user_code(setup.model)[1:])
        self._weights = setup.weights
        self._trained = self._trained_now()
        self.seen_update_bytes: dict[bool, int] = {}
        self._known: dict[Hashable, Any] = {}
        self._model_bytes = self._if_resident(*setup.modules, setup.outside_parameters)
        self._beside_bytes = -1, 0
        self.workspace_bytes = sum(cublas_workspaces(device)) if kind_of(device) == "cuda" else 0
        in_use = torch.cuda.memory_allocated(device) if device.type == "cuda" else self.weight_bytes_now
        room = usable_bytes(device) if limit is None else max(0, limit - in_use - 2 * self.workspace_bytes)
        self._rates = rates_of(device, room if limit is not None else min(room, _ROOM_WITHOUT_A_LIMIT))
        largest = min(max(_REAL_SHARE * room, _SMALLEST_HOLLOW), _LARGEST_REAL)
        self.rehearser = Rehearser(context, given, self._rates, largest, active_fake_mode())

    @property
    def is_current(self) -> bool:
        return self._trained == self._trained_now()

    def _trained_now(self) -> list[bool]:
        return [each.requires_grad for each in self._weights]

    @property
    def weight_bytes(self) -> int:
        """What the weights take if none is offloaded."""
        if self._beside_bytes[0] != len(self._called):
            self._beside_bytes = len(self._called), self._if_resident(*self._reached, *self._called)
        return self._model_bytes + self._beside_bytes[1]

    @property
    def weight_bytes_now(self) -> int:
        """Those that are on the device under the present plan, with the ones that are visiting."""
        placement = self._placement()
        return self.weight_bytes - (placement.moved_bytes - placement.visiting_bytes if placement else 0)

    @property
    def visiting_bytes(self) -> int:
        return placement.visiting_bytes if (placement := self._placement()) else 0

    def _if_resident(self, *holders: Any) -> int:
        streamed = streamed_for(self._setup.model, *holders)
        return bytes_on(self.context.device, *holders) + sum(map(size_in_bytes, streamed))

    @property
    def gradient_bytes_now(self) -> int:
        gradients = (each.grad for each in self._weights if each.requires_grad and each.is_leaf)
        dense = (each for each in gradients if each is not None and not each.is_sparse)
        return sum(size_in_bytes(each) for each in dense if not is_streamed(each))

    @property
    def state_bytes_now(self) -> int:
        optimizer, device = self.context.optimizer, self.context.device
        state = () if optimizer is None else tensors_in(list(optimizer.state.values()))
        return sum(size_in_bytes(each) for each in state if each.device == device and not is_offloaded(each))

    def with_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        self.context = replace(self.context, optimizer=optimizer)
        self._known.clear()
        self.seen_update_bytes.clear()
        vars(self).pop("_update_bytes", None)

    def problem(
        self, records: Sequence[CallRecord], batch_bytes: float, other: float, **known: Any
    ) -> Problem:
        """`known` has fields of the `Situation`."""
        rates, (state, scratch, is_guessed) = self._rates, self._update_bytes
        situation = Situation(
            self.context,
            records,
            rates.launch,
            rates.bytes,
            rates.link,
            self._model_bytes,
            time_in_16_bits=rates.flops / rates.half_flops,
            clips=self._setup.max_grad_norm is not None,
            compiled=self._compiled[0],
            is_one_graph=self._compiled[1],
            seen_update_bytes=self.seen_update_bytes,
            known=self._known,
            **known,
        )
        other += spare_bytes(self.context.device, min(self.weight_bytes, self._limit) + batch_bytes)
        held = {"weights": self.weight_bytes, "optimizer": state, "batch": batch_bytes, "other": other}
        traffic = update_traffic(self.context.optimizer, self.context.device, is_chunked=False)
        return Problem(situation, StepCosts(held, scratch, is_guessed, update_traffic=traffic))

    def problem_in_step(self, records: Sequence[CallRecord], batch: "StepBatch", **known: Any) -> Problem:
        """For a step that lowmem runs. It copies the buffers, in case the update is skipped or repeated."""
        other = 2 * self.workspace_bytes + self._guard_bytes
        sees_loss = self._setup.objective.calls_only(self._setup.model)
        known = {
            "runs_backward": True,
            "samples": batch.samples,
            "moved_bytes": batch.moved_bytes,
            "can_split": batch.can_split,
            "has_users_loss": not sees_loss,
            "may_try_loss": sees_loss,
            **known,
        }
        return self.problem(records, batch.moved_bytes + batch.resident_bytes, other, **known)

    @cached_property
    def workspace_to_come(self) -> int:
        """cuBLAS's workspace for backward, unless an earlier backward in this process has taken it."""
        return min(
            self.workspace_bytes, 2 * self.workspace_bytes - sum(held_by_cublas(self.context.device).values())
        )

    @cached_property
    def _update_bytes(self) -> tuple[int, int, bool]:
        if (optimizer := self.context.optimizer) is None:
            return 0, 0, False
        return (
            state_bytes(optimizer),
            plain_scratch_bytes(optimizer, self.context.device),
            is_scratch_guessed(optimizer),
        )

    @cached_property
    def _compiled(self) -> tuple[frozenset[nn.Module], bool]:
        return frozenset(inside_compiled_code(self._setup.model)), is_one_graph(self._setup.model)

    @cached_property
    def _guard_bytes(self) -> int:
        return 2 * BufferGuard.size_for(self._setup.modules)


class StepBatch:
    """A batch that lowmem is about to step on.

    Args:
        first: Its first micro-batch under the user's strategies.
        kept: How many batches like it are held until the update.
    """

    def __init__(self, setup: Setup, device: torch.device, whole: Any, first: Any, kept: int) -> None:
        self._setup, self._device, self._whole, self._kept = setup, device, whole, kept
        self.first, self.samples = first, count_samples(first)

    @cached_property
    def resident_bytes(self) -> int:
        return self._kept * bytes_on(self._device, self._whole)

    @cached_property
    def moved_bytes(self) -> int:
        return sum(size_in_bytes(each) for each in held_tensors(self.first) if each.device != self._device)

    def can_split(self) -> bool:
        return isinstance(prove_split(self._setup.model, self._setup.objective, self.first), Adding)

    def release(self) -> None:
        """A plan outlives its batch, and must not keep it."""
        self._whole = self.first = None
