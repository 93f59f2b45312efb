"""What an optimizer keeps for each parameter, and where that belongs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from lowmem._torch.fsdp import divided_like
from lowmem._torch.modes import has_values
from lowmem._torch.tensors import is_sharded, local
from lowmem.base.devices import synchronize
from lowmem.base.gradients import parameters_of
from lowmem.base.nested import map_tensors
from lowmem.storage import eight_bit
from lowmem.storage.store import is_offloaded


def is_per_element(value: Any, param: Tensor) -> bool:
    dense = isinstance(value, Tensor) and value.layout == torch.strided
    return dense and value.ndim > 0 and value.shape == param.shape


def own_rows(whole: Tensor, param: Any) -> Tensor:
    """The part of `whole` that matches this process's part of `param`."""
    if not is_sharded(param):
        return whole
    rows = -(-len(whole) // param.device_mesh.size())
    return whole[rows * param.device_mesh.get_local_rank() :][: len(local(param))]


def shaped_like(whole: Tensor, param: Tensor) -> Tensor:
    """State of the parameter's shape, on its device, with its strides and divided as it is."""
    if not is_sharded(param) and (whole.device, whole.stride()) == (param.device, param.stride()):
        return whole
    if not is_sharded(param):
        return torch.empty_strided(param.shape, param.stride(), dtype=whole.dtype, device=param.device).copy_(
            whole
        )
    own = local(whole) if is_sharded(whole) else own_rows(whole, param)
    return divided_like(param, torch.empty(own.shape, dtype=own.dtype, device=param.device).copy_(own))


def beside(value: Tensor, name: str, param: Any, group: dict[str, Any]) -> Tensor:
    """Any of a parameter's state, placed where the optimizer expects it."""
    if is_offloaded(value) and is_sharded(value) == is_sharded(param):
        return value
    if is_per_element(value, param) and type(value) is Tensor:
        return shaped_like(value, param)
    # Adam keeps its counters on the CPU unless it is fused or capturable.
    if name in ("step", "mu_product") and not (group.get("fused") or group.get("capturable")):
        return value
    return value.to(param.device)


def is_unfit_for_plain_step(state: Any, param: Tensor) -> bool:
    """Whether some of this state is in 8 bits, or offloaded from another device than the CPU."""
    entries = state.items() if isinstance(state, dict) else ()
    return any(eight_bit.is_scales(key) or (is_offloaded(each) and not param.is_cpu) for key, each in entries)


def restore_plain_state(state: dict[str, Any], param: Tensor) -> None:
    """Undo quantizing and offloading, for a run that goes on without them."""
    if has_values(param) and any(map(is_offloaded, state.values())):
        synchronize(param.device)  # The host reads the state, which may still be on its way there.
    for key, value in list(state.items()):
        name = eight_bit.plain_name(key)
        if (signed := eight_bit.signedness(state, name)) is not None:
            values = eight_bit.decode(state.pop(key), state.pop(eight_bit.scales_name(name, signed)), signed)
            state[name] = shaped_like(values.to(param.dtype), param)
        elif is_offloaded(value) and not eight_bit.is_scales(key):
            state[key] = shaped_like(value if is_sharded(value) else value.clone(), param)


def await_state(optimizer: torch.optim.Optimizer) -> None:
    """Wait until all its offloaded state has reached the host."""
    for device in {param.device for param in parameters_of(optimizer) if has_values(param)}:
        synchronize(device)


@contextmanager
def awaiting_before_saves(optimizer: torch.optim.Optimizer) -> Iterator[None]:
    """Inside, `state_dict`, a copy and a pickle first wait for the state. So does the exit."""
    attributes, own = vars(optimizer), optimizer.__getstate__
    shadowed = attributes.get("__getstate__")

    def get_state() -> dict[str, Any]:
        await_state(optimizer)
        return {name: value for name, value in own().items() if name != "__getstate__"}

    attributes["__getstate__"] = get_state
    try:
        with optimizer.register_state_dict_pre_hook(await_state, prepend=True):
            yield
    finally:
        attributes.pop("__getstate__", None)
        if shadowed is not None:
            attributes["__getstate__"] = shadowed
        await_state(optimizer)


@contextmanager
def loading_unchanged(optimizer: torch.optim.Optimizer, settle: Callable[[Tensor], None]) -> Iterator[None]:
    """Inside, `load_state_dict` neither casts state to the parameters' dtype nor moves it to the device."""
    held: list[dict[str, Any]] = []

    def set_aside(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
        held[:] = [saved]
        return {**saved, "state": {key: each for key, each in saved["state"].items() if type(key) is not int}}

    def put_back(_: Any) -> None:
        saved = held.pop()
        for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
            for param, key in zip(group["params"], saved_group["params"], strict=True):
                if key in saved["state"]:
                    optimizer.state[param] = {
                        name: map_tensors(lambda t: beside(t.clone(), name, param, group), value)  # noqa: B023
                        for name, value in saved["state"][key].items()
                    }
                    settle(param)

    with (
        optimizer.register_load_state_dict_pre_hook(set_aside),
        optimizer.register_load_state_dict_post_hook(put_back, prepend=True),
    ):
        yield
