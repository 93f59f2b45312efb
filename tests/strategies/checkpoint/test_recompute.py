"""Ways in which recomputation can differ from the first run, under both checkpointing strategies."""

import copy
import gc
import io
import pickle
import random
import types
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import lowmem
from lowmem import CheckpointBlocks, CheckpointSequential
from tests import architectures
from tests.support import (
    assert_same_state,
    assert_trains_as_plain,
    flat,
    mlp,
    seed,
    sgd,
    squared_output,
    tiny_model,
    train,
    train_plainly,
)

pytestmark = [tiny_model, pytest.mark.filterwarnings("ignore::FutureWarning")]
both = pytest.mark.parametrize("strategy", [CheckpointBlocks(), CheckpointSequential(3)], ids=repr)


class Block(nn.Module):
    def __init__(self, middle):
        super().__init__()
        self.first, self.middle, self.last = nn.Linear(8, 8), middle, nn.Linear(8, 8)

    def forward(self, x):
        return x + self.last(torch.tanh(self.middle(self.first(x))))


def stack(make_middle):
    return nn.Sequential(*(Block(make_middle()) for _ in range(3)))


def batches(count=3):
    return [torch.randn(6, 8) for _ in range(count)]


class Stateful(nn.Module):
    """`step(self, x)` is its forward, with every kind of state at hand."""

    def __init__(self, step):
        super().__init__()
        self.step, self.calls, self.seen, self.table = step, 0, [], None
        self.register_buffer("count", torch.zeros(()))
        self.register_buffer("large", torch.ones(200, 200))
        self.frozen = nn.Parameter(torch.ones(8), requires_grad=False)
        self.loose = torch.ones(8)
        self.nested = SimpleNamespace(steps=0, tensors={"mean": torch.ones(8)})
        self.generator = torch.Generator().manual_seed(3)
        self.python, self.numpy = random.Random(3), np.random.default_rng(3)

    def forward(self, x):
        return self.step(self, x)


def count_in_attribute(self, x):
    self.calls += 1
    return x * self.calls


def count_in_object(self, x):
    self.nested.steps += 1
    return x * self.nested.steps * self.nested.tensors["mean"].mul_(0.99).clone()


class Codebook(nn.Module):
    def __init__(self, size, trainable):
        super().__init__()
        self.codes = nn.Embedding(size, 8).requires_grad_(trainable)

    def forward(self, x):
        output = x * self.codes(torch.arange(len(x)))
        self.follow(x)
        return output

    def follow(self, x):
        self.codes.weight.data.lerp_(x.detach().mean(0), 0.1)


def rebind_buffer(self, x):
    self.count = self.count + 1
    return x * self.count


def append_to_list(self, x):
    self.seen.append(1)
    return x * len(self.seen)


def fill_cache(self, x):
    if self.table is None:
        self.table = torch.rand(8)
    return x * self.table


def differentiate_inside(self, x):
    (slope,) = torch.autograd.grad(x.sin().square().sum(), x, create_graph=True)
    return x + slope


STEPS = {
    "counter buffer": lambda self, x: x * self.count.add_(1).clone(),
    "rebound buffer": rebind_buffer,
    "large buffer through .data": lambda self, x: x * self.large.data.mul_(0.9)[0, :8].clone(),
    "large constant": lambda self, x: x * self.large[0, :8],
    "frozen parameter": lambda self, x: x * self.frozen.data.mul_(0.9).clone(),
    "tensor attribute": lambda self, x: x * self.loose.mul_(0.9).clone(),
    "counter attribute": count_in_attribute,
    "object attribute": count_in_object,
    "list attribute": append_to_list,
    "lazy cache": fill_cache,
    "python random": lambda self, x: x * random.random(),
    "numpy random": lambda self, x: x * np.random.rand(),
    "own generator": lambda self, x: x * torch.rand(x.shape, generator=self.generator),
    "own python generator": lambda self, x: x * self.python.random(),
    "own numpy generator": lambda self, x: x * self.numpy.random(),
    "autograd.grad": differentiate_inside,
}
MIDDLES = {
    "BatchNorm": lambda: nn.BatchNorm1d(8),
    "cumulative BatchNorm": lambda: nn.BatchNorm1d(8, momentum=None),
    "spectral_norm": lambda: nn.utils.spectral_norm(nn.Linear(8, 8)),
    "parametrized spectral_norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
    "trained codebook": lambda: Codebook(8, trainable=True),
    "large frozen codebook": lambda: Codebook(4096, trainable=False),
    "dropout": lambda: nn.Dropout(0.5),
    "RReLU": nn.RReLU,
    "in-place ReLU": lambda: nn.ReLU(inplace=True),
    **{name: lambda step=step: Stateful(step) for name, step in STEPS.items()},
}


@both
@pytest.mark.parametrize("middle", MIDDLES)
def test_state_and_randomness_are_as_in_the_plain_loop(strategy, middle):
    model = stack(MIDDLES[middle])
    reference = assert_trains_as_plain(model, [strategy], batches(), squared_output)
    for name in ("calls", "seen"):
        assert getattr(model[0].middle, name, None) == getattr(reference[0].middle, name, None)


@both
@pytest.mark.parametrize("middle", ["BatchNorm", "spectral_norm", "counter attribute", "dropout"])
def test_two_forwards_before_one_backward(strategy, middle):
    def twice(model, batch):
        return (model(batch) * model(batch + 1)).mean()

    assert_trains_as_plain(stack(MIDDLES[middle]), [strategy], batches(), twice)


@pytest.mark.parametrize("inplace", [False, True])
def test_rrelu_at_the_end_of_a_block(inplace):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.RReLU(inplace=inplace)) for _ in range(3)))
    assert_trains_as_plain(model, [CheckpointBlocks()], batches(), squared_output)


GENERATOR = torch.Generator()
OUTSIDE = {"calls": 0}


class DrawsFromGlobal(nn.Module):
    def forward(self, x):
        return x * torch.rand(x.shape, generator=GENERATOR)


@both
def test_global_generator(strategy):
    model, data = stack(DrawsFromGlobal), batches()
    reference = copy.deepcopy(model)
    GENERATOR.manual_seed(0)
    train_plainly(reference, data, squared_output)
    GENERATOR.manual_seed(0)
    train(model, [strategy], data, squared_output)
    assert_same_state(model, reference)


@pytest.mark.parametrize("change", [lambda x, n: x * n, lambda x, n: x.tanh() if n > 3 else x])
def test_state_out_of_reach_raises_before_any_update(change):
    def step(self, x):
        OUTSIDE["calls"] += 1
        return change(x, OUTSIDE["calls"])

    OUTSIDE["calls"] = 0
    model = stack(lambda: Stateful(step))
    before = copy.deepcopy(model)
    with pytest.raises(lowmem.LowmemError, match="outside the module"):
        train(model, [CheckpointBlocks()], batches(), squared_output)
    assert_same_state(model, before)


class ChangesInput(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        return self.linear(F.leaky_relu_(x, 0.3).sin())


class Loop(nn.Module):
    def __init__(self, make_layer, apply):
        super().__init__()
        self.stem, self.layers = nn.Linear(8, 8), nn.ModuleList(make_layer() for _ in range(4))
        self.apply_layer = apply

    def forward(self, x):
        x = self.stem(x)
        for layer in self.layers:
            x = self.apply_layer(layer, x)
        return x


@both
@pytest.mark.parametrize("call", [lambda layer, x: layer(x), lambda layer, x: layer(x=x)])
def test_block_changes_its_input_in_place(strategy, call):
    assert_trains_as_plain(Loop(ChangesInput, call), [strategy], batches(), squared_output)


@both
def test_caller_changes_the_input_in_place_afterwards(strategy):
    model = Loop(lambda: Block(nn.Tanh()), lambda layer, x: x.add_(layer(x * 2)))
    assert_trains_as_plain(model, [strategy], batches(), squared_output)
    scaled = Loop(
        lambda: nn.Sequential(Stateful(lambda _, x: x * 2), nn.Linear(8, 8)), lambda f, x: x.add_(f(x))
    )
    assert_trains_as_plain(scaled, [strategy], batches(), squared_output)


def test_in_place_change_of_a_saved_tensor_raises_as_in_the_plain_loop():
    model = stack(lambda: Stateful(lambda _, x: x.exp().mul_(5)))
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        train(model, [CheckpointBlocks()], batches(), squared_output)


@both
def test_weight_updated_between_forward_and_backward_raises(strategy):
    model = stack(nn.Tanh)
    with lowmem.apply(model, [strategy]):
        loss = squared_output(model, torch.randn(6, 8))
        with torch.no_grad():
            model[0].first.bias.add_(1)
        with pytest.raises(lowmem.LowmemError, match="between forward and backward"):
            loss.backward()


@both
def test_mode_switched_between_forward_and_backward(strategy):
    def switching(model, batch):
        loss = squared_output(model.train(), batch)
        model.eval()
        return loss

    assert_trains_as_plain(stack(MIDDLES["BatchNorm"]), [strategy], batches(), switching)


@both
def test_double_backward_and_retained_graphs(strategy):
    def with_penalty(model, batch):
        x = batch.clone().requires_grad_()
        output = model(x).square().mean()
        torch.autograd.grad(output, x, retain_graph=True)
        (slope,) = torch.autograd.grad(output, x, create_graph=True)
        return output + slope.square().sum()

    assert_trains_as_plain(stack(MIDDLES["dropout"]), [strategy], batches(), with_penalty)


@both
def test_backward_after_the_block_has_ended_under_the_users_autocast(strategy):
    model, x = stack(nn.GELU), torch.randn(6, 8)
    reference = copy.deepcopy(model)
    with torch.autocast("cpu", torch.bfloat16):
        expected = squared_output(reference, x)
        with lowmem.apply(model, [strategy]):
            loss = squared_output(model, x)
    expected.backward()
    loss.backward()
    assert torch.equal(flat(p.grad for p in model.parameters()), flat(p.grad for p in reference.parameters()))


@both
@pytest.mark.parametrize("reentrant", [False, True])
def test_beside_torchs_own_checkpoint(strategy, reentrant):
    def half_checkpointed(layer, x):
        return layer[1](checkpoint(layer[0], x, use_reentrant=reentrant))

    model = Loop(lambda: nn.ModuleList([Block(nn.Dropout()), Block(nn.Tanh())]), half_checkpointed)
    assert_trains_as_plain(model, [strategy], batches(), squared_output)


@both
def test_lazy_modules(strategy):
    models, data = [stack(lambda: nn.LazyLinear(8)) for _ in (seed(), seed())], batches()
    models[1].load_state_dict({k: v for k, v in models[0].state_dict().items() if "middle" not in k}, False)
    seed()
    expected = train_plainly(models[0], data, squared_output)
    seed()
    assert train(models[1], [strategy], data, squared_output) == expected


@both
def test_features_collected_by_a_hook_can_join_the_loss(strategy):
    model, features = stack(nn.Tanh), []
    model[1].register_forward_hook(lambda _, __, output: features.append(output))

    def with_features(model, batch):
        features.clear()
        return squared_output(model, batch) + sum(feature.mean() for feature in features)

    assert_trains_as_plain(model, [strategy], batches(), with_features)


@both
def test_torchscript_is_refused(strategy):
    with pytest.raises(lowmem.ConfigError, match="TorchScript"):
        lowmem.apply(stack(lambda: torch.jit.script(nn.BatchNorm1d(8))), [strategy])


def flops(model, strategies, x):
    with lowmem.apply(model, strategies):
        squared_output(model, x).backward()
        with FlopCounterMode(display=False) as counter:
            squared_output(model, x).backward()
    return counter.get_total_flops()


@pytest.mark.parametrize("training", [True, False])
def test_recomputes_each_block_once_and_stops_before_its_last_layer(training):
    model, x = stack(nn.Tanh).train(training), torch.randn(6, 8)
    one_layer = 2 * 6 * 8 * 8
    assert flops(model, [CheckpointBlocks()], x) == flops(model, [], x) + 3 * one_layer


def test_does_not_recompute_an_output_that_the_next_block_keeps():
    model, x = mlp(depth=4, width=8, outputs=8), torch.randn(6, 8)
    one_layer = 2 * 6 * 8 * 8
    assert flops(model, [CheckpointBlocks("0..3", "4..8")], x) == flops(model, [], x) + 3 * one_layer


@both
@pytest.mark.parametrize("ending", ["backward", "dropping the loss"])
def test_activations_are_freed_without_the_garbage_collector(strategy, ending):
    model, storages = stack(nn.Tanh), []
    for module in model.modules():
        module.register_forward_hook(lambda _, __, y: storages.append(weakref.ref(y.untyped_storage())))
    gc.disable()
    try:
        with lowmem.apply(model, [strategy]):
            loss = squared_output(model, torch.randn(6, 8))
            if ending == "backward":
                loss.backward()
            else:
                del loss
            assert not any(storage() is not None for storage in storages)
    finally:
        gc.enable()


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    with torch.serialization.safe_globals([nn.Sequential, nn.Linear, nn.Tanh, Block, set]):
        return torch.load(file, weights_only=True)


@both
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded]
)
def test_a_copy_made_while_patched_is_a_plain_model(strategy, duplicate):
    model, x = stack(nn.Tanh), torch.randn(6, 8)
    attributes, expected = [sorted(vars(module)) for module in model.modules()], model(x)
    with lowmem.apply(model, [strategy], optimizer=sgd(model), forward_fn=squared_output) as runner:
        assert [name for name, _ in model.named_parameters()] == list(model.state_dict())
        other = duplicate(model)
        runner.step(x)
        assert torch.equal(other(x), expected)
    assert [sorted(vars(module)) for module in other.modules()] == attributes


def test_a_parametrized_module_copied_while_patched_runs_its_own_weights():
    model, x = stack(lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))), torch.randn(6, 8)
    expected = model(x)
    with lowmem.apply(
        model, [CheckpointSequential()], optimizer=sgd(model), forward_fn=squared_output
    ) as runner:
        other = copy.deepcopy(model)
        runner.step(x)
        assert torch.equal(other(x), expected)


@both
def test_key_value_cache_is_filled_once_and_can_be_read(strategy):
    def in_two_parts(model, batch):
        ids, mask = batch["input_ids"], batch["attention_mask"]
        cache = model(ids[:, :4], use_cache=True).past_key_values
        output = model(ids[:, 4:], past_key_values=cache, attention_mask=mask, labels=batch["labels"][:, 4:])
        assert cache.get_seq_length() == ids.shape[1]
        return output.loss

    assert_trains_as_plain(architectures.llama(), [strategy], [architectures.tokens()] * 2, in_two_parts)


def test_key_value_cache_is_not_kept_for_backward():
    model = architectures.llama()
    with lowmem.apply(model, [CheckpointBlocks()]):
        output = model(**architectures.tokens())
        keys, loss = weakref.ref(output.past_key_values.layers[0].keys.untyped_storage()), output.loss
        del output
        assert keys() is None
        loss.backward()


@both
def test_with_transformers_own_checkpointing_on(strategy):
    model = architectures.llama()
    model.gradient_checkpointing_enable()
    assert_trains_as_plain(model, [strategy], [architectures.tokens()] * 2, architectures.own_loss)


LAYERS = {
    "linear": lambda: nn.Linear(8, 8),
    "norm": lambda: nn.BatchNorm1d(8),
    "dropout": lambda: nn.Dropout(0.3),
    "identity": nn.Identity,
    "in place": lambda: nn.Sequential(nn.Linear(8, 8), nn.LeakyReLU(inplace=True)),
    "block": lambda: Block(nn.RReLU()),
}
GLUE = {
    "none": lambda y, x, first: y,
    "gelu": lambda y, x, first: F.gelu(y),
    "residual": lambda y, x, first: x + y,
    "skip": lambda y, x, first: y * first.sigmoid(),
    "dropout": lambda y, x, first: F.dropout(y, 0.3),
    "view": lambda y, x, first: y.view(2, -1).T.reshape(y.shape),
    "in place": lambda y, x, first: (y + 1).mul_(0.5).relu_(),
    "halves": lambda y, x, first: torch.cat(y.chunk(2, dim=1)[::-1], dim=1),
    "assignment": lambda y, x, first: (z := y.clone(), z.__setitem__((slice(None), 0), x[:, 1]))[0],
}


class Program(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.stem = nn.Linear(8, 8)
        self.layers = nn.ModuleList(LAYERS[layer]() for layer, _ in steps)
        self.glue = [glue for _, glue in steps]

    def forward(self, x):
        first = x = self.stem(x)
        for layer, glue in zip(self.layers, self.glue, strict=True):
            x = GLUE[glue](layer(x), x, first)
        return x


@given(
    st.lists(st.tuples(st.sampled_from(list(LAYERS)), st.sampled_from(list(GLUE))), min_size=3, max_size=8),
    st.sampled_from(
        [
            CheckpointSequential(),
            CheckpointSequential(2),
            CheckpointSequential(3, path="layers"),
            CheckpointBlocks("layers.0..2"),
            CheckpointBlocks("layers.0..1", "layers.2"),
            CheckpointBlocks("forward", "layers.1..2"),
        ]
    ),
)
def test_any_program_trains_as_plain(steps, strategy):
    seed()
    assert_trains_as_plain(Program(steps), [strategy], batches(2), lambda m, x: m(x).tanh().square().mean())


@pytest.mark.cuda
@both
def test_dropout_and_batch_norm_on_cuda(strategy):
    model = stack(lambda: nn.Sequential(nn.BatchNorm1d(8), nn.Dropout())).cuda()
    assert_trains_as_plain(model, [strategy], [x.cuda() for x in batches()], squared_output, 1e-6)


class NormsBetweenLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(8))
        self.register_buffer("mean", torch.zeros(8))
        self.register_buffer("variance", torch.ones(8))

    def forward(self, x):
        for layer in self.layers:
            x = F.batch_norm(layer(x), self.mean, self.variance, training=True).tanh()
        return x


@tiny_model
@pytest.mark.parametrize(
    "strategy", [lowmem.CheckpointSequential(), lowmem.CheckpointBlocks("layers.0..3")], ids=repr
)
def test_a_functional_batch_norm_between_modules_counts_each_batch_once(strategy):
    assert_trains_as_plain(NormsBetweenLayers(), [strategy], [torch.randn(200, 8)] * 2, squared_output)


class Settings(nn.Module):
    """Its result depends on every kind of attribute that a replay must see as it was."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.scale, self.table, self.items, self.counts = 1.5, {"a": [2.5]}, [0.5], False
        self.options, self.offset = types.SimpleNamespace(), torch.zeros(4)

    def forward(self, x):
        if self.counts:
            self.items.append(len(self.items) / 4)
            self.table["a"][0] += 0.25
        factor = self.scale * self.table["a"][0] * self.items[-1] * getattr(self.options, "gain", 1.0)
        return self.second((self.first(x) * factor + self.offset).sin()).tanh()


CHANGES = [
    lambda block, value: setattr(block, "scale", value),
    lambda block, value: setattr(block, "counts", not block.counts),
    lambda block, value: setattr(block, "offset", torch.full([4], value)),
    lambda block, value: setattr(block, "items", [value]),
    lambda block, value: setattr(block.options, "gain", value),
    lambda block, value: block.table["a"].__setitem__(0, value),
    lambda block, value: block.items.append(value),
    lambda block, value: block.first.register_forward_hook(lambda _, inputs, output: output * value),
]


@tiny_model
@pytest.mark.parametrize("seed", range(8))
def test_a_replay_sees_each_step_s_attributes_however_they_change(seed):
    torch.manual_seed(seed)
    original, batch, found = nn.Sequential(Settings(), Settings()), torch.randn(3, 4), []
    for strategies in ([], [lowmem.CheckpointBlocks("*")]):
        model, choose = copy.deepcopy(original), random.Random(seed)
        with lowmem.apply(model, strategies):
            for step in range(25):
                if step == 3:  # An empty object is not copied, since it may be a sentinel.
                    model[0].options.gain = 1.0
                loss = model(batch).square().sum()
                if step >= 3 and choose.random() < 0.5:
                    choose.choice(CHANGES)(model[0], choose.uniform(0.5, 1.5))
                found.append(torch.autograd.grad(loss, list(model.parameters())))
    torch.testing.assert_close(found[25:], found[:25], rtol=0, atol=0)


class NotesItsMean(Settings):
    def forward(self, x):
        self.options.mean = (hidden := self.first(x)).detach().mean()
        return self.second(hidden.tanh())


@tiny_model
def test_an_empty_object_may_gain_a_tensor_in_forward():
    model = nn.Sequential(NotesItsMean(), NotesItsMean())
    assert_trains_as_plain(model, [lowmem.CheckpointBlocks("*")], [torch.randn(3, 4)] * 3, squared_output)
