"""Proves from its operators that a loss is the same for a batch and for its micro-batches together.

The forward runs on fake tensors, at the batch's real size and at a small one. So the proof holds for
any values, takes no memory, and sees code that acts only on large batches.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lowmem._torch.autograd import custom_function_of
from lowmem._torch.hooks import has_gradient_hooks
from lowmem._torch.modes import NEEDS_VALUES, TorchDispatchMode, faking, without_dispatch_modes
from lowmem._torch.operators import READ_SCALAR, arguments_by_name, name_of, written_arguments
from lowmem._torch.shape_rules import rule_for
from lowmem.base import graph
from lowmem.base.devices import device_of
from lowmem.base.gradients import HALF_DTYPES
from lowmem.base.nested import map_leaves, map_tensors, tensors_in
from lowmem.base.samples import count_samples, take
from lowmem.base.tensors import storage_of
from lowmem.loss.objective import Objective
from lowmem.loss.probe import Adding
from lowmem.loss.sample_flow import BY_SAMPLES, Doubt, Mean, OperatorCall, SampleFlow, Total
from lowmem.model.compiling import all_eager
from lowmem.model.isolation import isolated
from lowmem.model.modes import start_training
from lowmem.model.patching import remove_patches
from lowmem.model.python_state import PythonState

_MOST_GUESSES = 1000  # A loop that waits for a value must end.


def prove_split(
    model: nn.Module, objective: Objective, batch: Any, guessing: bool = False, training: bool = True
) -> Adding | Doubt:
    """The loss must be a sum or one mean over samples that never meet, and forward must change no state.

    `guessing` goes on past a value that the forward reads. That proves nothing, but may find that it mixes.
    """
    roots = objective.user_code(model)
    device = device_of(model)
    narrow = next((each.dtype for each in model.parameters() if each.dtype in HALF_DTYPES), None)
    try:
        with (
            without_dispatch_modes(),
            isolated(roots),
            all_eager(),
            faking(),
            torch.enable_grad(),
            torch.autocast(device.type, narrow, enabled=narrow is not None, cache_enabled=False),
        ):
            remove_patches(model)
            if training:
                start_training(model)
            large, small = _at_two_sizes(batch, device)
            first = _Recording(model, objective, large, guessing)  # A first call may fill caches.
            before = PythonState(roots, by_value=False)
            recording = _Recording(model, objective, large, guessing)
            changed = PythonState(roots, by_value=False).changes_since(before)
            verdict = _read(recording, _Recording(model, objective, small, guessing))
    except Exception as error:
        return Doubt(f"it cannot run without values ({type(error).__name__})")
    if isinstance(verdict, Adding) and (first.guesses or recording.guesses):
        return Doubt("it cannot run without values")
    if changed and isinstance(verdict, Adding):
        return Doubt(f"its forward changes {min(changed.values())}")
    if isinstance(verdict, Adding) and first.operators_on_samples() != recording.operators_on_samples():
        return Doubt("its first forward treats the samples differently from later ones")
    return verdict


def _at_two_sizes(batch: Any, device: torch.device) -> tuple[Any, Any]:
    samples = count_samples(batch)
    small = take(batch, samples, slice(1))

    def resized(size: int) -> Any:
        def fake(whole: Tensor) -> Tensor:
            shape = (size, *whole.shape[1:]) if whole.shape[:1] == (samples,) else whole.shape
            return torch.empty(shape, dtype=whole.dtype, device=device, requires_grad=whole.requires_grad)

        return map_tensors(fake, batch)

    # Python can compute anything from numbers in lists or arrays, and no operator shows it.
    if _outline(small) != _outline(batch):
        raise ValueError("Some of the batch's samples are not in tensors.")
    return resized(samples), resized(3 if samples == 2 else 2)


def _outline(batch: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, batch)
    leaves = (each for each in found if not isinstance(each, str))
    return [() if isinstance(each, Tensor) else getattr(each, "shape", ()) for each in leaves]


class _Recording(TorchDispatchMode):
    """The operators of one forward."""

    def __init__(self, model: nn.Module, objective: Objective, batch: Any, guessing: bool) -> None:
        super().__init__()
        self.guesses, self._most_guesses = 0, _MOST_GUESSES if guessing else 0
        self.calls: list[OperatorCall] = []
        self.inputs, self.samples = list(tensors_in(batch)), count_samples(batch)
        self.input_shapes = [each.shape for each in self.inputs]
        with _WithoutSmoothing(), self:
            self.loss = objective(model, batch, lambda call, *args: call(*args)).loss

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.prim.device.default:
            return func(*args)
        arguments = arguments_by_name(func, args, kwargs or {})
        shapes = [each.shape for each in tensors_in(arguments)]
        try:
            output = rule_for(func)(*args, **(kwargs or {}))
        except NEEDS_VALUES:
            if self.guesses == self._most_guesses or (guess := self._guess(func, args)) is None:
                raise
            self.guesses += 1
            return guess
        outputs = list(tensors_in(output))
        self.calls.append(OperatorCall(func, arguments, outputs, shapes, [each.shape for each in outputs]))
        return output

    def _guess(self, func: Any, args: Any) -> Any:
        """A check passes, a count is 1, and a mask keeps everything."""
        if func is READ_SCALAR and args[0].dtype == torch.bool:
            return not self.calls or name_of(self.calls[-1].operator) != "any"
        if func is READ_SCALAR:
            return None if args[0].is_floating_point() else 1
        if func is torch.ops.aten.index.Tensor and len(args[1]) == 1:
            whole = self.__torch_dispatch__(
                torch.ops.aten.clone.default, (), args[:1], {"memory_format": torch.contiguous_format}
            )
            shape = [-1, *whole.shape[args[1][0].ndim :]]
            return self.__torch_dispatch__(torch.ops.aten.view.default, (), (whole, shape))
        return None

    def operators_on_samples(self) -> list[Any]:
        from_samples, operators = set(map(storage_of, self.inputs)), []
        for call in self.calls:
            if not from_samples.isdisjoint(map(storage_of, tensors_in(call.arguments))):
                from_samples.update(map(storage_of, call.outputs))
                operators.append(call.operator)
        return operators


class _WithoutSmoothing(TorchFunctionMode):
    """Label smoothing adds a term with the same count of labels, which torch computes in another way."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(
            *args, **{**(kwargs or {}), **({"label_smoothing": 0.0} if func is F.cross_entropy else {})}
        )


def _read(large: _Recording, small: _Recording) -> Adding | Doubt:
    outlines = ([(call.operator, len(call.outputs)) for call in each.calls] for each in (large, small))
    if next(outlines) != next(outlines):
        return Doubt("it runs other operators on a smaller batch")
    pairs = zip(large.inputs, large.input_shapes, small.input_shapes, strict=True)
    flow = SampleFlow(
        (large.samples, small.samples), [each for each, shape, other in pairs if shape != other]
    )
    own, doubt = set(map(storage_of, large.inputs)), None
    for call, smaller in zip(large.calls, small.calls, strict=True):
        written = tensors_in([call.arguments[name] for name in written_arguments(call.operator)])
        if not own.issuperset(map(storage_of, written)):
            doubt = Doubt("its forward writes to a buffer or a weight")
        if call.operator is READ_SCALAR and flow.kind_of(call.arguments["self"]):
            doubt = Doubt("it branches on a value")
        # A view of a real tensor is fake, and so seems to have a storage of its own.
        if not call.operator.is_view or call.operator is torch.ops.aten.lift_fresh.default:
            own.update(set(map(storage_of, call.outputs)) - set(map(storage_of, tensors_in(call.arguments))))
        flow.follow(call, smaller)
    kind = flow.kind_of(large.loss)
    if not (kind == Total() or isinstance(kind, Mean)):
        return kind if isinstance(kind, Doubt) else Doubt("the loss is not a sum or a mean over the samples")
    ways: dict[Any, Adding] = {Total(): Adding.AS_A_SUM, BY_SAMPLES: Adding.BY_SAMPLES}
    return doubt or _doubt_about_backward(large) or ways.get(kind, Adding.BY_DENOMINATOR)


def _doubt_about_backward(recording: _Recording) -> Doubt | None:
    """Code of the user's own may do anything to a gradient, and would do it to each micro-batch's."""
    tensors = (each for call in recording.calls for each in tensors_in([call.arguments, call.outputs]))
    nodes = graph.upstream(recording.loss.grad_fn)
    if any(map(has_gradient_hooks, tensors)) or any(map(custom_function_of, nodes)):
        return Doubt("its backward runs a hook or a custom Function")
    return None
