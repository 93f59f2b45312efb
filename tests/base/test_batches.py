from collections import UserDict, namedtuple
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_sequence
from transformers import BatchEncoding

import lowmem
from lowmem.base.nested import tensors_in, to_device
from lowmem.base.samples import count_samples, split_evenly

Pair = namedtuple("Pair", "x note")


@dataclass(frozen=True)
class Record:
    x: object
    note: object


CONTAINERS = [
    lambda x: (x, "note"),
    lambda x: Pair(x, None),
    lambda x: Record(x, 3),
    lambda x: {"x": x, "scale": torch.tensor(2.0)},
    lambda x: UserDict(x=x),
    lambda x: BatchEncoding({"x": x}),
    lambda x: MappingProxyType({"x": x}),
]


def nest(value, wrappers):
    for wrap in wrappers:
        value = wrap(value)
    return value


@given(st.lists(st.sampled_from(CONTAINERS), max_size=3), st.integers(1, 20), st.integers(1, 8))
def test_pieces_are_even_and_join_up_to_the_batch(wrappers, samples, limit):
    x = torch.randn(samples, 2)
    batch = nest(x, wrappers)
    pieces = split_evenly(batch, limit)
    sizes = [count_samples(piece) for piece in pieces]
    assert len(pieces) == -(-samples // limit)
    assert max(sizes) <= min(limit, min(sizes) + 1)
    assert all(type(piece) is type(batch) for piece in pieces)
    assert torch.equal(torch.cat([next(tensors_in(piece)) for piece in pieces]), x)
    assert next(tensors_in(batch)) is x


@given(st.lists(st.sampled_from(CONTAINERS), max_size=3))
def test_moving_keeps_the_structure_and_the_original(wrappers):
    batch = nest(torch.ones(2), wrappers)
    moved = to_device(batch, torch.device("meta"))
    assert type(moved) is type(batch)
    assert all(tensor.is_meta for tensor in tensors_in(moved))
    assert not any(tensor.is_meta for tensor in tensors_in(batch))


def test_packed_sequences_keep_their_sizes_on_the_cpu():
    moved = to_device([pack_sequence([torch.ones(2, 1)])], torch.device("meta"))[0]
    assert (moved.data.is_meta, moved.batch_sizes.is_meta) == (True, False)


def test_per_sample_lists_split_by_element_and_settings_are_shared():
    batch = {
        "images": [torch.ones(3, 5 + index, 5) for index in range(4)],
        "targets": tuple({"boxes": torch.ones(index, 4)} for index in range(4)),
        "names": list("abcd"),
        "views": [torch.ones(4, 2), torch.ones(4, 2)],
        "ids": np.arange(4),
        "positions": torch.ones(1, 7),
        "size": (1, 2, 3, 4),
    }
    piece = split_evenly(batch, 2)[1]
    assert [image.shape[1] for image in piece["images"]] == [7, 8]
    assert [len(target["boxes"]) for target in piece["targets"]] == [2, 3]
    assert (piece["names"], piece["ids"].tolist(), piece["size"]) == (["c", "d"], [2, 3], (1, 2, 3, 4))
    assert [view.shape for view in piece["views"]] == [(2, 2)] * 2
    assert piece["positions"].shape == (1, 7)


def test_a_batch_of_text_alone():
    assert split_evenly({"text": list("abc")}, 2) == [{"text": ["a", "b"]}, {"text": ["c"]}]


@pytest.mark.parametrize(
    "batch",
    [
        (torch.ones(8, 2), torch.ones(5)),
        ([torch.ones(3, 2)] * 3, torch.ones(3)),
        ([torch.ones(3, 2)] * 4,),
        (pack_sequence([torch.ones(2, 1)] * 3), torch.ones(3)),
        (SimpleNamespace(x=torch.ones(4)), torch.ones(4)),
        ("text", 3),
    ],
)
def test_what_is_ambiguous_names_split_fn(batch):
    with pytest.raises(lowmem.ConfigError, match="split_fn"):
        split_evenly(batch, 2)
