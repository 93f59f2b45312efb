"""Stepping an optimizer in parts, as if `step` had been called once, and standing in for that `step`."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from types import CellType
from typing import Any, NamedTuple

from torch import optim
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lowmem._torch.compiling import never_compiled
from lowmem._torch.hooks import OPTIMIZER_HOOKS

_OPTIMIZER_FILE = optim.Optimizer.profile_hook_step.__code__.co_filename


def unhooked(step: Any) -> Any:
    """A class's `step` without the wrapper in which torch runs the hooks."""
    return unhooked(step.__wrapped__) if _runs_hooks(step) else step


def _runs_hooks(step: Any) -> bool:
    is_torchs = getattr(getattr(step, "__code__", None), "co_filename", "") == _OPTIMIZER_FILE
    return is_torchs and getattr(step, "hooked", False)


def bare_step(optimizer: optim.Optimizer) -> None:
    """A step without the hooks and scheduler bookkeeping that belong once to each update."""
    hooks = {name: vars(optimizer)[name] for name in OPTIMIZER_HOOKS if name in vars(optimizer)}
    vars(optimizer).update({name: {} for name in hooks})  # A subclass's super().step() would run them.
    try:
        unhooked(type(optimizer).step)(optimizer)
    finally:
        vars(optimizer).update(hooks)


def has_replaced_step(optimizer: optim.Optimizer) -> bool:
    """On the instance, other than by a scheduler. In an intercepted step, that replacement has run."""
    if (step := vars(optimizer).get("step")) is None or optimizer in _interception.running:
        return False
    by_scheduler = getattr(getattr(step, "__code__", None), "co_filename", "") == optim.lr_scheduler.__file__
    return not (by_scheduler and getattr(step, "__wrapped__", None) is type(optimizer).step)


def run_as_step(optimizer: optim.Optimizer, step: Callable[[], None]) -> None:
    """Run the optimizer's hooks around `step`, and let its scheduler know."""
    optim.Optimizer.profile_hook_step(lambda _: step())(optimizer)
    optimizer._opt_called = True  # type: ignore[attr-defined]


def takes_found_inf(optimizer: optim.Optimizer) -> bool:
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def is_hook_table(attribute: str) -> bool:
    return attribute.endswith("_hooks")


class Interceptor(NamedTuple):
    """What is told of every optimizer's steps and loads.

    Attributes:
        before_step: Is called before the optimizer's own hooks.
        step: Is called as `step(optimizer, own, *args, **kwargs)`, in place of `own(*args, **kwargs)`.
        before_load: Is called before `load_state_dict`, and may still register hooks for it.
    """

    before_step: Callable[[optim.Optimizer], None]
    step: Callable[..., Any]
    before_load: Callable[[optim.Optimizer], None]


class _Interception(ExitStack):
    """The patches that all interceptors share, so that those may come and go in any order.

    Schedulers and accelerate keep the `step` that they found, and an optimizer may first be seen when it
    is inside that already. So the patch goes beneath them all, where torch's wrapper of the hooks keeps
    the function that it calls between those.
    """

    def __init__(self) -> None:
        super().__init__()
        self.interceptors: list[Interceptor] = []
        self.running: list[optim.Optimizer] = []
        self._patched: set[Any] = set()

    def install(self) -> None:
        own_load = optim.Optimizer.load_state_dict

        @wraps(own_load)
        def load_state_dict(optimizer: optim.Optimizer, /, *args: Any, **kwargs: Any) -> None:
            for each in self.interceptors:
                each.before_load(optimizer)
            return own_load(optimizer, *args, **kwargs)

        optim.Optimizer.load_state_dict = load_state_dict  # type: ignore[method-assign, assignment]
        self.callback(setattr, optim.Optimizer, "load_state_dict", own_load)
        self.callback(self._patched.clear)
        self.enter_context(register_optimizer_step_pre_hook(self._before_step))

    @never_compiled
    def _before_step(self, optimizer: optim.Optimizer, *_: Any) -> None:
        for each in self.interceptors:
            each.before_step(optimizer)
        for kind in type(optimizer).__mro__:
            step = vars(kind).get("step")
            while step is not None:
                if _runs_hooks(step) and step not in self._patched:
                    self._patched.add(step)
                    cell = _cell_of_wrapped(step)
                    self.callback(setattr, cell, "cell_contents", cell.cell_contents)
                    cell.cell_contents = partial(self._step, cell.cell_contents)
                step = getattr(step, "__wrapped__", None)

    @never_compiled
    def _step(self, own: Callable[..., Any], optimizer: optim.Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        call = partial(own, optimizer)
        if optimizer in self.running:  # A subclass has called super().step().
            return call(*args, **kwargs)
        for each in self.interceptors:
            call = partial(each.step, optimizer, call)
        self.running.append(optimizer)
        try:
            return call(*args, **kwargs)
        finally:
            self.running.remove(optimizer)


def _cell_of_wrapped(wrapper: Any) -> CellType:
    return next(cell for cell in wrapper.__closure__ if cell.cell_contents is wrapper.__wrapped__)


_interception = _Interception()


@contextmanager
def intercepting(interceptor: Interceptor) -> Iterator[None]:
    if not _interception.interceptors:
        _interception.install()
    _interception.interceptors.append(interceptor)
    try:
        yield
    finally:
        _interception.interceptors.remove(interceptor)
        if not _interception.interceptors:
            _interception.close()
