"""What the operators prove must hold on real values, and a budget splits nothing else."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import lowmem
from lowmem.loss.objective import Objective
from lowmem.loss.probe import Adding
from lowmem.loss.sample_flow import Doubt
from lowmem.loss.split_proof import prove_split
from tests import architectures
from tests.support import assert_same_state, assert_trains_as_plain, sgd, train_plainly


def written(x, index, values):
    x = x.clone()
    x[index] = values
    return x


def swapped_halves(x):
    first, second = torch.cat([x, x.sin()]).chunk(2)
    return first * second


# Each takes and gives a tensor of shape (samples, 4, 4).
APART = {
    "softmax": lambda x: x.softmax(1),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x),
    "flattened": lambda x: x.flatten(0, 1).cumsum(1).view_as(x),
    "time first": lambda x: x.transpose(0, 1).cumsum(0).transpose(0, 1),
    "time first, flattened": lambda x: x.transpose(0, 1).reshape(-1, 4).tanh().view(4, -1, 4).transpose(0, 1),
    "own rows": lambda x: x + x[torch.arange(len(x)), x[:, :, 0].argmax(1)][:, None],
    "two views": swapped_halves,
    "a shared token": lambda x: torch.cat([torch.ones(1, 1, 4).expand(len(x), 1, 4), x[:, 1:]], 1),
    "written in part": lambda x: written(x, (slice(None), 0), x[:, 1]),
    "norms": lambda x: F.instance_norm(F.group_norm(F.layer_norm(x, [4]), 2)),
    "pooled": lambda x: F.interpolate(F.avg_pool1d(x, 2), scale_factor=2),
    "sorted": lambda x: x.sort(2).values,
}
MIXED = {
    "softmax": lambda x: x.softmax(0),
    "centred": lambda x: x - x.mean(0),
    "flipped": lambda x: x + x.flip(0).sin(),
    "rolled": lambda x: x * x.flatten().roll(1).view_as(x),
    "a wrong view": lambda x: x.reshape(4, -1, 4).transpose(0, 1),
    "a wrong view, flattened": lambda x: x * x.transpose(0, 1).reshape(-1, 4).view_as(x),
    "the first sample": lambda x: x * x[:1],
    "shifted": lambda x: x * F.pad(x, (0, 0, 0, 0, 1, -1)),
    "joined and cut elsewhere": lambda x: x * torch.cat([x, x])[1 : len(x) + 1],
    "by position": lambda x: x * torch.arange(len(x))[:, None, None],
    "by size": lambda x: x * len(x) ** 0.5,
    "only when large": lambda x: x.sin() if len(x) > 4 else x.cos(),
    "another's rows": lambda x: x * x[(torch.arange(len(x)) + 1) % len(x)],
    "written into one": lambda x: written(x, 0, x[1 % len(x)]),
    "through data": lambda x: x * x.data.flip(0).data,
    "attention over samples": lambda x: F.scaled_dot_product_attention(*[x.transpose(0, 1)] * 3).transpose(
        0, 1
    ),
    "one draw": lambda x: x * torch.rand(4),
    "python's draw": lambda x: x * (random.random() < 2),
    "a clipped gradient": lambda x: (x.register_hook(lambda grad: grad.clamp(-0.01, 0.01)), x)[1],
}


def job(*steps):
    def forward_fn(model, batch):
        x = model(batch[0])
        for step in steps:
            x = step(x) * 1.5
        return F.mse_loss(x, batch[1])

    return nn.Linear(4, 4).double(), tuple(torch.randn(2, 7, 4, 4, dtype=torch.float64)), forward_fn


def verdict(model, batch, forward_fn):
    return prove_split(model, Objective(None, forward_fn), batch)


@pytest.mark.parametrize("name", MIXED)
def test_mixing_is_never_proved_away(name):
    assert isinstance(verdict(*job(MIXED[name])), Doubt)


@given(
    st.lists(st.sampled_from(list(APART)), min_size=1, max_size=4), st.sampled_from(list(MIXED)), st.data()
)
def test_a_chain_is_proved_exactly_if_no_link_mixes(names, spoiler, data):
    steps = [APART[name] for name in names]
    model, batch, forward_fn = job(*steps)
    assert verdict(model, batch, forward_fn) is Adding.BY_SAMPLES
    assert_trains_as_plain(
        model, [lowmem.GradientAccumulation(micro_batch_size=3)], [batch], forward_fn, 1e-8
    )
    steps.insert(data.draw(st.integers(0, len(steps))), MIXED[spoiler])
    assert isinstance(verdict(*job(*steps)), Doubt)


@pytest.mark.parametrize("name", ["vgg", "vit", "convnext", "swin", "gpt2", "llama", "bert", "t5"])
def test_usual_architectures_are_proved(name):
    assert verdict(*architectures.build(name, dropout=True)) is Adding.BY_DENOMINATOR


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer_is_proved_only_if_the_samples_are_not_its_time(kind):
    def forward_fn(model, batch):
        return model(batch)[0].mean()

    assert verdict(kind(4, 4, batch_first=True), torch.ones(5, 3, 4), forward_fn) is Adding.BY_SAMPLES
    assert isinstance(verdict(kind(4, 4), torch.ones(5, 3, 4), forward_fn), Doubt)


@pytest.mark.parametrize("dims", [(), (0,)])
def test_squeezing_the_samples_leaves_a_doubt(dims):
    """It does nothing at the sizes that are read, and drops the dimension of a micro-batch of one."""
    assert isinstance(verdict(*job(lambda x: x.squeeze(*dims))), Doubt)
    assert verdict(*job(lambda x: x[..., None].squeeze(-1))) is Adding.BY_SAMPLES


@pytest.mark.parametrize("view", [lambda x: x.data, lambda x: x.detach(), lambda x: x[:]])
def test_writing_to_a_view_of_a_buffer_leaves_a_doubt(view):
    model, batch, forward_fn = job(lambda x: (view(model.seen).add_(1), x * model.seen.clone())[1])
    model.register_buffer("seen", torch.zeros(4))
    assert verdict(model, batch, forward_fn) == Doubt("its forward writes to a buffer or a weight")


def test_a_first_forward_may_fill_a_cache_but_not_treat_the_samples_differently():
    def cached(x):
        return x * (made[0] if made else made.setdefault(0, torch.ones(4).cumsum(0)))

    def squashed_later(x):
        return x.tanh() if made else made.setdefault(0, 1) * x

    made = {}
    assert verdict(*job(cached)) is Adding.BY_SAMPLES
    assert isinstance(verdict(*job(squashed_later)), Doubt)


def test_numbers_in_a_list_leave_a_doubt():
    batch = torch.ones(3, 4), [5, 5, 9]
    assert isinstance(verdict(nn.Linear(4, 4), batch, lambda m, b: m(b[0]).mean() * max(b[1])), Doubt)


class Scheduled(nn.Sequential):
    steps = 0

    def forward(self, x):
        self.steps += 1
        return super().forward(x) / self.steps


def hardest(out, y):
    each = (out - y).square().mean(1)
    return each.topk(min(64, len(each))).values.mean()


def clamped(out, y):
    mask = (y[:, :1] > 2.2).double()
    return ((out - y).square() * mask).sum() / mask.sum().clamp(min=1)


@pytest.mark.parametrize(
    ("kind", "loss_fn", "splits"),
    [(nn.Sequential, hardest, False), (Scheduled, F.mse_loss, False), (nn.Sequential, clamped, True)],
)
@pytest.mark.filterwarnings("ignore:The smallest plan needs")
def test_the_smallest_plan_trains_as_the_plain_loop(kind, loss_fn, splits):
    model = kind(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 8)).double()
    batches, reference = [tuple(torch.randn(2, 256, 8, dtype=torch.float64))] * 2, copy.deepcopy(model)
    train_plainly(reference, batches, lambda model, batch: loss_fn(model(batch[0]), batch[1]))
    trainer = lowmem.Trainer(model, loss_fn=loss_fn, optimizer=sgd(model), budget="min", device="cpu")
    trainer.fit(batches)
    assert_same_state(model, reference, 1e-9)
    assert trainer.added_strategies
    assert any(isinstance(each, lowmem.GradientAccumulation) for each in trainer.added_strategies) == splits
