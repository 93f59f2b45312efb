"""Reports and plans for a model whose weights bitsandbytes or torchao has quantized."""

import bitsandbytes as bnb
import pytest
import torch
from torch import nn

import lowmem
from lowmem.model.footprint import memory_of

WIDTH, LAYERS = 512, 3
OPTIONS = {"loss_fn": lambda output, target: (output * target).mean(), "device": "cpu"}


def in_4_bits():
    return bnb.nn.Linear4bit(WIDTH, WIDTH, False, torch.float32, quant_type="nf4").to("cpu")


def in_8_bits():
    return bnb.nn.Linear8bitLt(WIDTH, WIDTH, False, has_fp16_weights=False, threshold=6.0).to("cpu")


def by_torchao():
    quantization, layer = pytest.importorskip("torchao.quantization"), nn.Linear(WIDTH, WIDTH, False)
    quantization.quantize_(layer, quantization.Int8WeightOnlyConfig())
    return layer


def job(layer):
    model = nn.Sequential(nn.Linear(4, WIDTH), *(layer() for _ in range(LAYERS)))
    return model, (torch.randn(64, 4), torch.randn(64, WIDTH))


@pytest.mark.parametrize(("layer", "size"), [(in_4_bits, 0.5), (in_8_bits, 1), (by_torchao, 1)])
def test_codes_and_scales_count_once(layer, size):
    model, batch = job(layer)
    before = [(each, each.clone()) for each in memory_of(model)]
    real, dry = (report(model, batch, **OPTIONS) for report in (lowmem.profile, lowmem.estimate))
    codes = LAYERS * WIDTH**2 * size
    assert codes + 20 * WIDTH < dry.breakdown["weights"] == real.breakdown["weights"] < 1.1 * codes
    assert dry.peak_bytes == pytest.approx(real.peak_bytes, rel=0.03)
    assert lowmem.plan(model, batch, "1GiB", **OPTIONS).breakdown["weights"] == real.breakdown["weights"]
    for (tensor, values), now in zip(before, memory_of(model), strict=True):
        assert tensor is now
        assert torch.equal(values, now)


@pytest.mark.parametrize("layer", [in_4_bits, by_torchao])
def test_streamed_codes_leave_the_estimate_as_they_leave_the_device(layer):
    arguments = *job(layer), [lowmem.OffloadWeights()]
    real, dry = (report(*arguments, **OPTIONS) for report in (lowmem.profile, lowmem.estimate))
    assert dry.offloaded_bytes == real.offloaded_bytes >= LAYERS * WIDTH**2 / 2
    assert dry.peak_bytes == pytest.approx(real.peak_bytes, rel=0.03)


def test_an_8_bit_product_with_outliers_is_estimated_without_its_values():
    model, batch = job(in_8_bits)
    assert lowmem.estimate(model, batch, inference=True, **OPTIONS).peak_bytes > LAYERS * WIDTH**2
