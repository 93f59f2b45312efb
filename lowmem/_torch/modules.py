"""The private base classes and tables of nn.Module."""

from typing import Any

from torch import nn

from lowmem._torch.lookup import private

BatchNorm = private("torch.nn.modules.batchnorm:_BatchNorm", "recognising BatchNorm")
NormWithStatistics = private("torch.nn.modules.batchnorm:_NormBase", "recognising BatchNorm")
Convolution = private("torch.nn.modules.conv:_ConvNd", "recognising convolutions")

# The keys in a module's `__dict__`.
PARAMETERS, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"
FORWARD_HOOKS, FORWARD_PRE_HOOKS = "_forward_hooks", "_forward_pre_hooks"
BACKWARD_HOOKS = ("_backward_hooks", "_backward_pre_hooks")
LIGHTNING_DEVICE, LIGHTNING_TRAINER = "_device", "_trainer"  # Only a LightningModule has these.
# transformers' patterns for a file's obsolete entries and for those it never writes, and diffusers' renaming.
HF_OBSOLETE, HF_UNSAVED = "_keys_to_ignore_on_load_unexpected", "_keys_to_ignore_on_save"
HF_RENAME = "_fix_state_dict_keys_on_load"
EXTRA_STATE = "_extra_state"  # How the key of `get_extra_state` ends in a state dict.


def child_slots(module: nn.Module) -> dict[str, Any]:
    """Its children by name, with those that are repeated or None."""
    return module._modules


def is_persistent(owner: nn.Module, buffer_name: str) -> bool:
    return buffer_name not in owner._non_persistent_buffers_set


def tree_of(root: nn.Module) -> list[nn.Module]:
    """Like `modules()`, which is several times slower since it builds every name."""
    found, seen, pending = [], {id(None)}, [root]
    while pending:
        if id(module := pending.pop()) not in seen:
            seen.add(id(module))
            found.append(module)
            pending += reversed(module._modules.values())  # type: ignore[arg-type]
    return found
