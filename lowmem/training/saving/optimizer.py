"""An optimizer's state, saved and loaded by tensor. `load_state_dict` would cast it, and copy it whole."""

from collections.abc import Callable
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
from lowmem.training.saving.tensor_writer import is_storable

_REFERENCE = "lowmem.tensor"
_CHOICES_OF_KERNEL = ("foreach", "fused", "capturable")


def split_optimizer(optimizer: torch.optim.Optimizer) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Its state with references in place of the large tensors, and those tensors."""
    tensors: dict[str, Tensor] = {}

    def refer(leaf: Any) -> Any:
        if not is_storable(leaf) or not leaf.ndim:
            return local(leaf) if isinstance(leaf, Tensor) else leaf
        tensors[name := f"state.{len(tensors)}"] = leaf
        return {_REFERENCE: name}

    weights, rest = parameters_of(optimizer), optimizer.state_dict()
    own = {
        index: optimizer.state[weight] for index, weight in enumerate(weights) if weight in optimizer.state
    }
    if len(rest.get("state", ())) == len(own) and "state" in rest:
        rest = {**rest, "state": {}}
    else:  # It keeps state in some way of its own, which only its load_state_dict knows.
        own = {}
    outline = {
        "kind": type(optimizer).__name__,
        "weights": [[(tuple(w.shape), w.dtype) for w in group["params"]] for group in optimizer.param_groups],
        "state": map_leaves(refer, own),
        "rest": map_leaves(refer, rest),
    }
    return outline, tensors


def check_optimizer(optimizer: torch.optim.Optimizer, outline: dict[str, Any]) -> None:
    saved = [[shape for shape, _ in group] for group in outline["weights"]]
    if outline["kind"] != type(optimizer).__name__:
        problem = f"it was saved with {outline['kind']}, and this run has {type(optimizer).__name__}"
    elif list(map(len, saved)) != [len(group["params"]) for group in optimizer.param_groups] or not all(
        torch.nn.parameter.is_lazy(weight) or weight.shape == shape
        for group, shapes in zip(optimizer.param_groups, saved, strict=True)
        for weight, shape in zip(group["params"], shapes, strict=True)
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
    outline: dict[str, Any],
    read: Callable[[str], Tensor],
    settle: Callable[[Tensor], None],
) -> None:
    """`settle` puts a weight's state into the form that strategies keep it in, before the next is read."""
    kernels = [{k: group[k] for k in _CHOICES_OF_KERNEL if k in group} for group in optimizer.param_groups]
    optimizer.state.clear()
    optimizer.load_state_dict(_resolved(outline["rest"], read, lambda tensor: tensor))
    for group, of_this_device in zip(optimizer.param_groups, kernels, strict=True):
        group.update(of_this_device)
    owners = [(group, weight) for group in optimizer.param_groups for weight in group["params"]]
    saved_dtypes = [dtype for group in outline["weights"] for _, dtype in group]
    for index, saved in outline["state"].items():
        group, weight = owners[index]
        state = optimizer.state[weight]
        for name in sorted(saved, key=lambda name: not is_scales(name)):  # Codes mean nothing without them.
            state[name] = _resolved(saved[name], read, _placing(name, weight, group, saved_dtypes[index]))
            settle(weight)


def _placing(
    name: str, weight: Tensor, group: dict[str, Any], was: torch.dtype
) -> Callable[[Tensor], Tensor]:
    def place(value: Tensor) -> Tensor:
        # State keeps its dtype, unless that followed from weights which now have another.
        follows = was != weight.dtype and weight.dtype not in HALF_DTYPES and value.is_floating_point()
        if follows and is_per_element(value, weight):
            value = value.to(weight.dtype)
        return beside(value, name, weight, group)

    return place


def _resolved(node: Any, read: Callable[[str], Tensor], place: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(node, dict) and _REFERENCE in node:
        return place(read(node[_REFERENCE]))
    if (parts := children(node)) is not None:
        return rebuild(node, [_resolved(part, read, place) for part in parts])
    # A copy, which outlasts the mapped file. A subclass may not know how to make one.
    return place(node.clone() if is_plain(node) else node) if isinstance(node, Tensor) else node
