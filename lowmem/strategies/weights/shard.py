"""Shard: divides the parameters among the processes."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from lowmem._torch.autograd import in_backward
from lowmem._torch.fsdp import reduce_unused_too
from lowmem._torch.hooks import observer
from lowmem._torch.tensors import is_sharded
from lowmem.base.findings import warn
from lowmem.base.tensors import size_in_bytes
from lowmem.chunked_update.known_optimizers import Granularity, granularity
from lowmem.core import deferred
from lowmem.core.strategy import Context, Hooks, Nesting, Strategy
from lowmem.distributed.launching import launched_count
from lowmem.distributed.replicas import note_used
from lowmem.errors import ConfigError, ConflictError, explains_positions
from lowmem.model.blocks import has_forward, repeated_blocks
from lowmem.storage.optimizer_state import beside
from lowmem.strategies.logits.heads import find_heads
from lowmem.strategies.savings_check import SavingsCheck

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
        return Hooks(
            shard=partial(_shard, context),
            around_forward=partial(_forward, context.model),
            wrap={block: partial(_gathered_again, block) for block in _candidates(context.model)},
        )


def _candidates(model: nn.Module) -> list[nn.Module]:
    """Modules whose weights only their own forward uses: repeated blocks, and layers of a Sequential."""
    blocks = {block.modules[0] for block in repeated_blocks(model) if len(block.modules) == 1}
    uses = Counter(param for _, param in model.named_parameters(remove_duplicate=False))

    def search(parent: nn.Module) -> list[nn.Module]:
        found = []
        for child in parent.children():
            inner = [] if child in blocks else search(child)
            is_called = child in blocks or type(parent).forward is nn.Sequential.forward
            own = Counter(param for _, param in child.named_parameters(remove_duplicate=False))
            alone = own and all(uses[param] == count for param, count in own.items())
            found += inner or ([child] if is_called and alone else [])
        return found

    # An output layer's backward comes right after its forward, and its loss may still need its weights.
    heads = set(find_heads(model))
    return [unit for unit in search(model) if unit not in heads]


def _units(model: nn.Module, recomputed: set[nn.Module]) -> list[nn.Module]:
    """A recomputation that began inside or around a unit would go past FSDP's hooks, or run them again."""
    inside_recomputed = {each for module in recomputed for each in module.modules() if each is not module}
    return [
        unit
        for unit in _candidates(model)
        if unit not in inside_recomputed and recomputed.intersection(unit.modules()) <= {unit}
    ]


def _shard(context: Context, recomputed: set[nn.Module]) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FSDPModule, fully_shard, register_fsdp_forward_method

    model = context.model
    if isinstance(model, FSDPModule):
        return
    mesh = init_device_mesh(context.device.type, (launched_count(),))
    replicated, units = _not_shardable(model), _units(model, recomputed)
    if not units and len(list(model.parameters())) > 2:
        warn(
            "Shard() found no blocks to gather one at a time, so every step gathers all weights at once and "
            "only the optimizer's state stays divided. Keep the layers in an nn.Sequential or as repeated "
            "blocks, and checkpoint those whole, with CheckpointBlocks()."
        )
    for unit in [*units, model]:
        whole = {
            name: param
            for name, param in unit.named_parameters()
            if not is_sharded(param) and param not in replicated
        }
        for param in whole.values():
            param.grad, param.data = None, param.data.contiguous()
        fully_shard(unit, mesh=mesh, ignored_params=replicated)
        shards = {name: unit.get_parameter(name) for name in whole}
        watch = partial(_watch_uses, unit, shards)
        unit.register_forward_pre_hook(watch)
        if context.optimizer is not None:
            _rebind(context.optimizer, {old: shards[name] for name, old in whole.items()})
        for param in whole.values():
            param.data = param.new_empty(0)  # Whatever still refers to it must not keep the model whole.
    for group in context.optimizer.param_groups if context.optimizer is not None else ():
        if len(set(map(is_sharded, group["params"]))) > 1:  # No kernel takes both kinds of tensor at once.
            group.update({name: False for name in ("foreach", "fused") if name in group})
    reduce_unused_too(model)
    # A forward_fn may use the parameters without calling the model, or after it, so they stay whole for it.
    running: list[object] = []

    def with_whole_weights(_: nn.Module, call: Callable[[], Any]) -> Any:
        watch()
        running.append(call)
        try:
            return call()
        finally:
            running.pop()

    model.register_forward_hook(observer(lambda root, *_: None if running else _reshard_if_no_backward(root)))
    vars(model)[_WITH_WHOLE_WEIGHTS] = MethodType(with_whole_weights, model)
    register_fsdp_forward_method(model, _WITH_WHOLE_WEIGHTS)


def _not_shardable(model: nn.Module) -> set[nn.Parameter]:
    """FSDP2 divides the first dimension, and wants one dtype. The rest are summed as without Shard."""
    sizes: Counter[torch.dtype] = Counter()
    for param in model.parameters():
        sizes[param.dtype] += size_in_bytes(param)
    usual = max(sizes, key=sizes.__getitem__, default=None)
    sparse = {module.weight for module in model.modules() if getattr(module, "sparse", None) is True}
    return {each for each in model.parameters() if not each.ndim or each.dtype != usual or each in sparse}


def _rebind(optimizer: torch.optim.Optimizer, successors: dict[Any, Tensor]) -> None:
    for group in optimizer.param_groups:
        for position, old in enumerate(group["params"]):
            if old in successors:
                new = group["params"][position] = successors[old]
                for name, value in optimizer.state.pop(old, {}).items():
                    is_tensor = isinstance(value, Tensor)
                    optimizer.state[new][name] = beside(value, name, new, group) if is_tensor else value


@observer
def _watch_uses(unit: nn.Module, unwatched: dict[str, nn.Parameter], *_: Any) -> None:
    """Gradients arrive at the gathered weights, which are the same objects in every step."""
    for name in list(unwatched):
        if (gathered := unit.get_parameter(name)).requires_grad:
            gathered.register_post_accumulate_grad_hook(partial(_note_use, unwatched.pop(name)))


def _note_use(shard: Tensor, gathered: Tensor) -> None:
    if gathered.grad is not None:
        note_used(shard)


def _forward(model: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not (args and args[0] is model):
        return call(*args, **kwargs)
    output = getattr(model, _WITH_WHOLE_WEIGHTS)(partial(call, *args, **kwargs))
    _reshard_if_no_backward(model)
    return output


def _reshard_if_no_backward(model: Any) -> None:
    """FSDP keeps the outermost weights whole for a backward that will not come."""
    if not (torch.is_grad_enabled() or deferred.are_expected()):
        model.reshard()


def _gathered_again(block: Any, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A checkpoint over several blocks runs the earlier ones before backward has reached them."""
    is_freed = in_backward() and hasattr(block, "unshard") and any(map(_is_freed, block.parameters()))
    if not is_freed:
        return call(*args, **kwargs)
    block.unshard()
    try:
        return call(*args, **kwargs)
    finally:
        block.reshard()


def _is_freed(param: Tensor) -> bool:
    return is_sharded(param) or param.untyped_storage().nbytes() < size_in_bytes(param)
