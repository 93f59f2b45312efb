"""`apply(budget=...)` around a loop that lowmem does not run."""

import copy
import gc
import os
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import profile

import lowmem
from lowmem._torch.modes import is_fake
from lowmem.planning.recording.rehearsal import Rehearser
from tests.planning.jobs import JOBS
from tests.support import (
    assert_same_state,
    classify,
    fingerprint,
    hook_counts,
    labelled,
    mlp,
    next_draws,
    peak_of,
    seed,
    sgd,
    train,
    train_plainly,
)
from tests.training.test_budget import RunsOut

CPU = torch.device("cpu")


def run_job(build, host, budget):
    losses = []

    def run():
        seed()
        model, batch, forward_fn = build(1, CPU)
        optimizer = torch.optim.AdamW(each for each in model.parameters() if each.requires_grad)
        if budget is None:
            losses.extend(train_plainly(model, [batch] * 3, forward_fn, optimizer))
        elif host == "loop":
            with lowmem.apply(model, budget=budget):
                losses.extend(train_plainly(model, [batch] * 3, forward_fn, optimizer))
        else:
            trainer = lowmem.Trainer(
                model, forward_fn=forward_fn, optimizer=optimizer, budget=budget, device=CPU
            )
            losses.extend(trainer.fit([batch] * 3).losses)

    return peak_of(run), losses


@pytest.mark.parametrize("build", JOBS)
def test_a_budget_holds_from_the_first_step(build):
    plain, expected = run_job(build, None, None)
    for host in ("loop", "Trainer"):
        peak, losses = run_job(build, host, budget := int(0.7 * plain))
        assert peak <= budget, host
        assert losses == pytest.approx(expected, rel=1e-4), host


def noisy():
    blocks = (
        nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.GELU(), nn.Dropout(0.2)) for _ in range(6)
    )
    return nn.Sequential(nn.Linear(8, 64), *blocks, nn.Linear(64, 4))


def test_it_trains_bit_for_bit_and_leaves_nothing_behind():
    reference, data = noisy(), [labelled(1000) for _ in range(3)]
    model = copy.deepcopy(reference)
    seed()
    budget, draws = peak_of(lambda: train_plainly(reference, data)) // 2, next_draws()
    optimizer = sgd(model)
    before = fingerprint(model), hook_counts(model, optimizer)
    seed()
    with lowmem.apply(model, budget=budget) as runner:
        train_plainly(model, data, optimizer=optimizer)
    assert runner.added_strategies
    assert_same_state(model, reference)
    assert next_draws() == draws
    assert (fingerprint(model), hook_counts(model, optimizer)) == before


@pytest.mark.parametrize("way", ["loss_fn", "forward_fn"])
@pytest.mark.parametrize("host", ["Trainer", "Runner"])
def test_the_users_code_runs_only_as_in_the_plain_loop(way, host, tmp_path):
    """The calls are written to a file, which no isolation can take back."""
    log = os.open(tmp_path / "calls", os.O_WRONLY | os.O_CREAT)

    def loss_fn(output, target):
        os.write(log, f"{len(target)} {is_fake(output)}\n".encode())
        return F.cross_entropy(output, target)

    options = {way: loss_fn if way == "loss_fn" else lambda model, batch: loss_fn(model(batch[0]), batch[1])}
    model, data = mlp(8, 64), [labelled(size) for size in (2000, 500, 2400)]
    if host == "Trainer":
        (holder := lowmem.Trainer(model, budget="3MiB", device=CPU, **options)).fit(data)
    else:
        with lowmem.apply(model, budget="3MiB", optimizer=sgd(model), **options) as holder:
            for batch in data:
                holder.step(batch)
    os.close(log)
    assert holder.added_strategies
    assert (tmp_path / "calls").read_text() == "2000 False\n500 False\n2400 False\n"


def test_other_shapes_need_no_rehearsal_and_no_new_patch(monkeypatch):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.GELU()) for _ in range(8)))
    rehearsals, record, patches, plans = [], Rehearser.record, set(), set()
    monkeypatch.setattr(Rehearser, "record", lambda *args: rehearsals.append(None) or record(*args))

    def run():
        optimizer = sgd(model)
        with lowmem.apply(model, budget="5MiB") as runner:
            for shape in [(32, 96), (8, 200), (100, 40), (4, 16), (64, 64), (32, 96)]:
                train_plainly(model, [torch.randn(*shape, 32)], lambda model, x: model(x).mean(), optimizer)
                patches.add(tuple(id(vars(each).get("forward")) for each in model))
                plans.add(repr(runner.added_strategies))

    assert peak_of(run) <= 5 * 2**20
    assert (len(rehearsals), len(patches)) == (1, 1)
    assert len(plans) > 2


def test_an_optimizer_that_is_made_later_has_part_of_its_state_offloaded():
    reference, data = mlp(8, 256), [labelled(4)] * 4
    model, weights = copy.deepcopy(reference), sum(each.nbytes for each in reference.parameters())
    train_plainly(reference, data, optimizer=torch.optim.Adam(reference.parameters()))

    def run():
        with lowmem.apply(model, budget=int(3.5 * weights)) as runner:
            train_plainly(model, data, optimizer=torch.optim.Adam(model.parameters()))
        (added,) = runner.added_strategies
        assert 0.25 < added.share < 0.8

    assert peak_of(run) + weights <= 3.5 * weights
    assert_same_state(model, reference, 1e-6)


@pytest.mark.parametrize("culprit", ["the batch", "the optimizer", "the loss"])
def test_too_little_raises_before_the_first_update(culprit):
    model = mlp(4, 256)
    before, batch = copy.deepcopy(model), labelled(40_000 if culprit == "the batch" else 100)

    def forward_fn(model, batch):
        return classify(model, batch) * torch.ones(2**20 if culprit == "the loss" else 1).mean()

    budget = "1600KiB" if culprit == "the optimizer" else "3MiB"
    with pytest.raises(lowmem.BudgetError) as error, lowmem.apply(model, budget=budget):
        train_plainly(model, [batch], forward_fn, torch.optim.Adam(model.parameters()))
    assert error.value.minimum_bytes > 1600 * 2**10
    assert_same_state(model, before)


def test_what_the_loop_takes_before_it_calls_the_model_is_said_to_be_too_much():
    def forward_fn(model, batch):
        return torch.ones(2**20).mean() * classify(model, batch)

    model = mlp(2, 64)
    with (
        pytest.raises(lowmem.BudgetError, match=r"needs 4\.\d MiB"),
        pytest.warns(lowmem.LowmemWarning, match="over the budget"),
        lowmem.apply(model, budget="3MiB"),
    ):
        train_plainly(model, [labelled()] * 2, forward_fn)


def test_accumulated_gradients_and_several_calls_count():
    def two_views(model, batch):
        return F.mse_loss(model(batch), model(batch + 0.1))

    def run(budget):
        seed()
        model, batch = mlp(10, 256), torch.randn(300, 8)
        optimizer = sgd(model)
        with lowmem.apply(model, budget=budget):
            for step in range(4):
                two_views(model, batch).backward()
                if step % 2:
                    optimizer.step()
                    optimizer.zero_grad()

    budget = int(0.7 * peak_of(lambda: run(None)))
    assert peak_of(lambda: run(budget)) <= budget


def test_a_module_that_the_loop_calls_beside_the_model_counts():
    teacher, model = nn.Embedding(20_000, 64).requires_grad_(False), mlp(2, 64, 64)
    with pytest.raises(lowmem.BudgetError, match=r"weights 4\.9 MiB"), lowmem.apply(model, budget="3MiB"):
        model(teacher(torch.arange(8))).sum().backward()


def test_it_holds_inside_the_users_profiler_where_no_step_can_be_observed():
    reference, data = mlp(8, 64), [labelled(2000)] * 2
    model = copy.deepcopy(reference)
    train_plainly(reference, data)
    with profile(profile_memory=True) as theirs, lowmem.apply(model, budget="3MiB") as runner:
        train_plainly(model, data)
    assert runner.added_strategies
    assert any(event.name == "aten::addmm" for event in theirs.events())
    assert_same_state(model, reference, 1e-6)


def test_validation_that_cannot_fit_is_said_to():
    model = mlp(2, 256)
    with lowmem.apply(model, budget="3MiB"):
        train_plainly(model, [labelled()])
        with torch.no_grad():
            model(labelled(100)[0])
            with pytest.warns(lowmem.LowmemWarning, match="without gradients needs about"):
                model(labelled(4000)[0])


def test_running_out_says_what_to_do():
    model, fault = mlp(), RunsOut("tanh_backward", 1)
    fault.armed = True
    with (
        pytest.raises(RuntimeError, match=r'(?s)allocate memory.*cannot repeat.*budget="[\d.]+MiB"'),
        lowmem.apply(model, budget="1GiB"),
        fault,
    ):
        train_plainly(model, [labelled()])


def test_a_loop_that_never_calls_the_model_is_told_so():
    model = mlp(1)
    with pytest.warns(lowmem.LowmemWarning, match="did nothing"), lowmem.apply(model, budget="1GiB"):
        train_plainly(model, [labelled()], lambda model, batch: model[0](batch[0]).sum())


def test_the_users_strategies_stay_beside_a_budget():
    reference, data = mlp(8, 64), [labelled(2000)] * 2
    model = copy.deepcopy(reference)
    train_plainly(reference, data)
    given = [lowmem.CheckpointBlocks("0..3")]
    assert peak_of(lambda: train(model, given, data, budget="3MiB")) <= 3 * 2**20
    assert_same_state(model, reference, 1e-6)


class Growing(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(12))

    def forward(self, x, depth=12):
        for block in self.blocks[:depth]:
            x = block(x)
        return x


def deeper(model, x, step):
    return model(x, depth=12 if step >= 2 else 2).sin().mean()


def penalised(model, x, step):
    output = model(x := x.detach().requires_grad_(step % 3 == 2))
    if not x.requires_grad:
        return output.sin().mean()
    (gradient,) = torch.autograd.grad(output.sum(), x, create_graph=True)
    return output.sin().mean() + gradient.square().mean()


@pytest.mark.parametrize("loss_at", [deeper, penalised])
def test_work_that_begins_later_in_the_run_is_planned_for(loss_at):
    def run(budget):
        seed()
        models.append(model := Growing())
        optimizer, x = sgd(model), torch.randn(1000, 64)
        with lowmem.apply(model, budget=budget):
            for step in range(7):
                train_plainly(model, [step], lambda model, step: loss_at(model, x, step), optimizer)

    models = []
    budget = int(0.6 * peak_of(lambda: run(None)))
    assert peak_of(lambda: run(budget)) <= budget
    assert_same_state(*models, 1e-6)


def test_a_gan_may_freeze_its_discriminator_for_the_generators_turn():
    def run(budget):
        model = nn.ModuleDict({"makes": mlp(2, 64, 8, 8), "judges": mlp(8, 64, activation=nn.GELU)})
        x = torch.randn(2000, 8)
        making, judging = map(sgd, model.values())
        with lowmem.apply(model, budget=budget):
            for _ in range(4):
                made = model.makes(x)
                model.judges.requires_grad_(True)
                train_plainly(
                    model, [made], lambda m, y: (m.judges(x) - m.judges(y.detach())).mean(), judging
                )
                model.judges.requires_grad_(False)
                train_plainly(model, [made], lambda m, made: m.judges(made).mean(), making)

    budget = int(0.6 * peak_of(lambda: run(None)))
    assert peak_of(lambda: run(budget)) <= budget


@pytest.mark.filterwarnings("ignore:The smallest plan")
def test_a_hook_that_is_added_later_rules_out_the_tiles_around_it():
    model, seen = noisy().eval(), []
    with lowmem.apply(model, budget="min") as runner:
        train_plainly(model, [labelled(2000)] * 2)
        assert lowmem.CheckpointTiles in map(type, runner.added_strategies)
        model[3][2].register_forward_hook(lambda _, __, output: seen.append(len(output)))
        train_plainly(model, [labelled(2000)])
    assert set(seen) == {2000}


def test_an_optimizer_that_the_loop_has_replaced_is_freed():
    model, made = mlp(), weakref.WeakSet()
    with lowmem.apply(model, budget="1GiB"):
        for _ in range(4):
            made.add(optimizer := torch.optim.Adam(model.parameters()))
            train_plainly(model, [labelled()] * 2, optimizer=optimizer)
        gc.collect()
        assert list(made) == [optimizer]


class WithLoss(nn.Sequential):
    def forward(self, inputs, labels):
        logits = super().forward(inputs)
        return {"loss": F.cross_entropy(logits, labels), "logits": logits}


@pytest.mark.parametrize("keeps_logits", [True, False])
def test_logits_that_the_loop_keeps_are_chunked_only_if_nothing_else_fits(keeps_logits):
    model, batch = WithLoss(*mlp(12, 128, outputs=1000, activation=nn.GELU)), labelled(4000)
    optimizer = sgd(model)
    with lowmem.apply(model, budget="92MiB") as runner:
        for _ in range(3):
            output = model(*batch) if keeps_logits else {"loss": model(*batch)["loss"]}
            output["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
    assert runner.added_strategies
    assert (lowmem.ChunkedLoss() in runner.added_strategies) != keeps_logits
