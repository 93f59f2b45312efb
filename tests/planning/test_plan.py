import copy
import json
import pickle
import random
import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models import detection, resnet

import lowmem
from benchmarks import workloads
from lowmem import GradientAccumulation
from lowmem.base.devices import under_container_limits
from tests import architectures
from tests.support import (
    assert_same_state,
    classify,
    fingerprint,
    labelled,
    mlp,
    peak_of,
    seed,
    train_plainly,
)

CPU = {"device": "cpu"}


def deep():
    return mlp(6, 64), labelled(2000), classify


def wide():
    return mlp(3, 512), labelled(8), classify


def with_batch_norm():
    blocks = [
        nn.Sequential(nn.Conv2d(a, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()) for a in (3, 16, 16)
    ]
    model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4))
    return model, (torch.randn(32, 3, 32, 32), torch.randint(4, (32,))), classify


def contrastive():
    def loss(model, batch):
        first, second = (F.normalize(model(view), dim=1) for view in batch)
        return F.cross_entropy(first @ second.T, torch.arange(len(first)))

    return mlp(8, 128, outputs=16), (torch.randn(400, 8), torch.randn(400, 8)), loss


def language():
    ids = torch.randint(2000, (8, 64))
    model = architectures.gpt2(
        n_layer=2, n_embd=32, vocab_size=2000, n_positions=64, resid_pdrop=0, embd_pdrop=0
    )
    return model, {"input_ids": ids, "labels": ids}, architectures.own_loss


def reads_values():
    def loss(model, batch):
        return classify(model, batch) * (1 if batch[0].abs().sum().item() else 0)

    return *deep()[:2], loss


def planned(build, budget, **options):
    seed()
    model, batch, forward_fn = build()
    return lowmem.plan(model, batch, budget, forward_fn=forward_fn, **CPU, **options)


def metered(build, strategies=(), **options):
    """The peak of building the model and training it for two steps, and their losses."""
    losses = []

    def run():
        seed()
        model, batch, forward_fn = build()
        trainer = lowmem.Trainer(model, strategies, forward_fn=forward_fn, **CPU, **options)
        losses.extend(trainer.fit([batch], max_steps=2).losses)

    return peak_of(run), losses


@pytest.mark.parametrize("build", [deep, wide, with_batch_norm, contrastive, language, reads_values])
def test_plans_fit_fall_with_the_budget_and_train_the_same(build):
    plain, expected = metered(build)
    peaks = []
    for budget in (int(0.75 * plain), int(0.45 * plain)):
        plan = planned(build, budget)
        pasted = eval(f"dict({plan.code})", vars(lowmem))["strategies"]
        peak, losses = metered(build, pasted)
        assert pasted == plan.strategies
        assert peak <= budget
        assert plan.peak_bytes == pytest.approx(peak, rel=0.05)
        assert losses == pytest.approx(expected, rel=1e-4)
        assert plan.slowdown > 1
        peaks.append(plan.peak_bytes)
        if build in (with_batch_norm, contrastive):
            assert not any(isinstance(each, GradientAccumulation) for each in plan.strategies)
    assert peaks[1] <= peaks[0]


def residual(blocks):
    stem = [nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)]
    body = [resnet.BasicBlock(16, 16) for _ in range(blocks)]
    model = nn.Sequential(*stem, *body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4))
    return model, (torch.randn(16, 1, 48, 48), torch.randint(4, (16,))), classify


def test_batch_norm_is_tiled_only_as_far_as_the_budget_needs():
    build = partial(residual, 2)
    expected, (checkpointed, _) = metered(build)[1], metered(build, [lowmem.CheckpointSequential()])
    plan = planned(build, int(0.7 * checkpointed))
    peak, losses = metered(build, eval(f"dict({plan.code})", vars(lowmem))["strategies"])
    (tiles,) = (each for each in plan.strategies if isinstance(each, lowmem.CheckpointTiles))
    assert len(tiles.blocks) == 1
    assert peak <= 0.7 * checkpointed
    assert losses == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("budget", ["8g", "8 gb", "8GiB", 2**30, "auto"])
def test_what_fits_gets_an_empty_plan(budget):
    plan = planned(lambda: (mlp(), labelled(), classify), budget)
    assert (plan.strategies, plan.slowdown) == ([], 1)
    assert "fits as it is" in str(plan)


@pytest.mark.parametrize(
    ("budget", "message"),
    [(8, "Add a unit"), ("8", "Add a unit"), ("lots", "'auto'"), (-1, "not a size"), (True, "not a size")],
)
def test_a_malformed_budget_is_refused_at_once(budget, message):
    with pytest.raises(lowmem.ConfigError, match=message):
        lowmem.Trainer(mlp(), budget=budget)
    with pytest.raises(lowmem.ConfigError, match=message):
        lowmem.plan(mlp(), labelled(), budget)


def test_below_the_minimum_the_error_says_what_would_do():
    with pytest.raises(
        lowmem.BudgetError, match=r"smallest needs .* weights .* lossy=True would reach"
    ) as error:
        planned(wide, "1MiB")
    minimum = pickle.loads(pickle.dumps(error.value)).minimum_bytes
    assert planned(wide, minimum).peak_bytes <= minimum
    assert planned(wide, "min").peak_bytes <= 1.05 * minimum
    lossy = planned(lambda: (mlp(3, 1600), labelled(8), classify), "19MiB", lossy=True)
    assert any(isinstance(each, lowmem.Half) for each in lossy.strategies)


def test_the_users_strategies_are_kept():
    given = [lowmem.NoGrad(), GradientAccumulation(steps=2)]
    plan = planned(wide, int(0.7 * planned(wide, "1GiB", strategies=given).peak_bytes), strategies=given)
    assert plan.strategies[:2] == given
    assert len(plan.strategies) > 2


@pytest.mark.parametrize("build", [deep, wide, with_batch_norm])
def test_planning_fits_the_budget_too(build):
    budget = int(0.45 * metered(build)[0])
    assert metered(build, budget=budget)[0] <= budget


def test_planning_leaves_no_trace():
    model, batch, _ = with_batch_norm()
    model[0].insert(0, nn.Dropout(inplace=True))
    optimizer = torch.optim.Adam(model.parameters())
    train_plainly(model, [batch], optimizer=optimizer)
    before = copy.deepcopy((model, optimizer.state_dict(), batch, [p.grad for p in model.parameters()]))
    structure, draws = fingerprint(model), (torch.get_rng_state(), random.getstate())
    assert lowmem.plan(model, batch, "8MiB", forward_fn=classify, optimizer=optimizer, **CPU).strategies
    assert_same_state(model, before[0])
    after = optimizer.state_dict()["state"], batch, [p.grad for p in model.parameters()]
    torch.testing.assert_close(after, (before[1]["state"], *before[2:]), rtol=0, atol=0)
    assert (fingerprint(model), random.getstate()) == (structure, draws[1])
    assert torch.equal(torch.get_rng_state(), draws[0])


def test_a_plan_explains_itself(tmp_path):
    plan = planned(wide, "4MiB")
    assert list(plan.savings) == plan.strategies
    assert all(size > 0 for size in plan.savings.values())
    assert str(plan).endswith(plan.code)
    assert json.loads(json.dumps(plan.to_dict()))["peak_bytes"] == plan.peak_bytes
    peaks = [option.peak_bytes for option in plan.options]
    assert peaks == sorted(set(peaks), reverse=True)
    assert (plan.options[0].strategies, len(peaks) > 2) == ([], True)
    plan.plot(tmp_path / "plan.png")
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")


def test_a_detector_that_cannot_be_traced():
    def build():
        backbone = nn.Sequential(
            nn.Conv2d(3, 16, 3, 1, 1),
            nn.ReLU(),
            *(resnet.BasicBlock(16, 16, norm_layer=nn.Identity) for _ in range(3)),
            nn.MaxPool2d(8),
        )
        backbone.out_channels = 16
        anchors = detection.anchor_utils.AnchorGenerator(((16,),), ((1.0,),))
        model = detection.RetinaNet(backbone, 3, 64, 64, anchor_generator=anchors)
        targets = [
            {"boxes": torch.tensor([[8.0, 8, 24 + i, 24]]), "labels": torch.tensor([1])} for i in range(4)
        ]
        return (
            model,
            ([torch.rand(3, 64, 64) for _ in range(4)], targets),
            lambda m, batch: sum(m(*batch).values()),
        )

    plain, expected = metered(build)
    plan = planned(build, int(0.7 * plain))
    peak, losses = metered(build, plan.strategies)
    assert peak <= 0.7 * plain
    assert losses == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("line", "folder", "names"),
    [
        ("0::/job/step", "job", ("memory.max", "memory.current", "inactive_file")),
        (
            "4:memory:/docker/abc",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
        ),
    ],
)
def test_a_containers_limit_is_read(line, folder, names, tmp_path):
    (tmp_path / "groups").write_text(line + "\n")
    (group := tmp_path / folder).mkdir()
    for name, text in {names[0]: "1000\n", names[1]: "700\n", "memory.stat": f"{names[2]} 200\n"}.items():
        (group / name).write_text(text)
    assert list(under_container_limits(tmp_path, tmp_path / "groups")) == [500]


def physics(model, batch):
    points = batch["interior"].detach().requires_grad_()
    (slope,) = torch.autograd.grad(model(points).sum(), points, create_graph=True)
    (curvature,) = torch.autograd.grad(slope[:, 0].sum(), points, create_graph=True)
    return (curvature[:, 0] + 1).square().mean() + model(batch["boundary"]).square().mean()


def test_the_minimum_covers_a_second_graph_that_the_loss_builds():
    def build():
        return mlp(5, 64, 2, 1), {"interior": torch.rand(1000, 2), "boundary": torch.rand(100, 2)}, physics

    assert planned(build, "min").peak_bytes < 0.5 * planned(build, "1GiB").peak_bytes


def test_the_minimum_says_when_a_little_more_memory_is_many_times_faster():
    plan = planned(lambda: (mlp(3, 16), labelled(1000), classify), "min")
    assert re.search(r"smallest plan needs .* times as long as one for", " ".join(str(plan).split()))


def test_the_minimum_does_not_take_thousands_of_passes_to_save_next_to_nothing():
    plan = planned(lambda: (mlp(3, 128), labelled(4000), classify), "min")
    (split,) = (each for each in plan.strategies if isinstance(each, GradientAccumulation))
    assert split.micro_batch_size > 50
    assert plan.peak_bytes <= plan.budget_bytes < 2**20


@pytest.mark.long
def test_the_minimum_does_not_fetch_offloaded_weights_for_each_sample():
    job = workloads.wide_heads(quick=False)
    batch = [torch.cat([each] * 3) for each in job.batch]
    plan = lowmem.plan(job.model, batch, "min", **CPU, **job.options)
    (split,) = (each for each in plan.strategies if isinstance(each, GradientAccumulation))
    assert split.micro_batch_size > 20
    assert plan.peak_bytes < 50 * 2**20
