"""Spots modules whose forward writes to their own weights, as a codebook with a running average does.

A write through `.data` shows in no version counter, and copying every weight to be safe would cost
the memory that is to be saved. So the code is read for such writes, once for each class.
"""

import dis
import inspect
import types
from functools import cache

_WAYS_AROUND_AUTOGRAD = {"data", "no_grad", "detach"}


@cache
def may_write_weights(kind: type) -> bool:
    names: set[str] = set()
    pending, writes = ["forward"], False
    while pending:
        method = inspect.getattr_static(kind, pending.pop(), None)
        if not isinstance(method, types.FunctionType):
            continue
        if hasattr(method, "__wrapped__") and "torch" in method.__code__.co_filename:
            names.add("no_grad")  # Used as a decorator.
        method = inspect.unwrap(method)
        if isinstance(method, types.FunctionType) and not method.__module__.startswith("torch."):
            writes = writes or any(map(_writes, dis.get_instructions(method)))
            pending += set(method.__code__.co_names) - names
            names.update(method.__code__.co_names)
    return writes and not names.isdisjoint(_WAYS_AROUND_AUTOGRAD)


def _writes(step: dis.Instruction) -> bool:
    if step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return step.argval.endswith("_") and not step.argval.endswith("__")
    return step.opname == "STORE_SUBSCR" or (
        step.opname == "STORE_ATTR" and step.argval in ("data", "weight")
    )
