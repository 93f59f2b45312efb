"""A backward pass that hands over each gradient as soon as it is complete, and frees it."""

import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lowmem._torch.hooks import has_users_step_pre_hooks
from lowmem.base import gradients
from lowmem.base.findings import NoSaving, WarnOnce
from lowmem.chunked_update.optimizer_traits import Granularity
from lowmem.chunked_update.row_linear import Factors
from lowmem.chunked_update.state_codec import Rows, rows_of
from lowmem.chunked_update.update import ChunkedUpdate
from lowmem.distributed import replicas
from lowmem.distributed.processes import Processes, announced
from lowmem.errors import ConflictError
from lowmem.model.snapshot import awaiting_replay
from lowmem.strategies.optimizer.schedule import Schedule, read_schedule

Use = Callable[[Tensor, Rows, Tensor], None]


class BackwardSweep:
    def __init__(
        self,
        strategy: object,
        warn: WarnOnce,
        engine: ChunkedUpdate,
        loss: Tensor | None,
        processes: Processes,
    ) -> None:
        if has_users_step_pre_hooks(engine.optimizer):
            raise ConflictError(
                "StepInBackward() frees each gradient once it is used, so the optimizer's step pre-hook "
                "would see none. Remove the hook (max_grad_norm clips), or the strategy."
            )
        self._engine, self._loss, self._processes = engine, loss, processes
        self._weights = list(dict.fromkeys(gradients.parameters_of(engine.optimizer)))
        self._own = read_schedule(loss, self._weights)
        if self._own.at_once:
            warn(
                "compiled",
                NoSaving(
                    strategy,
                    "one compiled graph makes most gradients, and hands them "
                    "over all at once. Compile each block in place of the model.",
                ),
            )
        self._shared = self._agreed(self._own)
        self._cut = engine.new_pass(1.0).cut if engine.granularity is Granularity.ROWS else lambda _: [None]

    def norm(self) -> Tensor:
        total = gradients.RunningNorm()
        with self._cleared():
            self._backward(lambda _, __, gradient: total.add(gradient), measuring=True)
            for gradient in gradients.gradients_of(self._weights):
                total.add(gradient)
        return total.norm.to(self._engine.device)

    def update(self, factor: float | Tensor, check: Callable[[Tensor], None] | None) -> None:
        update = self._engine.new_pass(factor)

        def use(weight: Tensor, rows: Rows, gradient: Tensor) -> None:
            if check is not None:
                check(gradient)
            update.add(weight, rows, gradient)

        with self._cleared(), update.all_or_reported():
            self._backward(use, measuring=False)
            for gradient in gradients.gradients_of(self._weights) if check else ():
                check(gradient)  # type: ignore[misc]
            self._engine.finish(update)

    def _agreed(self, own: Schedule) -> Schedule:
        """Processes must sum their gradients in one order, whichever weights each has used."""
        if self._processes.count == 1:
            return own
        numbers = {weight: number for number, weight in enumerate(self._weights)}
        message = [
            [numbers[weight] for weight in each if weight in numbers] for each in (own.order, own.late)
        ]
        orders, lates = zip(*self._processes.exchange(message), strict=True)
        order = dict.fromkeys(self._weights[number] for each in orders for number in each)
        return Schedule(list(order), {self._weights[number] for each in lates for number in each})

    @contextmanager
    def _cleared(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._processes.count > 1:  # The others wait for a gradient, which only an exit interrupts.
                announced(error)
            raise
        finally:
            for weight in self._weights:
                weight.grad = None

    def _backward(self, use: Use, measuring: bool) -> None:
        """Afterwards only the late weights have a gradient, which is the sum over all processes."""
        early = [weight for weight in self._shared.order if weight not in self._shared.late]
        queue = _Queue(early, partial(self._hand_over, use), self._processes.count > 1, measuring)
        used = set(self._own.order)
        with ExitStack() as undo:
            for weight in early:
                if (node := self._own.linear.get(weight)) is not None and len(self._cut(weight)) > 1:
                    node.receiver = partial(queue.arrive, weight)
                    undo.callback(setattr, node, "receiver", None)
                elif weight in used:
                    undo.enter_context(weight.register_post_accumulate_grad_hook(queue.take_gradient))
                else:
                    queue.arrived[weight] = None
            if self._loss is not None and self._own.order:
                # Naming the inputs keeps the extra pass out of gradients that this optimizer does not own.
                self._loss.backward(retain_graph=measuring, inputs=self._own.order if measuring else None)
        queue.finish()
        if self._processes.count > 1:
            layouts = self._processes.exchange(replicas.gradient_layouts(self._weights))
            replicas.sum_gradients(self._weights, layouts, self._processes)

    @torch.no_grad()
    def _hand_over(self, use: Use, weight: Tensor, gradient: Tensor | Factors | None) -> None:
        several = self._processes.count > 1
        if not several and (gradient is None or (isinstance(gradient, Tensor) and gradient.is_sparse)):
            weight.grad = gradient
            return
        for rows in self._cut(weight):
            if gradient is None:
                part = torch.zeros_like(rows_of(weight, rows))
            else:
                part = (
                    gradient.rows(rows)
                    if isinstance(gradient, Factors)
                    else rows_of(gradient.to_dense(), rows)
                )
            if several:
                replicas.sum_in_place([part], self._processes)
            use(weight, rows, part)
            del part


class _Queue:
    """Holds a complete gradient back while a checkpoint may still run the weight's module again."""

    def __init__(
        self, order: list[Tensor], hand_over: Callable[[Tensor, Any], None], in_order: bool, measuring: bool
    ) -> None:
        self._order, self._hand_over, self._in_order = deque(order), hand_over, in_order
        self.arrived: dict[Tensor, Tensor | Factors | None] = {}
        self._readers: defaultdict[Tensor, list[weakref.ref[Any]]] = defaultdict(list)
        for snapshot in () if measuring else awaiting_replay():
            for weight in snapshot.weights:
                self._readers[weight].append(weakref.ref(snapshot))

    def take_gradient(self, weight: Tensor) -> None:
        self.arrived[weight], weight.grad = weight.grad, None
        self._advance()

    def arrive(self, weight: Tensor, factors: Factors) -> None:
        self.arrived[weight] = factors
        self._advance()

    def finish(self) -> None:
        for weight in list(self._order if self._in_order else self.arrived):
            self._hand_over(weight, self.arrived.pop(weight, None))

    def _advance(self) -> None:
        if not self._in_order:
            for weight in list(filter(self._is_free, self.arrived)):
                self._hand_over(weight, self.arrived.pop(weight))
        while (
            self._in_order
            and self._order
            and self._order[0] in self.arrived
            and self._is_free(self._order[0])
        ):
            weight = self._order.popleft()
            self._hand_over(weight, self.arrived.pop(weight))

    def _is_free(self, weight: Tensor) -> bool:
        return not any(reader() for reader in self._readers.get(weight, ()))
