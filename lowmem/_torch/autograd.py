"""The state of autograd's engine, and what its nodes keep in private attributes."""

from collections.abc import Callable
from typing import Any

import torch

from lowmem._torch.lookup import private

Node = Any  # A torch.autograd.graph.Node, whose attributes differ from one kind to the next.

_SAVING = "strategies that change what backward keeps"
_graph_task_id = private("torch._C:_current_graph_task_id", _SAVING)
_top_hooks = private("torch._C:_autograd._top_saved_tensors_default_hooks", _SAVING)
_why_hooks_are_off = private("torch._C:_autograd._saved_tensors_hooks_get_disabled_error_message", _SAVING)
_engine = private("torch.autograd:Variable._execution_engine", "compressing and offloading activations")
_in_functorch = private("torch._C:_are_functorch_transforms_active", "ChunkedLoss and StepInBackward")
_forward_ad_is_on = private("torch._C:_is_fwd_grad_enabled", "ChunkedLoss")
next_sequence_number = private("torch.autograd:_get_sequence_nr", "reports and budgets")
backward_retains_graph = private("torch._C:_autograd._get_current_graph_task_keep_graph", "tiles")


def in_backward() -> bool:
    return _graph_task_id() != -1


def backward_id() -> int:
    """A backward pass that runs inside another has a number of its own."""
    return _graph_task_id()


def at_end_of_backward(callback: Callable[[], None]) -> None:
    _engine.queue_callback(callback)


def active_pack_hook() -> Any:
    """The hook that autograd would hand a saved tensor to now, if any."""
    hooks = _top_hooks(True)
    return hooks and hooks[0]


def saved_tensor_hooks_are_disabled() -> bool:
    return _why_hooks_are_off() is not None


def in_function_transform() -> bool:
    """Whether torch.func or forward-mode differentiation is running."""
    return _in_functorch() or torch.autograd.forward_ad._current_level >= 0


def in_custom_function() -> bool:
    """Whether the forward of an autograd.Function is running."""
    return not (_forward_ad_is_on() or torch.is_inference_mode_enabled())


def sequence_number(node: Node) -> int:
    """It counts up as forward makes nodes, and backward runs them in the reverse order."""
    return node._sequence_nr()


def output_shape(node: Node) -> tuple[int, ...]:
    """The shape of the first tensor that the node's operation produced."""
    return tuple(node._input_metadata[0].shape)


def output_specs(node: Node) -> list[tuple[torch.Size, torch.dtype]]:
    """The shape and dtype of each tensor that the node's operation produced. A nested one counts as empty."""
    return [
        (torch.Size([0] if each.is_nested_tensor else each.shape), each.dtype)
        for each in node._input_metadata
    ]


def saved_argument(node: Node, name: str) -> Any:
    """What the node kept under this name, such as "dim" or "reduction", or None."""
    return getattr(node, f"_saved_{name}", None)


def save_arguments(node: Node, **arguments: Any) -> None:
    """Give a custom Function's node what `saved_argument` reads from torch's own."""
    for name, value in arguments.items():
        setattr(node, f"_saved_{name}", value)


def custom_function_of(node: Node) -> type | None:
    """The autograd.Function that made the node, or None for one of torch's operators."""
    return getattr(node, "_forward_cls", None)


def unwrapped(node: Node) -> Node:
    """The node of an in-place change of a view is wrapped in another."""
    return getattr(node, "_wrapped_node", node)
