"""`profile`, `estimate`, `verify` and budgets, against CUDA's allocator."""

import copy
import gc
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import lowmem
from lowmem.base.devices import without_tf32
from lowmem.measuring.allocation_log import Allocation, Overhead
from lowmem.measuring.cuda_log import CudaLog
from lowmem.measuring.workspaces import cublas_workspaces, held_by_cublas
from lowmem.trials import parking
from tests import architectures
from tests.cuda.support import MIB, from_nothing, on_cuda, real_only, take_workspaces, workspace_bytes
from tests.cuda.test_contract import convolutions, language
from tests.support import assert_same_state, classify, labelled, mlp, peak_of, squared_output, tiny_model

pytestmark = pytest.mark.cuda
CUDA = torch.device("cuda", 0)


def chain(samples=4096):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(100, 100), nn.GELU()) for _ in range(8)))
    return model, torch.randn(samples, 100), squared_output


def weights():
    return mlp(4, 1024), labelled(), classify


@pytest.fixture
def without_collecting():
    """A collection could free the tensors of an earlier test."""
    gc.disable()
    yield
    gc.enable()


@given(st.lists(st.tuples(st.booleans(), st.sampled_from([1, 700, MIB]), st.integers(1, 21)), max_size=25))
@settings(max_examples=25)
def test_the_log_follows_the_allocator_byte_for_byte(without_collecting, actions):
    log, older = CudaLog(CUDA), [torch.empty(3 * MIB + 5, dtype=torch.uint8, device="cuda") for _ in range(2)]
    expected = [torch.cuda.memory_allocated()]
    with log.recording():
        for frees, unit, count in actions:
            if frees and older:
                del older[count % len(older)]
            else:
                older.append(torch.empty(count * unit + count, dtype=torch.uint8, device="cuda"))
            expected.append(torch.cuda.memory_allocated())
    sizes = [event.size for event in log.events if isinstance(event, Allocation)]
    assert torch.tensor([expected[0], *sizes]).cumsum(0).tolist() == expected
    assert isinstance(log.events[0], Overhead)


CASES = [
    (chain, []),
    (chain, [lowmem.CheckpointSequential()]),
    (chain, [lowmem.CheckpointTiles()]),
    (chain, [lowmem.OffloadActivations()]),
    (chain, [lowmem.GradientAccumulation(micro_batch_size=1024), lowmem.Autocast(torch.bfloat16)]),
    (weights, []),
    (weights, [lowmem.StepInBackward(), lowmem.OffloadOptimizer()]),
    (convolutions, []),
    (language, [lowmem.CheckpointBlocks()]),
]


@pytest.mark.parametrize(
    ("build", "strategies"), CASES, ids=lambda each: getattr(each, "__name__", repr(each))
)
def test_reports_agree_with_a_training_run(build, strategies):
    model, batch, forward_fn = build()
    options = {"forward_fn": forward_fn, "optimizer": torch.optim.AdamW(model.parameters())}
    with from_nothing():
        first = lowmem.profile(model, batch, strategies, **options)
    again = lowmem.profile(model, batch, strategies, **options)  # With the workspaces in place.
    estimate = lowmem.estimate(model, batch, strategies, **options)
    with from_nothing() as peak:
        lowmem.Trainer(model, strategies, **options).fit([batch] * 2)
    assert [first.peak_bytes, again.peak_bytes] == pytest.approx([peak()] * 2, rel=0.02)
    assert estimate.peak_bytes == pytest.approx(peak(), rel=0.05)
    assert first.breakdown["other"] >= workspace_bytes()


def test_small_tensors_are_rounded_up_as_the_allocator_does():
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(50)))
    for report_on in (lowmem.profile, lowmem.estimate):
        assert report_on(model, torch.ones(2, 2), forward_fn=squared_output).breakdown["weights"] == 100 * 512


def test_profile_works_inside_the_users_profiler_and_memory_history():
    model, batch, forward_fn = chain(256)
    expected = lowmem.profile(model, batch, forward_fn=forward_fn).peak_bytes
    torch.cuda.memory._record_memory_history(context=None)
    try:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as theirs:
            marker = torch.empty(12345, dtype=torch.uint8, device="cuda")
            assert lowmem.profile(model, batch, forward_fn=forward_fn).peak_bytes == expected
        assert any(event.name == "aten::linear" for event in theirs.events())
        assert torch._C._cuda_isHistoryEnabled()
        assert marker.data_ptr() in [
            each.get("addr") for each in torch.cuda.memory._snapshot()["device_traces"][0]
        ]
    finally:
        torch.cuda.memory._record_memory_history(None)


@pytest.mark.filterwarnings("ignore:Update 1 fits the budget only in micro-batches")
@pytest.mark.parametrize("build", [chain, weights])
def test_a_budget_holds_from_the_first_byte_with_or_without_workspaces_in_place(build):
    budget = workspace_bytes() + (8 if build is chain else 30) * MIB
    with from_nothing() as peak:
        for _ in range(2):
            model, batch, forward_fn = build()
            trainer = lowmem.Trainer(model, forward_fn=forward_fn, budget=budget)
            trainer.fit([batch] * 2, [batch])
            assert trainer.added_strategies
            assert 0.5 * budget < peak() <= budget
            del model, trainer
            gc.collect()


@pytest.mark.long
def test_a_plan_stays_while_the_allocator_shows_that_it_fits():
    """It takes a process of its own, since what earlier tests have left counts in the allocator's peak."""
    code = "from tests.cuda.test_reports import come_close_to_the_budget as run; run()"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2], check=True)


def come_close_to_the_budget():
    class NotePlans(lowmem.Callback):
        def on_update(self, trainer):
            plans.append(trainer.added_strategies)

    def fill_the_budget(*_):
        if len(plans) == 3:
            torch.empty(budget - torch.cuda.memory_allocated() - 2 * MIB, dtype=torch.uint8, device="cuda")

    # The allocator adds nothing to state of this size, though the plan leaves room for that.
    model, plans = nn.Sequential(*(nn.Sequential(nn.Linear(1024, 1024), nn.GELU()) for _ in range(12))), []
    model.register_forward_hook(fill_the_budget)
    budget = 260 * MIB
    trainer = lowmem.Trainer(model, forward_fn=squared_output, budget=budget, callbacks=[NotePlans()])
    trainer.fit([torch.randn(1000, 1024)] * 5)
    assert budget - 3 * MIB < torch.cuda.max_memory_allocated() <= budget
    assert plans[2] == plans[4]


def test_a_larger_budget_takes_fewer_chunks_of_logits():
    sizes = []
    for mib in (40, 18):
        budget, (model, batch, _) = workspace_bytes() + mib * MIB, language(1, 1024, 16, vocabulary=8000)
        with from_nothing() as peak:
            (trainer := lowmem.Trainer(model, budget=budget)).fit([batch] * 3)
            assert peak() <= budget
        sizes += [each.chunk_size for each in trainer.added_strategies if type(each) is lowmem.ChunkedLoss]
        del model, trainer
    assert sizes[0] == 512 > (sizes[1] or 0)


@pytest.mark.parametrize("given", [[], [lowmem.StepInBackward()]], ids=repr)
def test_the_output_layers_gradient_is_counted_beside_a_chunk_of_logits(given):
    model = architectures.llama(hidden_size=128, vocab_size=8000, max_position_embeddings=512).cuda()
    batch = {"input_ids": (ids := torch.randint(8000, (1, 512))), "labels": ids, "use_cache": False}
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    plan = lowmem.plan(model, batch, "1GiB", strategies=given, optimizer=optimizer)
    chunked = plan.options[1]
    assert lowmem.ChunkedLoss in map(type, chunked.strategies)
    real = lowmem.profile(model, batch, chunked.strategies, optimizer=optimizer)
    assert real.peak_bytes <= chunked.peak_bytes


@pytest.mark.parametrize("given", [[], [lowmem.Half(torch.bfloat16)]], ids=repr)
def test_planning_leaves_no_copy_of_the_weights_for_the_collector(without_collecting, given):
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(8)))
    take_workspaces()
    before = torch.cuda.memory_allocated()
    lowmem.plan(
        model, torch.randn(8, 512), "1GiB", strategies=given, forward_fn=squared_output, device="cuda"
    )
    assert torch.cuda.memory_allocated() - before < MIB


def test_logged_losses_do_not_stay_on_the_device():
    batch, held = on_cuda(labelled()), []

    def data():
        for _ in range(20):
            held.append(torch.cuda.memory_allocated())
            yield batch

    lowmem.Trainer(mlp(1), forward_fn=classify).fit(data())
    assert held[-1] <= held[3]


class Head(nn.Linear):
    def forward(self, features, labels):
        return F.cross_entropy(super().forward(features), labels)


@pytest.mark.parametrize("outside", ["loss", "prompt"])
def test_weights_outside_the_model_keep_their_state_through_a_new_plan(outside):
    start, data, runs = (mlp(outputs=16), Head(16, 4), torch.randn(8)), [labelled(4), labelled(512)], []
    for budget in (None, workspace_bytes() + 2 * MIB):
        model, head, prompt = copy.deepcopy(start)
        prompt = prompt.cuda().requires_grad_()
        options = {"loss_fn": head}
        if outside == "prompt":
            options = {
                "forward_fn": lambda model, batch, prompt=prompt: classify(
                    model, (batch[0] + prompt, batch[1])
                ),
                "optimizer": torch.optim.Adam([*model.parameters(), prompt]),
            }
        lowmem.Trainer(model, budget=budget, **options).fit(data)
        runs.append([prompt, *head.parameters(), *model.parameters()])
    torch.testing.assert_close(*runs)


def test_a_batch_on_the_device_is_counted_once_and_left_as_it_was():
    model = nn.Sequential(nn.LeakyReLU(0.5, inplace=True), nn.Linear(1024, 4))
    workspaces = workspace_bytes()
    with from_nothing() as peak:
        inputs, labels = on_cuda(labelled(3000, 1024))
        batch, before = (inputs, labels[:1].expand(3000)), inputs.cpu()
        plan = lowmem.plan(model, batch, "1GiB", forward_fn=classify)
    assert max(peak(), plan.peak_bytes) < workspaces + 1.3 * inputs.nbytes
    assert plan.breakdown["batch"] >= inputs.nbytes
    assert torch.equal(inputs.cpu(), before)


@pytest.mark.parametrize("starts_on", ["cpu", "cuda"])
def test_a_trial_holds_no_second_model_in_host_memory(starts_on, monkeypatch):
    monkeypatch.setattr(parking, "free_host_bytes", lambda: MIB)
    model, batch, forward_fn = mlp(16, 256), labelled(), classify
    model.register_buffer("odd", torch.arange(3, dtype=torch.int8))
    before = copy.deepcopy(model.to(starts_on))
    assert peak_of(lambda: lowmem.profile(model, batch, forward_fn=forward_fn)) < MIB
    assert_same_state(model, before)


def test_a_weight_that_stays_on_the_host_is_not_trained_by_a_trial():
    class StaysOnHost(nn.Linear):
        def _apply(self, *_):
            return self

        def forward(self, x):
            return super().forward(x.cpu()).to(x.device)

    model = nn.Sequential(nn.Linear(8, 8), StaysOnHost(8, 4))
    before = copy.deepcopy(model)
    lowmem.profile(model, labelled(), forward_fn=classify, optimizer=torch.optim.SGD(model.parameters(), 1.0))
    assert_same_state(model, before)


def precisions():
    kernels = torch.backends.cudnn.conv, torch.backends.cudnn.rnn, torch.backends.cuda.matmul
    return [each.fp32_precision for each in (*kernels, torch.backends.mkldnn.matmul)]


@tiny_model
@pytest.mark.parametrize("precision", ["highest", "high"])
def test_tf32_does_not_make_an_exact_strategy_look_inexact(precision):
    blocks = [nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()) for _ in range(5)]
    model = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4))
    batch = torch.randn(16, 16, 12, 12), torch.randint(4, (16,))
    with without_tf32(CUDA):  # Only to put the settings back after the test.
        torch.backends.cudnn.allow_tf32 = True
        torch.set_float32_matmul_precision(precision)
        before = precisions()
        assert lowmem.verify(model, batch, [lowmem.CheckpointTiles(tile_size=4)], forward_fn=classify)
        assert (precisions(), torch.get_float32_matmul_precision()) == (before, precision)
        assert torch.backends.cudnn.allow_tf32


def test_tf32_that_was_asked_for_in_general_stays_general(monkeypatch):
    before = precisions()
    with monkeypatch.context() as patch:
        patch.setattr(torch.backends, "fp32_precision", "tf32")
        with without_tf32(CUDA):
            assert "tf32" not in precisions()[:3]
        assert precisions()[:3] == ["tf32"] * 3
    assert precisions()[2:] == before[2:]
    torch.backends.cudnn.allow_tf32 = True


def test_a_budget_turns_autotuning_off_and_on_again(monkeypatch, capsys):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)

    def forward_fn(model, batch):
        if type(batch[0]) is torch.Tensor:
            print(f"autotuning={torch.backends.cudnn.benchmark}")  # A trial would leave a list as it was.
        return classify(model, batch)

    lowmem.Trainer(mlp(), forward_fn=forward_fn, budget="1GiB").fit([labelled()], [labelled()])
    printed = capsys.readouterr().out
    assert printed.count("autotuning=False") == 2
    assert "autotuning=True" not in printed
    assert torch.backends.cudnn.benchmark


@real_only
def test_autotuning_stays_out_of_a_budgets_peak(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    (model, batch, forward_fn), budget = convolutions(67, 32, 40), workspace_bytes() + 200 * MIB
    with from_nothing() as peak:
        lowmem.Trainer(model, forward_fn=forward_fn, budget=budget).fit(
            [batch, [each[:61] for each in batch]]
        )
    assert peak() <= budget


def test_a_tensor_of_a_workspaces_size_is_not_taken_for_one():
    with from_nothing():
        lookalike = torch.empty(cublas_workspaces(CUDA)[0], dtype=torch.uint8, device="cuda")
        assert held_by_cublas(CUDA) == {}
        take_workspaces()
        assert len(held_by_cublas(CUDA)) >= 2
        assert lookalike.data_ptr() not in held_by_cublas(CUDA)


@pytest.mark.parametrize("settings", [{"enabled": "state"}, {"max_entries": 20}], ids=str)
def test_a_history_that_keeps_too_little_does_not_stop_a_report(settings):
    model, batch, forward_fn = mlp(4, 64), labelled(2048), classify
    expected = lowmem.profile(model, batch, forward_fn=forward_fn).peak_bytes
    torch.cuda.memory._record_memory_history(context=None, **settings)
    try:
        found = lowmem.profile(model, batch, forward_fn=forward_fn).peak_bytes
    finally:
        torch.cuda.memory._record_memory_history(None)
    assert found == pytest.approx(expected, rel=0.1)
