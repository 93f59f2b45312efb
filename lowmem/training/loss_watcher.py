"""Finds a loss's denominator in evaluation, where the model leaves no graph to read it from."""

import dataclasses
import inspect
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lowmem.base.nested import map_tensors
from lowmem.core.deferred import Deferred
from lowmem.loss.denominators import lead_term, read_terms
from lowmem.loss.objective import Objective, find_loss


class _StartGraph(torch.autograd.Function):
    """Gives a tensor a graph without copying it. It arrives in a list, so that it stays writable."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tensor: list[Tensor]) -> Tensor:
        return tensor[0].detach()


def _with_new_graph(tensor: Tensor) -> Tensor:
    if isinstance(tensor, Deferred):
        return tensor.with_graph(_with_new_graph)
    return (
        _StartGraph.apply(torch.empty(0, requires_grad=True), [tensor])
        if tensor.is_floating_point()
        else tensor
    )


class LossWatcher(TorchFunctionMode):
    """Gives `loss_fn` a graph of its own. For a loss computed elsewhere, it notes torch's loss functions."""

    def __init__(self, piece: Any, samples: int) -> None:
        super().__init__()
        self._piece, self._samples = piece, samples
        self._seen: set[tuple[float, bool]] = set()
        self._sums: list[Tensor] = []

    def weight(self, loss: Any) -> tuple[float, bool]:
        """The denominator, and whether it grows with the batch. By default, the samples."""
        if any(loss is each for each in self._sums):
            return 1.0, False
        return next(iter(self._seen)) if len(self._seen) == 1 else (self._samples, True)

    def watching(self, objective: Objective) -> Objective:
        if objective.loss_fn is None:
            return objective
        return dataclasses.replace(objective, loss_fn=partial(self._with_graph, objective.loss_fn))

    def _with_graph(self, loss_fn: Any, output: Any, target: Any) -> Any:
        with torch.enable_grad():
            result = loss_fn(map_tensors(_with_new_graph, output), target)
        if isinstance(loss := find_loss(result), Tensor) and loss.numel() == 1:
            term = lead_term(read_terms(loss, self._piece, self._samples))
            self._seen = {(term.denominator, term.counted)}
        return map_tensors(Tensor.detach, result)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if kwargs.get("reduction") == "sum":
            self._sums.append(result)
        elif func is F.cross_entropy or func is F.nll_loss:
            call = inspect.signature(func).bind(*args, **kwargs)
            call.apply_defaults()
            target, weight = call.arguments["target"], call.arguments["weight"]
            if call.arguments["reduction"] == "mean" and not target.is_floating_point():
                labels = target[target != call.arguments["ignore_index"]]
                self._seen.add((labels.numel() if weight is None else float(weight[labels].sum()), True))
        return result
