"""How finely an optimizer's step can be divided. That is known from its source, and is never guessed."""

import enum
import inspect
from typing import Any

from torch.optim import Optimizer

from lowmem._torch.optimizers import unhooked
from lowmem.base.optimizers import members_of


class Granularity(enum.IntEnum):
    """How finely a step can be divided without changing its result, from the finest."""

    ROWS = enum.auto()
    TENSORS = enum.auto()
    WHOLE = enum.auto()


# A class belongs here if its step reads only the values and gradients of its parameters, their state and
# their groups, and writes only to those. It may count in a group, with plain numbers.
_KNOWN = {
    Granularity.ROWS: {
        "torch": "SGD Adam AdamW Adamax NAdam RAdam RMSprop Adagrad Adadelta ASGD Rprop",
        "pytorch_optimizer": "AdaBelief Adan AdEMAMix ADOPT DiffGrad Lion RAdam Yogi",
        "schedulefree": "AdamWScheduleFree SGDScheduleFree",
        "timm": "Lion",
    },
    Granularity.TENSORS: {
        "torch": "Adafactor Muon SparseAdam",
        "pytorch_optimizer": "AdaFactor AdamP CAME Lamb LARS StableAdamW",
        "timm": "AdamP Lars SGDP",
        "transformers": "Adafactor",
    },
}
_CLASSES = {
    (library, name): found
    for found, libraries in _KNOWN.items()
    for library, names in libraries.items()
    for name in names.split()
}
# Their optimizers treat each tensor alone, and pack its state themselves.
_PACKING_LIBRARIES = ("bitsandbytes", "torchao")
# Each of these settings takes a norm or a mean over a whole tensor.
_PER_TENSOR_SETTINGS = ("adanorm", "caution", "cautious", "stable_adamw", "use_gc")
# What a subclass may define without a say in the step.
_HARMLESS = {
    *("__module__", "__doc__", "__dict__", "__weakref__", "__annotations__", "__abstractmethods__"),
    *("__firstlineno__", "__static_attributes__", "_abc_impl", "__init__", "__repr__", "__str__"),
    *("add_param_group", "load_state_dict", "state_dict", "zero_grad"),
}


def granularity(optimizer: Optimizer) -> Granularity:
    """For a list of optimizers, the coarsest."""
    return max(map(_granularity, members_of(optimizer)))


def _granularity(optimizer: Optimizer) -> Granularity:
    if (kind := known_class(optimizer)) is None or _couples_parameters(optimizer, kind):
        return Granularity.WHOLE
    is_set = any(group.get(name) for group in optimizer.param_groups for name in _PER_TENSOR_SETTINGS)
    if is_set and _library(kind) != "torch":
        return Granularity.TENSORS
    return _CLASSES.get((_library(kind), kind.__name__), Granularity.TENSORS)


def known_class(optimizer: Optimizer) -> type | None:
    """The known class whose code alone runs in this optimizer's step."""
    kinds = type(optimizer).__mro__
    known: Any = next(filter(_is_known, kinds), None)
    if known is None or unhooked(type(optimizer).step) is not unhooked(known.step):
        return None
    added = {name for kind in kinds if kind not in known.__mro__ for name in vars(kind)} - _HARMLESS
    added |= {name for name, value in vars(optimizer).items() if callable(value)} - {"__getstate__"}
    has_a_say = (hasattr(known, name) or name in ("state", "param_groups") for name in added - {"step"})
    return None if any(has_a_say) else known


def packs_own_state(optimizer: Optimizer) -> bool:
    return any(_library(kind) in _PACKING_LIBRARIES for kind in type(optimizer).__mro__)


def needs_closure(optimizer: Optimizer | None) -> bool:
    """Whether it evaluates the loss itself, as LBFGS does."""
    step = getattr(type(optimizer), "step", None)
    closure = inspect.signature(step).parameters.get("closure") if step else None
    return closure is not None and closure.default is inspect.Parameter.empty


def wraps_another(optimizer: Optimizer) -> bool:
    attributes = vars(optimizer)
    return "state" not in attributes or any(isinstance(each, Optimizer) for each in attributes.values())


def beneath_accelerate(optimizer: Any) -> Any:
    """accelerate's wrapper keeps no state, and only decides whether the optimizer in it steps."""
    is_wrapper = (_library(type(optimizer)), type(optimizer).__name__) == (
        "accelerate",
        "AcceleratedOptimizer",
    )
    return beneath_accelerate(optimizer.optimizer) if is_wrapper else optimizer


def _is_known(kind: type) -> bool:
    return (_library(kind), kind.__name__) in _CLASSES or _library(kind) in _PACKING_LIBRARIES


def _library(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _couples_parameters(optimizer: Any, kind: type) -> bool:
    """Whether a setting makes one parameter's update depend on the others."""
    if _library(kind) == "bitsandbytes":  # It finds a parameter's own settings by its place and identity.
        return bool(optimizer.mng.pid2config or optimizer.mng.module_weight_config_triple)
    if _library(kind) == "pytorch_optimizer" and getattr(optimizer, "pre_norm", True):
        return bool(optimizer.defaults.get("max_grad_norm"))
    return False
