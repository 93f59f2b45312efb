"""An optimizer's state, saved and loaded by tensor. `load_state_dict` would cast it, and copy it whole."""

from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from lowmem._torch.tensors import local
from lowmem.base.gradients import HALF_DTYPES, parameters_of
from lowmem.base.nested import children, map_leaves, rebuild
from lowmem.base.tensors import is_plain
from lowmem.errors import ConfigError
from lowmem.storage.eight_bit import is_scales
from lowmem.storage.optimizer_state import beside, is_per_element
from lowmem.training.saving.format import SavedOptimizer
from lowmem.training.saving.tensor_writer import is_storable

_REFERENCE = "lowmem.tensor"
_CHOICES_OF_KERNEL = ("foreach", "fused", "capturable")


def split_optimizer(optimizer: torch.optim.Optimizer) -> tuple[SavedOptimizer, dict[str, Tensor]]:
    """Return its state with references in place of the large tensors, and those tensors."""
    tensors: dict[str, Tensor] = {}

    def refer(leaf: Any) -> Any:
        if not is_storable(leaf) or not leaf.ndim:
            return local(leaf) if isinstance(leaf, Tensor) else leaf
        tensors[name := f"state.{len(tensors)}"] = leaf
        return {_REFERENCE: name}

    parameters, rest = parameters_of(optimizer), optimizer.state_dict()
    own = {index: optimizer.state[each] for index, each in enumerate(parameters) if each in optimizer.state}
    if len(rest.get("state", ())) == len(own) and "state" in rest:
        rest = {**rest, "state": {}}
    else:  # It keeps state in some way of its own, which only its load_state_dict knows.
        own = {}
    outline = SavedOptimizer(
        kind=type(optimizer).__name__,
        weights=[[(tuple(p.shape), p.dtype) for p in group["params"]] for group in optimizer.param_groups],
        state=map_leaves(refer, own),
        rest=map_leaves(refer, rest),
    )
    return outline, tensors


def check_optimizer(optimizer: torch.optim.Optimizer | None, outline: SavedOptimizer | None) -> None:
    if (optimizer is None) != (outline is None):
        raise ConfigError("Only one of this run and the saved one has an optimizer. Use load_weights.")
    if optimizer is None or outline is None:
        return
    saved = [[shape for shape, _ in group] for group in outline["weights"]]
    if outline["kind"] != type(optimizer).__name__:
        problem = f"it was saved with {outline['kind']}, and this run has {type(optimizer).__name__}"
    elif list(map(len, saved)) != [len(group["params"]) for group in optimizer.param_groups] or not all(
        torch.nn.parameter.is_lazy(parameter) or parameter.shape == shape
        for parameter, shape in zip(parameters_of(optimizer), chain(*saved), strict=True)
    ):
        problem = f"its optimizer held other parameters, in groups of {list(map(len, saved))}"
    else:
        return
    raise ConfigError(
        f"The saved run does not fit: {problem}. Nothing was loaded. Build the optimizer as it was, "
        "or take the weights alone with load_weights."
    )


def load_optimizer(
    optimizer: torch.optim.Optimizer,
    outline: SavedOptimizer,
    read: Callable[[str], Tensor],
    settle: Callable[[Tensor], None],
) -> None:
    """`settle` puts a parameter's state into the form that strategies keep it in, before the next is read."""
    kernels = [{k: group[k] for k in _CHOICES_OF_KERNEL if k in group} for group in optimizer.param_groups]
    optimizer.state.clear()
    optimizer.load_state_dict(_resolved(outline["rest"], read, lambda tensor: tensor))
    for group, of_this_device in zip(optimizer.param_groups, kernels, strict=True):
        group.update(of_this_device)
    owners = [(group, parameter) for group in optimizer.param_groups for parameter in group["params"]]
    saved_dtypes = [dtype for group in outline["weights"] for _, dtype in group]
    for index, saved in outline["state"].items():
        group, parameter = owners[index]
        state = optimizer.state[parameter]
        for name in sorted(saved, key=lambda name: not is_scales(name)):  # Codes mean nothing without them.
            place = partial(_place, name, parameter, group, saved_dtypes[index])
            state[name] = _resolved(saved[name], read, place)
            settle(parameter)


def _place(name: str, parameter: Tensor, group: dict[str, Any], was: torch.dtype, value: Tensor) -> Tensor:
    # State keeps its dtype, unless that followed from a parameter which now has another.
    follows = was != parameter.dtype and parameter.dtype not in HALF_DTYPES and value.is_floating_point()
    if follows and is_per_element(value, parameter):
        value = value.to(parameter.dtype)
    return beside(value, name, parameter, group)


def _resolved(node: Any, read: Callable[[str], Tensor], place: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(node, dict) and _REFERENCE in node:
        return place(read(node[_REFERENCE]))
    if (parts := children(node)) is not None:
        return rebuild(node, [_resolved(part, read, place) for part in parts])
    # A copy outlasts the mapped file. A subclass may not know how to make one.
    return place(node.clone() if is_plain(node) else node) if isinstance(node, Tensor) else node
