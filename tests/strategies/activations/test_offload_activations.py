"""Offloading, and the chain of saved-tensor hooks that it shares with compression."""

import copy
import gc
import weakref
from itertools import permutations

import psutil
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import lowmem
from lowmem import CompressActivations, OffloadActivations
from lowmem.storage.store import counting_offloaded
from tests import architectures
from tests.support import (
    assert_same_state,
    assert_trains_as_plain,
    classify,
    labelled,
    mlp,
    peak_of,
    seed,
    tiny_model,
    train,
    training_peak,
)

OFFLOAD, COMPRESS, EIGHT_BITS = OffloadActivations(), CompressActivations(), CompressActivations(bits=8)
each_exact = pytest.mark.parametrize("packing", [[OFFLOAD], [COMPRESS], [OFFLOAD, COMPRESS]], ids=repr)
ROWS, WIDTH = 128, 32
LAYER_BYTES = 4 * ROWS * WIDTH


class Net(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.first, self.last, self.body = nn.Linear(8, WIDTH), nn.Linear(WIDTH, 4), body

    def forward(self, x):
        return self.last(self.body(self.first(x)))


def blocks(depth=6):
    def block():
        layers = nn.Linear(WIDTH, WIDTH), nn.ReLU(inplace=True), nn.Dropout(0.2), nn.Linear(WIDTH, WIDTH)
        return nn.Sequential(*layers)

    return nn.Sequential(nn.Linear(8, WIDTH), *(block() for _ in range(depth)), nn.Linear(WIDTH, 4))


def moved(model, strategies, batch, forward_fn=classify):
    with counting_offloaded() as counter:
        train(model, strategies, [batch], forward_fn)
    assert counter.held == 0
    return counter.peak


@tiny_model
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("precision", [[], [lowmem.Autocast(torch.bfloat16)]], ids=repr)
def test_moves_each_activation_once_and_no_weight(precision, frozen):
    model = mlp(depth=3, width=256, activation=nn.ReLU)  # A ReLU and the next layer save the same tensor.
    model[2].requires_grad_(not frozen)
    size = 2 if precision else 4
    assert moved(model, [OFFLOAD, *precision], labelled(20)) == 3 * 20 * 256 * size


def test_views_of_one_storage_move_together():
    def body(x):
        first, second = x.chunk(2, dim=1)
        return (first.sin() + second.t().cos().t() + x[:1, ::2].expand_as(first).sin()).repeat(1, 2)

    assert moved(Net(body), [OFFLOAD], labelled(ROWS)) == 2 * LAYER_BYTES
    assert_trains_as_plain(Net(body), [OFFLOAD], [labelled(ROWS)])


def test_what_the_model_holds_stays_where_it_is():
    table, features = torch.randn(ROWS, WIDTH), []

    def body(x):
        features.append(x)
        return x.sin() * table

    assert moved(Net(body), [OFFLOAD], labelled(ROWS)) == LAYER_BYTES


def test_what_only_the_output_held_moves_when_backward_begins():
    class Caching(Net):
        def forward(self, x):
            cache = self.first(x)
            return self.last(cache.sin()), cache

    model, x = Caching(None), torch.randn(ROWS, 8)
    with counting_offloaded() as counter, lowmem.apply(model, [OFFLOAD]):
        model(x)[0].sum().backward()
    assert counter.peak == 2 * LAYER_BYTES


@tiny_model
@each_exact
@pytest.mark.parametrize("changed", ["activation", "small", "held", "weight"])
def test_an_in_place_change_still_raises(packing, changed):
    held = torch.ones(ROWS, WIDTH)

    def body(x):
        saved = {"activation": x.relu, "small": x[:1].relu}.get(changed, lambda: held)()
        output = x * saved
        if changed in ("activation", "small"):
            saved.mul_(5)
        return output

    model = Net(body)
    with lowmem.apply(model, packing):
        loss = model(torch.randn(ROWS, 8)).sum()
        if changed in ("held", "weight"):
            (held if changed == "held" else model.last.weight).detach().mul_(5)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@tiny_model
@each_exact
@pytest.mark.parametrize(
    "body",
    [
        nn.RReLU(),  # It saves its noise before it draws it.
        nn.RReLU(inplace=True),
        lambda x: (x.relu(), x.sin(), x.add_(1).cos())[2],  # An outdated save that backward never reads.
        lambda x: (x.sin(), x.data.mul_(2))[0],
        lambda x: torch.view_as_complex(x.view(-1, WIDTH // 2, 2)).conj().sin().abs().repeat(1, 2) * x,
        lambda x: torch.sparse.mm(torch.eye(ROWS).to_sparse(), x.relu()),
        lambda x: checkpoint(lambda x: x.relu().sin(), x.tanh(), use_reentrant=False),
        lambda x: checkpoint(lambda x: x.relu().sin(), x.tanh(), use_reentrant=True),
        lambda x: torch.autograd.grad(F.relu6(x).sin().sum(), x, create_graph=True)[0],
        lambda x: torch.stack([x := x.relu().cos() for _ in range(100)]).mean(0),
    ],
)
def test_unusual_forwards(packing, body):
    assert_trains_as_plain(Net(body), packing, [labelled(ROWS)] * 2)


@tiny_model
@each_exact
def test_weights_whose_storage_is_freed_and_filled_again(packing):
    model, x = blocks(2), torch.randn(ROWS, 8)
    seed()
    expected = torch.autograd.grad(model(x).sum(), model.parameters())
    with lowmem.apply(model, packing):
        seed()
        loss = model(x).sum()
        for storage in [weight.untyped_storage() for weight in model.parameters()]:
            values = storage.clone()
            storage.resize_(0)
            storage.resize_(len(values)).copy_(values)
        assert all(map(torch.equal, torch.autograd.grad(loss, model.parameters()), expected))


@each_exact
def test_retained_and_interleaved_graphs(packing):
    def gradients(strategies):
        seed()
        model = blocks(2)
        with lowmem.apply(model, strategies):
            first, second = (model(torch.randn(ROWS, 8)).square().sum() for _ in range(2))
            torch.autograd.grad(first, model[2][3].weight, retain_graph=True)
            first.backward(retain_graph=True)
            third = model(torch.randn(2 * ROWS, 8)).sum()
            second.backward()
        (first + third).backward()  # A graph outlives the strategies.
        return [weight.grad for weight in model.parameters()]

    assert all(map(torch.equal, gradients(packing), gradients([])))


def test_a_retained_graph_keeps_nothing_restored():
    model, restored = mlp(width=WIDTH), []
    with lowmem.apply(model, [OFFLOAD]):
        loss = model(torch.randn(ROWS, 8)).sum()
    node = loss.grad_fn.next_functions[0][0]
    node.register_prehook(lambda _: restored.append(weakref.ref(node._saved_mat1.untyped_storage())))
    torch.autograd.grad(loss, model[-1].weight, retain_graph=True)
    assert restored[0]() is None


@each_exact
def test_a_dropped_graph_is_freed_without_the_collector(packing):
    model, storages = blocks(2), []
    model[1].register_forward_hook(lambda *args: storages.append(weakref.ref(args[2].untyped_storage())))
    gc.disable()
    try:
        with counting_offloaded() as counter, lowmem.apply(model, packing):
            model(torch.randn(ROWS, 8))
            assert (counter.held, storages[0]()) == (0, None)
    finally:
        gc.enable()


@tiny_model
@each_exact
@pytest.mark.parametrize(
    "others",
    [
        [lowmem.CheckpointBlocks()],
        [lowmem.CheckpointSequential()],
        [lowmem.Autocast(torch.bfloat16)],
        [lowmem.Half(torch.bfloat16)],
        [lowmem.GradientAccumulation(micro_batch_size=100)],
    ],
    ids=repr,
)
def test_changes_no_bit_of_another_strategy(packing, others):
    def masked_mean(model, batch):
        mask = (batch[1] > 0).float()
        return (F.cross_entropy(model(batch[0]), batch[1], reduction="none") * mask).sum() / mask.sum()

    models, batch = [model := blocks(3), copy.deepcopy(model)], labelled(256)
    for model, strategies in zip(models, (others, others + packing), strict=True):
        seed()
        train(model, strategies, [batch, batch], masked_mean)
    assert_same_state(*models)


def test_compression_comes_first_in_any_order():
    sizes = {moved(blocks(), order, labelled(2048)) for order in permutations([OFFLOAD, EIGHT_BITS])}
    assert len(sizes) == 1
    assert sizes.pop() < 0.2 * moved(blocks(), [OFFLOAD], labelled(2048))


def test_with_checkpoints_it_moves_their_inputs_and_adds_to_their_saving():
    checkpoints = lowmem.CheckpointBlocks()
    assert moved(blocks(6), [checkpoints, OFFLOAD], labelled(ROWS)) == 7 * LAYER_BYTES
    alone, both = (
        training_peak(lambda: (blocks(16), labelled(1024)), each)
        for each in ([checkpoints], [checkpoints, OFFLOAD])
    )
    assert both < 0.6 * alone


def test_leaves_a_checkpoint_around_the_model_its_saving():
    model, x = blocks(), torch.randn(ROWS, 8)
    with counting_offloaded() as counter, lowmem.apply(model, [OFFLOAD]):
        with pytest.warns(lowmem.LowmemWarning, match="other saved-tensor hooks"):
            output = checkpoint(model, x, use_reentrant=False)
        output.sum().backward()
    assert counter.peak == 0


def test_one_model_inside_another_models_step():
    critic = mlp(width=WIDTH, inputs=4)
    with lowmem.apply(critic, [OFFLOAD]):
        size = moved(mlp(width=WIDTH), [OFFLOAD], labelled(ROWS), lambda m, b: critic(m(b[0])).mean())
    assert size == 8 * LAYER_BYTES


@tiny_model
@pytest.mark.parametrize("name", ["resnet", "gpt2"])
def test_real_architectures(name):
    model, batch, forward_fn = architectures.build(name, dropout=True)
    assert_trains_as_plain(model, [OFFLOAD, COMPRESS], [batch], forward_fn)


def convnet():
    def stage(channels):
        layers = nn.Conv2d(channels, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.Dropout(0.1)
        return nn.Sequential(*layers)

    return nn.Sequential(stage(3), stage(16), stage(16), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(4096, 5))


@pytest.mark.parametrize("packing", [[COMPRESS], [EIGHT_BITS], [OFFLOAD], [OFFLOAD, EIGHT_BITS]], ids=repr)
def test_estimate_matches_profile(packing):
    model, batch = convnet(), (torch.randn(16, 3, 32, 32), torch.randint(5, (16,)))
    peaks, offloaded = [], []
    for report in (lowmem.profile, lowmem.estimate):
        with counting_offloaded() as counter:
            peaks.append(report(model, batch, packing, loss_fn=F.cross_entropy, device="cpu").peak_bytes)
        offloaded.append(counter.peak)
    assert peaks[1] == pytest.approx(peaks[0], rel=0.05)
    assert offloaded[0] == offloaded[1]


def test_direct_backward_saves_memory():
    def peak(strategies):
        model, x = blocks(12), torch.randn(1024, 8)
        with lowmem.apply(model, strategies):
            return peak_of(lambda: model(x).sum().backward())

    assert peak([OFFLOAD]) < 0.2 * peak([])


def test_thousands_of_activations_take_few_nameless_files_that_are_used_again(tmp_path):
    def body(x):
        for _ in range(1200):
            x = x.tanh()
        return x

    gc.collect()
    model, process, counts = Net(body), psutil.Process(), []
    before = process.num_fds()
    with lowmem.apply(model, [OffloadActivations(tmp_path)]):
        for _ in range(2):
            loss = model(torch.randn(32, 8)).sum()
            counts.append(process.num_fds() - before)
            loss.backward()
    assert 0 < counts[0] == counts[1] < 10
    assert not list(tmp_path.iterdir())
    del loss
    gc.collect()
    assert process.num_fds() == before


def test_bad_directories_are_refused_before_any_step(tmp_path):
    with pytest.raises(lowmem.ConfigError, match="folder's path"):
        OffloadActivations(3)
    (file := tmp_path / "file").touch()
    with pytest.raises(lowmem.ConfigError, match="not a writable folder"):
        lowmem.apply(mlp(), [OffloadActivations(file)])
    assert eval(repr(OffloadActivations(tmp_path))) == OffloadActivations(tmp_path)


@pytest.mark.parametrize("pair", [(OFFLOAD, OffloadActivations(".")), (COMPRESS, EIGHT_BITS)], ids=repr)
def test_two_of_a_kind_conflict(pair):
    with pytest.raises(lowmem.ConflictError, match="Keep one"):
        lowmem.apply(mlp(), pair)


def test_warns_once_where_weights_dominate():
    with pytest.warns(lowmem.LowmemWarning, match="Where weights dominate") as caught:
        train(mlp(width=512), [OFFLOAD], [labelled(4)] * 3)
    assert len(caught) == 1


@pytest.mark.cuda
@pytest.mark.parametrize("on_disk", [False, True])
def test_on_cuda(on_disk, tmp_path):
    model, batch = blocks(16).cuda(), tuple(each.cuda() for each in labelled(2**13))
    strategies, peaks = [OffloadActivations(tmp_path if on_disk else None)], []
    assert_trains_as_plain(model, strategies, [batch] * 3)
    for each in (strategies, []):
        with lowmem.measure("cuda") as memory:
            train(model, each, [batch])
        peaks.append(memory.peak_bytes)
    assert peaks[0] < 0.4 * peaks[1]
