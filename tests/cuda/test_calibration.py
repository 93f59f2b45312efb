import json
import sys

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from lowmem.base.devices import without_tf32
from lowmem.measuring import calibration
from lowmem.measuring.calibration import DEFAULT_RATES, Rates, rates_of
from lowmem.measuring.workspaces import cublas_workspaces
from tests.cuda.support import MIB, from_nothing, pinned_bytes, simulated_only

pytestmark = pytest.mark.cuda
CUDA, PLENTY = torch.device("cuda", 0), 2**40


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LOWMEM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(calibration, "_known", {})
    return tmp_path / "cache" / "rates.json"


@pytest.fixture
def timings(monkeypatch):
    """The buffer's size in each timing. The rates that it finds are the number of that timing."""
    sizes = []
    monkeypatch.setattr(calibration, "_try", lambda _, size: sizes.append(size) or Rates(*[len(sizes)] * 6))
    return sizes


@pytest.fixture
def set_tf32():
    def set_to(products, convolutions):
        torch.backends.cuda.matmul.fp32_precision = "tf32" if products else "ieee"
        torch.backends.cudnn.conv.fp32_precision = "tf32" if convolutions else "ieee"

    with without_tf32(CUDA):  # It puts the settings back.
        yield set_to


def little_room():
    return sum(cublas_workspaces(CUDA)) + 22 * MIB


@simulated_only
@pytest.mark.parametrize("tf32", [False, pytest.param(True, marks=pytest.mark.long)])
def test_the_cards_rates_are_found_from_inside_a_forward_which_notices_nothing(tf32, set_tf32):
    set_tf32(products=tf32, convolutions=not tf32)
    card, room = sys.modules["simulated_gpu.runtime"].CARD, PLENTY if tf32 else little_room()
    random, pinned = (torch.get_rng_state(), torch.cuda.get_rng_state()), pinned_bytes()
    with from_nothing() as peak, torch.autocast("cuda"), FlopCounterMode(display=False) as counter:
        rates = rates_of(CUDA, room)
        assert torch.is_autocast_enabled("cuda")
        assert torch.is_grad_enabled()

    flops = {name: 1e12 * rate for name, rate in card.teraflops.items()}
    full, fast = flops["float32"], flops.get("tf32", flops["float32"])
    expected = *((fast, full) if tf32 else (full, fast)), flops["float16"], card.bandwidth, card.link, 8e-6
    assert rates == pytest.approx(expected, rel=0.2)
    assert peak() <= room
    assert counter.get_total_flops() == 0
    assert pinned_bytes() <= pinned
    assert all(map(torch.equal, random, (torch.get_rng_state(), torch.cuda.get_rng_state())))


@pytest.mark.long
def test_timing_resets_no_peak_and_keeps_no_memory():
    with from_nothing() as peak:
        torch.empty(2 * little_room(), dtype=torch.uint8, device="cuda")
        before = torch.cuda.memory_allocated()
        assert rates_of(CUDA, little_room()) != DEFAULT_RATES
    assert peak() >= 2 * little_room()
    assert torch.cuda.memory_allocated() - before <= sum(cublas_workspaces(CUDA)) + MIB


def test_too_little_room_gives_the_defaults_and_caches_nothing(cache):
    with from_nothing() as peak:
        assert rates_of(CUDA, 10 * MIB) == rates_of(CUDA, -1) == DEFAULT_RATES
    assert (peak(), cache.exists(), calibration._known) == (0, False, {})


def test_a_full_card_gives_the_defaults(cache):
    with from_nothing():
        torch.cuda.set_per_process_memory_fraction(1e-9)
        try:
            assert rates_of(CUDA, PLENTY) == DEFAULT_RATES
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
    assert not cache.exists()


def test_a_card_is_timed_again_only_in_much_more_room_or_under_other_settings(timings, set_tf32, monkeypatch):
    assert [rates_of(CUDA, room).flops for room in (little_room(), little_room() + MIB, 0)] == [1, 1, 1]
    assert [rates_of(CUDA, room).flops for room in (PLENTY, 2 * PLENTY, 0)] == [2, 2, 2]
    set_tf32(products=True, convolutions=False)
    assert rates_of(CUDA, PLENTY).flops == 3
    set_tf32(products=False, convolutions=False)
    calibration._known.clear()  # The next process has only the file.
    assert rates_of(CUDA, PLENTY).flops == 2
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Another card")
    assert rates_of(CUDA, PLENTY).flops == 4


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:20],
        lambda text: "[]",
        lambda text: text.replace('"version": 1', '"version": 0'),
        lambda text: text.replace('"link": 1', '"link": "fast"'),
        lambda text: text.replace('"link": 1', '"link": NaN'),
        lambda text: text.replace('"link": 1', '"link": 0'),
        lambda text: text.replace('"link": 1,', ""),
    ],
)
def test_a_damaged_cache_is_replaced(damage, cache, timings):
    rates_of(CUDA, PLENTY)
    cache.write_text(damage(cache.read_text()))
    calibration._known.clear()
    assert rates_of(CUDA, PLENTY).link == 2
    assert [card["rates"]["link"] for card in json.loads(cache.read_text())["cards"].values()] == [2]


def test_a_cache_that_cannot_be_written_is_no_error(cache, timings):
    cache.parent.write_text("A file is in the folder's way.")
    assert rates_of(CUDA, PLENTY) == rates_of(CUDA, PLENTY)
    assert len(timings) == 1
