"""Puts a chunked update in place of `optimizer.step`, in a loop that lowmem does not run."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from lowmem._torch.hooks import observer
from lowmem._torch.optimizers import Interceptor, intercepting
from lowmem._torch.tensors import is_sharded
from lowmem.base.findings import NoSaving, WarnOnce
from lowmem.base.gradients import parameters_of
from lowmem.base.optimizers import members_of
from lowmem.chunked_update.known_optimizers import Granularity, granularity, needs_closure, wraps_another
from lowmem.chunked_update.optimizer_step import ChunkedOptimizerStep
from lowmem.chunked_update.optimizer_traits import moments
from lowmem.chunked_update.update import ChunkedUpdate
from lowmem.core import activity
from lowmem.core.claims import Claims
from lowmem.core.strategy import Context
from lowmem.errors import ConflictError
from lowmem.step.step import StepListener
from lowmem.storage.optimizer_state import is_unfit_for_plain_step, restore_plain_state


class _Attachment(ExitStack):
    """The update whose form an optimizer's state is in. Closing this takes its hooks off the optimizer."""

    def __init__(self, update: ChunkedUpdate | None) -> None:
        super().__init__()
        self.update, self.is_settled = update, False


class OptimizerTakeover:
    """Takes over the steps of every optimizer that holds some of the model's parameters.

    It stands beneath schedulers, scalers and the optimizer's hooks, which all run as they would without
    it. Of an optimizer that wraps another, only the inner one is taken over. Runner.step is left alone.

    Args:
        update_for: Gives the update for this step, or None for the optimizer's own. It is called after the
            closure and before any weight changes. LBFGS takes its own step, whatever this gives.
        on_stepped: Is called after each of these steps.
    """

    def __init__(
        self,
        model: nn.Module,
        update_for: Callable[[Optimizer], ChunkedUpdate | None],
        on_stepped: Callable[[], None] = lambda: None,
    ) -> None:
        self._model, self._update_for, self._on_stepped = model, update_for, on_stepped
        # Each optimizer holds its own attachment, so that one which the host drops takes its state along.
        self._attribute = f"_lowmem_takeover_{id(self)}"
        self._seen: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as undo:
            undo.callback(self._release_all)
            undo.enter_context(intercepting(Interceptor(self._before_step, self._step, self._before_load)))
            yield

    def _release_all(self) -> None:
        with ExitStack() as undo:
            for optimizer in list(self._seen):
                undo.push(vars(optimizer).pop(self._attribute))
                _restore_before_next_step(optimizer)
            self._seen.clear()

    def _holds_our_parameters(self, optimizer: Optimizer) -> bool:
        return not set(parameters_of(optimizer)).isdisjoint(self._model.parameters())

    def _takes(self, optimizer: Optimizer) -> bool:
        if activity.in_step():
            return False
        return optimizer in self._seen or (
            not wraps_another(optimizer) and self._holds_our_parameters(optimizer)
        )

    def _attachment(self, optimizer: Optimizer) -> _Attachment | None:
        return vars(optimizer).get(self._attribute)

    def _before_load(self, optimizer: Optimizer) -> None:
        # Lightning moves all state to the device after a load.
        if (attachment := self._attachment(optimizer)) is not None:
            attachment.is_settled = False

    def _before_step(self, optimizer: Optimizer) -> None:
        if optimizer in _restoring and self._takes(optimizer):
            _restoring.pop(optimizer).remove()

    def _step(self, optimizer: Optimizer, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._takes(optimizer):
            return own(*args, **kwargs)
        attachment = self._attachment(optimizer)
        if attachment is not None and attachment.update is not None:
            self._settle(optimizer, attachment)  # The closure's forward may need the memory.
        has_closure_first = len(args) == 1 and not kwargs and (args[0] is None or callable(args[0]))
        closure = args[0] if args and callable(args[0]) else kwargs.get("closure")
        is_usual_call = has_closure_first or (not args and kwargs.keys() <= {"closure"})
        if is_usual_call and granularity(optimizer) is not Granularity.WHOLE:
            result = self._step_known(optimizer, own, closure)
        else:
            result = self._step_unknown(optimizer, own, closure, args, kwargs)
        self._on_stepped()
        return result

    def _step_known(self, optimizer: Optimizer, own: Callable[..., Any], closure: Any) -> Any:
        """Its step calls the closure once, before all else, and returns the result."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if (step := self._begin(optimizer)) is None:
            return own() if closure is None else own(lambda: loss)
        step.run_in_place_of(optimizer)
        return loss

    def _step_unknown(
        self, optimizer: Optimizer, own: Callable[..., Any], closure: Any, args: Any, kwargs: Any
    ) -> Any:
        """It may call the closure at any time and any number of times, so that is left to it."""
        has_begun = False

        def begin() -> None:
            nonlocal has_begun
            if not has_begun:
                has_begun = True
                if (step := self._begin(optimizer)) is not None:
                    paging.enter_context(step.around(optimizer))

        def evaluate(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            begin()
            return loss

        with ExitStack() as paging:
            if closure is None:
                begin()
            elif "closure" in kwargs:
                kwargs = {**kwargs, "closure": evaluate}
            else:
                args = (evaluate, *args[1:])
            result = own(*args, **kwargs)
        if not has_begun and self._begin(optimizer) is not None:  # It has ignored the closure.
            self._settle(optimizer, vars(optimizer)[self._attribute], again=True)
        return result

    def _begin(self, optimizer: Optimizer) -> ChunkedOptimizerStep | None:
        update = self._update_for(optimizer)
        if update is not None and needs_closure(optimizer):
            update = None
        self._settle(optimizer, self._attach(optimizer, update))
        return None if update is None else ChunkedOptimizerStep(update, 1.0, keeps_gradients=True)

    def _attach(self, optimizer: Optimizer, update: ChunkedUpdate | None) -> _Attachment:
        earlier = self._attachment(optimizer)
        if earlier is not None and earlier.update is update:
            return earlier
        if update is not None:
            update.check()
        if earlier is not None:
            earlier.close()
        attachment = vars(optimizer)[self._attribute] = _Attachment(update)
        self._seen.add(optimizer)
        if update is not None:
            attachment.enter_context(update.attached())
        return attachment

    def _settle(self, optimizer: Optimizer, attachment: _Attachment, again: bool = False) -> None:
        if attachment.is_settled and not again:
            return
        if attachment.update is None:
            _restore(optimizer)
        else:
            for param in parameters_of(optimizer):
                attachment.update.settle(param)
        attachment.is_settled = True


class StateTakeover(OptimizerTakeover):
    """The takeover for the strategies that store optimizer state.

    Args:
        claims: Gives the present ones, which a budget may change.
        listener: Is told of each step, and may change them before it.
    """

    def __init__(
        self,
        model: nn.Module,
        claims: Callable[[], Claims],
        listener: StepListener | None,
    ) -> None:
        super().__init__(model, self._next_update, listener.after_update if listener else lambda: None)
        self._claims, self._listener, self._warn = claims, listener, WarnOnce()
        self._given_optimizer = claims().optimizer
        self._made_from: weakref.WeakKeyDictionary[Optimizer, ChunkedUpdate] = weakref.WeakKeyDictionary()

    def settle_all(self) -> None:
        """Bring the state into the form of the present strategies, since the next forward needs the room."""
        for optimizer in list(self._seen):
            self._settle(optimizer, self._attach(optimizer, self._update_of(optimizer)))

    def _next_update(self, optimizer: Optimizer) -> ChunkedUpdate | None:
        if self._listener is not None:
            self._listener.before_update(optimizer)
        return self._update_of(optimizer)

    def _holds_our_parameters(self, optimizer: Optimizer) -> bool:
        if given := members_of(self._given_optimizer):  # Another may rightly update some weights by itself.
            # A wrapper, such as accelerate's, shows the groups of the optimizer inside it.
            return any(each.param_groups is optimizer.param_groups for each in given)
        return super()._holds_our_parameters(optimizer)

    def _before_load(self, optimizer: Optimizer) -> None:
        if self._takes(optimizer):
            self._attach(optimizer, self._update_of(optimizer))
        super()._before_load(optimizer)

    def _update_of(self, optimizer: Optimizer) -> ChunkedUpdate | None:
        given, strategies = self._claims().parts.update, self._claims().storing_state
        if not isinstance(given, ChunkedUpdate):
            return None
        params, name = parameters_of(optimizer), type(optimizer).__name__
        if needs_closure(optimizer):
            reason = f"{name} works on all its state at once. Remove the strategy, or use AdamW."
            if given.stores_state:
                self._warn(name, NoSaving(strategies[0], reason))
            return None
        # A host may move the model after `apply`, and pinned memory only serves the device it was made for.
        device = next((param.device for param in params if not param.is_cpu), torch.device("cpu"))
        attachment = self._attachment(optimizer)
        is_current = attachment is not None and self._made_from.get(optimizer) is given
        if is_current and attachment and attachment.update and attachment.update.device == device:
            return attachment.update
        if any(map(is_sharded, params)):
            raise ConflictError(
                f"{strategies[0]!r} cannot store the state of weights that are divided among "
                "processes. Remove the strategy, or use FSDP's own offloading."
            )
        if given.optimizer is not None and given.device == device:
            return given
        if given.optimizer is None and given.stores_state and moments(optimizer) == {}:
            reason = f"{name} keeps no state of the weights' size. Remove the strategy."
            self._warn(name, NoSaving(strategies[0], reason))
        self._made_from[optimizer] = given
        claims = Claims(strategies, Context(model=self._model, device=device, optimizer=optimizer))
        update = claims.parts.update or ChunkedUpdate(optimizer, device)
        assert isinstance(update, ChunkedUpdate)
        update.quantizer = given.quantizer  # The runner's state holds this one's.
        attachment = self._attach(optimizer, update)
        for callback in claims.exit_callbacks:
            attachment.callback(callback)
        return update


# The hooks that `_restore_before_next_step` has left. They outlive their takeover.
_restoring: weakref.WeakKeyDictionary[Optimizer, Any] = weakref.WeakKeyDictionary()


def _restore_before_next_step(optimizer: Optimizer) -> None:
    """State stays as it is on exit, where a plain step would fail on it with no word of the cause."""
    states = (optimizer.state.get(param) for param in parameters_of(optimizer))
    is_unfit = map(is_unfit_for_plain_step, states, parameters_of(optimizer))
    if optimizer not in _restoring and any(is_unfit):
        _restoring[optimizer] = optimizer.register_step_pre_hook(_restore_outside_runner)


@observer
def _restore_outside_runner(optimizer: Optimizer, *_: Any) -> None:
    # It stays, since a hook cannot remove itself while torch goes through the table.
    if not activity.in_step():
        _restore(optimizer)


def _restore(optimizer: Optimizer) -> None:
    for param in parameters_of(optimizer):
        if isinstance(state := optimizer.state.get(param), dict):
            restore_plain_state(state, param)
