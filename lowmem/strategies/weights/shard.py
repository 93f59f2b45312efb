"""Shard: divides the parameters among the processes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from lowmem._torch.fsdp import reduce_unused_too
from lowmem._torch.hooks import observer
from lowmem._torch.tensors import is_sharded
from lowmem.base.devices import CPU
from lowmem.base.findings import warn
from lowmem.base.units import Division, Unit, on_scratch_attributes, units_of
from lowmem.chunked_update.known_optimizers import Granularity, granularity
from lowmem.core import deferred
from lowmem.core.strategy import Context, Hooks, Nesting, Sharding, Strategy
from lowmem.distributed import launching
from lowmem.distributed.launching import launched_count
from lowmem.distributed.processes import Processes, announced
from lowmem.distributed.replicas import copy_from_main, note_used
from lowmem.errors import ConfigError, ConflictError, explains_positions
from lowmem.model.blocks import has_forward
from lowmem.storage.optimizer_state import beside
from lowmem.storage.streamed import restore
from lowmem.strategies.checkpoint.scope import end_recomputation
from lowmem.strategies.savings_check import SavingsCheck
from lowmem.strategies.weights.units import choose_units, division_of, fence, not_shardable

_WITH_WHOLE_WEIGHTS = "_lowmem_with_whole_weights"


@explains_positions
@dataclass(frozen=True, repr=False)
class Shard(Strategy):
    """Divides weights, gradients and optimizer state among the processes, with torch's FSDP2. Exact.

    Each block's weights are gathered only while it runs. The model stays sharded on exit, and the
    optimizer holds the sharded weights.
    """

    _nesting = Nesting.WEIGHTS

    def hooks(self, context: Context) -> Hooks:
        if launched_count() == 1:
            reason = "there is only one process. Start several with torchrun or accelerate launch."
            return Hooks(around_forward=SavingsCheck(self, context).known_in_advance(reason))
        if not has_forward(context.model) and isinstance(context.model, nn.ModuleList | nn.ModuleDict):
            raise ConfigError(
                f"{self!r} cannot shard a bare container. Make it an attribute of an nn.Module."
            )
        if context.optimizer is not None and granularity(context.optimizer) is not Granularity.ROWS:
            raise ConflictError(
                f"{self!r} gives each process some rows of each weight, but "
                f"{type(context.optimizer).__name__} may need whole tensors. Use an element-wise optimizer, "
                "such as AdamW or SGD."
            )
        return Hooks(shard=_WithFsdp(context), around_forward=partial(_forward, context.model))


class _WithFsdp(Sharding):
    """Hands the model to FSDP2, and never holds more than one of its units whole."""

    def __init__(self, context: Context) -> None:
        self._model, self._device, self._optimizer = context.model, context.device, context.optimizer

    def units(self, recomputed: set[nn.Module], runs: Sequence[Unit]) -> list[Unit]:
        present = units_of(self._model)
        return choose_units(self._model, recomputed, runs) if present is None else present

    @contextmanager
    def foreseen(self, units: Sequence[Unit]) -> Iterator[None]:
        with on_scratch_attributes(list(self._model.modules())):
            fence(self._model, units)
            yield

    def division(self, units: Sequence[Unit]) -> Division:
        return division_of(self._model, units, launched_count())

    def divide(self, units: Sequence[Unit], on_shards: Callable[[Mapping[Tensor, Tensor]], None]) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import FSDPModule, fully_shard

        model, optimizer = self._model, self._optimizer
        if isinstance(model, FSDPModule):
            return
        _require_values(model, processes := launching.join(self._device))
        mesh, replicated = init_device_mesh(self._device.type, (processes.count,)), not_shardable(model)
        if not units and len(list(model.parameters())) > 2:
            warn(
                "Shard() found no blocks to gather one at a time, so every step gathers all weights at once "
                "and only the optimizer's state stays divided. Keep the layers in an nn.Sequential or as "
                "repeated blocks, and checkpoint those, not a module or method around them."
            )
        for weight in replicated:
            restore(weight, CPU)
        for unit in [*units, (model,)]:
            whole = {
                (member, name): param
                for member in unit
                for name, param in member.named_parameters()
                if not is_sharded(param) and param not in replicated
            }
            for param in whole.values():
                restore(param, CPU)  # It may have lain in a file until now.
                param.grad, param.data = None, param.data.contiguous()
            copy_from_main(list(whole.values()), processes)
            fully_shard(list(unit) if unit[1:] else unit[0], mesh=mesh, ignored_params=replicated)
            shards = {(member, name): member.get_parameter(name) for member, name in whole}
            successors: dict[Tensor, Tensor] = {old: shards[key] for key, old in whole.items()}
            watch = partial(_watch_uses, shards)
            for member in unit:
                member.register_forward_pre_hook(watch)
            if optimizer is not None:
                _rebind(optimizer, successors)
            for param in whole.values():
                param.data = param.new_empty(0)  # Whatever still refers to it must not keep the model whole.
                if param.requires_grad:
                    param.register_hook(_refuse_retired)
            on_shards(successors)
        for group in optimizer.param_groups if optimizer is not None else ():
            if len(set(map(is_sharded, group["params"]))) > 1:  # No kernel takes both kinds at once.
                group.update({name: False for name in ("foreach", "fused") if name in group})
        reduce_unused_too(model)
        fence(model, units)
        _keep_whole_for_forward_fn(model, watch)


def _refuse_retired(_: Tensor) -> None:
    raise ConfigError(
        "The loss reads a parameter object from before Shard() divided the model, which is now empty. Read "
        "weights from the model in each call, or use the optimizer's weight_decay for a penalty."
    )


def _require_values(model: nn.Module, processes: Processes) -> None:
    tensors = (*model.named_parameters(), *model.named_buffers())
    own = next((name for name, each in tensors if each.is_meta), None)
    for rank, name in enumerate(processes.exchange(own)):
        if name is not None:
            raise announced(
                ConfigError(
                    f"Shard() cannot divide {name}, which is on the meta device in process {rank} and so has "
                    "no values. Only the model's own code knows how to initialise it. Call "
                    "lowmem.load_weights(model, path) in every process first, which maps the files and takes "
                    "no memory. To train from scratch, write the initial weights once with save_weights."
                )
            )


def _keep_whole_for_forward_fn(model: nn.Module, watch: Callable[[], None]) -> None:
    """A forward_fn may use the outermost weights without calling the model, or after it."""
    from torch.distributed.fsdp import register_fsdp_forward_method

    running: list[object] = []

    def with_whole_weights(_: nn.Module, call: Callable[[], Any]) -> Any:
        watch()
        running.append(call)
        try:
            return end_recomputation(call())
        finally:
            running.pop()

    model.register_forward_hook(observer(lambda root, *_: None if running else _reshard_if_no_backward(root)))
    vars(model)[_WITH_WHOLE_WEIGHTS] = MethodType(with_whole_weights, model)
    register_fsdp_forward_method(model, _WITH_WHOLE_WEIGHTS)


def _rebind(optimizer: torch.optim.Optimizer, successors: dict[Any, Tensor]) -> None:
    for group in optimizer.param_groups:
        for position, old in enumerate(group["params"]):
            if old in successors:
                new = group["params"][position] = successors[old]
                for name, value in optimizer.state.pop(old, {}).items():
                    is_tensor = isinstance(value, Tensor)
                    optimizer.state[new][name] = beside(value, name, new, group) if is_tensor else value


@observer
def _watch_uses(unwatched: dict[tuple[nn.Module, str], nn.Parameter], *_: Any) -> None:
    """Gradients arrive at the gathered weights, which are the same objects in every step."""
    for member, name in list(unwatched):
        if (gathered := member.get_parameter(name)).requires_grad:
            gathered.register_post_accumulate_grad_hook(partial(_note_use, unwatched.pop((member, name))))


def _note_use(shard: Tensor, gathered: Tensor) -> None:
    if gathered.grad is not None:
        note_used(shard)


def _forward(model: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not (args and args[0] is model):
        return call(*args, **kwargs)
    output = getattr(model, _WITH_WHOLE_WEIGHTS)(partial(call, *args, **kwargs))
    if torch.is_grad_enabled():
        # FSDP frees the outermost weights if the function has called the model. A replay may come first.
        model.unshard()
    _reshard_if_no_backward(model)
    return output


def _reshard_if_no_backward(model: Any) -> None:
    """FSDP keeps the outermost weights whole for a backward that will not come."""
    if not (torch.is_grad_enabled() or deferred.are_expected()):
        model.reshard()
