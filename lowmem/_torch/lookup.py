"""Finds torch's private names, so that one which a later torch lacks fails only where it is used."""

import pkgutil
from typing import Any, NoReturn

import torch

from lowmem.errors import LowmemError


class Missing(type):
    """The type of a stand-in for a missing name. It can be subclassed and compared, but any use raises."""

    def __call__(cls, *_: Any, **__: Any) -> NoReturn:
        raise LowmemError(
            f"torch {torch.__version__} lacks {cls.path}, which lowmem needs for {cls.feature}. "
            "Upgrade lowmem, or install an older torch. Other features still work."
        )

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        cls()


def private(path: str, feature: str) -> Any:
    """The object at `path`, which is written as "module:attribute", or else a stand-in for it."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return Missing("Missing", (), {"path": path.replace(":", "."), "feature": feature})
