"""Takes the chance out of a forward, so that runs on differently split batches can be compared."""

from functools import cache
from typing import Any

import torch

from lowmem._torch.modes import TorchDispatchMode
from lowmem._torch.operators import argument_names, overload_name

# What each kind of draw gives instead. Masks keep everything; noise is a constant that still has an effect.
_CONSTANTS = {"bernoulli": 1, "rand": 0.75, "rand_like": 0.75, "randn": 0.5, "randn_like": 0.5}
_CONSTANTS |= {"normal": 0.5, "uniform": 0.75, "exponential": 1.0}
_WHOLE_NUMBERS = ("randint", "randint_like", "random")


@cache
def _switched_off(func: Any) -> list[tuple[int, str, Any]]:
    """The position, name and new value of each argument that turns a kernel's own randomness off."""
    name = func.overloadpacket.__name__
    values: dict[str, Any] = {"dropout_p": 0.0, "dropout": 0.0}
    if name == "native_dropout":
        values["p"] = 0.0
    if name.startswith("rrelu_with_noise"):
        values["training"] = False
    return [(index, each, values[each]) for index, each in enumerate(argument_names(func)) if each in values]


class ConstantNoise(TorchDispatchMode):
    """Replaces dropout masks and noise with constants. Permutations and choices stay random."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = list(args), dict(kwargs or {})
        for index, name, value in _switched_off(func):
            if index < len(args):
                args[index] = value
            elif name in kwargs:
                kwargs[name] = value
        output = func(*args, **kwargs)
        name = func.overloadpacket.__name__.rstrip("_")
        if name in _WHOLE_NUMBERS:
            lower_bound = overload_name(func).startswith(("low", "from"))
            output.fill_(args[0 if name == "randint" else 1] if lower_bound else 0)
        elif name in _CONSTANTS and not (name == "normal" and overload_name(func).startswith("Tensor")):
            output.fill_(_CONSTANTS[name])
        elif name == "normal":
            output.copy_(torch.as_tensor(args[0]))  # Its mean.
        return output
