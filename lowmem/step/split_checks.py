"""Finds out whether a batch's micro-batches train as the batch would, and says so where they do not."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowmem._torch.modes import active_fake_mode
from lowmem._torch.modules import BatchNorm
from lowmem.base.constant_noise import ConstantNoise
from lowmem.base.devices import device_of, is_out_of_memory, without_tf32
from lowmem.base.findings import Inexact, warn
from lowmem.base.nested import map_tensors, to_device
from lowmem.base.randomness import RandomState
from lowmem.base.samples import SPLIT_FN_ADVICE, count_samples, is_time_first
from lowmem.core.strategy import Hooks
from lowmem.errors import ConfigError, LowmemError
from lowmem.loss.loss_share import EXACT_ALTERNATIVE
from lowmem.loss.probe import Adding, probe
from lowmem.loss.sample_flow import Doubt
from lowmem.loss.split_proof import prove_split
from lowmem.model.compiling import all_eager
from lowmem.model.isolation import isolated
from lowmem.model.python_state import PythonState
from lowmem.step.forward import Forward
from lowmem.step.setup import Setup


class SplitBatch(NamedTuple):
    """A batch, and the micro-batches that it runs as."""

    whole: Any
    parts: list[Any]

    @property
    def is_by_samples(self) -> bool:
        """If not, only the user's split_fn knows where its samples are."""
        return sum(map(count_samples, self.parts)) == count_samples(self.whole)


class SplitChecks:
    """The checks of one runner. All run in isolation, and none where other processes would have to join."""

    def __init__(self, setup: Setup, parts: Hooks, forward: Forward, in_lockstep: bool) -> None:
        self._model, self._objective, self._parts, self._forward = (
            setup.model,
            setup.objective,
            parts,
            forward,
        )
        self._may_run_apart = not in_lockstep
        self._proved: set[Hashable] = set()
        self._forwards_watched = 0
        self._changing: dict[Hashable, str] = {}
        self._set_by_first: list[str] = []

    def prove_once(self, split: SplitBatch, form_of_loss: Hashable) -> Adding | Doubt | None:
        if form_of_loss in self._proved or len(split.parts) < 2 or active_fake_mode():
            return None
        self._proved.add(form_of_loss)
        if not (self._may_run_apart and split.is_by_samples) or any(
            map(is_time_first, self._model.modules())
        ):
            return None
        return prove_split(self._model, self._objective, split.whole, guessing=True)

    def probe(self, split: SplitBatch) -> Adding | None:
        if not (self._may_run_apart and split.is_by_samples):
            return None
        size, tolerance = count_samples(split.parts[0]), 2e-2 if self._parts.autocast else 1e-4
        with without_tf32(device_of(self._model)):
            return probe(self._model, self._objective, self._loss_of, split.whole, size, tolerance)

    @contextmanager
    def around_forward(self, split: SplitBatch, micro_batch: Any) -> Iterator[None]:
        accumulates = len(split.parts) > 1 or self._parts.batches_per_update
        if accumulates and not self._forwards_watched and self._may_run_apart and not active_fake_mode():
            self._set_by_first = self._what_the_first_forward_sets(split.parts)
        before = self._state() if accumulates and self._forwards_watched < 2 else None
        try:
            yield
        except Exception as error:
            if len(split.parts) > 1 and self._is_caused_by_splitting(error, split.whole, micro_batch):
                raise ConfigError(
                    f"The model runs on the whole batch, and fails on a micro-batch ({error!r}). Either its "
                    "code needs another number of samples, as squeeze() needs more than one, or some "
                    "tensor does not have one row for each sample, as when samples have different numbers "
                    f"of images. {SPLIT_FN_ADVICE}"
                ) from error
            raise
        if before is not None:
            self._note_changes(self._state().changes_since(before))

    def _state(self) -> PythonState:
        roots = self._objective.user_code(self._model)
        return PythonState(roots, by_value=True, is_sharded=not self._may_run_apart)

    def _note_changes(self, changes: dict[Hashable, str]) -> None:
        """A cache changes in the first forward alone, and running state in the second too."""
        running = sorted({name for key, name in changes.items() if key in self._changing})
        self._changing, self._forwards_watched = changes, self._forwards_watched + 1
        if any(isinstance(each, BatchNorm) and each.training for each in self._model.modules()):
            return  # BatchNorm has a warning of its own.
        if running:
            cause = (
                f"Each forward changes {' and '.join(running[:3])}, so accumulating advances that state once "
                "for each micro-batch, where the whole batch would advance it once."
            )
            warn(Inexact(cause, EXACT_ALTERNATIVE))
        elif self._set_by_first and self._forwards_watched == 2:
            cause = (
                f"The first forward changes {' and '.join(self._set_by_first[:3])}, and with that what later "
                "ones compute. It saw one micro-batch, where it would have seen the whole batch."
            )
            warn(Inexact(cause, "Call the model once on a whole batch before training, under no_grad."))

    def _what_the_first_forward_sets(self, parts: list[Any]) -> list[str]:
        """Name the state that it changes, if that changes another micro-batch's loss. A cache does not."""
        roots, device = self._objective.user_code(self._model), device_of(self._model)
        with suppress(Exception), all_eager(), ConstantNoise():  # The real forward reports any error.
            with isolated(roots) as isolation:
                before = [PythonState(roots, by_value) for by_value in (False, True)]
                with RandomState([device], isolation.generators).rewound():
                    self._loss_without_graph(parts[0])
                changes = PythonState(roots, False).changes_since(before[0])
                if not (changes := changes | PythonState(roots, True).changes_since(before[1])):
                    return []
                warmed = self._loss_without_graph(parts[-1])
            with isolated(roots):
                fresh = self._loss_without_graph(parts[-1])
            tolerance = 2e-2 if self._parts.autocast else min(2e-2, 100 * torch.finfo(fresh.dtype).eps)
            if not torch.allclose(warmed, fresh, rtol=tolerance, atol=0, equal_nan=True):
                return sorted(set(changes.values()))
        return []

    def _loss_of(self, samples: Any) -> Tensor:
        return self._forward.compute_loss(to_device(samples, device_of(self._model))).loss

    @torch.no_grad()
    def _loss_without_graph(self, samples: Any) -> Tensor:
        copied = map_tensors(torch.clone, to_device(samples, device_of(self._model)))
        return self._objective(self._model, copied, self._forward).loss

    def _is_caused_by_splitting(self, error: Exception, whole: Any, micro_batch: Any) -> bool:
        if isinstance(error, LowmemError | Warning) or is_out_of_memory(error) or not self._may_run_apart:
            return False
        return not self._runs(micro_batch) and self._runs(whole)

    def _runs(self, batch: Any) -> bool:
        try:
            with isolated(self._objective.user_code(self._model)):
                self._loss_without_graph(batch)
        except Exception:
            return False
        return True
