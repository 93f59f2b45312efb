"""Guesses which layers make the logits. A wrong guess costs a little time, and never changes a result."""

from contextlib import suppress

from torch import nn

_WIDEST_HIDDEN_RATIO = 8  # That of a gated feed-forward layer with both its halves in one matrix.


def find_heads(model: nn.Module) -> list[nn.Linear]:
    layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    if not layers:
        return []
    declared = _declared(model)
    # An output whose width another layer takes in is most likely hidden.
    taken_in = {layer.in_features for layer in layers}
    loose = [layer for layer in layers if layer.out_features not in taken_in]
    heads = [*declared, *(each for each in loose if _is_wide(each))]
    if model not in declared.values():
        widest = max((layer.out_features for layer in loose), default=0)
        heads += [layers[-1], *(layer for layer in loose if layer.out_features == widest)]
    return list(dict.fromkeys(heads))


def _is_wide(layer: nn.Linear) -> bool:
    # An adapter's second half is as narrow as this too, and is told apart by its small output.
    return layer.out_features > _WIDEST_HIDDEN_RATIO * max(layer.in_features, 512)


def _declared(model: nn.Module) -> dict[nn.Linear, nn.Module]:
    """The output layers that transformers models name, each with the outermost model that names it."""
    found: dict[nn.Linear, nn.Module] = {}
    own = set(model.modules())
    for module in model.modules():
        # Some composite models fail to answer, and the other rules then decide.
        with suppress(AttributeError, NotImplementedError, TypeError):
            head = module.get_output_embeddings()  # type: ignore[operator]
            for layer in head.modules():
                if isinstance(layer, nn.Linear) and layer in own:
                    found.setdefault(layer, module)
    return found
