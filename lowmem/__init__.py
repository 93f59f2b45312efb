"""The same PyTorch training in a fraction of the memory."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

# Until torch is there, the names load at their first use, so that `lowmem --help` need not wait for it.
if TYPE_CHECKING or "torch" in sys.modules:
    from lowmem._api import *  # noqa: F403
    from lowmem._api import __all__ as __all__
else:

    def __getattr__(name: str) -> Any:
        if name == "__all__" or not name.startswith("_"):
            api = import_module("lowmem._api")
            globals().update({each: getattr(api, each) for each in ("__all__", *api.__all__)})
        if name not in globals():
            raise AttributeError(f"module 'lowmem' has no attribute {name!r}")
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*__getattr__("__all__"), *globals()})
