"""An estimate that assumes a GPU, against the real steps on one."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowmem
from tests import architectures
from tests.cuda.support import take_workspaces

pytestmark = pytest.mark.cuda
long = pytest.mark.long


def text(samples, length, padding=0):
    ids = torch.randint(3, 50, (samples, length))
    mask = torch.ones_like(ids)
    mask[0, length - padding :] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids}


def product(output, target):
    return (output * target).mean()


def gpt2():
    return architectures.gpt2(n_layer=1, n_embd=64, n_positions=128, attn_pdrop=0.1), text(8, 128), {}


def padded_llama():
    model = architectures.llama(hidden_size=64, num_hidden_layers=1, num_key_value_heads=1)
    return model, text(4, 253, padding=3), {}


def norms():
    layers = (each for _ in range(2) for each in (nn.Linear(128, 128), nn.RMSNorm(128), nn.Dropout()))
    return nn.Sequential(*layers), torch.randn(2, 1024, 128).unbind(), {"loss_fn": product}


def convolutions():
    return architectures.vgg(), architectures.images(samples=32), {"loss_fn": F.cross_entropy}


def wide():
    model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(12)))
    options = {"loss_fn": product, "optimizer": torch.optim.Adam(model.parameters())}
    return model, torch.randn(2, 8, 256).unbind(), options


@pytest.mark.parametrize(
    ("build", "strategies"),
    [
        (gpt2, []),
        (gpt2, [lowmem.Autocast(torch.bfloat16), lowmem.CheckpointBlocks("transformer.h.0")]),
        (norms, []),
        (wide, []),
        pytest.param(norms, [lowmem.OffloadActivations()], marks=long),
        pytest.param(padded_llama, [lowmem.Autocast(torch.bfloat16)], marks=long),
        pytest.param(convolutions, [], marks=long),
        pytest.param(wide, [lowmem.OffloadWeights(), lowmem.OffloadOptimizer()], marks=long),
    ],
)
def test_an_assumed_gpu_takes_what_a_real_one_does(build, strategies, monkeypatch):
    if torch.cuda.get_device_capability()[0] < 8:
        pytest.skip("An Ampere or later card is assumed.")
    take_workspaces()
    model, batch, options = build()
    real = lowmem.profile(model, batch, strategies, device="cuda", **options)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assumed = lowmem.estimate(model, batch, strategies, device="cuda", **options)
    assert assumed._job.assumes_cuda
    # cuBLAS's workspaces differ by card, and would hide an error in so small a model.
    sizes = [report.peak_bytes - report._memory.overhead for report in (assumed, real)]
    assert sizes[0] == pytest.approx(sizes[1], rel=0.03)
