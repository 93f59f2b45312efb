"""The gradients that backward holds beside what was saved, which decide the peak once that is small."""

from collections.abc import Iterator

import torch

from lowmem._torch.modules import Convolution
from lowmem.model.chain import Layer
from lowmem.model.trace import Activation, Call
from lowmem.strategies.checkpoint.cuts import working_bytes


def bytes_of(activations: set[Activation]) -> int:
    return sum(activation.size for activation in activations)


def calls_in(call: Call) -> Iterator[Call]:
    yield call
    for child in call.children:
        yield from calls_in(child)


def deep_working_bytes(layer: Layer) -> int:
    """Also counts each layer inside a block, where a convolution copies its operands."""
    inner = (
        bytes_of({*call.inputs, *call.outputs}) * (2 if isinstance(call.module, Convolution) else 1)
        for call in calls_in(layer.call)
        if not call.children
    )
    return max(working_bytes(layer), *inner)


def waiting_gradients(layers: list[Layer]) -> list[int]:
    """For each layer, the gradients of the connections that skip it."""
    made: dict[Activation, int] = {}
    spans: dict[Activation, range] = {}

    def read(activation: Activation, index: int, holder: Activation) -> None:
        start = made.get(activation, index) + 1
        spans[holder] = range(min(start, spans[holder].start) if holder in spans else start, index)

    for index, layer in enumerate(layers):
        for activation in layer.inputs:
            read(activation, index, activation)
        made |= dict.fromkeys(set(layer.outputs) - made.keys(), index)
        for operation in layer.operations:
            for activation in operation.inputs:
                # The gradient of one part of a concatenation is a view, which holds the gradient of all.
                read(
                    activation,
                    index + 1,
                    operation.outputs[0] if operation.function is torch.cat else activation,
                )
            made |= dict.fromkeys(set(operation.outputs) - made.keys(), index)
    waiting = [0] * len(layers)
    for holder, span in spans.items():
        for index in span:
            waiting[index] += holder.size
    return waiting
