"""Reports and plans under OffloadWeights, and for a model whose weights are offloaded already."""

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowmem
from lowmem._torch.tensors import is_streamed
from lowmem.cli.commands import parse_strategies
from lowmem.storage.store import counting_offloaded

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
STREAMING = [lowmem.OffloadWeights()]
MIB = 2**20


def network(width=256, layers=4):
    return nn.Sequential(nn.Embedding(2048, width), *(nn.Linear(width, width) for _ in range(layers)))


def tokens(width=256):
    return torch.randperm(2048)[:16], torch.randn(16, width)


def state_of(*models):
    return [
        (id(each), type(each), each.device, each.grad, is_streamed(each) and each.window, each.sum().item())
        for model in models
        for each in model.parameters()
    ]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("is_offloaded", [False, True])
def test_reports_agree_and_leave_the_weights_where_they_are(device, is_offloaded):
    model, batch, options = network(), tokens(), {"loss_fn": F.mse_loss, "device": device}
    if is_offloaded:
        with lowmem.apply(model, STREAMING, device=device):
            pass
    before, strategies = state_of(model), [*STREAMING, lowmem.OffloadOptimizer()]
    real, dry = (report(model, batch, strategies, **options) for report in (lowmem.profile, lowmem.estimate))
    assert real.peak_bytes - real._memory.overhead < 2 * MIB < real.offloaded_bytes
    assert dry.peak_bytes == pytest.approx(real.peak_bytes, abs=MIB / 5)
    assert dry.offloaded_bytes == pytest.approx(real.offloaded_bytes, rel=0.01)
    assert lowmem.verify(model, batch, STREAMING, **options).ok
    assert state_of(model) == before


@pytest.mark.parametrize("report", [lowmem.profile, lowmem.estimate])
def test_a_teacher_is_streamed_only_in_the_trial_and_its_window_counts_as_weights(report):
    student, teacher = nn.Embedding(2048, 256).requires_grad_(False), network().requires_grad_(False)
    student = nn.Sequential(student, nn.LayerNorm(256))
    options = {"forward_fn": lambda model, x: F.mse_loss(model(x), teacher(x)), "device": "cpu"}
    before = state_of(student, teacher)
    found = report(student, tokens()[0], [lowmem.OffloadWeights(window="1MiB")], **options)
    assert MIB / 2 < found.breakdown["weights"] < MIB
    assert found.offloaded_bytes == 5 * MIB
    assert state_of(student, teacher) == before


def test_a_teacher_that_is_offloaded_already_counts_with_its_window():
    student, teacher = nn.Embedding(2048, 256), network().requires_grad_(False)
    with lowmem.apply(teacher, [lowmem.OffloadWeights(window="1MiB")]):
        pass
    options = {"forward_fn": lambda model, x: F.mse_loss(model(x), teacher(x)), "device": "cpu"}
    real, dry = (report(student, tokens()[0], **options) for report in (lowmem.profile, lowmem.estimate))
    assert dry.peak_bytes == pytest.approx(real.peak_bytes, rel=0.01)
    assert teacher[1].weight.window.held == 0


@pytest.mark.parametrize("device", DEVICES)
def test_a_plan_never_holds_weights_that_exceed_the_budget(device):
    model, batch = network(1024, 10).requires_grad_(False), tokens(1024)
    model[1].bias.requires_grad_()
    before, options, budget = state_of(model), {"loss_fn": F.mse_loss, "device": device}, 12 * MIB
    budget += lowmem.estimate(model, batch, **options)._memory.overhead
    with lowmem.measure(device) as memory:
        plan = lowmem.plan(model, batch, budget, **options)
    assert plan.measured
    assert max(memory.peak_bytes, plan.peak_bytes) <= budget
    real = lowmem.profile(model, batch, plan.strategies, **options)
    assert plan.peak_bytes == pytest.approx(real.peak_bytes, rel=0.03)
    assert state_of(model) == before


def test_the_advice_to_offload_saves_what_it_says():
    model, batch, options = network(512, 8), tokens(512), {"loss_fn": F.mse_loss, "device": "cpu"}
    model.requires_grad_(False)[1].bias.requires_grad_()
    report = lowmem.estimate(model, batch, **options)
    advice = next(each for each in report.advice if each.exact and "OffloadWeights" in each.code)
    strategies = parse_strategies(advice.code)
    saved = report.peak_bytes - lowmem.profile(model, batch, strategies, **options).peak_bytes
    assert advice.saves_bytes == pytest.approx(saved, rel=0.05)


def test_lora_on_a_bare_parameter_is_streamed():
    config = peft.LoraConfig(target_modules=[], target_parameters=["1.weight"], init_lora_weights=False)
    model = peft.get_peft_model(network(layers=2), config)
    assert lowmem.verify(model, tokens(), STREAMING, loss_fn=F.mse_loss, device="cpu").ok


def test_a_mapped_model_is_planned_without_a_copy_of_its_weights(tmp_path):
    lowmem.save_weights(network(1024, 4), path := tmp_path / "weights.safetensors")
    with torch.device("meta"):
        model = network(1024, 4)
    lowmem.load_weights(model.requires_grad_(False), path)
    model[1].bias.requires_grad_()
    arguments, options = (model, tokens(1024)), {"loss_fn": F.mse_loss, "device": "cpu"}
    with counting_offloaded() as copied:
        plan = lowmem.plan(*arguments, "8MiB", **options)
    assert plan.measured
    assert copied.peak < MIB
    assert lowmem.estimate(*arguments, plan.strategies, **options).peak_bytes <= 8 * MIB
