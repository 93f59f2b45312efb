"""The advice of `profile` and `estimate`."""

from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowmem
from lowmem import CheckpointBlocks, GradientAccumulation
from lowmem.core import options
from lowmem.planning.recording.rehearsal import Rehearser
from tests.support import classify, labelled, mlp, peak_of

CPU = {"device": "cpu"}
both = pytest.mark.parametrize("report_on", [lowmem.profile, lowmem.estimate])


def pasted(advice):
    return eval(f"dict({advice.code})", {**vars(lowmem), "torch": torch})


def line_on(report, code):
    return next(each for each in report.advice if each.code == f"strategies=[{code}]")


def blocks(width=128):
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(8, width), nn.GELU(), nn.Linear(width, 8)) for _ in range(3))
    )


class Speller(nn.Module):
    """Computes its own cross-entropy, over logits that set its peak."""

    def __init__(self):
        super().__init__()
        self.body, self.head = mlp(2, 64, outputs=16), nn.Linear(16, 4000)

    def forward(self, x, y):
        return F.cross_entropy(self.head(self.body(x)), y)


@both
def test_advice_on_splitting_follows_the_loss(report_on):
    model, batch = mlp(8, 64, outputs=16), (torch.randn(256, 8), torch.randn(256, 16))

    def on_splitting(loss_fn, strategies=()):
        report = report_on(model, batch, strategies, loss_fn=loss_fn, **CPU)
        return next(advice for advice in report.advice if advice.reason.startswith("Runs the batch"))

    assert on_splitting(lambda output, target: 0.5 * F.mse_loss(output, target)).exact
    assert not on_splitting(
        lambda output, keys: F.cross_entropy(output @ keys.T, torch.arange(len(keys)))
    ).exact
    smaller = on_splitting(F.mse_loss, [GradientAccumulation(steps=2, micro_batch_size=128)])
    assert smaller.code == "strategies=[GradientAccumulation(steps=2, micro_batch_size=16)]"


@pytest.mark.usefixtures("without_onednn")
def test_advice_is_ranked_and_its_lines_save_what_they_say():
    model, batch = nn.Sequential(mlp(12, 64), nn.BatchNorm1d(4)), labelled(2000)
    report = lowmem.profile(model, batch, forward_fn=classify, **CPU)
    savings = [advice.saves_bytes for advice in report.advice]
    assert savings == sorted(savings, reverse=True)
    for advice in (each for each in report.advice if each.helps):
        options = pasted(advice)
        splits = "Accumulation" in advice.code
        with pytest.warns(lowmem.LowmemWarning, match="BatchNorm") if splits else torch.enable_grad():
            peak = lowmem.profile(model, batch, forward_fn=classify, **options, **CPU).peak_bytes
        is_lossy = not all(strategy.exact for strategy in options["strategies"])
        tolerance = (1.5 if is_lossy else 1.2) * 2000 * 64 * 4  # In units of one layer's output.
        assert advice.saves_bytes == pytest.approx(report.peak_bytes - peak, abs=tolerance), advice
        assert advice.exact == (not splits and not is_lossy)
        assert ("BatchNorm" in advice.reason) == splits


@both
def test_advice_says_that_checkpointing_will_not_help_where_weights_dominate(report_on):
    model = mlp(3, 1024)
    report = report_on(
        model, labelled(8), forward_fn=classify, optimizer=torch.optim.Adam(model.parameters()), **CPU
    )
    helpful = " ".join(advice.code for advice in report.advice if advice.helps)
    rest = [advice for advice in report.advice if not advice.helps]
    assert all(remedy in helpful for remedy in ("Half", "fused=True", "StepInBackward", "OffloadOptimizer"))
    assert not any(remedy in helpful for remedy in ("Checkpoint", "Accumulation", "Autocast"))
    checkpointing = str(next(advice for advice in rest if "CheckpointSequential" in advice.code))
    assert "Checkpointing saves almost nothing" in checkpointing
    assert "weights, gradients and Adam's state" in checkpointing


def test_advice_knows_every_strategy_that_changes_a_step():
    model = Speller()
    model.unused = nn.Embedding(1024, 512).requires_grad_(False)  # It is large enough to be offloaded.
    model.body.append(nn.BatchNorm1d(16))
    report = lowmem.estimate(model, labelled(1200), **CPU)
    advised = {type(each) for advice in report.advice for each in pasted(advice)["strategies"]}
    exported = [getattr(lowmem, name) for name in lowmem.__all__]
    strategies = {kind for kind in exported if isinstance(kind, type) and issubclass(kind, lowmem.Strategy)}
    assert strategies - advised == {lowmem.Strategy, lowmem.NoGrad, lowmem.Shard}


@dataclass(frozen=True, repr=False)
class Shelve(lowmem.Strategy):
    """A strategy that the package does not know."""

    names: tuple = ()

    def hooks(self, context):
        return lowmem.Hooks()


class ShelvingBlocks(options.Offer):
    kind, effect = Shelve, "Shelves it."

    def options(self, chain):
        for span in chain.spans:
            if span.name in ("0", "1"):
                peaks = chain.lean_peaks(span.start, span.end)
                yield options.Option(span.start, span.end, 0.0, *peaks, 1e-9, span, (self,))

    def strategy(self, names, argument):
        return Shelve(tuple(names))


class ShelvingState(options.Offer):
    kind, effect = Shelve, "Shelves it."

    def settings(self, situation):
        yield options.Setting(Shelve(), step=lambda step: replace(step, held=step.holding("optimizer", 0)))


@pytest.mark.parametrize(
    ("offer", "samples", "expected"),
    [(ShelvingBlocks, 1000, Shelve(("0", "1"))), (ShelvingState, 2, Shelve())],
)
def test_a_strategy_from_outside_is_advised(offer, samples, expected):
    report = lowmem.estimate(blocks(), labelled(samples), forward_fn=classify, **CPU)
    options.OFFERS.append(offer())
    try:
        advice = line_on(report, repr(expected))
    finally:
        options.OFFERS.pop()
    assert (advice.helps, advice.exact, advice.reason) == (True, True, "Shelves it.")


def test_advice_on_the_meta_device_allocates_nothing_and_runs_few_forwards():
    with torch.device("meta"):
        model, teacher, batch = mlp(3, 8000), mlp(1, 8000), torch.empty(100_000, 8)
    forwards = iter(range(100))
    count = forwards.__next__  # Trials rewind an iterator, but cannot see one behind its method.

    def distill(model, x):
        count()
        with torch.no_grad():
            target = teacher(x)
        return F.mse_loss(model(x), target)

    report = lowmem.estimate(model, batch, forward_fn=distill, **CPU)
    before = count()
    assert peak_of(lambda: report.advice) < 2**20
    assert 1 < count() - before < 10
    assert line_on(report, "GradientAccumulation(micro_batch_size=12500)").saves_bytes > report.peak_bytes / 2


def test_inference_is_advised_only_what_works_without_backward():
    report = lowmem.estimate(blocks(), torch.randn(4000, 8), inference=True, **CPU)
    advised = {type(each) for advice in report.advice for each in pasted(advice)["strategies"]}
    assert advised == {GradientAccumulation, lowmem.Autocast, lowmem.Half}
    advice = line_on(report, "GradientAccumulation(micro_batch_size=500)")
    split = lowmem.estimate(blocks(), torch.randn(4000, 8), inference=True, **pasted(advice), **CPU)
    assert advice.exact
    assert advice.saves_bytes == pytest.approx(report.peak_bytes - split.peak_bytes, rel=0.05)


def test_splitting_is_not_advised_where_it_would_be_refused():
    model, batch = nn.TransformerEncoderLayer(16, 2, 64), (torch.randn(64, 4, 16),) * 2
    advice = lowmem.estimate(model, batch, loss_fn=F.mse_loss, **CPU).advice
    assert advice[0].helps
    assert not any("Accumulation" in each.code for each in advice)


def with_adafactor():
    model = mlp(4, 512)
    return (
        model,
        labelled(4),
        {"forward_fn": classify, "optimizer": torch.optim.Adafactor(model.parameters())},
    )


@pytest.mark.parametrize(
    ("build", "given", "code"),
    [
        (lambda: (Speller(), labelled(1000), {}), [], "Autocast()"),
        (lambda: (mlp(3, 512), labelled(4), {"forward_fn": classify}), [], "Autocast()"),
        (lambda: (blocks(8), labelled(4000), {"forward_fn": classify}), [], "CompressActivations()"),
        (
            lambda: (blocks(), labelled(4000), {"forward_fn": classify}),
            [CheckpointBlocks()],
            "CheckpointBlocks(), GradientAccumulation(micro_batch_size=500)",
        ),
        (with_adafactor, [], "StepInBackward()"),
    ],
    ids=[
        "fp32 loss",
        "no cast copies in the update",
        "nothing to pack",
        "given strategy",
        "unknown optimizer",
    ],
)
@pytest.mark.filterwarnings("ignore::lowmem.LowmemWarning")
def test_a_calculated_saving_is_that_of_a_dry_run(build, given, code):
    model, batch, job = build()
    report = lowmem.estimate(model, batch, given, **job, **CPU)
    advice = line_on(report, code)
    saved = report.peak_bytes - lowmem.estimate(model, batch, **pasted(advice), **job, **CPU).peak_bytes
    assert advice.saves_bytes == pytest.approx(saved, abs=0.02 * report.peak_bytes)


def test_the_fused_optimizer_saves_what_it_says():
    model, job = mlp(3, 512), {"batch": labelled(4), "forward_fn": classify, **CPU}
    report = lowmem.profile(model, **job)
    advice = next(each for each in report.advice if "fused=True" in each.code)
    fused = lowmem.profile(model, optimizer=torch.optim.AdamW(model.parameters(), fused=True), **job)
    assert advice.saves_bytes == pytest.approx(report.peak_bytes - fused.peak_bytes, rel=0.02)
    assert not any("fused=True" in each.code for each in fused.advice)


def test_a_report_whose_rehearsal_fails_says_so_and_still_prints(monkeypatch):
    monkeypatch.setattr(Rehearser, "record", lambda *_: 1 / 0)
    report = lowmem.estimate(mlp(), labelled(), forward_fn=classify, **CPU)
    with pytest.warns(lowmem.LowmemWarning, match="ZeroDivisionError.*lowmem.compare"):
        assert "Peak:" in str(report)


@pytest.mark.cuda
def test_advice_for_a_gpu_allocates_nothing_there():
    model, batch = blocks(1024), labelled(16384)
    report = lowmem.estimate(model, batch, forward_fn=classify)
    with lowmem.measure("cuda") as memory:
        advice = line_on(report, "CheckpointBlocks()")
    assert memory.peak_bytes < 2**16
    saved = (
        report.peak_bytes - lowmem.estimate(model, batch, forward_fn=classify, **pasted(advice)).peak_bytes
    )
    assert advice.saves_bytes == pytest.approx(saved, abs=0.05 * report.peak_bytes)
