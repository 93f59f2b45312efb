"""Runs a real or dry step, and marks what it is doing in the log of its allocations."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lowmem._torch.autograd import in_backward, next_sequence_number, sequence_number
from lowmem._torch.compiling import COMPILED_CALL, is_compiled_in_place
from lowmem._torch.hooks import observer
from lowmem._torch.modes import NEEDS_VALUES, active_fake_mode, without_dispatch_modes
from lowmem._torch.tensors import stored_values
from lowmem.base import graph
from lowmem.base.devices import CPU, is_out_of_memory
from lowmem.base.gradients import gradients_of, parameters_of
from lowmem.base.nested import held_tensors, tensors_in
from lowmem.base.tensors import is_plain, storage_of
from lowmem.core.strategy import Hooks
from lowmem.errors import ConfigError, LowmemError
from lowmem.measuring.allocation_log import Allocation, AllocationLog, CpuLog, inside_users_profiler
from lowmem.measuring.cuda_log import CudaLog, HistoryTooShort
from lowmem.measuring.meter import cuda_figures, reset_allocator_peak
from lowmem.measuring.storage_log import DryLog, StorageLog, fake_like
from lowmem.model.compiling import all_eager, inside_compiled_code
from lowmem.model.footprint import memory_of
from lowmem.model.patching import patched
from lowmem.storage.store import counting_offloaded
from lowmem.strategies.weights.selection import tensors_to_move
from lowmem.trials.job import Altered, Job
from lowmem.trials.other_modules import OtherModules
from lowmem.trials.stage import Stage, Watcher, own_tensors, staged
from lowmem.trials.stand_ins import Borrowed, Make, is_lent, real_copy
from lowmem.trials.step_memory import Enter, Label, Leave, NodeRuns, Phase, StepMemory, Totals

_OTHER_MODULES = -2  # The address that stands for all their memory, which is older than the log.


class Untraceable(ConfigError):
    """A dry run cannot follow the model, usually since that reads its tensors' values."""


class FirstUpdate(NamedTuple):
    """A request to record the first update, and not the second.

    Attributes:
        with_modules: Whether to mark each module's call.
        around: A context that is entered for the update.
    """

    with_modules: bool
    around: AbstractContextManager[Any]


def step_memory(job: Job, *, real: bool) -> StepMemory:
    """The memory of a steady step, from real steps or from dry ones."""
    return StepMemory(record_real(job) if real else record_dry(job))


def record_real(
    job: Job, first: FirstUpdate | None = None, make: Make = real_copy, borrowed: Borrowed | None = None
) -> list[Any]:
    """The events of real steps. `borrowed` is filled by `make`, with memory that counts as allocated."""

    def record(log: AllocationLog) -> list[Any]:
        events = _record(log, job, first, make)
        gone = {storage_of(each) for weight in job.offloaded_weights for each in tensors_to_move(weight)}
        held = [pair for pair in (borrowed or {}).items() if pair[0] not in gone]
        return [Allocation(log.address(tensor) or 0, storage.nbytes()) for storage, tensor in held] + events

    # A report promises the allocator's own figures. A plan can do with those of the operators.
    if first is None or job.device.type != "cpu" or not inside_users_profiler():
        with suppress(HistoryTooShort):
            return record(_log_for(job.device))
    return record(StorageLog(job.device))


def _record(
    log: AllocationLog, job: Job, first: FirstUpdate | None, make: Make, make_batch: Make | None = None
) -> list[Any]:
    others, own = OtherModules(job.setup), own_tensors(job)
    marker, unlogged = _Marker(job, log, first, others), []
    if log.is_dry:
        # A view of a real tensor, such as a transposed weight, would look like an allocation.
        unlogged = [each for each in set(others.tensors()) - set(own) if _is_easily_faked(each)]
        make = partial(_fake_unlogged, set(unlogged), make, job.device)
    with (
        counting_offloaded() as offloaded,
        staged(job, marker, make, make_batch, log, unlogged) as stage,
        others.watching(),
    ):
        lent: Counter[int | None] = Counter()  # A batch that is on the GPU already is not copied.
        for tensor in {each for each in held_tensors(stage.batch) if not log.is_dry and is_lent(each)}:
            lent[log.address(tensor)] += min(tensor.nbytes, tensor.untyped_storage().nbytes())
        cuda = marker.run(stage)
    resident: list[Any] = [Allocation(address or 0, size) for address, size in lent.items()]
    if log.is_dry:  # It copies none of the weights that only the optimizer holds.
        own = list(set(own) - set(job.setup.outside_parameters))
    counted = [*own, *job.offloaded_weights]
    size = others.bytes_beyond(counted, job.device, with_meta=log.is_dry)
    if size := size + (others.visiting_bytes(counted, job.device) if log.is_dry else 0):
        resident += [Allocation(_OTHER_MODULES, size), Label("weights", [_OTHER_MODULES])]
    return [*resident, *log.events, Totals(offloaded.peak, cuda)]


def _is_easily_faked(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and is_plain(tensor)


def _fake_unlogged(unlogged: set[Tensor], make: Make, device: torch.device, tensor: Tensor) -> Tensor:
    """These count only if the step calls their module, so the log must not see their stand-ins."""
    if tensor not in unlogged:
        return make(tensor)
    fake_mode = active_fake_mode()
    with without_dispatch_modes(), fake_mode:
        return fake_like(tensor, device if tensor.is_meta else tensor.device)


def _log_for(device: torch.device) -> AllocationLog:
    if device.type == "cpu":
        return CpuLog(device, with_operations=True)
    has_history = device.type == "cuda" and torch.cuda.get_allocator_backend() == "native"
    return CudaLog(device) if has_history else StorageLog(device)


def record_dry(job: Job, first: FirstUpdate | None = None) -> list[Any]:
    """The events of steps on fake tensors."""
    if job.setup.needs_closure and not job.inference:
        raise Untraceable(
            f"estimate cannot trace {type(job.setup.optimizer).__name__}, whose history grows with the "
            "values it sees. Use lowmem.profile, which runs real steps."
        )
    with explaining_dry_failures(), all_eager():
        make = partial(fake_like, device=job.device)
        return _record(DryLog(job.device), shortened(job), first, make, _where_it_is)


def dry_stage(job: Job) -> AbstractContextManager[Stage]:
    """A stage of fake tensors. Other modules get stand-ins too, since they may be on the meta device."""
    others = set(OtherModules(job.setup).tensors()) - set(own_tensors(job))
    return staged(
        job,
        make=partial(fake_like, device=job.device),
        make_batch=_where_it_is,
        log=DryLog(job.device),
        also_replaced=list(filter(_is_easily_faked, others)),
    )


@contextmanager
def explaining_dry_failures() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, LowmemError) or is_out_of_memory(error):
            raise
        cause = f"{type(error).__name__}: {(str(error).splitlines() or [''])[0][:200]}"
        if not isinstance(error, NEEDS_VALUES):
            raise Untraceable(
                f"estimate cannot trace this model: its step failed with {cause}. Check that the batch "
                "suits the model. If a real step does work, use lowmem.profile."
            ) from error
        raise Untraceable(
            f"estimate cannot trace this model ({cause}). It runs on tensors that have no values, so "
            "code that reads one, as .item() and boolean masks do, stops it. Use lowmem.profile, which "
            "runs real steps, on a batch that fits."
        ) from error


def _where_it_is(tensor: Tensor) -> Tensor:
    """A batch on the host stays there, and only its micro-batches come to a GPU."""
    return fake_like(tensor, CPU if tensor.is_meta else tensor.device)


def shortened(job: Job) -> Job:
    """The job with at most two micro-batches to an update. Later ones repeat the second, or are smaller."""

    def shorten(hooks: Hooks) -> Hooks:
        split, batches = hooks.split, hooks.batches_per_update
        return dataclasses.replace(
            hooks,
            split=split and (lambda batch: islice(split(batch), 2)),
            batches_per_update=batches and min(batches, 2),
        )

    return dataclasses.replace(job, strategies=tuple(Altered(each, shorten) for each in job.strategies))


class _Marker(Watcher):
    """The hooks that mark phases, modules and the categories of tensors in a log."""

    def __init__(self, job: Job, log: AllocationLog, first: FirstUpdate | None, others: OtherModules) -> None:
        self._job, self._log, self._first, self._others = job, log, first, others

    def run(self, stage: Stage) -> dict[str, int] | None:
        """Record an update. For a steady one on a GPU, return its `cuda_figures`."""
        # A quantizer may move its scales from the weight to the module in its first call.
        self._label("weights", memory_of(*self._job.setup.modules))
        if (placement := stage.applied.parts.placement) is not None:
            placement.observe(
                lambda values, is_weight: self._label("weights" if is_weight else "gradients", [values])
            )
        # The first update makes the optimizer's state and any plans. The second is what training repeats.
        is_on_cuda = self._job.device.type == "cuda" and not self._log.is_dry
        autotunes = is_on_cuda and torch.backends.cudnn.benchmark
        if self._first is None and (autotunes or not self._job.inference):
            stage.update()
        if self._first is None and is_on_cuda:
            torch.cuda.empty_cache()
            reset_allocator_peak(self._job.device)
        if stage.chunked is not None:
            stage.chunked.observer = lambda _, __, gradient: self._label("gradients", [gradient])
        optimizer = self._job.setup.optimizer
        with ExitStack() as undo:
            if self._first is None or self._first.with_modules:
                self._hook_modules(undo)
            if optimizer is not None and not self._job.inference:
                undo.enter_context(optimizer.register_step_pre_hook(self._before_update))
            if self._first is not None:
                undo.enter_context(self._first.around)
            stage.update(before_attempt=partial(self._boundary, stage, "start"))
            self._boundary(stage, "end")
        return cuda_figures(self._job.device) if self._first is None and is_on_cuda else None

    def before_forward(self, batch: Any) -> None:
        self._label("batch", memory_of(batch))
        self._log.mark(Phase("forward"))
        self._log.in_model, self._log.between_nodes = True, False

    def after_forward(self, loss: Tensor | None) -> None:
        self._log.in_model = False
        if loss is None or loss.grad_fn is None:
            return
        self._log.mark(Phase("backward"))
        for node in graph.upstream(loss.grad_fn):
            if not hasattr(node, "variable"):
                to_weights = [hasattr(parent, "variable") for parent, _ in node.next_functions]
                node.register_prehook(partial(self._before_node, sequence_number(node)))
                node.register_hook(partial(self._after_node, to_weights))

    def _before_node(self, sequence: int, _: Any) -> None:
        self._log.between_nodes = False
        self._log.mark(NodeRuns(sequence))

    def _after_node(self, to_weights: list[bool], gradients: Any, _: Any) -> None:
        self._label(
            "gradients", (each for each, to_weight in zip(gradients, to_weights, strict=False) if to_weight)
        )
        self._log.between_nodes = True

    @observer
    def _before_update(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._label("gradients", gradients_of(parameters_of(optimizer)))
        self._log.mark(Phase("update"))

    def _boundary(self, stage: Stage, phase: str) -> None:
        setup = self._job.setup
        weights: list[Tensor] = [weight for module in setup.modules for weight in module.parameters()]
        weights += [] if self._job.inference else setup.outside_parameters
        buffers = [buffer for module in setup.modules for buffer in module.buffers()]
        self._label("batch", memory_of(stage.batch))
        self._label("weights", memory_of(weights, buffers, *self._others.called))
        self._label("gradients", gradients_of(weights))
        if setup.optimizer is not None and not self._job.inference:
            self._label("optimizer", tensors_in(list(setup.optimizer.state.values())))
        self._log.mark(Phase(phase))

    def _label(self, category: str, tensors: Iterable[Tensor | None]) -> None:
        dense = [stored_values(each) if each.is_sparse else each for each in tensors if each is not None]
        if dense:
            self._log.mark(Label(category, [self._log.address(each) for each in dense]))

    def _hook_modules(self, undo: ExitStack) -> None:
        """A compiled module counts as one call. torch would go on using a graph that hooks had cut."""
        model, is_real = self._job.setup.model, not self._log.is_dry
        hidden = inside_compiled_code(model) if is_real else set()
        for name, module in model.named_modules():
            if module in hidden:
                continue
            if is_real and is_compiled_in_place(module):
                undo.enter_context(patched(module, COMPILED_CALL, [partial(self._call, name, module)]))
            else:
                undo.enter_context(module.register_forward_pre_hook(partial(self._enter, name), prepend=True))
                undo.enter_context(module.register_forward_hook(self._leave, always_call=True))

    def _call(
        self, name: str, module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        self._enter(name, module, args)
        output = None
        try:
            output = call(*args, **kwargs)
        finally:
            self._leave(module, args, output)
        return output

    def _is_marking(self) -> bool:
        return not torch.compiler.is_compiling() and self._log.in_model and not in_backward()

    @observer
    def _enter(self, name: str, module: nn.Module, _: Any) -> None:
        if self._is_marking():
            self._log.mark(Enter(name, type(module).__name__, next_sequence_number()))

    @observer
    def _leave(self, _: Any, __: Any, output: Any) -> None:
        if self._is_marking():
            shapes = [tuple(each.shape) for each in tensors_in(output) if not each.is_nested]
            shape = next((each for each in shapes if each), shapes[0] if shapes else None)
            self._log.mark(Leave(next_sequence_number(), shape))
