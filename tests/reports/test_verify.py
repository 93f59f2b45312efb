"""`verify` and `compare`."""

import json
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import lowmem
from lowmem import Autocast, CheckpointBlocks, CheckpointSequential, GradientAccumulation, Half, Hooks
from tests import architectures
from tests.support import classify, labelled, mlp

JOB = {"forward_fn": classify, "device": "cpu"}
PIECES = GradientAccumulation(micro_batch_size=4)


@pytest.mark.parametrize("name", ["resnet", "vit", "gpt2", "lora"])
def test_checkpointing_is_exact(name):
    model, batch, forward_fn = architectures.build(name, dropout=True)
    verdict = lowmem.verify(model, batch, [CheckpointBlocks()], forward_fn=forward_fn, device="cpu")
    assert verdict.ok
    assert (verdict.grad_error, verdict.update_error, verdict.buffer_error) == (0, 0, 0)
    assert (verdict.first_difference, verdict.other_masks) == (None, False)


@pytest.mark.parametrize("name", ["convnext", "swin", "bert", "t5", "llama"])
@pytest.mark.parametrize(
    "strategy", [GradientAccumulation(micro_batch_size=1), GradientAccumulation(steps=2)], ids=repr
)
def test_other_dropout_masks_are_no_difference(name, strategy):
    model, batch, forward_fn = architectures.build(name, dropout=True)
    verdict = lowmem.verify(model, batch, [strategy, CheckpointBlocks()], forward_fn=forward_fn, device="cpu")
    assert verdict.ok, verdict
    assert verdict.grad_error < 1e-4
    if name in ("bert", "t5"):
        assert verdict.other_masks


@pytest.mark.parametrize("strategy", [PIECES, GradientAccumulation(steps=3)], ids=repr)
def test_batch_norm_is_named_even_behind_dropout(strategy):
    model = nn.Sequential(mlp(), nn.Dropout(), nn.BatchNorm1d(4), nn.Linear(4, 4))
    verdict = lowmem.verify(model, labelled(), [strategy], **JOB)
    assert not verdict
    assert (verdict.first_difference, verdict.other_masks) == ("2", False)
    assert min(verdict.grad_error, verdict.buffer_error, verdict.update_error) > 0.05
    assert "'2': its output differs" in str(verdict)


def test_the_gradient_error_is_the_true_one_and_a_coupled_loss_is_blamed():
    def contrastive(model, x):
        return F.cross_entropy(model(x) @ model(x.flip(1)).T, torch.arange(len(x)))

    model, x = mlp(), torch.randn(8, 8)
    whole, split = (
        torch.cat([g.flatten() for g in torch.autograd.grad(loss, list(model.parameters()))])
        for loss in (contrastive(model, x), (contrastive(model, x[:4]) + contrastive(model, x[4:])) / 2)
    )
    verdict = lowmem.verify(model, x, [PIECES], forward_fn=contrastive, device="cpu")
    assert verdict.grad_error == pytest.approx(((split - whole).norm() / whole.norm()).item(), rel=1e-3)
    assert "look at the loss" in verdict.reason


def test_a_loss_scaled_by_a_python_number_behind_dropout():
    model = nn.Sequential(mlp(), nn.Dropout())
    verdict = lowmem.verify(
        model, labelled(), [PIECES], forward_fn=lambda m, b: m(b[0]).square().sum() / len(b[0]), device="cpu"
    )
    assert verdict.ok


def test_tensors_outside_the_model_are_compared_and_integer_weights_loosen_nothing():
    model, prompt = mlp().requires_grad_(False), nn.Parameter(torch.randn(8))
    model.codes = nn.Parameter(torch.zeros(1, dtype=torch.uint8), requires_grad=False)
    options = {"optimizer": torch.optim.SGD([prompt]), "device": "cpu"}
    verdict = lowmem.verify(
        model, torch.randn(12, 8), [PIECES], forward_fn=lambda m, x: m(x + prompt).std(0).sum(), **options
    )
    assert (verdict.ok, verdict.tolerance) == (False, 1e-3)


def test_says_when_there_was_nothing_to_check():
    assert "too small to be split" in lowmem.verify(mlp(), labelled(4), [PIECES], **JOB).reason
    with pytest.raises(lowmem.ConfigError, match="not finite"):
        lowmem.verify(mlp(), (torch.full((4, 8), torch.nan), torch.arange(4)), [], **JOB)


@dataclass(frozen=True)
class Faulty(lowmem.Strategy):
    fault: str

    def hooks(self, context):
        def careless_checkpoint(call, x):
            return checkpoint(call, x, use_reentrant=False, preserve_rng_state=False)

        def double_gradient(call, x):
            y = call(x)
            return y + (y - y.detach())

        if self.fault == "update":
            return Hooks(update=lambda _: (context.optimizer.step(), context.model[2].bias.data.add_(0.1)))
        wrapper = careless_checkpoint if self.fault == "checkpoint" else double_gradient
        return Hooks(wrap={context.model[1]: wrapper})


@pytest.mark.parametrize(
    ("middle", "strategies", "module", "reason"),
    [
        (nn.BatchNorm1d(8), [Faulty("checkpoint")], "1.1", "its buffers differ"),
        (nn.Dropout(), [Faulty("checkpoint"), PIECES], "1.0", "its gradients differ"),
        (nn.Tanh(), [Faulty("gradient")], "1.0", "its gradients differ"),
        (nn.Tanh(), [Faulty("update")], "2", "its update differs"),
    ],
)
def test_a_faulty_strategy_is_caught_at_its_module(middle, strategies, module, reason):
    model = nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8), middle), nn.Linear(8, 4))
    verdict = lowmem.verify(model, labelled(), strategies, **JOB)
    assert (verdict.ok, verdict.first_difference) == (False, module)
    assert reason in verdict.reason


@pytest.mark.parametrize(
    "strategy", [Autocast(), Autocast(torch.float16), Half(), Half(torch.bfloat16)], ids=repr
)
def test_lossy_strategies_are_close(strategy):
    verdict = lowmem.verify(mlp(), labelled(), [strategy], max_grad_norm=0.1, **JOB)
    assert verdict.ok, verdict
    assert 1e-5 < verdict.grad_error < 0.05


class SmallDevice(TorchDispatchMode):
    """Runs out of memory, in a CPU's words, on any tensor above a size."""

    def __init__(self, limit):
        super().__init__()
        self.limit = limit

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        output = func(*args, **(kwargs or {}))
        allocates = type(output) is torch.Tensor and not (output.is_meta or func.is_view)
        if allocates and output.nbytes > self.limit:
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 1 bytes.")
        return output


def test_uses_a_slice_that_is_still_split_where_the_whole_does_not_fit():
    model, batch = nn.Sequential(mlp(2, 64), nn.BatchNorm1d(4)), labelled(1024)
    with SmallDevice(128 * 64 * 8):
        verdict = lowmem.verify(model, batch, [GradientAccumulation(micro_batch_size=512)], **JOB)
    assert (verdict.samples, verdict.ok, verdict.first_difference) == (256, False, "1")
    with SmallDevice(10_000), pytest.raises(lowmem.ConfigError, match="even on 4 samples"):
        lowmem.verify(model, labelled(64), [CheckpointSequential()], **JOB)


def test_compare_gives_peak_time_and_exactness(tmp_path):
    model, batch = nn.Sequential(mlp(12, 32), nn.BatchNorm1d(4)), labelled(1024)
    sets = {
        "plain": [],
        "<b>$a^$": [CheckpointSequential()],
        "lossy": [Autocast()],
        "coupled": [GradientAccumulation(micro_batch_size=128)],
    }
    comparison = lowmem.compare(model, batch, sets, **JOB)
    assert [entry.exact for entry in comparison.values()] == [True, True, False, False]
    assert comparison["plain"].peak_bytes == lowmem.profile(model, batch, **JOB).peak_bytes
    assert all(
        0 < entry.peak_bytes < comparison["plain"].peak_bytes for entry in list(comparison.values())[1:]
    )
    assert all(entry.seconds > 0 for entry in comparison.values())
    assert "BatchNorm" in str(comparison)
    assert "<b>" in str(comparison)
    assert "<b>" not in comparison._repr_html_()
    assert list(json.loads(json.dumps(comparison.to_dict(), allow_nan=False))) == list(sets)
    assert len(comparison.plot(tmp_path / "comparison.svg").axes[0].lines) >= len(sets)


def test_running_out_of_memory_is_a_row():
    sets = {"plain": [], "pieces": [GradientAccumulation(micro_batch_size=128)]}
    with SmallDevice(128 * 64 * 8):
        comparison = lowmem.compare(mlp(2, 64), labelled(1024), sets, **JOB)
        with pytest.raises(RuntimeError, match=r"lowmem\.estimate"):
            lowmem.profile(mlp(2, 64), labelled(1024), **JOB)
    assert (comparison["plain"].error, comparison["plain"].peak_bytes) == ("out of memory", None)
    assert (comparison["pieces"].error, comparison["pieces"].exact) == (None, True)
    assert "out of memory" in str(comparison)
    assert comparison.plot()._repr_png_().startswith(b"\x89PNG")


def test_compare_refuses_bad_sets_before_running_any():
    model, calls = mlp(), []
    model.register_forward_hook(lambda *_: calls.append(1))
    with pytest.raises(lowmem.ConflictError):
        lowmem.compare(model, labelled(), {"fine": [], "bad": [Half(), Autocast()]}, **JOB)
    with pytest.raises(lowmem.ConfigError, match="named sets"):
        lowmem.compare(model, labelled(), [Autocast()], **JOB)
    assert not calls
