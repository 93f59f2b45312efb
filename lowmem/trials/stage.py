"""A stage that runs a job on stand-ins for the user's tensors, and leaves no trace."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lowmem._torch.modes import active_fake_mode
from lowmem._torch.optimizers import is_hook_table
from lowmem._torch.tensors import is_streamed
from lowmem.base import graph
from lowmem.base.nested import copy_batch, held_tensors, tensors_in, to_device
from lowmem.base.optimizers import members_of, set_optimizer_mode
from lowmem.chunked_update.update import ChunkedUpdate
from lowmem.loss.lightning_steps import tell_device
from lowmem.loss.objective import Objective, Outcome, call_model
from lowmem.measuring.allocation_log import AllocationLog
from lowmem.model.isolation import Isolation, isolated
from lowmem.model.modes import start_training
from lowmem.model.replay.attributes import tensors_near
from lowmem.step.applied import AppliedStrategies, Runner
from lowmem.storage.store import is_offloaded
from lowmem.trials.job import Job
from lowmem.trials.other_modules import OtherModules
from lowmem.trials.parking import parked
from lowmem.trials.stand_ins import Make, StandIns, lending, real_copy, shared_if_on_host, shared_until_moved


class Watcher:
    """A listener that is told of each pass through the model."""

    def before_forward(self, batch: Any) -> None:
        pass

    def after_forward(self, loss: Tensor | None) -> None:
        pass


@dataclass(frozen=True)
class _WatchedObjective(Objective):
    """The user's objective, which also tells a watcher of each pass."""

    watcher: Watcher = field(default_factory=Watcher)
    note_loss: Callable[[Tensor], None] = field(kw_only=True)

    def __call__(self, model: nn.Module, batch: Any, run: Callable[..., Any]) -> Outcome:
        self.watcher.before_forward(batch)
        outcome = super().__call__(model, batch, run)
        outcome.output = outcome.target = None
        self.note_loss(outcome.loss)
        self.watcher.after_forward(outcome.loss)
        return outcome


class Stage:
    """A job's model with its strategies on, running on stand-ins for all its tensors."""

    def __init__(
        self,
        job: Job,
        watcher: Watcher,
        isolation: Isolation,
        undo: ExitStack,
        make: Make,
        make_batch: Make | None,
        offloaded: set[Tensor],
    ) -> None:
        self._job, self._watcher, self._undo = job, watcher, undo
        moves = make is real_copy and (job.device.type != "cpu" or bool(offloaded))
        if moves:
            make, make_batch = shared_if_on_host, undo.enter_context(lending(held_tensors(job.batch)))
        beside = set() if active_fake_mode() else offloaded.difference(own_tensors(job))
        setup, stand_in = job.setup, StandIns(partial(_make_or_share, make, beside))
        # forward_fn holds these itself, so they stay the same objects and only their values are lent.
        outside = [] if job.inference else setup.outside_parameters
        for weight in outside:
            stand_in.exempt(weight)
            undo.callback(setattr, weight, "grad", weight.grad)
            if active_fake_mode() is None:
                undo.callback(setattr, weight, "data", weight.data)
                weight.data = weight.data.clone()
        optimizer = None if job.inference else setup.optimizer
        for member in members_of(optimizer):
            _prepare_optimizer(member, job)
        originals = set(map(id, setup.weights))
        undo.enter_context(isolation.standing_in(stand_in))
        self.batch = copy_batch(job.batch, StandIns(make_batch or make))
        shared = stand_in.sharing_memory() if moves else []
        stand_in.forget()
        self._leaves: set[int] = {id(weight) for module in setup.modules for weight in module.parameters()}
        if active_fake_mode() is None:
            undo.callback(_empty_copies, setup.modules, self._leaves - originals)
        self._leaves.update(map(id, outside))
        for module in setup.modules:
            module.eval() if job.inference else start_training(module)
        tell_device(setup.model, job.device)
        objective = setup.objective
        self._objective = _WatchedObjective(
            objective.loss_fn,
            objective.forward_fn,
            copy.copy(objective.lightning),
            watcher,
            note_loss=self._shield_others,
        )
        self.applied = AppliedStrategies(
            dataclasses.replace(setup, objective=self._objective, optimizer=optimizer),
            job.strategies,
            job.device,
        )
        if job.opening:
            self.applied.add(job.opening)
        self.runner: Runner = undo.enter_context(self.applied.applied())
        for reference in shared:  # What has stayed on the host must not write to the user's memory.
            if (tensor := reference()) is not None and tensor.is_cpu and not is_streamed(tensor):
                tensor.data = tensor.data.clone()
        set_optimizer_mode(optimizer, training=True)  # This may write to the weights, so it comes last.

    @property
    def batches_per_update(self) -> int:
        return self.applied.step.batches_per_update

    @property
    def chunked(self) -> ChunkedUpdate | None:
        return self.applied.step.policy.chunked

    def update(
        self, batches: list[Any] | None = None, before_attempt: Callable[[], None] = lambda: None
    ) -> None:
        """Make one update from `batches`, or a window of the job's batch. In inference, one pass."""
        if self._job.inference:
            before_attempt()
            self._infer()
            return
        updates = self.runner.updates
        while self.runner.updates == updates:  # The loss scaler may skip some; too many raise.
            before_attempt()
            for batch in batches or [self.batch] * self.batches_per_update:
                self.runner.step(batch)
            self.runner.flush()

    @torch.no_grad()
    def _infer(self) -> None:
        model, objective = self._job.setup.model, self._objective
        for micro_batch in self.applied.split(self.batch):
            micro_batch = to_device(micro_batch, self._job.device)
            if objective.loss_fn is not None:
                objective(model, micro_batch, self.applied.run)
                continue
            self._watcher.before_forward(micro_batch)
            if objective.forward_fn is not None:
                self.applied.run(objective.forward_fn, model, micro_batch)
            else:
                call_model(
                    model,
                    micro_batch,
                    "Without loss_fn a batch is all input: drop the target, or pass loss_fn.",
                )
            self._watcher.after_forward(None)

    def _shield_others(self, loss: Tensor) -> None:
        """Keep gradients out of tensors that have no stand-in, such as a critic that forward_fn calls."""
        for node in graph.upstream(loss.grad_fn) if loss.grad_fn else ():
            leaf = getattr(node, "variable", None)
            if leaf is not None and id(leaf) not in self._leaves:
                self._leaves.add(id(leaf))
                self._undo.callback(setattr, leaf, "grad", leaf.grad)
                leaf.grad = None


def _empty_copies(modules: Sequence[nn.Module], ids: set[int]) -> None:
    """A cycle that holds a trial's weights would keep their memory, which the next trial needs."""
    for weight in (weight for module in modules for weight in module.parameters()):
        if id(weight) in ids and type(weight) is nn.Parameter and weight.layout == torch.strided:
            weight.grad, weight.data = None, weight.new_empty(0)


@contextmanager
def staged(
    job: Job,
    watcher: Watcher | None = None,
    make: Make = real_copy,
    make_batch: Make | None = None,
    log: AllocationLog | None = None,
    also_replaced: Sequence[Tensor] = (),
) -> Iterator[Stage]:
    """A stage that leaves no trace. `log` sees its stand-ins being made, and none of the shielding.

    `also_replaced` are tensors beside the job's own that get stand-ins.
    """
    setup = job.setup
    optimizer = None if job.inference else setup.optimizer
    roots = [*setup.objective.user_code(setup.model), *members_of(optimizer)]
    offloaded = set(job.offloaded_weights)  # Those of a frozen model beside it need stand-ins too.
    with ExitStack() as undo:
        if not (log and log.is_dry):
            job.require_values()
            undo.enter_context(OtherModules(setup).leaving_windows_empty())
            undo.enter_context(parked(setup.modules, setup.optimizer))
        isolation = undo.enter_context(
            isolated(roots, [job.device], lent=[*own_tensors(job), *also_replaced, *offloaded])
        )
        if log is not None:
            undo.enter_context(log.recording())
        stage = Stage(job, watcher or Watcher(), isolation, undo, make, make_batch, offloaded)
        try:
            yield stage
        finally:
            vars(stage).clear()  # It is in a cycle, and would hold the batch until a garbage collection.


def _make_or_share(make: Make, beside: set[Tensor], tensor: Tensor) -> Tensor:
    return shared_until_moved(tensor) if tensor in beside else make(tensor)


def own_tensors(job: Job) -> list[Tensor]:
    """Those that count toward the job's memory, and so get stand-ins."""
    own = [
        tensor for root in job.setup.modules for module in root.modules() for tensor in tensors_near(module)
    ]
    for optimizer in () if job.inference else members_of(job.setup.optimizer):
        own += tensors_in(vars(optimizer))
    return own


def _prepare_optimizer(optimizer: torch.optim.Optimizer, job: Job) -> None:
    for name, hooks in vars(optimizer).items():
        if is_hook_table(name):  # A step hook may log, or write a file.
            vars(optimizer)[name] = type(hooks)()
    for group in optimizer.param_groups:
        group.update(job.optimizer_settings)
        if job.assumes_cuda and _leaves_foreach_to_torch(group):
            group["foreach"] = True  # As torch chooses on a GPU.
    # Offloaded state may be larger than memory, so trial steps begin that weight's state anew.
    for weight in [key for key, state in optimizer.state.items() if any(map(is_offloaded, state.values()))]:
        optimizer.state.pop(weight).clear()


def _leaves_foreach_to_torch(group: dict[str, Any]) -> bool:
    return (
        group.get("foreach", False) is None and group.get("fused") is None and not group.get("differentiable")
    )
