"""The plain PyTorch loop that everything is held against."""

import copy
import gc
import random
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowmem

# For models so small that checkpointing rightly says it saves nothing.
tiny_model = pytest.mark.filterwarnings("ignore:.*saves next to nothing:lowmem.LowmemWarning")


def seed(value=1):
    torch.manual_seed(value)
    random.seed(value)
    np.random.seed(value)


def next_draws():
    return torch.rand(1).item(), random.random(), np.random.rand()


def mlp(depth=4, width=16, inputs=8, outputs=4, activation=nn.Tanh):
    layers = [nn.Linear(inputs, width), activation()]
    for _ in range(depth - 1):
        layers += [nn.Linear(width, width), activation()]
    return nn.Sequential(*layers, nn.Linear(width, outputs))


def labelled(samples=12, inputs=8, classes=4):
    return torch.randn(samples, inputs), torch.randint(classes, (samples,))


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def squared_output(model, batch):
    return model(batch).square().mean()


def sgd(model, lr=0.1):
    return torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)


def train_plainly(model, batches, forward_fn=classify, optimizer=None):
    optimizer = optimizer or sgd(model)
    losses = []
    for batch in batches:
        optimizer.zero_grad()
        loss = forward_fn(model, batch)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def train(model, strategies, batches, forward_fn=classify, optimizer=None, **options):
    optimizer = optimizer or sgd(model)
    with lowmem.apply(model, strategies, optimizer=optimizer, forward_fn=forward_fn, **options) as runner:
        return [runner.step(batch).item() for batch in batches]


def assert_same_state(model, reference, tolerance=0.0):
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=tolerance, atol=tolerance)


def assert_trains_as_plain(model, strategies, batches, forward_fn=classify, tolerance=0.0):
    """The same losses, weights and buffers, and the random generators left in the same place."""
    reference = copy.deepcopy(model)
    seed()
    expected = train_plainly(reference, copy.deepcopy(batches), forward_fn)
    draws = next_draws()
    seed()
    losses = train(model, strategies, copy.deepcopy(batches), forward_fn)
    assert losses == pytest.approx(expected, rel=tolerance, abs=tolerance)
    assert_same_state(model, reference, tolerance)
    assert next_draws() == draws
    return reference


def long_cases(*values):
    """Cases of a parametrized test that only `make test-long` runs."""
    return [pytest.param(value, marks=pytest.mark.long) for value in values]


def peak_of(run):
    gc.collect()
    with lowmem.measure("cpu") as memory:
        run()
    return memory.peak_bytes


def training_peak(build, strategies, forward_fn=classify, optimizer=sgd):
    """The peak of two steps, with the model and batch that `build` returns."""

    def run():
        model, batch = build()
        train(model, strategies, [batch, batch], forward_fn, optimizer(model))

    return peak_of(run)


def flat(tensors):
    return torch.cat([tensor.detach().double().flatten() for tensor in tensors])


def fingerprint(model):
    """All that a strategy must leave as it found it."""
    return [
        (name, id(module), type(module), sorted(vars(module)), [id(p) for p in module.parameters(False)])
        for name, module in model.named_modules()
    ], list(model.state_dict())


def hook_counts(model, optimizer):
    """How many hooks each table holds: the model's, the optimizer's, and torch's for every one of either."""
    owners = {"optimizer": optimizer, **dict(model.named_modules())}
    owners |= {name: sys.modules[name] for name in ("torch.optim.optimizer", "torch.nn.modules.module")}
    tables = {
        (name, attribute): table
        for name, owner in owners.items()
        for attribute, table in vars(owner).items()
        if attribute.endswith("_hooks") and isinstance(table, dict)
    }
    for name, parameter in model.named_parameters():
        for attribute in ("_backward_hooks", "_post_accumulate_grad_hooks"):
            tables[name, attribute] = getattr(parameter, attribute)
    return {key: len(table) for key, table in tables.items() if table}


DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
