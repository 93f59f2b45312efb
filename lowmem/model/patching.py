"""Wraps a module's method on the instance, so its class, children and names stay as they are."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn

from lowmem._torch.hooks import is_observer
from lowmem._torch.modules import FORWARD_HOOKS, FORWARD_PRE_HOOKS, tree_of

# Called as wrapper(call, *args, **kwargs), in place of call(*args, **kwargs).
Wrapper = Callable[..., Any]


def chain(wrappers: Sequence[Wrapper], call: Callable[..., Any]) -> Callable[..., Any]:
    """`call` inside `wrappers`, the first of them outermost."""
    for wrapper in reversed(wrappers):
        call = partial(wrapper, call)
    return call


class _Patch:
    """A module's method inside its wrappers, which is set as an attribute of the instance."""

    def __init__(self, module: nn.Module, name: str, wrappers: Sequence[Wrapper]) -> None:
        self.module, self.name = module, name
        self.shadowed = vars(module).get(name)
        self.inner = getattr(module, name)
        # Libraries read a method's signature through __wrapped__, and some follow only one link.
        self.__wrapped__: Any = self.inner.__wrapped__ if isinstance(self.inner, _Patch) else self.inner
        self.__name__ = name
        self.call = chain(wrappers, self.inner)
        self.active = True

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return (self.call if self.active else self.inner)(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        # For modules that copy their __dict__ without asking __getstate__: give the copy its own method.
        original = beneath(self)
        return (getattr, (self.module, self.name)) if original is None else (partial, (original,))


class _StateWithoutPatches:
    """Stands in for `__getstate__`, so that a deep copy or a pickle is of the plain module."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __call__(self) -> Any:
        state = type(self.module).__getstate__(self.module)
        if not isinstance(state, dict):
            return state
        state = {name: value for name, value in state.items() if name != "__getstate__"}
        for name, value in list(state.items()):
            if isinstance(value, _Patch):
                _put(state, name, beneath(value))
        return state

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.module, "__getstate__")


def beneath(method: Any, *, keep_active: bool = False) -> Any:
    """What the instance had under this name before it was patched, usually None."""
    while isinstance(method, _Patch) and not (keep_active and method.active):
        method = method.shadowed
    return method


def remove_patches(model: nn.Module) -> None:
    """For a trial of the plain model, inside an isolation that puts the patches and observers back."""
    for attributes in map(vars, tree_of(model)):
        for name in [name for name, value in attributes.items() if isinstance(value, _Patch)]:
            _put(attributes, name, beneath(attributes[name]))
        for hooks in (attributes[FORWARD_HOOKS], attributes[FORWARD_PRE_HOOKS]):
            for key in [key for key, hook in hooks.items() if is_observer(hook)]:
                del hooks[key]


def _put(attributes: dict[str, Any], name: str, method: Any) -> None:
    if method is None:
        attributes.pop(name, None)
    else:
        attributes[name] = method


@contextmanager
def patched(module: nn.Module, name: str, wrappers: Sequence[Wrapper]) -> Iterator[None]:
    patch = vars(module)[name] = _Patch(module, name, wrappers)
    vars(module)["__getstate__"] = _StateWithoutPatches(module)
    try:
        yield
    finally:
        # If someone has wrapped the patch since, it stays where it is and passes calls through.
        patch.active = False
        attributes = vars(module)
        _put(attributes, name, beneath(attributes.get(name), keep_active=True))
        if not any(isinstance(value, _Patch) for value in attributes.values()):
            attributes.pop("__getstate__", None)


class PatchBoard:
    """Patches that stay installed while the wrappers in them change."""

    def __init__(self, undo: ExitStack) -> None:
        self._undo = undo
        self._patches: dict[tuple[nn.Module, str], _Patch] = {}
        self._in_use: list[_Patch] = []

    def install(self, module: nn.Module, name: str) -> None:
        if (module, name) not in self._patches:
            self._undo.enter_context(patched(module, name, []))
            self._patches[module, name] = vars(module)[name]

    def unpatched(self, module: nn.Module, name: str) -> Callable[..., Any]:
        patch = self._patches.get((module, name))
        return getattr(module, name) if patch is None else patch.inner

    def use(self, wrappers: Mapping[tuple[nn.Module, str], Sequence[Wrapper]]) -> None:
        """Every other patch passes its calls through."""
        for patch in self._in_use:
            patch.call = patch.inner
        for target in wrappers:
            self.install(*target)
        self._in_use = [self._patches[target] for target in wrappers]
        for patch, of_target in zip(self._in_use, wrappers.values(), strict=True):
            patch.call = chain(of_target, patch.inner)
