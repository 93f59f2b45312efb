"""`blocks=`, which limits compression and offloading to what some blocks save."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import Linear
from torch.utils.checkpoint import checkpoint

import lowmem
from lowmem import CheckpointBlocks, CheckpointTiles, CompressActivations, OffloadActivations
from lowmem.storage.store import counting_offloaded
from tests.support import assert_trains_as_plain, fingerprint, labelled, peak_of, seed, tiny_model

pytestmark = tiny_model
ROWS, WIDTH = 64, 32
LAYER_BYTES = 4 * ROWS * WIDTH
LAYERS = {
    "linear": lambda: Linear(WIDTH, WIDTH),
    "tanh": nn.Tanh,
    "gelu": nn.GELU,
    "pair": lambda: nn.Sequential(Linear(WIDTH, WIDTH), nn.ReLU(inplace=True)),
    "norm": lambda: nn.Sequential(nn.BatchNorm1d(WIDTH), nn.GELU()),
}


class Chain(nn.Module):
    """Calls its layers "0", "1", ... in turn, each followed by `between`."""

    def __init__(self, *layers, between=lambda x: x):
        super().__init__()
        self.first, self.between, self.count = Linear(8, WIDTH), between, len(layers)
        for index, layer in enumerate(layers):
            self.add_module(str(index), layer)
        self.last = Linear(WIDTH, 4)

    def forward(self, x):
        return self.last(self.body(self.first(x)))

    def body(self, x):
        for index in range(self.count):
            x = self.between(getattr(self, str(index))(x))
        return x


def linears(count=4, between=nn.functional.gelu):
    """Each layer and each function saves its own input."""
    return Chain(*(Linear(WIDTH, WIDTH) for _ in range(count)), between=between)


def layers_moved(model, strategies, batch=None, tolerance=0.0):
    """How many layers' outputs are in the store at once, in two steps that match the plain loop's."""
    with counting_offloaded() as counter:
        assert_trains_as_plain(model, strategies, [batch or labelled(ROWS)] * 2, tolerance=tolerance)
    assert counter.held == 0
    return counter.peak / LAYER_BYTES


def layers_saved_plainly(model, x, runs):
    """How many large activations plain PyTorch saves from each run's first call to the end of its last."""
    model, inside, saved = copy.deepcopy(model), [], {}
    for first, last in runs:
        getattr(model, str(first)).register_forward_pre_hook(lambda *_: inside.append(None))
        getattr(model, str(last)).register_forward_hook(lambda *_: inside.pop())

    def note(tensor):
        if inside and tensor.shape == (ROWS, WIDTH):
            saved[tensor.data_ptr()] = tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda _: None):
        model(x)
    return len(saved)


@settings(max_examples=30)
@given(st.data(), st.lists(st.sampled_from(sorted(LAYERS)), min_size=2, max_size=5), st.booleans())
def test_moves_what_plain_pytorch_saves_in_any_blocks(data, kinds, with_functions):
    seed()
    model = Chain(*(LAYERS[kind]() for kind in kinds), between=torch.sin if with_functions else torch.neg)
    ends = st.lists(st.integers(0, len(kinds) - 1), min_size=2, max_size=2).map(sorted)
    runs, batch = data.draw(st.lists(ends, min_size=1, max_size=3)), labelled(ROWS)
    names = [f"{first}..{last}" if first < last else str(first) for first, last in runs]
    expected, before = layers_saved_plainly(model, batch[0], runs), fingerprint(model)
    assert layers_moved(model, [OffloadActivations(blocks=names)], batch) == expected
    assert fingerprint(model) == before


@pytest.mark.parametrize(
    ("blocks", "expected"), [("1", 1), (["0", "2"], 2), ("1..3", 5), ("body", 8), (Linear, 5), ([], 9)]
)
def test_every_way_to_name_blocks(blocks, expected):
    assert layers_moved(linears(), [OffloadActivations(blocks=blocks)]) == expected


def test_a_shared_activation_does_not_start_a_run():
    shared = nn.GELU()
    model = Chain(shared, Linear(WIDTH, WIDTH), shared, Linear(WIDTH, WIDTH), shared, between=torch.sin)
    assert layers_moved(model, [OffloadActivations(blocks="1..3")]) == 5


def test_a_run_that_was_left_unfinished_ends_with_its_forward():
    model = linears()
    model.count = 3
    assert layers_moved(model, [OffloadActivations(blocks="2..3")]) == 3


@pytest.mark.parametrize("name", ["1", "1..2"])
@pytest.mark.parametrize("recompute", [CheckpointBlocks, lambda name: CheckpointTiles(name, tile_size=16)])
def test_the_input_that_a_checkpoint_keeps_is_inside(recompute, name):
    model = Chain(*(LAYERS[kind]() for kind in ("pair", "norm", "norm", "pair")), between=nn.functional.gelu)
    assert layers_moved(model, [recompute(name), OffloadActivations(blocks=name)], tolerance=1e-5) == 1
    assert layers_moved(model, [recompute(name), OffloadActivations(blocks="0")], tolerance=1e-5) == 2


def test_the_input_of_tiles_that_write_to_it_is_inside():
    model = Chain(nn.Sequential(nn.ReLU(inplace=True), Linear(WIDTH, WIDTH), nn.GELU()))
    strategies = [CheckpointTiles("0", tile_size=16), OffloadActivations(blocks="0")]
    assert layers_moved(model, strategies, tolerance=1e-5) == 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_input_of_the_models_own_checkpoint_is_inside(reentrant):
    class Checkpointed(Chain):
        def body(self, x):
            return checkpoint(super().body, x.sin(), use_reentrant=reentrant).sin()

    assert layers_moved(Checkpointed(LAYERS["pair"]()), [OffloadActivations(blocks="0")]) == 1


def test_each_strategy_keeps_to_its_own_blocks():
    def peak(*strategies):
        with counting_offloaded() as counter, lowmem.apply(model, strategies):
            return peak_of(lambda: model(x).sum().backward()) / size, counter.peak / size

    model, x = Chain(*(nn.ReLU() for _ in range(12)), between=torch.neg), torch.randn(64 * ROWS, 8)
    size = 64 * LAYER_BYTES
    plain = peak()[0]
    compress, offload = CompressActivations(blocks="0..3"), OffloadActivations(blocks="2..6")
    assert peak(compress) == (pytest.approx(plain - 4, abs=0.3), 0)
    assert peak(compress, offload) == (pytest.approx(plain - 7, abs=0.3), 3 + 2 / 32)
    assert_trains_as_plain(model, [compress, offload], [labelled(ROWS)])


def test_rounding_leaves_the_other_blocks_exact():
    model, x = linears(between=torch.neg), torch.randn(ROWS, 8)
    weights = [getattr(model, str(index)).weight for index in range(4)]
    expected = torch.autograd.grad(model(x).square().sum(), weights)
    with lowmem.apply(model, [CompressActivations(4, blocks="1")]):
        found = torch.autograd.grad(model(x).square().sum(), weights)
    assert list(map(torch.equal, found, expected)) == [True, False, True, True]


def test_a_dry_run_moves_the_same():
    strategies = [CheckpointTiles("1", tile_size=16), OffloadActivations(blocks=["1", "2..3"])]
    with counting_offloaded() as counter:
        lowmem.estimate(linears(), labelled(ROWS), strategies, loss_fn=nn.CrossEntropyLoss(), device="cpu")
    assert counter.peak == 4 * LAYER_BYTES


@pytest.mark.parametrize("kind", [OffloadActivations, CompressActivations])
def test_they_are_values_and_print_as_code(kind):
    assert kind(blocks="a") == kind(blocks=["a"]) != kind() == kind(blocks=())
    assert len({kind(blocks=["a", Linear]), kind(blocks=("a", Linear))}) == 1
    for each in (kind(), kind(blocks=["a..b", Linear]), kind(8 if kind is CompressActivations else ".")):
        assert eval(repr(each)) == each
    with pytest.raises(lowmem.ConfigError, match="does not name a block"):
        kind(blocks=3)
    with pytest.raises(lowmem.ConfigError, match=r"'frist' matches no module.*'first'"):
        lowmem.apply(linears(), [kind(blocks="frist")])


def test_warns_if_the_blocks_save_nothing():
    with pytest.warns(lowmem.LowmemWarning, match="Name other blocks"):
        assert layers_moved(linears(), [OffloadActivations(blocks="first")]) == 0
