"""The arena that divides slabs. On a CPU they are ordinary memory."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from lowmem.storage.pinned import ALIGNMENT, SMALLEST_SLAB, Arena


@given(st.lists(st.one_of(st.integers(1, 3 * SMALLEST_SLAB), st.integers(-5, -1)), max_size=20))
def test_what_is_stored_stays_whole_in_little_more_than_its_size(actions):
    arena, held, most = Arena(torch.device("cpu"), "OffloadActivations"), [], 0
    for mark, action in enumerate(actions):
        if action > 0:
            values = torch.full((action,), mark, dtype=torch.uint8)
            held.append((arena.take(action), values))
            for stored, part in arena.pairs(*held[-1]):
                stored.copy_(part)
        elif held:
            arena.give_back(held.pop(action % len(held))[0])
        most = max(most, sum(len(values) + ALIGNMENT for _, values in held))
    for extents, values in held:
        assert torch.equal(torch.cat([stored for stored, _ in arena.pairs(extents, values)]), values)
    assert sum(map(len, arena._slabs)) <= most * 9 / 8 + SMALLEST_SLAB
