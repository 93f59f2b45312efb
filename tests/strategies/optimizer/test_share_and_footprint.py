"""Offloading a share of the state, and the arithmetic that predicts what state and steps take."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn, optim

import lowmem
from lowmem import OffloadOptimizer, StepInBackward
from lowmem.chunked_update import footprint
from lowmem.chunked_update import optimizer_step as engine
from lowmem.chunked_update.offloaded_share import staying_moments
from lowmem.core.strategy import Context
from lowmem.storage.store import is_offloaded
from tests.cuda.support import gpu, simulated_only
from tests.support import assert_same_state, labelled, mlp, train, train_plainly

DEVICES = [torch.device("cpu"), pytest.param(torch.device("cuda", 0), marks=pytest.mark.cuda)]
on_each_device = pytest.mark.parametrize("device", DEVICES, ids=str)
HEADS, LAYERS = [(600, 1000), (600,)] * 3, [(2000, 100), *[(100, 100), (100,), (400, 100), (400,)] * 20]


class Unknown(optim.Adam):
    def step(self, closure=None):
        return super().step(closure)


def with_gradients(shapes, device):
    params = [nn.Parameter(torch.ones(shape, device=device)) for shape in shapes]
    for param in params:
        param.grad = torch.ones_like(param)
    return params


def stepper(optimizer, device, share):
    """A chunked step that leaves the gradients, whose freeing would hide temporaries."""
    context = Context(model=nn.Module(), device=device, optimizer=optimizer)
    update = (OffloadOptimizer(share=share) if share else StepInBackward()).hooks(context).update
    return lambda: engine.ChunkedOptimizerStep(update, 1.0, keeps_gradients=True).run()


def peak_of(run, device):
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    with lowmem.measure(device) as memory:
        run()
    return memory.peak_bytes


def bytes_of(optimizer, offloaded):
    values = [each for state in optimizer.state.values() for each in state.values()]
    return sum(each.nbytes for each in values if is_offloaded(each) == offloaded)


def assert_bounds(predicted, measured):
    assert measured <= predicted <= 1.15 * measured + 2**15


@pytest.mark.parametrize("share", [0, -0.1, 1.5, float("nan"), "half", None, True])
def test_a_share_must_be_one(share):
    with pytest.raises(lowmem.ConfigError, match="share is"):
        OffloadOptimizer(share=share)


def test_the_repr_can_be_pasted():
    assert repr(OffloadOptimizer(share=np.float64(0.25))) == "OffloadOptimizer(share=0.25)"
    assert repr(OffloadOptimizer("here", share=1)) == "OffloadOptimizer(directory='here')"


@given(st.lists(st.integers(4096, 10**7), min_size=1, max_size=9), st.floats(0.001, 1))
def test_at_least_the_share_leaves_and_no_moment_needlessly(counts, share):
    sizes = {torch.empty(count, device="meta"): {"first": count, "second": count} for count in counts}
    staying = staying_moments(sizes, share)
    left = [
        size for param in sizes for name, size in sizes[param].items() if name not in staying.get(param, ())
    ]
    assert sum(left) - min(left) < share * 2 * sum(counts) <= sum(left)


@on_each_device
@pytest.mark.parametrize("others", [[], [StepInBackward()]], ids=repr)
def test_a_share_trains_as_plain_also_when_it_changes(others, device):
    model, data = mlp(4, 210).to(device), [[each.to(device) for each in labelled()]] * 2
    reference, optimizer = copy.deepcopy(model), optim.Adam(model.parameters())
    train_plainly(reference, data * 3, optimizer=optim.Adam(reference.parameters()))
    for share, moments in ((0.15, 1), (0.75, 5), (0.45, 3)):
        train(model, [OffloadOptimizer(share=share), *others], data, optimizer=optimizer)
        assert bytes_of(optimizer, offloaded=True) == moments * model[2].weight.nbytes
    assert_same_state(model, reference, 1e-5)


@on_each_device
def test_a_change_of_share_takes_no_more_than_the_larger_form(device):
    """The first parameter's moment comes back, and the second's leaves."""
    model = nn.ParameterList(with_gradients([(1000, 1000), (3000, 1000)], device))
    optimizer = optim.SGD(model.parameters(), momentum=0.9)

    def change():
        for share in (0.2, 0.7):
            with lowmem.apply(model, [OffloadOptimizer(share=share)], optimizer=optimizer):
                optimizer.step()

    assert peak_of(change, device) < 1.1 * model[1].nbytes
    assert [is_offloaded(each["momentum_buffer"]) for each in optimizer.state.values()] == [False, True]


@pytest.mark.cuda
@pytest.mark.parametrize("in_files", [False, True])
def test_copies_beside_the_kernels_keep_any_layout(in_files, tmp_path):
    """One weight is transposed, so its rows have gaps, and one is channels-last."""
    layers = nn.Conv2d(8, 700, 3).to(memory_format=torch.channels_last), nn.Flatten(), nn.Linear(700, 100)
    layers[2].weight = nn.Parameter(layers[2].weight.detach().T.contiguous().T)
    model, data = nn.Sequential(*layers).cuda(), [(torch.randn(4, 8, 3, 3).cuda(), labelled(4)[1].cuda())] * 3
    reference, strategy = copy.deepcopy(model), OffloadOptimizer(tmp_path if in_files else None)
    train_plainly(reference, data, optimizer=optim.Adam(reference.parameters()))
    train(model, [strategy], data, optimizer=optim.Adam(model.parameters()))
    assert_same_state(model, reference, 1e-4)


@pytest.mark.cuda
@simulated_only
def test_the_state_moves_both_ways_at_once():
    """By the virtual clock, which repeats exactly."""
    device = torch.device("cuda", 0)
    optimizer = optim.Adam(with_gradients([(4096, 4096)], device), fused=True)
    step, state = stepper(optimizer, device, 1.0), torch.empty(2, 4096, 4096, pin_memory=True)
    step()
    seconds = [gpu.seconds()]
    for run in (step, partial(state.cuda, non_blocking=True)):
        run()
        seconds.append(gpu.seconds())
    assert seconds[1] - seconds[0] < 1.3 * (seconds[2] - seconds[1])


OPTIMIZERS = {
    "adam": optim.Adam,
    "adam-decay": partial(optim.Adam, weight_decay=0.1, amsgrad=True),
    "adamw-foreach": partial(optim.AdamW, foreach=True),
    "adamw-loop": partial(optim.AdamW, foreach=False, maximize=True),
    "adamw-fused": partial(optim.AdamW, fused=True),
    "sgd": partial(optim.SGD, momentum=0.9),
    "sgd-nesterov": partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
}


@on_each_device
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_footprint_of_a_plain_step(name, device):
    optimizer = OPTIMIZERS[name](with_gradients(HEADS, device))
    state, scratch = footprint.state_bytes(optimizer), footprint.plain_scratch_bytes(optimizer, device)
    assert not optimizer.state
    assert_bounds(state + scratch, peak_of(optimizer.step, device))
    assert_bounds(scratch, peak_of(optimizer.step, device))
    assert footprint.state_bytes(optimizer) == state


@on_each_device
@pytest.mark.parametrize(
    ("name", "shapes", "share"),
    [(name, HEADS, 1.0) for name in ("adam", "adamw-fused", "sgd-nesterov")]
    + [("adam", HEADS, 0.6), ("adam", HEADS, 0.0), ("adam", LAYERS, 1.0)],
    ids=lambda each: f"{len(each)} tensors" if isinstance(each, list) else str(each),
)
def test_the_footprint_of_a_chunked_step(name, shapes, share, device, monkeypatch):
    optimizer, steps = OPTIMIZERS[name](with_gradients(shapes, device)), []
    state = footprint.state_bytes(optimizer, share)
    scratch = footprint.chunked_scratch_bytes(optimizer, device, offloads=share > 0)
    step, bare_step = stepper(optimizer, device, share), engine.bare_step
    monkeypatch.setattr(engine, "bare_step", lambda each: steps.append(bare_step(each)))
    first, later = peak_of(step, device), peak_of(step, device)
    assert_bounds(state, bytes_of(optimizer, offloaded=False))
    assert_bounds(state + scratch, max(first, bytes_of(optimizer, offloaded=False) + later))
    assert len(steps) == 2 * footprint.row_chunk_count(optimizer, device, offloads=share > 0)


@pytest.mark.parametrize("kind", [Unknown, optim.Adafactor, optim.RMSprop, optim.NAdam])
def test_the_guesses_for_other_optimizers_hold(kind):
    device = torch.device("cpu")
    optimizer = kind(with_gradients(HEADS, device))
    guess = footprint.state_bytes(optimizer)
    assert peak_of(optimizer.step, device) <= guess + footprint.plain_scratch_bytes(optimizer, device)
    assert_bounds(footprint.state_bytes(optimizer), bytes_of(optimizer, offloaded=False))
    assert guess == pytest.approx(footprint.state_bytes(optimizer), rel=0.01)
