"""What a dry run knows beyond shapes: the values of masks, and the kernels of a GPU that is not there."""

import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.utils import import_utils

import lowmem
from lowmem._torch.dry.assumed_cuda import assuming_cuda
from lowmem._torch.dry.known_values import faking_all_but_masks
from lowmem._torch.modes import NEEDS_VALUES
from tests import architectures
from tests.support import classify, labelled, mlp

LENGTH = 768


@pytest.fixture
def without_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def long_text(padding):
    ids = torch.randint(3, 50, (1, LENGTH))
    mask = (
        {} if padding is None else {"attention_mask": (torch.arange(LENGTH) < LENGTH - padding)[None].long()}
    )
    return {"input_ids": ids, "labels": ids, **mask}


@pytest.mark.parametrize("padding", [None, 0, 5])
def test_an_estimate_forms_the_attention_mask_only_if_the_real_step_does(padding):
    model, asks = architectures.llama(use_cache=False, num_hidden_layers=1), import_utils.is_fake_tensor
    real, dry = (
        report(model, long_text(padding), device="cpu").modules[0].kept_bytes
        for report in (lowmem.profile, lowmem.estimate)
    )
    assert dry == pytest.approx(real, rel=0.05)
    assert (dry > 4 * LENGTH**2) == bool(padding)
    assert import_utils.is_fake_tensor is asks


def test_the_largest_batch_has_the_masks_of_the_given_one():
    model = architectures.llama(use_cache=False, num_hidden_layers=1)
    batch = {name: each.repeat(2, 1) for name, each in long_text(0).items()}
    report = lowmem.estimate(model, batch, device="cpu")
    assert report.largest_batch(report.peak_bytes) == 2


def test_whole_numbers_are_known_until_something_unknown_is_written_to_them():
    with faking_all_but_masks():
        numbers = torch.arange(6).view(2, 3)
        numbers[1] += torch.tensor([10, 20, 30])
        assert numbers.sum().item() == 75
        assert (numbers > 12).nonzero().shape == (3, 2)
        numbers[0] = torch.randn(3, 4).argmax(1)
        for unknown in (numbers[1], torch.randint(5, (3,)), torch.empty(3, dtype=torch.long)):
            with pytest.raises(NEEDS_VALUES):
                unknown.sum().item()


def test_an_estimate_for_an_absent_gpu_takes_its_kernels_and_says_so(without_a_gpu):
    model, batch = nn.Sequential(nn.Linear(8, 256), nn.Dropout(), nn.Linear(256, 4)), labelled(1024)
    on_gpu, on_cpu = (lowmem.estimate(model, batch, forward_fn=classify, device=on) for on in ("cuda", "cpu"))
    assert [report.modules[2].kept_bytes // (1024 * 256) for report in (on_gpu, on_cpu)] == [4 + 1, 4 + 4]
    assert on_gpu.device.type == "cuda"
    assert "no GPU" in str(on_gpu)
    assert "CUDA kernels" in str(on_gpu)
    assert on_gpu.largest_batch(on_gpu.peak_bytes) == 1024


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
@pytest.mark.parametrize(("report", "device"), [(lowmem.profile, "cuda"), (lowmem.estimate, "cuda:x")])
def test_real_steps_and_wrong_names_get_no_assumed_gpu(report, device):
    with pytest.raises(lowmem.ConfigError, match="cannot be used"):
        report(mlp(), labelled(), forward_fn=classify, device=device)


def test_other_threads_and_later_code_keep_the_cpus_autocast():
    def dtypes():
        with torch.autocast("cpu", torch.bfloat16):
            narrow = torch.ones(1, 2, 4, dtype=torch.bfloat16)
            found.append((narrow.exp().dtype, F.pad(narrow, (1, 1), "reflect").dtype))

    found, thread = [], threading.Thread(target=dtypes)
    dtypes()
    with assuming_cuda():
        thread.start()
        thread.join()
        dtypes()
    dtypes()
    assert found[0] == found[1] == found[3]
    assert found[2] == (torch.float32, torch.bfloat16) != found[0]


def on_meta():
    with torch.device("meta"):
        model = mlp(6, 8192, inputs=8192)
    return model, (torch.empty(4096, 8192, device="meta"), torch.zeros(4096, dtype=torch.long))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_meta_model_is_planned_by_dry_runs_and_says_so(device, without_a_gpu):
    (model, batch), options = on_meta(), {"forward_fn": classify, "device": device}
    plan = lowmem.plan(model, batch, "3GiB", **options)
    estimated = lowmem.estimate(model, batch, plan.strategies, **options).peak_bytes
    assert plan.strategies
    assert plan.peak_bytes == pytest.approx(estimated, rel=0.02)
    assert estimated <= 3 * 2**30
    assert not plan.measured
    assert "dry run" in str(plan)
    assert ("TFLOPS" in str(plan)) == (device == "cuda")
    assert all(type(each) is nn.Parameter and each.is_meta for each in model.parameters())


def test_a_dry_plan_says_what_it_cannot_know(without_a_gpu):
    with pytest.raises(lowmem.ConfigError, match=r"no GPU\. Give the size"):
        lowmem.plan(*on_meta(), "auto", forward_fn=classify, device="cuda")
    with pytest.raises(lowmem.ConfigError, match="real model"):
        lowmem.plan(*on_meta(), "1GiB", forward_fn=lambda m, b: (y := m(b[0]))[y > 0].mean(), device="cpu")
