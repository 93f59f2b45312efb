import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import lowmem
from lowmem import GradientAccumulation
from tests import architectures
from tests.support import (
    assert_same_state,
    assert_trains_as_plain,
    labelled,
    mlp,
    seed,
    sgd,
    train,
    train_plainly,
)

CLASS_WEIGHTS = torch.tensor([0.1, 1.0, 3.0, 10.0], dtype=torch.float64)


def one_hot(target):
    return F.one_hot(target.clamp(min=0), 4).double()


def each(output, target):
    return F.cross_entropy(output, target, reduction="none")


def penalty(model):
    return 1e-2 * sum(weight.square().sum() for weight in model.parameters())


LOSSES = {
    "masked": lambda m, o, t: F.cross_entropy(o, t),
    "ignore_index": lambda m, o, t: F.cross_entropy(o, t.clamp(min=0), ignore_index=0),
    "class weights": lambda m, o, t: F.cross_entropy(o, t, weight=CLASS_WEIGHTS),
    "label smoothing": lambda m, o, t: F.cross_entropy(o, t, weight=CLASS_WEIGHTS, label_smoothing=0.1),
    "pixels": lambda m, o, t: F.cross_entropy(o[..., None, None], t[:, None, None]),
    "summed": lambda m, o, t: F.cross_entropy(o, t, reduction="sum"),
    "soft targets": lambda m, o, t: F.cross_entropy(o, one_hot(t)),
    "mse": lambda m, o, t: F.mse_loss(o, one_hot(t)),
    "summed l1": lambda m, o, t: F.l1_loss(o, one_hot(t), reduction="sum"),
    "bce": lambda m, o, t: F.binary_cross_entropy_with_logits(o, one_hot(t)),
    "kl batchmean": lambda m, o, t: F.kl_div(o.log_softmax(1), one_hot(t), reduction="batchmean"),
    "margin": lambda m, o, t: F.multi_margin_loss(o, t.clamp(min=0)),
    "mean by hand": lambda m, o, t: each(o, t).mean(),
    "selected mean": lambda m, o, t: each(o, t)[t >= 0].mean(),
    "masked mean": lambda m, o, t: each(o, t).sum() / (t >= 0).sum(),
    "clamped count": lambda m, o, t: each(o, t).sum() / (t >= 0).sum().clamp(min=1),
    "clamped count of another part": lambda m, o, t: (
        o.square().sum() / torch.clamp((t > 2).sum(), 1).double()
    ),
    "clamped count, read": lambda m, o, t: o.square().sum() / (t > 2).sum().clamp_min(1).item(),
    "count with a floor": lambda m, o, t: each(o, t).sum() / torch.maximum((t >= 0).sum(), torch.tensor(3)),
    "count plus one": lambda m, o, t: each(o, t).sum() / (4 * (t >= 0).sum() + 1),
    "sum over len": lambda m, o, t: each(o, t).sum() / len(t),
    "half a sum": lambda m, o, t: 0.5 * each(o, t).sum(),
    "a quarter of a sum": lambda m, o, t: 0.25 * o.square().sum(),
    "sum over a constant": lambda m, o, t: o.square().sum() / 4,
    "divided before the sum": lambda m, o, t: (o.square() / len(t)).sum(),
    "mean times len": lambda m, o, t: F.mse_loss(o, one_hot(t)) * len(t),
    "mean over the mask's mean": lambda m, o, t: each(o, t).mean() / (t >= 0).double().mean(),
    "mean then sum": lambda m, o, t: o.square().mean(0).sum(),
    "scaled and averaged again": lambda m, o, t: (3 * F.cross_entropy(o, t) / 2).mean(),
    "two means": lambda m, o, t: each(o, t).mean() + 0.1 * o.abs().mean(),
    "two sums": lambda m, o, t: each(o, t).sum() - 0.5 * o.sin().sum(),
    "stacked heads": lambda m, o, t: torch.stack([F.cross_entropy(o, t), F.cross_entropy(-o, t)]).mean(),
    "stacked samples": lambda m, o, t: torch.stack([row.square().sum() for row in o]).mean(),
    "weight penalty": lambda m, o, t: F.cross_entropy(o, t) + penalty(m),
}


def masked_batch(labels):
    return torch.randn(len(labels), 8, dtype=torch.float64), torch.tensor(labels)


def as_forward(loss):
    return lambda model, batch: loss(model, model(batch[0]), batch[1])


UNEVEN = [1, 2, 3, 3, -100, -100, -100, -100, 0, -100, 2]


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("size", [1, 2, 4])
def test_micro_batches_equal_the_whole_batch(loss, size):
    strategy, batches = GradientAccumulation(micro_batch_size=size), [masked_batch(UNEVEN)] * 2
    assert_trains_as_plain(mlp().double(), [strategy], batches, as_forward(LOSSES[loss]), 1e-10)


def joined(batches):
    return tuple(map(torch.cat, zip(*batches, strict=True)))


@given(
    st.lists(st.lists(st.sampled_from([-100, 1, 2, 3]), min_size=1, max_size=5), min_size=1, max_size=7),
    st.integers(2, 4),
    st.sampled_from([None, 2]),
    st.sampled_from(list(LOSSES)),
)
def test_steps_equal_the_joined_batches_with_a_ragged_last_window(labels, steps, size, loss):
    seed()
    for window_start in labels[::steps]:
        window_start[-1] = 1
    model, batches, forward_fn = mlp(2).double(), list(map(masked_batch, labels)), as_forward(LOSSES[loss])
    reference = copy.deepcopy(model)
    windows = [joined(batches[start : start + steps]) for start in range(0, len(batches), steps)]
    expected = train_plainly(reference, windows, forward_fn)
    strategy = GradientAccumulation(steps=steps, micro_batch_size=size)
    trainer = lowmem.Trainer(model, [strategy], forward_fn=forward_fn, optimizer=sgd(model), device="cpu")
    assert trainer.fit(batches).losses == pytest.approx(expected)
    assert_same_state(model, reference, 1e-9)


@pytest.mark.parametrize("name", ["gpt2", "bert", "t5"])
def test_language_models_with_a_fully_masked_micro_batch(name):
    model, batch, forward_fn = architectures.build(name)
    batch["labels"][1] = -100
    batch["labels"][2, 0] = -100  # A causal model never predicts the first label.
    assert_trains_as_plain(model, [GradientAccumulation(micro_batch_size=1)], [batch], forward_fn, 1e-5)


def test_a_count_taken_as_a_python_number_is_seen_to_vary():
    forward_fn = as_forward(lambda m, o, t: each(o, t).sum() / int((t >= 0).sum()))
    batch = masked_batch([1, 2, 3, -100, 0, 1, -100, -100, 2, -100, -100, -100])
    assert_trains_as_plain(
        mlp().double(), [GradientAccumulation(micro_batch_size=4)], [batch], forward_fn, 1e-10
    )


def test_a_denominator_that_comes_with_the_batch_is_not_applied_twice():
    model, batch, forward_fn = architectures.build("llama")
    batch["num_items_in_batch"] = (batch["labels"][:, 1:] >= 0).sum()
    assert_trains_as_plain(model, [GradientAccumulation(micro_batch_size=2)], [batch], forward_fn, 1e-5)


class OpaqueLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx, output, target):
        ctx.slope = (target >= 0)[:, None].expand_as(output).to(output) / (target >= 0).sum()
        return (output * ctx.slope).sum()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.slope, None


def test_weight_fn_serves_a_loss_that_cannot_be_read():
    forward_fn, batch = as_forward(lambda m, o, t: OpaqueLoss.apply(o, t)), masked_batch(UNEVEN)
    with pytest.warns(lowmem.LowmemWarning, match="weight_fn"):
        train(mlp().double(), [GradientAccumulation(micro_batch_size=4)], [batch], forward_fn)
    strategy = GradientAccumulation(micro_batch_size=4, weight_fn=lambda batch: (batch[1] >= 0).sum())
    assert_trains_as_plain(mlp().double(), [strategy], [batch], forward_fn, 1e-10)


def test_split_fn_serves_a_time_first_batch():
    def forward_fn(model, batch):
        return F.cross_entropy(model(batch[0]).mean(0), batch[1])

    def split_fn(batch, size):
        return zip(batch[0].split(size, dim=1), batch[1].split(size), strict=True)

    model, batch = mlp(), (torch.randn(5, 9, 8), torch.randint(4, (9,)))
    before = copy.deepcopy(model)
    with pytest.raises(lowmem.ConfigError, match="split_fn"):
        train(model, [GradientAccumulation(micro_batch_size=4)], [batch], forward_fn)
    assert_same_state(model, before)
    strategy = GradientAccumulation(micro_batch_size=4, split_fn=split_fn)
    assert_trains_as_plain(model, [strategy], [batch], forward_fn, 1e-6)


def test_sequences_are_not_cut_along_time():
    model, batch = nn.TransformerEncoderLayer(8, 2, 8, 0.0), (torch.randn(6, 9, 8), torch.randn(6, 9, 8))
    strategies = [GradientAccumulation(micro_batch_size=3)]
    with pytest.raises(lowmem.ConfigError, match=r"batch_first=False.*split_fn"):
        train(model, strategies, [batch], None, loss_fn=F.mse_loss)

    def transposing(model, batch):
        return F.mse_loss(model(batch[0].transpose(0, 1)).transpose(0, 1), batch[1])

    assert_trains_as_plain(model, strategies, [batch], transposing, 1e-5)


def test_trying_a_loss_out_is_not_misled_by_dropout_and_leaves_no_trace():
    model, batch = nn.Sequential(mlp(), nn.Dropout()), labelled()
    reference, strategies = copy.deepcopy(model), [GradientAccumulation(micro_batch_size=4)]
    seed()
    train(reference, strategies, [batch])
    seed()
    train(model, strategies, [batch], as_forward(lambda m, o, t: each(o, t).sum() / len(t)))
    assert_same_state(model, reference, 1e-6)


def test_a_python_divisor_that_cannot_be_tried_out_warns():
    def forward_fn(model, batch):
        return model(batch).square().sum() / 6

    strategy = GradientAccumulation(micro_batch_size=3, split_fn=lambda batch, size: batch.split(size, dim=1))
    with pytest.warns(lowmem.LowmemWarning, match="a constant or a count"):
        train(mlp(), [strategy], [torch.randn(5, 6, 8)], forward_fn)


@pytest.mark.parametrize("strategy", [GradientAccumulation(micro_batch_size=32), lowmem.Autocast()], ids=repr)
def test_warns_only_where_weights_dominate(strategy):
    with pytest.warns(lowmem.LowmemWarning, match="weights dominate") as caught:
        train(mlp(2, 1024), [strategy], [labelled(40)] * 2)
    assert len(caught) == 1
    train(mlp(2, 1024), [strategy], [labelled(1024)])


def test_clips_and_schedules_once_for_each_update():
    model, batches = mlp().double(), [masked_batch(UNEVEN) for _ in range(4)]
    reference = copy.deepcopy(model)
    optimizers = sgd(reference), sgd(model)
    schedulers = [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5) for optimizer in optimizers]
    for inputs, target in (joined(batches[:2]), joined(batches[2:])):
        optimizers[0].zero_grad()
        F.cross_entropy(reference(inputs), target).backward()
        nn.utils.clip_grad_norm_(reference.parameters(), 0.05)
        optimizers[0].step()
        schedulers[0].step()
    options = {"optimizer": optimizers[1], "scheduler": schedulers[1], "max_grad_norm": 0.05}
    train(model, [GradientAccumulation(steps=2)], batches, **options)
    assert_same_state(model, reference, 1e-10)


def dice(output, target):
    probabilities, truth = output.sigmoid(), one_hot(target)
    return 1 - 2 * (probabilities * truth).sum(0) / (probabilities.sum(0) + truth.sum(0))


COUPLED = {
    "contrastive": lambda m, o, t: F.cross_entropy(o @ o.sin().T / 0.1, torch.arange(len(o))),
    "broadcast contrastive": lambda m, o, t: F.cross_entropy(
        F.cosine_similarity(o[:, None], o.sin()[None], dim=2), torch.arange(len(o))
    ),
    "contrastive with frozen keys": lambda m, o, t: F.cross_entropy(o @ one_hot(t).T, torch.arange(len(o))),
    "hardest examples": lambda m, o, t: o.square().sum(1).topk(1).values.mean(),
    "normalised weights": lambda m, o, t: (o.square().sum(1) * (w := t.abs() + 1.0) / w.sum()).sum(),
    "sum and a penalty": lambda m, o, t: F.cross_entropy(o, t, reduction="sum") + 1e-6 * penalty(m),
    "distances": lambda m, o, t: torch.cdist(o, o.sin()).mean(),
    "dice by class": lambda m, o, t: dice(o, t).mean(),
    "dice": lambda m, o, t: 1 - (o.sigmoid() * one_hot(t)).sum() / o.sigmoid().sum(),
    "root mean square": lambda m, o, t: o.square().mean().sqrt(),
    "mean and sum": lambda m, o, t: each(o, t).mean() + o.square().sum(),
    "tokens and samples": lambda m, o, t: F.cross_entropy(o, t) + o.square().mean(),
}


@pytest.mark.parametrize("loss", COUPLED)
def test_a_loss_that_micro_batches_cannot_match_warns_once_and_names_the_alternative(loss):
    batches = [masked_batch([1, 2, 3, 3, -100, 1, 0, -100])] * 3
    with pytest.warns(lowmem.LowmemWarning, match="CheckpointSequential") as caught:
        train(mlp().double(), [GradientAccumulation(micro_batch_size=4)], batches, as_forward(COUPLED[loss]))
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("samples", "size", "expected"), [(9, 8, [5, 4]), (5, 2, [3, 2]), (10, 4, [4, 3, 3])]
)
def test_batch_norm_warns_and_never_gets_a_single_sample(samples, size, expected):
    model, sizes = nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4)), []
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    with pytest.warns(lowmem.LowmemWarning, match=r"BatchNorm \('1'\).*CheckpointSequential") as caught:
        train(model, [GradientAccumulation(micro_batch_size=size)], [labelled(samples)] * 2)
    assert len(caught) == 1
    assert sizes == expected * 2


HIDDEN_ZEROS = {
    "max": lambda m, o, t: each(o, t).sum() / max(1, int((t >= 0).sum())),
    "max of a tensor": lambda m, o, t: each(o, t).sum() / max((t >= 0).sum(), 1),
    "where": lambda m, o, t: each(o, t).sum() / torch.where((n := (t >= 0).sum()) > 0, n, 1),
    "a branch": lambda m, o, t: each(o, t).sum() / n if (n := (t >= 0).sum()) else 0 * o.sum(),
}


@pytest.mark.parametrize("loss", HIDDEN_ZEROS)
def test_a_count_of_zero_that_is_replaced_unseen_warns(loss):
    strategies, forward_fn = [GradientAccumulation(micro_batch_size=4)], as_forward(HIDDEN_ZEROS[loss])
    assert_trains_as_plain(
        mlp().double(), strategies, [masked_batch([1, 2, -100, 3, 0, 1, 2, 3])], forward_fn, 1e-10
    )
    with pytest.warns(lowmem.LowmemWarning, match=r"nothing to count.*clamp"):
        train(mlp().double(), strategies, [masked_batch(UNEVEN)], forward_fn)


def test_a_clamped_count_survives_saving_in_an_open_window():
    batches, forward_fn = (
        [masked_batch([-100] * 2), masked_batch([1, 2])],
        as_forward(LOSSES["clamped count"]),
    )
    model, state = mlp().double(), None
    reference = copy.deepcopy(model)
    train_plainly(reference, [joined(batches)], forward_fn)
    for batch, copied in zip(batches, (copy.deepcopy(model), model), strict=True):
        strategies = [GradientAccumulation(steps=2)]
        with lowmem.apply(copied, strategies, forward_fn=forward_fn, optimizer=sgd(copied)) as runner:
            if state:
                runner.load_state_dict(state)
            runner.step(batch)
            state = runner.state_dict()
            runner.flush()
    assert_same_state(model, reference, 1e-10)


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) / self.calls


class Centering(nn.Linear):
    def forward(self, x):
        self.center = 0.9 * getattr(self, "center", 0) + 0.1 * x.detach().mean(0)
        return super().forward(x - self.center)


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda: Counting(8, 4), "calls"),
        (lambda: Centering(8, 4), "center"),
        (lambda: nn.utils.spectral_norm(nn.Linear(8, 4)), "weight_u"),
        (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 4)), "_u"),
    ],
)
def test_state_that_each_forward_advances_warns_by_name(build, name):
    with pytest.warns(lowmem.LowmemWarning) as caught:
        train(build(), [GradientAccumulation(micro_batch_size=4)], [labelled()] * 2)
    assert sum(f"'{name}'" in str(each.message) for each in caught) == 1


def test_a_cache_that_the_first_forward_fills_does_not_warn(recwarn):
    class Caching(nn.Linear):
        def forward(self, x):
            self.width = x.shape[1]
            if not hasattr(self, "ones"):
                self.ones = torch.ones(self.width)
            return super().forward(x * self.ones)

    train(Caching(8, 4), [GradientAccumulation(micro_batch_size=4)], [labelled()] * 2)
    assert not recwarn.list


def test_mixing_that_only_a_large_batch_shows_warns():
    def forward_fn(model, batch):
        return each(model(batch[0]), batch[1]).topk(min(8, len(batch[0]))).values.mean()

    with pytest.warns(lowmem.LowmemWarning, match="topk combines different samples"):
        train(mlp(), [GradientAccumulation(micro_batch_size=4)], [labelled(16)], forward_fn)


@pytest.mark.parametrize("precision", [[], [lowmem.Autocast(torch.bfloat16)]], ids=repr)
@pytest.mark.filterwarnings("ignore:.*saves next to nothing")
def test_a_mixture_of_experts_balancing_loss_warns(precision):
    import transformers

    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4}
    config = transformers.MixtralConfig(**sizes, **heads, output_router_logits=True)
    ids = torch.randint(50, (4, 12))
    strategies = [GradientAccumulation(micro_batch_size=1), *precision]
    with pytest.warns(lowmem.LowmemWarning, match="do not add up"):
        train(transformers.MixtralForCausalLM(config), strategies, [{"input_ids": ids, "labels": ids}], None)


def test_images_that_do_not_go_one_to_a_sample_name_split_fn():
    def forward_fn(model, batch):
        images, counts = batch
        return torch.stack([each.sum() for each in model(images).split(counts.tolist())]).mean()

    model, batch = mlp(), (torch.randn(4, 8), torch.tensor([1, 2, 0, 1]))
    before = copy.deepcopy(model)
    with pytest.raises(lowmem.ConfigError, match="split_fn"):
        train(model, [GradientAccumulation(micro_batch_size=1)], [batch], forward_fn)
    assert_same_state(model, before)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "tasks",
    [
        *(("mse", name) for name in ("masked", "summed", "clamped count", "sum over a constant")),
        ("masked", "summed"),
        ("sum over len", "clamped count"),
    ],
    ids=" and ".join,
)
def test_each_task_of_a_run_has_its_own_shares(tasks, order):
    def forward_fn(model, batch):
        return LOSSES[batch[2]](model, model(batch[0]), batch[1])

    batches = [(*masked_batch([1, 2, -100, -100, -100, 3]), task) for task in tasks[::order] * 2]
    strategies = [GradientAccumulation(micro_batch_size=2)]
    assert_trains_as_plain(mlp().double(), strategies, batches, forward_fn, 1e-9)


def test_a_count_that_was_not_watched_and_may_have_been_zero_warns():
    def forward_fn(model, batch):
        return LOSSES[batch[2]](model, model(batch[0]), batch[1])

    model, strategies = mlp().double(), [GradientAccumulation(micro_batch_size=2)]
    batch = masked_batch([-100, -100, -100, 1, 2, 3])
    with lowmem.apply(model, strategies, optimizer=sgd(model), forward_fn=forward_fn) as runner:
        runner.step((*batch, "mse"))
        with pytest.warns(lowmem.LowmemWarning, match="may stand for a count of 0"):
            runner.step((*batch, "clamped count"))


class ActNorm(nn.Module):
    """Takes its scale from the first batch that it sees."""

    def __init__(self, width):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(width))
        self.register_buffer("is_set", torch.tensor(False))

    def forward(self, x):
        if not self.is_set:
            self.scale.data.copy_(1 / x.std(0))
            self.is_set.data.fill_(True)
        return x * self.scale


def test_a_first_forward_that_sets_up_the_model_from_its_data_warns():
    model = nn.Sequential(mlp(), ActNorm(4))
    with pytest.warns(lowmem.LowmemWarning, match="first forward changes 'is_set'"):
        train(model, [GradientAccumulation(micro_batch_size=4)], [labelled()])


def test_a_sum_beside_a_mean_warns_though_the_first_samples_have_no_labels():
    def forward_fn(model, batch):
        output = model(batch[0])
        return F.cross_entropy(output, batch[1], reduction="sum") / 16 + output.abs().mean()

    batch = masked_batch([-100, -100, 1, 2, 3, 0])
    with pytest.warns(lowmem.LowmemWarning, match="different denominators"):
        train(mlp().double(), [GradientAccumulation(micro_batch_size=2)], [batch], forward_fn)


def test_a_count_of_one_in_the_first_samples_is_not_taken_for_a_constant():
    def forward_fn(model, batch):
        return each(model(batch[0]), batch[1]).sum() / max(1, int((batch[1] >= 0).sum()))

    batch = masked_batch([-100, 1, 2, 3, 0, 1])
    strategies = [GradientAccumulation(micro_batch_size=2)]
    assert_trains_as_plain(mlp().double(), strategies, [batch], forward_fn, 1e-9)


@pytest.mark.parametrize(
    "hardest",
    [
        lambda losses, target: losses.topk(min(4, len(losses))).values if losses.isfinite().all() else losses,
        lambda losses, target: (kept := losses[target >= 0]).topk(min(4, len(kept))).values,
    ],
    ids=["after a branch", "after a mask"],
)
def test_mining_warns_though_values_are_read_and_a_few_samples_agree(hardest):
    def forward_fn(model, batch):
        return hardest(each(model(batch[0]), batch[1]), batch[1]).mean()

    with pytest.warns(lowmem.LowmemWarning, match="topk combines different samples"):
        train(mlp(), [GradientAccumulation(micro_batch_size=3)], [labelled()], forward_fn)


def test_a_loss_that_begins_to_mix_samples_later_warns():
    def forward_fn(model, batch):
        losses = each(model(batch[0]), batch[1])
        return (losses.topk(2).values if runner.updates else losses).mean()

    model, strategies = mlp(), [GradientAccumulation(micro_batch_size=4)]
    with lowmem.apply(model, strategies, optimizer=sgd(model), forward_fn=forward_fn) as runner:
        runner.step(labelled())
        with pytest.warns(lowmem.LowmemWarning, match="topk combines different samples"):
            runner.step(labelled())


def test_a_fully_masked_batch_makes_no_update():
    model = mlp().double()
    before = copy.deepcopy(model)
    with pytest.warns(lowmem.LowmemWarning, match="every label was masked"):
        train(model, [GradientAccumulation(micro_batch_size=2)], [masked_batch([-100] * 4)])
    assert_same_state(model, before)


def test_warns_when_the_batch_fits_in_one_micro_batch():
    with pytest.warns(lowmem.LowmemWarning, match="saves nothing"):
        train(mlp(), [GradientAccumulation(micro_batch_size=64)], [labelled(12)])
    train(mlp(), [GradientAccumulation(micro_batch_size=8)], [labelled(12), labelled(3)])


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"steps": 0},
        {"micro_batch_size": 2.0},
        {"steps": 2, "split_fn": len},
        {"steps": 2, "weight_fn": 3},
    ],
)
def test_bad_arguments(arguments):
    with pytest.raises(lowmem.ConfigError):
        GradientAccumulation(**arguments)


@pytest.mark.parametrize(
    "arguments",
    [
        {"weight_fn": lambda batch: -1},
        {"weight_fn": lambda batch: batch[1]},
        {"split_fn": lambda batch, size: []},
    ],
)
def test_bad_functions(arguments):
    with pytest.raises(lowmem.ConfigError, match=next(iter(arguments))):
        train(mlp(), [GradientAccumulation(micro_batch_size=4, **arguments)], [labelled()])
