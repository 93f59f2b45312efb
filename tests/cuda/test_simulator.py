"""The simulated GPU itself."""

import gc
import os
import subprocess
import sys
import threading
from math import isclose

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from benchmarks import rates
from tests.cuda.support import MIB, gpu, simulated_only

pytestmark = [pytest.mark.cuda, simulated_only]


def test_allocator_peak():
    def requested(figure):  # A block that an earlier test left in the cache may be larger than was asked for.
        return torch.cuda.memory_stats()[f"requested_bytes.all.{figure}"]

    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = requested("current")
    torch.ones(MIB, device="cuda").neg()
    assert requested("peak") - before == 8 * MIB
    assert requested("current") == before


def test_errors():
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(gpu.CARD.mib * MIB, device="cuda")
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2)
    with pytest.raises(RuntimeError, match="invalid device function"):
        torch.cuda._sleep(1)


def test_backward_has_its_own_thread():
    x, threads = torch.ones(2, device="cuda", requires_grad=True), []
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    (x * 3).sum().backward()
    assert x.grad.tolist() == [3, 3]
    assert threads[0] != threading.get_ident()


def test_only_an_overlapped_copy_hides():
    x, side = torch.ones(2048, 2048, device="cuda"), torch.cuda.Stream()
    data, pinned = torch.ones(MIB, device="cuda"), torch.empty(MIB, pin_memory=True)

    def with_matmul(host, non_blocking):
        start = gpu.seconds()
        with torch.cuda.stream(side):
            host.copy_(data, non_blocking=non_blocking)
        x @ x
        return gpu.seconds() - start

    matmul, copy = 2 * 2048**3 / (1e12 * gpu.CARD.teraflops["float32"]), data.nbytes / gpu.CARD.link
    sent = gpu.counters().bytes_to_host
    assert isclose(with_matmul(pinned, True), matmul, abs_tol=20e-6)
    assert isclose(with_matmul(pinned, False), matmul + copy, abs_tol=20e-6)
    assert isclose(with_matmul(torch.empty(MIB), True), matmul + 2 * copy, abs_tol=20e-6)
    assert gpu.counters().bytes_to_host - sent == 3 * data.nbytes
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record(), x @ x, end.record()
    assert not end.query()
    end.synchronize()
    assert isclose(start.elapsed_time(end) / 1e3, matmul, abs_tol=20e-6)


def test_attention_matches_the_cpu():
    for dtype, heads, tolerance in ((torch.float32, 4, 1e-5), (torch.float16, 2, 1e-2)):
        inputs, results = [torch.randn(2, n, 9, 8, dtype=dtype) for n in (4, heads, heads)], []
        for device in ("cpu", "cuda"):
            q, k, v = (tensor.to(device).requires_grad_() for tensor in inputs)
            out = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=heads < 4)
            results.append([out, *torch.autograd.grad(out.sum(), (q, k, v))])
        torch.testing.assert_close(*results, check_device=False, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_product_is_rounded_once(dtype):
    bias, left, right = (torch.randint(-9, 9, (64, 64), device="cuda").to(dtype) for _ in range(3))
    expected = (bias.float() + 2 * left.float() @ right.float()).to(dtype)
    columns = torch.zeros(64, 128, dtype=dtype, device="cuda")[:, :64]
    torch.addmm(bias, left, right, alpha=2, out=columns)
    for result in (torch.addmm(bias, left, right, alpha=2), columns, bias.addmm_(left, right, alpha=2)):
        assert torch.equal(result, expected)
    total = torch.ones(64, 64, device="cuda")
    torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    assert torch.equal(total, 1 + left.float() @ right.float())
    with pytest.raises(RuntimeError, match="same dtype"):
        left @ right.float()


def test_a_child_process_has_the_gpu():
    code = "import torch; assert torch.ones(2).cuda().sum() == 2 and torch.cuda.mem_get_info()[1] == 2**26"
    subprocess.run([sys.executable, "-c", code], env={**os.environ, "SIM_GPU_MIB": "64"}, check=True)


STEP_WITH_PRODUCTS = """
import torch, simulated_gpu
from torch import nn
x = torch.ones(8, 8, 128, 128, device="cuda")
convolution, linear = nn.Conv2d(8, 8, 3, padding=1).cuda(), nn.Linear(128, 128).cuda()
q = linear(convolution(x))
(y := nn.functional.scaled_dot_product_attention(q, q, q)).square().sum().backward()
print(torch.cuda.max_memory_allocated(), simulated_gpu.seconds(), y.any().item())
"""


@pytest.mark.long
def test_skipped_products_take_the_same_memory_and_time():
    def run(skips):
        variables = {**os.environ, "SIM_GPU_SKIP_PRODUCTS": skips}
        return subprocess.check_output([sys.executable, "-c", STEP_WITH_PRODUCTS], env=variables).split()

    (*computed, has_values), (*skipped, has_values_if_skipped) = run("0"), run("1")
    assert skipped == computed
    assert (has_values, has_values_if_skipped) == (b"True", b"False")


def test_the_benchmark_of_rates_finds_the_cards():
    found = {name: figure for name, figure, _ in rates.traffic(quick=True, repeats=1)}
    assert found["pinned memory to the device"] == pytest.approx(gpu.CARD.link / 1e9, rel=0.05)
    assert found["device memory, read and written"] == pytest.approx(gpu.CARD.bandwidth / 1e9, rel=0.4)
