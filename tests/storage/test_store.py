"""The store and its arena. On a CPU, pinned slabs are ordinary memory."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lowmem
from lowmem.base.devices import CPU
from lowmem.storage.arena import ALIGNMENT, SMALLEST_SLAB, Arena, transfer
from lowmem.storage.store import Store, drop_pages
from tests.training.test_resume import files_limited_to


@given(st.lists(st.one_of(st.integers(1, 3 * SMALLEST_SLAB), st.integers(-5, -1)), max_size=20))
def test_what_is_stored_stays_whole_in_little_more_than_its_size(actions):
    arena, held, most = Arena(CPU, None, "OffloadActivations"), [], 0
    for mark, action in enumerate(actions):
        if action > 0:
            values = torch.full((action,), mark, dtype=torch.uint8)
            held.append((arena.take(action), values))
            transfer(values, held[-1][0], write=True)
        elif held:
            arena.give_back(held.pop(action % len(held))[0])
        most = max(most, sum(len(values) + ALIGNMENT for _, values in held))
    for extents, values in held:
        transfer(restored := values + 1, extents, write=False)
        assert torch.equal(restored, values)
    assert arena.size <= most * 9 / 8 + SMALLEST_SLAB


@pytest.mark.parametrize("kind", ["disk", "host"])
@given(st.lists(st.tuples(st.sampled_from(["put", "put", "read", "drop"]), st.integers(1, 200)), max_size=30))
def test_stores_give_back_what_was_put_in_any_order(tmp_path_factory, kind, actions):
    store = Store(CPU, tmp_path_factory.getbasetemp() if kind == "disk" else None)
    held = []
    for action, number in actions:
        if action == "put":
            tensor = torch.arange(number * 1001) + len(held)
            held.append((tensor, store.put(tensor.clone(), number)))
        elif held and action == "drop":
            del held[number % len(held)]
        elif held:
            tensor, restore = held[number % len(held)]
            assert torch.equal(restore(), tensor)
    assert all(torch.equal(restore(), tensor) for tensor, restore in held)


def test_pinned_memory_has_one_tensor_in_transit_and_fetches_the_next():
    store = Store(CPU)  # A CPU's streams do nothing, which leaves the bookkeeping.
    stored = [store.put(torch.randn(1024), order) for order in range(5)]
    for index in reversed(range(5)):
        assert [each for each in stored if each.copy is not None] == [stored[index]]
        stored[index]()
    assert not any(each.copy for each in stored)


@pytest.mark.parametrize("in_files", [False, True])
def test_memory_is_used_again_only_when_no_view_of_it_is_left(in_files, tmp_path):
    store, layout = Store(CPU, tmp_path if in_files else None), torch.empty(64, 64, device="meta")
    view = store.empty(layout, layout).fill_(1)[1:].detach()
    other = store.empty(layout, layout).fill_(2)
    stored = store.put(torch.full((4096,), 3.0), 0)
    drop_pages(other)
    assert [each.unique().item() for each in (view, other, stored())] == [1, 2, 3]
    address = view.untyped_storage().data_ptr()
    del view
    assert store.empty(layout, layout).data_ptr() == address


def test_a_nearly_full_disk_still_takes_what_fits(tmp_path):
    with files_limited_to(2**16):
        assert Store(CPU, tmp_path).put(torch.ones(1024), 0)().sum() == 1024
        with pytest.raises(lowmem.LowmemError, match="Cannot offload"):
            Store(CPU, tmp_path).put(torch.ones(2**15), 0)
