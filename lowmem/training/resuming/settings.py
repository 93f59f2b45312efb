"""What both a script and its run may change: learning rates, frozen parameters and modules' modes.

A resumed run takes back what the run itself changed. To tell that from an edit of the script, it compares the
settings that the script makes now with those that it made in the saved run.
"""

import sys
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from torch import nn

from lowmem.base.findings import warn
from lowmem.step.setup import Setup
from lowmem.training.saving.format import SavedSettings

_Item = TypeVar("_Item")


def settings_of(setup: Setup) -> SavedSettings:
    return SavedSettings(
        rates=rates_of(setup.optimizer.param_groups if setup.optimizer is not None else []),
        trainable=_as_bits(each.requires_grad for each in setup.weights),
        training=_as_bits(each.training for each in _modules(setup)),
    )


def rates_of(groups: list[dict[str, Any]]) -> list[tuple[float, float]]:
    return [(float(group.get("lr") or 0), float(group.get("initial_lr") or 0)) for group in groups]


def restore_rates(setup: Setup, saved: SavedSettings) -> None:
    groups = setup.optimizer.param_groups if setup.optimizer is not None else []
    for group, (rate, _) in zip(groups, saved["rates"], strict=False):
        if isinstance(group.get("lr"), float):
            group["lr"] = rate


def restore_trainable(setup: Setup, now: SavedSettings, then: SavedSettings, saved: SavedSettings) -> None:
    for weight, flag in _unedited(setup.weights, now["trainable"], then["trainable"], saved["trainable"]):
        if weight.requires_grad != flag:
            weight.requires_grad = flag


def modes_to_restore(
    setup: Setup, now: SavedSettings, then: SavedSettings, saved: SavedSettings
) -> dict[nn.Module, bool]:
    return dict(_unedited(_modules(setup), now["training"], then["training"], saved["training"]))


def warn_of_edited_rates(*rates: list[tuple[float, float]]) -> None:
    """It takes the groups' rates as the script sets them now, as it set them then, and as saved."""
    for index, (now, then, saved) in enumerate(zip(*rates, strict=False)):
        if now not in (then, saved):
            warn(
                f"The script sets the learning rate of parameter group {index} to {now[1] or now[0]:g}, but "
                f"the saved run goes on with its own, which has reached {saved[0]:g}. To change it, call "
                "trainer.load(...) before fit and then set it, in the optimizer and in any scheduler."
            )
            return


def _modules(setup: Setup) -> list[nn.Module]:
    return [module for root in setup.modules for module in root.modules()]


def _as_bits(flags: Iterable[bool]) -> str:
    return sys.intern("".join("01"[flag] for flag in flags))  # Most calls of `fit` share theirs.


def _unedited(items: list[_Item], now: str, then: str, saved: str) -> Iterator[tuple[_Item, bool]]:
    """Yield the saved flag of each item that the script sets as it did then."""
    if len(items) == len(saved):
        are_paired = len(now) == len(then) == len(saved)  # Otherwise the run added or removed layers.
        for index, item in enumerate(items):
            if not are_paired or now[index] == then[index]:
                yield item, saved[index] == "1"
