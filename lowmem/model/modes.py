"""Train and eval modes, switched without thawing what the user froze."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn

from lowmem._torch.modules import NormWithStatistics, tree_of
from lowmem.base.findings import warn

_NORMS = (NormWithStatistics, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
_MAY_REPACK = "support_avx512bf16_for_cpu"  # Each 4-bit layer of bitsandbytes has this flag.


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
    if any(module.training and _is_repacked(module) for module in tree_of(model)):
        warn(
            "bitsandbytes has repacked this model's 4-bit weights for inference, as it does when it runs in "
            "eval mode on this CPU. Gradients through such a layer are wrong. Load the model again, and set "
            f"{_MAY_REPACK} = False on each Linear4bit before you evaluate it."
        )


def _is_repacked(module: nn.Module) -> bool:
    state = getattr(module.weight, "quant_state", None) if _MAY_REPACK in vars(module) else None
    return getattr(state, "packing_format_for_cpu", False)


def _stays_frozen(module: nn.Module) -> bool:
    return isinstance(module, _NORMS) or not any(weight.requires_grad for weight in module.parameters())


@contextmanager
def evaluating(*roots: nn.Module) -> Iterator[None]:
    before = {module: module.training for root in roots for module in root.modules()}
    try:
        for root in roots:
            root.eval()
        with without_repacking(*roots):
            yield
    finally:
        # train() first, for modules that do more in it than set a flag.
        for root in roots:
            root.train(before[root])
        for module, training in before.items():
            module.training = training


@contextmanager
def without_repacking(*roots: nn.Module) -> Iterator[None]:
    """Keep bitsandbytes from converting 4-bit weights for good, in eval mode on a CPU with AVX512-BF16.

    The kernel for the converted weights has no backward, and their scales are rounded to bf16.
    """
    with ExitStack() as undo:
        for module in (each for root in roots for each in tree_of(root) if vars(each).get(_MAY_REPACK)):
            undo.callback(setattr, module, _MAY_REPACK, getattr(module, _MAY_REPACK))
            setattr(module, _MAY_REPACK, False)
        yield
