"""A model, the ways to compile it, and a backend that shows what ran compiled."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.ecosystem import hosts
from tests.support import seed

DEPTH = 4
PINS_GRAPHS = hasattr(torch._C._dynamo.eval_frame, "_set_lru_cache")
pinned = pytest.mark.skipif(not PINS_GRAPHS, reason="this torch cannot recompute a compiled block")


class Backend:
    """aot_eager, with a note of each graph that runs."""

    def __init__(self):
        self.ran = []

    def __call__(self, graph, inputs):
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        def run(*args):
            self.ran.append(graph)
            return compiled(*args)

        return run

    @property
    def layers(self):
        return sum(node.target is F.linear for graph in self.ran for node in graph.graph.nodes)


class Network(nn.Module):
    def __init__(self, norm=nn.BatchNorm1d):
        super().__init__()
        seed()
        self.layers = hosts.network(norm=norm, depth=DEPTH)

    def forward(self, x):
        return self.layers(x)


def compile_as(how, model, backend, **options):
    """Returns what to call."""
    if how == "wrapper":
        return torch.compile(model, backend=backend, **options)
    if how == "in place":
        model.compile(backend=backend, **options)
    for index in range(1, DEPTH + 1):
        if how == "blocks":
            model.layers[index].compile(backend=backend, **options)
        elif how == "wrapped blocks":
            model.layers[index] = torch.compile(model.layers[index], backend=backend, **options)
    return model
