"""Makes one update and keeps, on the host, what it computed."""

import dataclasses
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lowmem._torch.autograd import in_backward
from lowmem._torch.hooks import observer
from lowmem.base.constant_noise import ConstantNoise
from lowmem.base.devices import without_tf32
from lowmem.base.nested import tensors_in
from lowmem.base.samples import count_samples, split_evenly
from lowmem.chunked_update.update import ChunkedUpdate
from lowmem.core.strategy import Hooks
from lowmem.model.compiling import all_eager
from lowmem.trials.job import Altered, Job
from lowmem.trials.stage import staged

_ROW_LENGTH = 256


@dataclass
class ObservedUpdate:
    """What one update computed, by the name of each module or tensor."""

    outputs: dict[str, Tensor] = field(default_factory=dict)  # A first row, in the order calls end.
    gradients: dict[str, Tensor] = field(default_factory=dict)
    weights: dict[str, Tensor] = field(default_factory=dict)
    buffers: dict[str, Tensor] = field(default_factory=dict)


def observe(job: Job, *, constant_noise: bool) -> ObservedUpdate:
    """Make one update. With `constant_noise`, dropout masks and noise are replaced by constants.

    It runs uncompiled, since torch would go on using the graphs that these hooks had cut.
    """
    seen, setup = ObservedUpdate(), job.setup
    replaces_update = False

    def keep_gradients(factor: float | Tensor = 1.0) -> None:
        for name, weight in named_parameters(job).items():
            if weight.grad is not None:
                seen.gradients[name] = _on_host(weight.grad.to_dense()) * float(factor)

    def keep_rows(names: dict[Tensor, str], weight: Tensor, rows: slice | None, gradient: Tensor) -> None:
        part = _on_host(gradient.to_dense())
        if names[weight] not in seen.gradients:
            seen.gradients[names[weight]] = part.new_zeros(weight.shape)
        seen.gradients[names[weight]][rows or ...] = part

    def watching_update(hooks: Hooks) -> Hooks:
        nonlocal replaces_update
        if (update := hooks.update) is None or isinstance(update, ChunkedUpdate):
            return hooks
        replaces_update = True

        def keep_and_update(factor: float | Tensor) -> None:
            keep_gradients(factor)
            update(factor)

        return dataclasses.replace(hooks, update=keep_and_update)

    watched = dataclasses.replace(
        job, strategies=tuple(Altered(each, watching_update) for each in job.strategies)
    )
    with (
        all_eager(),
        without_tf32(job.device),
        staged(watched) as stage,
        ExitStack() as hooks,
    ):
        for name, module in setup.model.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(_keep_output, seen.outputs, name)))
        if stage.chunked is not None:
            stage.chunked.observer = partial(
                keep_rows, {w: name for name, w in named_parameters(job).items()}
            )
        elif setup.optimizer is not None and not replaces_update:
            # The first of LBFGS's several evaluations happens inside its step, so look after it.
            register = (
                setup.optimizer.register_step_post_hook
                if setup.needs_closure
                else setup.optimizer.register_step_pre_hook
            )
            hooks.enter_context(register(observer(lambda *_: keep_gradients())))
        with ConstantNoise() if constant_noise else nullcontext():
            stage.update(_as_batches(stage.batch, stage.batches_per_update))
        trained = named_parameters(job).items()
        seen.weights = {name: weight.detach().cpu() for name, weight in trained if weight.requires_grad}
        seen.buffers = {
            name: _on_host(buffer) for name, buffer in _named(job, torch.nn.Module.named_buffers).items()
        }
    return seen


def named_parameters(job: Job) -> dict[str, Tensor]:
    outside = {f"optimizer.{index}": weight for index, weight in enumerate(job.setup.outside_parameters)}
    return _named(job, torch.nn.Module.named_parameters) | outside


def _named(job: Job, tensors_of: Callable[[torch.nn.Module], Any]) -> dict[str, Tensor]:
    prefixes = zip(("", "loss_fn."), job.setup.modules, strict=False)
    return {prefix + name: tensor for prefix, module in prefixes for name, tensor in tensors_of(module)}


def _as_batches(batch: Any, batches: int) -> list[Any]:
    """Where several batches make one update, cut this one into as many, so that the update is the same."""
    return split_evenly(batch, -(-count_samples(batch) // batches)) if batches > 1 else [batch]


def _on_host(tensor: Tensor) -> Tensor:
    wide = tensor.dtype in (torch.float32, torch.float64) or tensor.is_complex()
    return tensor.detach().to("cpu", tensor.dtype if wide else torch.float32, copy=True)


@observer
def _keep_output(outputs: dict[str, Tensor], name: str, _: Any, __: Any, output: Any) -> None:
    if name in outputs or in_backward():
        return
    for tensor in tensors_in(output):
        is_dense = not (tensor.is_nested or tensor.is_sparse)
        if tensor.ndim and tensor.numel() and tensor.is_floating_point() and is_dense:
            # The row is the first sample's, which comes first however the batch is split.
            row = tensor[(0,) * (tensor.ndim - 1)][: _ROW_LENGTH if tensor.ndim > 1 else 1]
            outputs[name] = _on_host(row)
            return
