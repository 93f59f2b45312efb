"""`profile` and `estimate`."""

import copy
import json
import random
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torchvision.models import resnet18

import lowmem
from lowmem import Autocast, CheckpointBlocks, CheckpointSequential, GradientAccumulation, Half
from lowmem.base.sizes import parse_size
from tests import architectures
from tests.support import (
    assert_same_state,
    classify,
    fingerprint,
    labelled,
    mlp,
    peak_of,
    squared_output,
    tiny_model,
    train_plainly,
)

MIB = 2**20
CPU = {"device": "cpu"}
both = pytest.mark.parametrize("report_on", [lowmem.profile, lowmem.estimate])
SETS = [
    [],
    [CheckpointSequential()],
    [CheckpointBlocks(), Autocast()],
    [GradientAccumulation(steps=3, micro_batch_size=300), Half(torch.bfloat16)],
]


def metered(build, strategies, forward_fn=classify):
    def run():
        model, batch = build()
        lowmem.Trainer(model, strategies, forward_fn=forward_fn, **CPU).fit([batch] * 6, max_steps=2)

    return peak_of(run)


@tiny_model
@both
@settings(max_examples=8)
@given(st.integers(3, 6), st.sampled_from([32, 200]), st.sampled_from([400, 1500]), st.sampled_from(SETS))
def test_peak_is_the_meters_and_the_breakdown_sums_to_it(report_on, depth, width, samples, strategies):
    def build():
        return mlp(depth, width), labelled(samples)

    report = report_on(*build(), strategies, forward_fn=classify, **CPU)
    # bf16 products take a fixed scratch buffer on a CPU, which shows only at this tiny size.
    # So does the 5 KiB of random state that a Trainer keeps to resume an epoch.
    tolerance = {"rel": 0.02, "abs": 6 * 1024} if report.measured else {"rel": 0.1, "abs": MIB / 2}
    assert report.peak_bytes == pytest.approx(metered(build, strategies), **tolerance)
    assert report.measured == (report_on is lowmem.profile)
    assert list(report.breakdown) == ["weights", "gradients", "optimizer", "activations", "batch", "other"]
    assert sum(report.breakdown.values()) == report.peak_bytes == max(each.bytes for each in report.timeline)


@tiny_model
@pytest.mark.parametrize("name", architectures.NAMES)
@pytest.mark.parametrize("strategies", SETS[:2], ids=repr)
def test_real_architectures(name, strategies):
    def build():
        model, batch, _ = architectures.build(name, dropout=True)
        if isinstance(batch, dict):
            return model, {key: value.repeat(32, 1) for key, value in batch.items()}
        return model, (batch[0].repeat(8, 1, 1, 1), batch[1].repeat(8))

    forward_fn = architectures.build(name)[2]
    expected = metered(build, strategies, forward_fn)
    for report_on, tolerance in ((lowmem.profile, 0.02), (lowmem.estimate, 0.1)):
        report = report_on(*build(), strategies, forward_fn=forward_fn, **CPU)
        assert report.peak_bytes == pytest.approx(expected, rel=tolerance)


class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x)[0]


@pytest.mark.parametrize(
    ("build", "shape", "inference"),
    [
        (lambda: Recurrent(64, 128, 2, batch_first=True), (32, 64, 64), False),
        (lambda: Recurrent(64, 128, 2, batch_first=True), (32, 64, 64), True),
        (lambda: nn.Conv3d(4, 8, 3, padding=1), (1, 4, 16, 32, 32), False),
        (lambda: nn.Sequential(nn.Conv2d(8, 8, 3), nn.Conv2d(8, 8, 3)).double(), (4, 8, 32, 32), False),
        (lambda: nn.TransformerEncoderLayer(64, 4, 256, batch_first=True), (8, 256, 64), True),
    ],
)
def test_estimate_knows_the_kernels_with_large_workspaces(build, shape, inference):
    model = build()
    batch = torch.randn(shape, dtype=next(model.parameters()).dtype)
    options = {"forward_fn": None if inference else squared_output, "inference": inference, **CPU}
    estimated, measured = (
        run(model, batch, **options).peak_bytes for run in (lowmem.estimate, lowmem.profile)
    )
    assert estimated == pytest.approx(measured, rel=0.1)


@both
def test_a_tensor_outside_the_model_is_counted_and_left_alone(report_on):
    model, head = mlp(outputs=64).requires_grad_(False), nn.Parameter(torch.randn(64, 4096))
    before, optimizer = head.clone(), torch.optim.Adam([head])
    report = report_on(
        model, torch.randn(4, 8), forward_fn=lambda m, x: (m(x) @ head).mean(), optimizer=optimizer, **CPU
    )
    assert report.breakdown["optimizer"] == pytest.approx(2 * head.nbytes, abs=64)
    assert (torch.equal(head, before), head.grad, len(optimizer.state)) == (True, None, 0)


def test_what_cannot_be_reported_on():
    with pytest.raises(lowmem.ConfigError, match="next\\(iter"):
        lowmem.profile(mlp(), iter([labelled()]), forward_fn=classify, **CPU)
    with pytest.raises(lowmem.ConfigError, match="Check that the batch suits"):
        lowmem.estimate(mlp(), labelled(inputs=3), forward_fn=classify, **CPU)
    time_first = lowmem.estimate(Recurrent(8, 8), torch.randn(12, 4, 8), forward_fn=squared_output, **CPU)
    with pytest.raises(lowmem.ConfigError, match="keeps its samples another way"):
        time_first.largest_batch("1GiB")


@both
def test_each_category_has_its_known_size(report_on):
    model, batch = mlp(2, 512), labelled(4)
    weights = sum(weight.nbytes for weight in model.parameters())
    report = report_on(
        model, batch, forward_fn=classify, optimizer=torch.optim.Adam(model.parameters()), **CPU
    )
    assert (report.peak.phase, report.peak.module) == ("update", None)
    parts = report.breakdown
    assert (parts["weights"], parts["gradients"], parts["batch"]) == (weights, weights, 4 * (8 * 4 + 8))
    assert parts["optimizer"] == pytest.approx(2 * weights, abs=64)
    assert parts["activations"] < 100
    assert parts["other"] == pytest.approx(2 * 512 * 512 * 4, rel=0.02)  # Adam's two temporaries.


@both
def test_timeline_follows_each_module_through_forward_and_backward(report_on):
    report = report_on(mlp(1, 64), labelled(1000), forward_fn=classify, **CPU)
    events = [(m.phase, m.event, m.module) for m in report.timeline if m.event in ("before", "after")]
    assert events == [
        ("forward", "before", ""),
        *(("forward", event, name) for name in "012" for event in ("before", "after")),
        ("forward", "after", ""),
        *(("backward", "after", name) for name in ("2", "1", "0", "")),
    ]
    hidden = 1000 * 64 * 4
    rows = [(call.name, call.output_shape, call.change_bytes, call.kept_bytes) for call in report.modules]
    assert rows[1:3] == [("0", (1000, 64), hidden, 0), ("1", (1000, 64), hidden, hidden)]
    assert (report.peak.phase, report.peak.module) == ("backward", "1")


def test_resnet18_layer_by_layer():
    with torch.device("meta"):
        model, batch = resnet18(), (torch.empty(128, 3, 224, 224), torch.empty(128, dtype=torch.long))
    report = lowmem.estimate(model, batch, loss_fn=F.cross_entropy, **CPU)
    changes = {call.name: round(call.change_bytes / MIB) for call in report.modules}
    assert [changes[name] for name in ("conv1", "bn1", "maxpool", "layer1.0.conv1")] == [392, 392, 294, 98]
    assert "  maxpool (MaxPool2d)" in report.tree()
    assert "BasicBlock" not in report.tree(depth=1)


@both
def test_inference_holds_no_gradients_state_or_graph(report_on):
    model, (inputs, target) = mlp(8, 64), labelled(1000)
    report = report_on(model, inputs, inference=True, **CPU)
    parts = report.breakdown
    assert (parts["gradients"], parts["optimizer"], parts["activations"]) == (0, 0, 2 * 1000 * 64 * 4)
    assert "Kept" not in str(report)
    with_loss = report_on(model, (inputs, target), loss_fn=F.cross_entropy, inference=True, **CPU)
    assert with_loss.peak_bytes == report.peak_bytes + target.nbytes


class Eventful(nn.Module):
    """Changes everything that a forward can."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.ReLU(inplace=True), mlp(), nn.BatchNorm1d(4), nn.Dropout())
        self.calls, self.generator = 0, torch.Generator()

    def forward(self, x):
        self.calls += 1
        return self.layers(x) * random.random() * np.random.rand() * torch.rand(4, generator=self.generator)


@pytest.mark.filterwarnings("ignore::lowmem.LowmemWarning")
@pytest.mark.parametrize("strategies", [[], [Half(), CheckpointSequential(2)]], ids=repr)
@pytest.mark.parametrize(
    "call",
    [
        lambda *args, **options: str(lowmem.profile(*args, **options)),
        lambda *args, **options: str(lowmem.estimate(*args, **options)),
        lowmem.verify,
        lambda model, batch, strategies, **options: lowmem.compare(
            model, batch, {"x": strategies}, **options
        ),
    ],
    ids=["profile", "estimate", "verify", "compare"],
)
def test_nothing_changes(call, strategies):
    model, critic, batch, hooks_run = Eventful(), nn.Linear(4, 4), labelled(), []
    optimizer = torch.optim.Adam(model.parameters())
    train_plainly(model, [copy.deepcopy(batch)], optimizer=optimizer)
    optimizer.register_step_post_hook(lambda *_: hooks_run.append(1))
    model.eval()

    def state():
        tensors = [
            *(w.grad for w in model.parameters()),
            *batch,
            torch.get_rng_state(),
            model.generator.get_state(),
        ]
        plain = (random.getstate(), np.random.get_state()[1].tolist(), model.calls, model.training)
        return copy.deepcopy((tensors, optimizer.state_dict()["state"])), plain, fingerprint(model)

    before, weights = state(), copy.deepcopy(model)
    call(
        model,
        batch,
        strategies,
        forward_fn=lambda m, b: F.cross_entropy(critic(m(b[0])), b[1]),
        optimizer=optimizer,
        **CPU,
    )
    after = state()
    torch.testing.assert_close(after[0], before[0], rtol=0, atol=0)
    assert after[1:] == before[1:]
    assert_same_state(model, weights)
    assert (critic.weight.grad, hooks_run) == (None, [])
    assert optimizer.param_groups[0]["params"][0] is next(model.parameters())


def test_estimate_allocates_nothing_for_billions_of_parameters():
    with torch.device("meta"):
        model, batch = mlp(3, 30_000), labelled(100)
    reports = []
    allocated = peak_of(lambda: reports.append(lowmem.estimate(model, batch, forward_fn=classify, **CPU)))
    assert allocated < MIB
    assert reports[0].breakdown["weights"] == sum(weight.nbytes for weight in model.parameters()) > 6 * 2**30
    assert "estimated with CPU kernels" in str(reports[0])
    with pytest.raises(lowmem.ConfigError, match=r"Use lowmem\.estimate"):
        lowmem.profile(model, batch, forward_fn=classify, **CPU)


@pytest.mark.parametrize("optimizer", ["SGD", "RMSprop", "Adafactor", "NAdam", "Adagrad"])
@pytest.mark.parametrize(
    "strategies", [[], [Autocast(torch.float16), GradientAccumulation(steps=2)]], ids=repr
)
@pytest.mark.usefixtures("without_onednn")
def test_estimate_with_other_optimizers_clipping_and_a_scaler(optimizer, strategies):
    model = mlp(3, 64)
    options = {"optimizer": getattr(torch.optim, optimizer)(model.parameters()), "max_grad_norm": 1.0, **CPU}
    peaks = [
        report_on(model, labelled(200), strategies, forward_fn=classify, **options).peak_bytes
        for report_on in (lowmem.estimate, lowmem.profile)
    ]
    assert peaks[0] == pytest.approx(peaks[1], rel=0.1)


@pytest.mark.parametrize("reads_values", [lambda y: y * y.sum().item(), lambda y: y[y > 0]])
def test_a_model_that_reads_values_points_to_profile_which_still_advises(reads_values):
    model, options = mlp(8, 64), {"forward_fn": lambda m, x: reads_values(m(x)).mean(), **CPU}
    before = fingerprint(model)
    with pytest.raises(lowmem.ConfigError, match=r"cannot trace.*lowmem\.profile"):
        lowmem.estimate(model, torch.randn(1000, 8), **options)
    assert fingerprint(model) == before
    assert lowmem.profile(model, torch.randn(1000, 8), **options).advice[0].helps


def test_rule_of_thumb_and_the_largest_batch():
    model = mlp(6, 128)

    def estimate(samples):
        return lowmem.estimate(model, labelled(samples), forward_fn=classify, **CPU)

    report, weights = estimate(2000), sum(weight.nbytes for weight in model.parameters())
    training, inference = report.rule_of_thumb["training"], report.rule_of_thumb["inference"]
    assert (training.weights, training.gradients, inference.gradients) == (weights, weights, 0)
    assert training.optimizer == pytest.approx(2 * weights, abs=64)
    assert training.total_under_ddp == training.total + weights
    assert training.total == pytest.approx(report.peak_bytes, rel=0.1)
    assert inference.per_sample < training.per_sample / 3
    largest = report.largest_batch("64MiB")
    assert estimate(largest).peak_bytes <= 64 * MIB < estimate(largest + 1).peak_bytes
    assert report.largest_batch("100KiB") == 0


def test_pictures_json_and_html_keep_names_as_text(tmp_path):
    name = "<script>[bold]$x^$\x1b"
    model = nn.Sequential(nn.Linear(8, 64))
    model.add_module(name, nn.Sequential(nn.Tanh(), nn.Linear(64, 4)))
    report = lowmem.profile(model, labelled(1000), forward_fn=classify, **CPU)
    assert "<script>[bold]$x^$\\x1b (Sequential)" in str(report)
    page = report._repr_html_()
    assert ("<script>" in page, "&lt;script&gt;" in page, "image/png" in page) == (False, True, True)
    assert json.loads(json.dumps(report.to_dict())) == report.to_dict()
    report.plot(tmp_path / "memory.png"), report.plot(str(tmp_path / "memory.svg"))
    assert (tmp_path / "memory.png").read_bytes().startswith(b"\x89PNG")
    assert ElementTree.parse(tmp_path / "memory.svg").getroot().tag.endswith("svg")
    for path, message in (("memory.txt", "End the name"), ("absent/memory.png", "does not exist")):
        with pytest.raises(lowmem.ConfigError, match=message):
            report.plot(tmp_path / path)


def test_a_long_tree_is_cut_to_a_page():
    report = lowmem.profile(mlp(80, 4), torch.randn(2, 8), inference=True, **CPU)
    assert len(str(report).splitlines()) < 140
    assert "shows all 162 calls" in str(report)
    assert len(report.tree().splitlines()) == 164


@pytest.mark.parametrize(
    ("text", "size"),
    [("8GiB", 2**33), ("8g", 2**33), ("7.5 gb", 7.5e9), ("512 MiB", 2**29), (4096, 4096), ("9 B", 9)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    ("text", "message"), [(8, "Add a unit"), ("8", "Add a unit"), ("lots", "not a size"), (-1, "not a size")]
)
def test_bad_sizes(text, message):
    with pytest.raises(lowmem.ConfigError, match=message):
        parse_size(text)


@pytest.mark.cuda
def test_cuda_figures_and_the_models_place():
    model, batch = mlp(6, 256).cuda(), labelled(4096)
    report = lowmem.profile(model, batch, forward_fn=classify)
    assert report.peak_bytes <= report.cuda["allocated"] <= report.cuda["reserved"] < report.cuda["driver"]
    assert "nvidia-smi" in str(report)
    assert all(weight.is_cuda for weight in model.parameters())
    assert lowmem.estimate(model, batch, forward_fn=classify).peak_bytes == pytest.approx(
        report.peak_bytes, rel=0.1
    )


@pytest.mark.parametrize(
    ("kind", "settings"), [(torch.optim.SGD, {"momentum": 0.9}), (torch.optim.Adagrad, {})]
)
def test_estimate_traces_fused_optimizers(kind, settings):
    model, batch = mlp(3, 256), labelled(64)
    options = {"forward_fn": classify, "optimizer": kind(model.parameters(), fused=True, **settings), **CPU}
    expected = lowmem.profile(model, batch, **options).peak_bytes
    assert lowmem.estimate(model, batch, **options).peak_bytes == pytest.approx(expected, rel=0.1)
