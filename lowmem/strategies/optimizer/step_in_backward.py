"""StepInBackward: updates each parameter during backward, so that no gradient is kept."""

import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise, takewhile
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from lowmem._torch.autograd import Node, custom_function_of, saved_argument, sequence_number
from lowmem._torch.hooks import has_gradient_hooks, has_users_step_hooks
from lowmem._torch.saved_tensors import saved_by
from lowmem.base import gradients, graph
from lowmem.base.findings import NoSaving, WarnOnce
from lowmem.base.tensors import storage_of
from lowmem.chunked_update.optimizer_step import ChunkedOptimizerStep, chunk_limit
from lowmem.chunked_update.row_linear import Factors, RowLinear, large_layers
from lowmem.chunked_update.state_codec import rows_of
from lowmem.chunked_update.update import (
    ChunkedUpdate,
    stepped_whole,
    update_part,
)
from lowmem.core.strategy import Context, Hooks, InternalHooks, Nesting, Strategy
from lowmem.distributed import replicas
from lowmem.distributed.processes import Processes, announced
from lowmem.errors import ConflictError, explains_positions
from lowmem.model.replay.snapshot import awaiting_replay
from lowmem.saved_tensors.packing import SavedSlot
from lowmem.storage.streamed import on_device
from lowmem.strategies.savings_check import LARGEST_GRAPH_SHARE, SavingsCheck

_COMPILED = (
    "one compiled graph makes most gradients, and hands them over all at once. Compile each block in place "
    "of the model."
)
_NO_ACCUMULATION = (
    "accumulating must keep whole gradients, which it frees. To run a few samples at a time within one "
    "backward, use CheckpointTiles()"
)


@explains_positions
@dataclass(frozen=True, repr=False)
class StepInBackward(Strategy):
    """Updates each weight as soon as its gradient is complete, and frees that gradient. Exact.

    A large Linear's weight gradient is never formed whole. With `max_grad_norm` or fp16, backward runs
    twice: the first pass only measures the gradients.
    """

    _nesting = Nesting.WEIGHTS

    def hooks(self, context: Context) -> Hooks:
        if any(isinstance(module, nn.parallel.DistributedDataParallel) for module in context.model.modules()):
            raise ConflictError(
                f"{self!r} would update before DistributedDataParallel has summed the gradients, so the "
                "processes would drift apart. Give the bare model to Trainer, which sums each one first."
            )
        optimizer, device = context.optimizer, context.device
        on_compiled = partial(WarnOnce(), "compiled", NoSaving(self, _COMPILED))
        check = SavingsCheck(self, context)
        return InternalHooks(
            update=update_part(self, optimizer, device, in_backward=partial(_UpdatingBackward, on_compiled)),
            row_layers=()
            if optimizer is None
            else large_layers(context.model, chunk_limit(optimizer, device)),
            around_forward=check.known_in_advance(complaint)
            if (complaint := _waits_for_all_gradients(optimizer))
            else check.of_weight_copies("gradients"),
            excludes={
                "split": _NO_ACCUMULATION,
                "batches_per_update": _NO_ACCUMULATION,
                "shard": "sharded gradients are only complete after backward, and are divided already",
            },
        )


def _waits_for_all_gradients(optimizer: Any) -> str | None:
    """The complaint, if most parameters belong to an optimizer that takes one whole step."""

    def size(each: torch.optim.Optimizer) -> int:
        params = gradients.parameters_of(each)
        return sum(param.numel() for param in params if param.requires_grad and not is_lazy(param))

    whole = stepped_whole(optimizer)
    if not whole or 2 * sum(map(size, whole)) < size(optimizer):
        return None
    return (
        f"as far as lowmem knows, {type(whole[0]).__name__} must see all gradients in one step, so it steps "
        "after backward. Use one that lowmem can step in parts, such as AdamW, or remove the strategy."
    )


@dataclass
class _Schedule:
    """The order in which backward completes the gradients.

    Attributes:
        order: The parameters that get a gradient, as backward will complete them.
        late: Those that must wait for its end: it reads them apart from their gradient, that is sparse, or
            their optimizer takes one whole step.
        linear: For a parameter whose only use is one linear layer, that layer's node.
        at_once: Whether one compiled graph makes most of the gradients.
    """

    order: list[Tensor] = field(default_factory=list)
    late: set[Tensor] = field(default_factory=set)
    linear: dict[Tensor, Node] = field(default_factory=dict)
    at_once: bool = False


class _UpdatingBackward:
    """A backward pass that hands over each gradient as soon as it is complete, and frees it."""

    def __init__(
        self,
        on_compiled: Callable[[], None],
        update: ChunkedUpdate,
        loss: Tensor | None,
        processes: Processes,
    ) -> None:
        if any(has_users_step_hooks(each, only_before=True) for each in update.codecs):
            raise ConflictError(
                "StepInBackward() frees each gradient once it is used, so the optimizer's step pre-hook "
                "would see none. Remove the hook (max_grad_norm clips), or the strategy."
            )
        self._update, self._loss, self._processes = update, loss, processes
        self._params = list(dict.fromkeys(gradients.parameters_of(update.optimizer)))
        self._own = _read_schedule(loss, self._params)
        self._own.late.update(*map(gradients.parameters_of, stepped_whole(update.optimizer)))
        if self._own.at_once:
            on_compiled()
        self._shared = self._agreed(self._own)
        self._cut = ChunkedOptimizerStep(update, 1.0).cut

    def norm(self) -> Tensor:
        total = gradients.RunningNorm()
        with self._cleared():
            self._backward(total.add, None)
        return total.norm.to(self._update.device)

    def update(self, factor: float | Tensor, check: Callable[[Tensor], None] | None) -> None:
        step = ChunkedOptimizerStep(self._update, factor)
        with self._cleared():
            step.run(partial(self._backward, check or (lambda _: None), step))

    def _agreed(self, own: _Schedule) -> _Schedule:
        """Processes must sum their gradients in one order, whichever parameters each has used."""
        if self._processes.count == 1:
            return own
        numbers = {param: number for number, param in enumerate(self._params)}
        message = [[numbers[param] for param in each if param in numbers] for each in (own.order, own.late)]
        orders, lates = zip(*self._processes.tell(message), strict=True)
        order = dict.fromkeys(self._params[number] for each in orders for number in each)
        return _Schedule(list(order), {self._params[number] for each in lates for number in each})

    @contextmanager
    def _cleared(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._processes.count > 1:  # The others wait for a gradient, which only an exit interrupts.
                announced(error)
            raise
        finally:
            for param in self._params:
                param.grad = None

    def _backward(self, visit: Callable[[Tensor], None], step: ChunkedOptimizerStep | None) -> None:
        """Call `visit` with every gradient, and feed `step` the early ones. Without it, only measure.

        Afterwards only the late parameters have a gradient, which is the sum over all processes.
        """
        early = [param for param in self._shared.order if param not in self._shared.late]
        measuring, used = step is None, set(self._own.order)
        queue = _Queue(early, partial(self._hand_over, visit, step), self._processes.count > 1, measuring)
        with ExitStack() as undo:
            for param in early:
                if (node := self._own.linear.get(param)) is not None and len(self._cut(param)) > 1:
                    node.receiver = partial(queue.arrive, param)
                    undo.callback(setattr, node, "receiver", None)
                elif param in used:
                    undo.enter_context(param.register_post_accumulate_grad_hook(queue.arrive))
                else:
                    queue.arrived[param] = None
            if self._loss is not None and self._own.order:
                # Naming the inputs keeps the extra pass out of gradients that this optimizer does not own.
                self._loss.backward(retain_graph=measuring, inputs=self._own.order if measuring else None)
        queue.finish()
        if self._processes.count > 1:
            layouts = self._processes.tell(replicas.gradient_layouts(self._params))
            replicas.sum_gradients(self._params, layouts, self._processes)
        for gradient in gradients.gradients_of(self._params):
            visit(gradient)

    @torch.no_grad()
    def _hand_over(self, visit: Any, step: Any, param: Tensor, gradient: Tensor | Factors | None) -> None:
        several = self._processes.count > 1
        if not several and (gradient is None or (isinstance(gradient, Tensor) and gradient.is_sparse)):
            param.grad = gradient
            return
        for rows in self._cut(param):
            if gradient is None:
                chunk = on_device(torch.zeros_like(rows_of(param, rows)))
            elif isinstance(gradient, Factors):
                chunk = gradient.rows(rows)
            else:
                chunk = on_device(rows_of(gradient.to_dense(), rows))
            if several:
                replicas.sum_in_place([chunk], self._processes)
            visit(chunk)
            if step is not None:
                step.add(param, rows, chunk)
            del chunk


class _Queue:
    """A queue that holds a complete gradient back while a checkpoint may still run its module again."""

    def __init__(
        self, order: list[Tensor], hand_over: Callable[[Tensor, Any], None], in_order: bool, measuring: bool
    ) -> None:
        self._order, self._hand_over, self._in_order = dict.fromkeys(order), hand_over, in_order
        self.arrived: dict[Tensor, Tensor | Factors | None] = {}
        self._readers: defaultdict[Tensor, list[weakref.ref[Any]]] = defaultdict(list)
        for snapshot in () if measuring else awaiting_replay():
            for param in snapshot.weights:
                self._readers[param].append(weakref.ref(snapshot))

    def arrive(self, param: Tensor, factors: Factors | None = None) -> None:
        """Take the parameter's gradient, or else its factors."""
        self.arrived[param] = factors
        if factors is None:
            self.arrived[param], param.grad = param.grad, None
        if self._in_order:
            self._release(takewhile(self._is_ready, self._order))
        else:
            self._release(filter(self._is_ready, self.arrived))

    def finish(self) -> None:
        self._release(self._order if self._in_order else self.arrived)

    def _release(self, params: Iterable[Tensor]) -> None:
        for param in list(params):
            self._order.pop(param, None)
            self._hand_over(param, self.arrived.pop(param, None))

    def _is_ready(self, param: Tensor) -> bool:
        return param in self.arrived and not any(reader() for reader in self._readers.get(param, ()))


def _read_schedule(loss: Tensor | None, params: Sequence[Tensor]) -> _Schedule:
    """Read from the loss's graph when each parameter may be updated."""
    if loss is None or loss.grad_fn is None:
        return _Schedule()
    sharing = defaultdict(list)
    for param in params:
        sharing[storage_of(param)].append(param)
    # Two parameters over one block of memory change each other.
    late = {param for each in sharing.values() if len(each) > 1 and _overlap(each) for param in each}
    users: defaultdict[Tensor, list[Node]] = defaultdict(list)
    for node in graph.upstream(loss.grad_fn):
        if graph.kind(node) == "CheckpointFunction":
            raise ConflictError(
                "StepInBackward() cannot tell when a gradient is complete under a reentrant checkpoint, "
                "which hides its part of the graph. Pass use_reentrant=False, or use CheckpointBlocks()."
            )
        for parent in graph.inputs(node):
            if hasattr(parent, "variable"):
                users[parent.variable].append(node)
                if saved_argument(node, "sparse"):
                    late.add(parent.variable)
        for saved in saved_by(node):
            if (constant := _constant_in(saved)) is not None:
                late.update(sharing.get(storage_of(constant), ()))
    used = [param for param in params if param in users]
    order = sorted(used, key=lambda param: -min(sequence_number(node) for node in users[param]))
    linear = {
        param: users[param][0]
        for param in used
        if _is_linear_weight(param, users[param]) and not has_gradient_hooks(param)
    }
    return _Schedule(order, late, linear, _mostly_from_one_graph({param: users[param] for param in used}))


def _mostly_from_one_graph(users: dict[Tensor, list[Node]]) -> bool:
    values: Counter[Node] = Counter()
    for param, nodes in users.items():
        values.update(dict.fromkeys(filter(graph.is_compiled, nodes), param.numel()))
    return max(values.values(), default=0) > LARGEST_GRAPH_SHARE * sum(param.numel() for param in users)


def _constant_in(saved: Any) -> Tensor | None:
    """A saved tensor that has no gradient, so that nothing makes a parameter in it wait for its reader."""
    held = saved.data
    if isinstance(held, SavedSlot):
        return held.tensor if held.is_constant else None
    return held if isinstance(held, Tensor) and not held.requires_grad and saved.unpack_hook is None else None


def _is_linear_weight(param: Tensor, nodes: list[Node]) -> bool:
    """Whether its only use is as the weight of one RowLinear."""
    is_linear = len(nodes) == 1 and custom_function_of(nodes[0]) is RowLinear
    return is_linear and getattr(nodes[0].next_functions[1][0], "variable", None) is param


def _overlap(params: list[Tensor]) -> bool:
    spans = sorted((int(each.storage_offset()), each.numel()) for each in params)
    return any(start + size > following for (start, size), (following, _) in pairwise(spans))
