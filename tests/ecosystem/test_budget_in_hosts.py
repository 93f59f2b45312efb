"""One line around the real training loops of other libraries."""

import gc
from contextlib import contextmanager, nullcontext
from functools import partial

import pytest
import torch

import lowmem
from tests.ecosystem import loops
from tests.support import flat, long_cases, peak_of

# TRL's fused output layer takes a large buffer that no plan can shrink, and that needs Triton on a GPU.
FIXED_BYTES = dict.fromkeys((loops.with_sft, loops.with_dpo), 160 * 2**20)


def weights_after(loop, budget, device, size):
    model = loop(partial(lowmem.apply, budget=budget) if budget else nullcontext, device, size)
    return flat(each.cpu() for each in model.parameters())


@pytest.mark.xdist_group("transformers")
@pytest.mark.parametrize("loop", [*loops.LOOPS, *long_cases(loops.with_diffusers)])
def test_it_trains_the_same_in_little_more_than_half_the_memory(loop):
    found = []
    plain = peak_of(lambda: found.append(weights_after(loop, None, "cpu", 4)))
    budget = int(0.6 * plain + 0.4 * FIXED_BYTES.get(loop, 0))
    assert peak_of(lambda: found.append(weights_after(loop, budget, "cpu", 4))) <= budget
    torch.testing.assert_close(*found, rtol=0, atol=1e-5)


@pytest.mark.xdist_group("transformers")
def test_the_hosts_own_checkpointing_counts_and_is_not_warned_of():
    runners = []

    @contextmanager
    def around(model):
        with lowmem.apply(model, budget="24MiB") as runner:
            runners.append(runner)
            yield

    assert (
        peak_of(lambda: loops.with_transformers(around, "cpu", 4, gradient_checkpointing=True)) <= 24 * 2**20
    )
    assert runners[0].added_strategies == []


@pytest.fixture
def small_card():
    def shrink(size):
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(
            (size + torch.cuda.memory_reserved()) / torch.cuda.mem_get_info()[1]
        )

    yield shrink
    torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "loop",
    [
        loops.plain_loop,
        *long_cases(
            loops.with_accelerate, loops.with_lightning, loops.with_transformers, loops.with_diffusers
        ),
    ],
)
def test_auto_finishes_on_a_card_that_plain_training_runs_out_of(loop, small_card):
    expected = weights_after(loop, None, "cuda", 16)
    small_card(110 * 2**20)
    with pytest.raises(torch.OutOfMemoryError):
        weights_after(loop, None, "cuda", 16)
    gc.collect()
    torch.testing.assert_close(weights_after(loop, "auto", "cuda", 16), expected, rtol=0, atol=1e-4)
