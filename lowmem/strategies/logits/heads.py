"""Guesses which layers make the logits. A wrong guess costs a little time, and never changes a result."""

from contextlib import suppress

import torch
from torch import nn

from lowmem.base.tensors import has_shards
from lowmem.core.strategy import Context, InternalContext
from lowmem.model.blocks import repeated_blocks
from lowmem.model.compiling import inside_compiled_code

_WIDEST_HIDDEN_RATIO = 8  # That of a gated feed-forward layer with both its halves in one matrix.
_PADDING = 0.1  # Models of one family pad their vocabularies to different sizes.


def find_heads(model: nn.Module) -> list[nn.Linear]:
    layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    declared = [layer for module in model.modules() for layer in _declared(module)]
    if _declared(model) or not layers:
        return list(dict.fromkeys(declared))
    # An output whose width another layer takes in is most likely hidden.
    taken_in = {layer.in_features for layer in layers}
    loose = [layer for layer in layers if layer.out_features not in taken_in]
    widest = max((layer.out_features for layer in loose), default=0)
    wide = [layer for layer in loose if layer.out_features == widest or _is_wide(layer)]
    guessed = [*wide, layers[-1]]
    if is_distributed(model):  # FSDP frees a block's weights as soon as the block has run.
        blocks = (module for block in repeated_blocks(model) for module in block.modules)
        inside = {each for block in blocks for each in block.modules() if each is not block}
        guessed = [each for each in guessed if each not in inside] or guessed
    return list(dict.fromkeys([*declared, *guessed]))


def find_table(model: nn.Module, heads: list[nn.Linear]) -> torch.Size | None:
    """The shape of the largest embedding, if the model may multiply by it in place of an output layer."""
    shapes = [each.weight.shape for each in model.modules() if isinstance(each, nn.Embedding)]
    largest = max(shapes, default=None)
    return largest if largest and all(head.out_features < largest[0] for head in heads) else None


def find_teachers(context: Context) -> list[nn.Module]:
    """The job's other models that have the model's classes, and whose output layers may be deferred."""
    own = classes_of(context.model)
    beside = context.beside() if own and isinstance(context, InternalContext) else ()
    return [
        each
        for each in beside
        if abs(classes_of(each) - own) <= _PADDING * own
        and not (is_distributed(each) or inside_compiled_code(each))
    ]


def classes_of(model: nn.Module) -> int:
    table = find_table(model, heads := find_heads(model))
    return table[0] if table else max((head.out_features for head in heads), default=0)


def is_distributed(model: nn.Module) -> bool:
    """FSDP frees a weight after forward."""
    modules = (type(each).__module__ for each in model.modules())
    return has_shards(model) or any(name.startswith("torch.distributed.") for name in modules)


def _is_wide(layer: nn.Linear) -> bool:
    # An adapter widens its input far more than that, but its output is not as large.
    return layer.out_features > _WIDEST_HIDDEN_RATIO * max(layer.in_features, 512)


def _declared(model: nn.Module) -> list[nn.Linear]:
    """The output layer that a transformers model names, with any adapters inside it."""
    # Some composite models fail to answer, and the other rules then decide.
    with suppress(AttributeError, NotImplementedError, TypeError):
        head = model.get_output_embeddings()  # type: ignore[operator]
        return [layer for layer in head.modules() if isinstance(layer, nn.Linear)]
    return []
