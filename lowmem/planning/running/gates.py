"""Tells a listener of each call that the loop makes of the model, or of a part of it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from lowmem._torch.autograd import in_backward, in_custom_function, in_function_transform
from lowmem._torch.compiling import COMPILED_CALL, is_compiled_in_place, never_compiled
from lowmem.base.nested import tensors_in
from lowmem.core.deferred import Deferred
from lowmem.model.blocks import has_forward, outer_modules
from lowmem.model.compiling import inside_compiled_code
from lowmem.model.patching import patched
from lowmem.planning.recording.rehearsal import Scene
from lowmem.step.applied import AppliedStrategies

_WRAPPERS = (nn.parallel.DistributedDataParallel, nn.DataParallel)  # Their own forward cannot be rehearsed.


class CallListener(Protocol):
    """What the gates tell."""

    def before_call(self, scene: Scene) -> None: ...

    def after_call(self, output: Any) -> Callable[[Any], None] | None:
        """It may return a hook for the nodes of the call's outputs."""

    def before_inference(self, scene: Scene) -> None: ...


class Gates:
    """The outermost wrappers of every module that a loop might call by itself."""

    def __init__(self, model: nn.Module, applied: AppliedStrategies, listener: CallListener) -> None:
        self._model, self._applied, self._listener = model, applied, listener
        self._is_inside = False

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Every plan's wrappers go into the patches that are installed here, beneath the gates."""
        compiled = inside_compiled_code(self._model)
        modules = [each for each in outer_modules(self._model) if has_forward(each) and each not in compiled]
        with ExitStack() as undo:
            for module in modules:
                method = COMPILED_CALL if is_compiled_in_place(module) else "forward"
                forward = self._applied.patches.unpatched(module, "forward")
                self._applied.patches.install(module, method)
                is_entry = module is self._model or next(module.children(), None) is not None
                if is_entry and not isinstance(module, _WRAPPERS):
                    undo.enter_context(patched(module, method, [partial(self._gate, module, forward)]))
            yield

    def _gate(
        self,
        module: nn.Module,
        forward: Callable[..., Any],
        call: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if self._is_inside or not self._enter(module, forward, args, kwargs):
            return call(*args, **kwargs)
        try:
            output = self._applied.run(call, *args, **kwargs)
        finally:
            self._is_inside = False
        self._leave(output)
        return output

    @never_compiled
    def _enter(self, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> bool:
        if in_backward() or in_custom_function() or in_function_transform() or torch.jit.is_tracing():
            return False
        scene, self._is_inside = Scene(module, partial(_call, module), (*args, kwargs), forward), True
        try:
            (self._listener.before_call if torch.is_grad_enabled() else self._listener.before_inference)(
                scene
            )
        except BaseException:
            self._is_inside = False
            raise
        return True

    @never_compiled
    def _leave(self, output: Any) -> None:
        if not torch.is_grad_enabled() or (hook := self._listener.after_call(output)) is None:
            return

        def watched(tensor: Tensor) -> Tensor:
            if tensor.grad_fn is not None:
                tensor.grad_fn.register_prehook(hook)
            return tensor

        for tensor in tensors_in(output):
            tensor.with_graph(watched) if isinstance(tensor, Deferred) else watched(tensor)


def _call(module: nn.Module, inputs: Any) -> Any:
    return module.forward(*inputs[:-1], **inputs[-1])
