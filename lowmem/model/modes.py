"""Train and eval modes, switched without thawing what the user froze."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from lowmem._torch.modules import NormWithStatistics

_NORMS = (NormWithStatistics, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)


def start_training(model: nn.Module) -> None:
    """Train mode, except for eval-mode norms and frozen modules beneath a parent that already trains."""
    frozen = {
        module: module.training
        for parent in model.modules()
        if parent.training
        for child in parent.children()
        if not child.training and _stays_frozen(child)
        for module in child.modules()
    }
    model.train()
    for module, training in frozen.items():
        module.training = training


def _stays_frozen(module: nn.Module) -> bool:
    return isinstance(module, _NORMS) or not any(weight.requires_grad for weight in module.parameters())


@contextmanager
def evaluating(*roots: nn.Module) -> Iterator[None]:
    before = {module: module.training for root in roots for module in root.modules()}
    try:
        for root in roots:
            root.eval()
        yield
    finally:
        # train() first, for modules that do more in it than set a flag.
        for root in roots:
            root.train(before[root])
        for module, training in before.items():
            module.training = training
