"""Any optimizer is stepped as in the plain loop, in parts only where that is known to be right."""

import copy
from functools import partial

import pytest
import pytorch_optimizer
import timm.optim
import torch
import torch.nn.functional as F
from torch import nn, optim

import lowmem
from lowmem import Half, OffloadOptimizer, QuantizeOptimizer, StepInBackward
from lowmem.chunked_update.known_optimizers import Granularity, granularity
from lowmem.storage.store import is_offloaded
from tests.strategies.optimizer.test_step_in_backward import assert_updates_as_plain, batches, wide
from tests.support import (
    assert_same_state,
    flat,
    labelled,
    mlp,
    seed,
    tiny_model,
    train,
    train_plainly,
    training_peak,
)

pytestmark = tiny_model
EXACT = [[StepInBackward()], [OffloadOptimizer()], [StepInBackward(), OffloadOptimizer()]]
in_one_step = pytest.mark.filterwarnings("ignore:.*must see all")


class Momentum(optim.Optimizer):
    """An element-wise optimizer that lowmem has never heard of."""

    def __init__(self, params, lr=0.01):
        super().__init__(params, {"lr": lr})

    def scale(self, weight):
        return 1

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                average = self.state[weight].setdefault("exp_avg", torch.zeros_like(weight))
                weight.sub_(average.lerp_(weight.grad, 0.5), alpha=group["lr"] * self.scale(weight))


class ReadsAttribute(Momentum):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        for weight in self.param_groups[0]["params"]:
            weight.lr_scale = 0.01

    def scale(self, weight):
        return getattr(weight, "lr_scale", 1)


class ReadsIdentity(Momentum):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.slow = set(map(id, self.param_groups[0]["params"]))

    def scale(self, weight):
        return 0.01 if id(weight) in self.slow else 1


class Assigns(Momentum):
    def step(self):
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            for weight in group["params"]:
                self.state[weight]["before"] = weight.data
                weight.data = weight.data - group["lr"] / group["count"] * weight.grad


class ClipsLate(optim.Adam):
    """For its first steps it looks element-wise."""

    calls = 0

    def step(self):
        self.calls += 1
        if self.calls > 2:
            nn.utils.clip_grad_norm_([p for group in self.param_groups for p in group["params"]], 1e-3)
        super().step()


class HoldsItsState(Momentum):
    """It writes to its state through a flat buffer, an alias and a dict that it has kept."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.weight = weight = max(self.param_groups[0]["params"], key=torch.numel)
        self.buffer = weight.new_zeros(weight.numel())
        self.state[weight]["exp_avg"] = self.buffer.view_as(weight)

    @torch.no_grad()
    def step(self):
        self.buffer.mul_(0.5)
        alias = self.state[self.weight].setdefault("sum", torch.zeros_like(self.weight)).data
        super().step()
        self.weight.sub_(alias.add_(self.weight.grad), alpha=0.01)


@in_one_step
@pytest.mark.parametrize("strategies", EXACT, ids=repr)
@pytest.mark.parametrize("kind", [ReadsAttribute, ReadsIdentity, Assigns, ClipsLate, HoldsItsState])
def test_whatever_an_unknown_optimizer_does_is_exact(kind, strategies):
    assert_updates_as_plain(wide(), strategies, kind, batches(4), limit=0.5)


@in_one_step
@pytest.mark.parametrize("strategy", [Half(), QuantizeOptimizer()], ids=repr)
@pytest.mark.parametrize("kind", [ReadsAttribute, ReadsIdentity])
def test_lossy_strategies_show_it_the_real_weights(kind, strategy):
    reference, data = mlp(2, 200).half().float(), [labelled()] * 3
    model, start = copy.deepcopy(reference), flat(reference.parameters())
    train_plainly(reference, data, optimizer=kind(reference.parameters(), lr=10))
    train(model, [strategy], data, optimizer=(optimizer := kind(model.parameters(), lr=10)))
    moves = [flat(each.parameters()) - start for each in (model, reference)]
    assert (moves[0] - moves[1]).norm() < 0.1 * moves[1].norm()
    assert sum(each.nbytes for each in optimizer.state[model[2].weight].values()) <= 2 * 200 * 200


@in_one_step
@pytest.mark.parametrize(
    "strategy", [StepInBackward(), OffloadOptimizer(), QuantizeOptimizer(), Half()], ids=repr
)
def test_a_subclasses_extra_work_runs_once_for_each_update(strategy):
    calls, model = [], mlp(2, 200)

    class Logs(optim.AdamW):
        def step(self):
            calls.append(len(self.param_groups[0]["params"]))
            super().step()

    train(model, [strategy], [labelled()] * 2, optimizer=Logs(model.parameters()))
    assert calls == [6, 6]


def test_a_subclass_is_known_only_if_it_has_no_say_in_the_step():
    class Preset(optim.AdamW):
        def __init__(self, params):
            super().__init__(params, lr=0.1)

        def describe(self):
            return "mine"

    class Overrides(pytorch_optimizer.Lion):
        def init_group(self, group):
            super().init_group(group)

    weights = list(mlp().parameters())
    namesake = type("AdamW", (Momentum,), {})
    found = [granularity(kind(weights)) for kind in (Preset, Overrides, namesake)]
    assert found == [Granularity.ROWS, Granularity.WHOLE, Granularity.WHOLE]


KNOWN = "AdaBelief Adan AdEMAMix ADOPT DiffGrad Lion RAdam Yogi AdaFactor AdamP CAME Lamb LARS StableAdamW"
POPULAR = {name: getattr(pytorch_optimizer, name) for name in KNOWN.split()} | {
    "cautious Lion": partial(pytorch_optimizer.Lion, cautious=True),
    "centralized Adan": partial(pytorch_optimizer.Adan, use_gc=True),
    "timm's cautious Lion": partial(timm.optim.Lion, caution=True),
}


@pytest.mark.parametrize("name", POPULAR)
def test_popular_optimizers_step_in_parts_and_count_each_step_once(name):
    assert_updates_as_plain(wide(200), [StepInBackward(), OffloadOptimizer()], POPULAR[name], batches())


@pytest.mark.parametrize(
    "make",
    [
        partial(pytorch_optimizer.Adan, max_grad_norm=0.01),
        partial(pytorch_optimizer.Lamb, pre_norm=True, max_grad_norm=0.01),
        pytorch_optimizer.Prodigy,
    ],
)
def test_one_with_a_global_norm_steps_after_backward_with_a_warning(make):
    with pytest.warns(lowmem.LowmemWarning, match="must see all gradients"):
        assert_updates_as_plain(wide(200), [StepInBackward(), OffloadOptimizer()], make, batches())


def test_an_unknown_optimizers_state_visits_the_device_in_parts():
    def build():
        return mlp(9, 256), labelled(4)

    plain, offloaded = (
        training_peak(build, each, optimizer=lambda model: Momentum(model.parameters()))
        for each in ([], [OffloadOptimizer()])
    )
    assert offloaded < 0.8 * plain


def test_an_unknown_optimizer_that_defeats_the_saving_gets_a_warning():
    class Stateless(Momentum):
        def step(self):
            super().step()
            for state in self.state.values():
                state.clear()

    class AllAtOnce(optim.Adam):
        def step(self):
            super().step()

    for kind, complaint in ((Stateless, "keeps no state"), (partial(AllAtOnce, foreach=True), "at once")):
        model = mlp(7, 200)
        with pytest.warns(lowmem.LowmemWarning, match=complaint):
            train(model, [OffloadOptimizer()], [labelled()], optimizer=kind(model.parameters()))


@in_one_step
@pytest.mark.parametrize("strategies", [[OffloadOptimizer()], [QuantizeOptimizer(), Half()]], ids=repr)
def test_an_unknown_optimizer_resumes_and_is_estimated(strategies, tmp_path):
    def make():
        seed(0)
        model = mlp(3, 200)
        job = {"loss_fn": F.cross_entropy, "optimizer": Momentum(model.parameters()), "device": "cpu"}
        return lowmem.Trainer(model, strategies, train_data=[labelled()] * 4, **job), job

    (unbroken, _), (resumed, job) = make(), make()
    reports = [
        each(resumed.model, labelled(), strategies, **job) for each in (lowmem.estimate, lowmem.profile)
    ]
    assert reports[0].peak_bytes == pytest.approx(reports[1].peak_bytes, rel=0.05)
    assert lowmem.verify(resumed.model, labelled(), strategies, **job).ok
    unbroken.fit(max_steps=2)
    unbroken.save(tmp_path)
    unbroken.fit()
    resumed.load(tmp_path)
    state = resumed.optimizer.state[resumed.model[2].weight]
    assert all(map(is_offloaded, state.values())) or "exp_avg.codes" in state
    del state  # State that something refers to is not packed again.
    resumed.fit()
    assert_same_state(resumed.model, unbroken.model)


def test_a_post_hook_sees_the_gradients():
    norms = []
    for strategies in ([], [OffloadOptimizer()]):
        seed(0)
        optimizer = optim.Adam((model := wide()).parameters())
        optimizer.register_step_post_hook(lambda *_, m=model: norms.append(m[2].weight.grad.norm().item()))
        train(model, strategies, batches(1), optimizer=optimizer, max_grad_norm=0.01)
    assert norms[1] == pytest.approx(norms[0])


def test_a_wrapper_is_refused():
    model = mlp()
    optimizer = pytorch_optimizer.Lookahead(optim.Adam(model.parameters()))
    with pytest.raises(lowmem.ConflictError, match="wraps another"):
        lowmem.apply(model, [OffloadOptimizer()], optimizer=optimizer)


@pytest.mark.cuda
def test_an_unknown_optimizers_state_leaves_the_gpu():
    reference, data = mlp(3, 200).cuda(), [tuple(part.cuda() for part in labelled())] * 3
    model = copy.deepcopy(reference)
    train_plainly(reference, data, optimizer=Momentum(reference.parameters()))
    train(model, [OffloadOptimizer()], data, optimizer=(optimizer := Momentum(model.parameters())))
    assert_same_state(model, reference, 1e-5)
    assert optimizer.state[model[2].weight]["exp_avg"].is_pinned()
