"""A streamed tensor does what an ordinary one does, whatever is done to it."""

import copy
import ctypes
import io
import mmap

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load, save
from torch import nn

from lowmem._torch.tensors import is_streamed
from lowmem.storage.streamed import map_weight, restore, stream
from lowmem.storage.window import Window
from tests.support import DEVICES

ROWS, COLUMNS = 40, 24


def pair(device, window=4096, dtype=torch.float64):
    plain = nn.Parameter(torch.randn(ROWS, COLUMNS, dtype=dtype, device=device))
    stream(streamed := copy.deepcopy(plain), Window(plain.device, window))
    return streamed, plain


def ones(like, *shape):
    return torch.arange(torch.Size(shape).numel(), dtype=like.dtype, device=like.device).sin().view(shape)


def every_third(like):
    return torch.arange(0, len(like), 3, device=like.device)


VIEWS = {
    "whole": lambda w: w,
    "transposed": lambda w: w.T,
    "rows": lambda w: w[3:29],
    "columns": lambda w: w[:, 2:9],
    "strided": lambda w: w[1::2],
    "reshaped": lambda w: w.view(COLUMNS, ROWS),
    "second half": lambda w: w.chunk(2)[1],
}
READS = {
    "linear": lambda w: F.linear(ones(w, 2, 5, w.shape[1]), w, ones(w, len(w))),
    "product": lambda w: ones(w, 3, len(w)) @ w,
    "product from the left": lambda w: w @ ones(w, w.shape[1], 3),
    "scaled product": lambda w: torch.addmm(ones(w, w.shape[1]), ones(w, 3, len(w)), w, beta=0.5, alpha=2),
    "batch that cannot be flattened": lambda w: ones(w, 3, 2, len(w)).transpose(0, 1) @ w.detach(),
    "experts": lambda w: torch.bmm(ones(w, 2, 3, len(w) // 2), w.unflatten(0, (2, -1))),
    "square": lambda w: w @ w.T,
    "lookup": lambda w: F.embedding(every_third(w)[None], w),
    "index": lambda w: w[every_third(w)] + w.index_select(0, every_third(w)),
    "mask": lambda w: w[w > 0],
    "norms": lambda w: w.norm() + w.norm(1) + w.norm(dim=1) + w.sum() + w.max() + w.amin(),
    "element-wise": lambda w: (w * w + w[0]).tanh().where(w > 0, 2.0),
    "broadcast": lambda w: w * ones(w, 2, 1, 1),
    "cast twice": lambda w: w.half().double() + w.float(),
    "copies": lambda w: w.clone() + w.contiguous() + torch.zeros_like(w) + w.new_ones(w.shape[1]),
    "concatenation": lambda w: torch.cat([w, w.flip(0)]).softmax(0),
    "host": lambda w: w.cpu() + torch.tensor(w.tolist(), dtype=w.dtype),
}
WRITES = {
    "scale": lambda w: w.mul_(0.5),
    "add a row": lambda w: w.add_(ones(w, w.shape[1]), alpha=2),
    "add itself": lambda w: w.addcmul_(w, w, value=0.1),
    "copy": lambda w: w.copy_(ones(w, *w.shape)),
    "copy from the host": lambda w: w.copy_(ones(w, w.shape[1]).cpu().float()),
    "assign": lambda w: w.__setitem__(every_third(w), 1.5),
    "zero a row": lambda w: w[1].zero_(),
    "out": lambda w: torch.mul(ones(w, *w.shape), 3, out=w),
    "product": lambda w: w.addmm_(ones(w, len(w), 2), ones(w, 2, w.shape[1]), beta=0.5),
    "foreach": lambda w: torch._foreach_add_([w, w], 1.0),
    "through data": lambda w: w.data.clamp_(-0.5, 0.5),
}


@pytest.mark.parametrize("device", DEVICES)
@settings(max_examples=25 if torch.cuda.is_available() else 80)
@given(
    st.sampled_from([4096, 12288, 2**16]),
    st.lists(
        st.tuples(*map(st.sampled_from, map(list, (VIEWS, WRITES, VIEWS, READS)))), min_size=1, max_size=3
    ),
)
def test_any_series_of_writes_and_reads_gives_the_plain_values_and_gradients(device, window, steps):
    weights, results = pair(device, window), ([], [])
    for weight, found in zip(weights, results, strict=True):
        for written, write, view, read in steps:
            found += [weight.detach().clone(), weight.detach().float()]  # Later writes must not reach these.
            with torch.no_grad():
                WRITES[write](VIEWS[written](weight))
            found.append(result := READS[read](VIEWS[view](weight)))
            if result.requires_grad:
                found += torch.autograd.grad(result.sin().sum(), weight)
    torch.testing.assert_close(*results)
    assert is_streamed(weights[0])
    assert weights[0].window.held <= window


@pytest.mark.parametrize("device", DEVICES)
def test_a_weight_that_changed_after_forward_is_refused_in_backward_as_ever(device):
    weight, _ = pair(device)
    loss = F.linear(ones(weight, 2, COLUMNS).requires_grad_(), weight).sum()
    with torch.no_grad():
        weight[0] += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("device", DEVICES)
def test_it_is_saved_and_copied_as_an_ordinary_tensor(device):
    weight, plain = pair(device)
    weight.note = "kept"
    torch.save({"weight": weight}, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)["weight"]
    assert (type(loaded), loaded.note) == (nn.Parameter, "kept")
    tensors = load(save({"a": weight.detach(), "b": weight.detach().clone(), "c": weight.detach().half()}))
    other = copy.deepcopy(weight)
    weight.data.zero_()
    for each in (loaded, tensors["a"], tensors["b"], other):
        assert torch.equal(each.cpu(), plain.cpu())
    assert torch.equal(tensors["c"], plain.half().cpu())
    assert (isinstance(other, nn.Parameter), other.requires_grad, other.note) == (True, True, "kept")


@pytest.mark.parametrize("device", DEVICES)
def test_values_can_be_swapped_through_data(device):
    weight, plain = pair(device)
    backup, weight.data = weight.data, torch.ones_like(plain)
    assert is_streamed(weight)
    assert weight.sum() == weight.numel()
    weight.data = backup
    assert torch.equal(weight, plain)


@pytest.mark.parametrize("device", DEVICES)
def test_a_graph_from_before_a_move_loses_no_gradient_and_hooks_stay(device):
    weight, seen = nn.Parameter(torch.randn(8, 8, device=device)), []
    weight.register_post_accumulate_grad_hook(seen.append)
    inputs = torch.randn(3, 8, device=device, requires_grad=True)
    for move in (lambda: stream(weight, Window(weight.device, 4096)), lambda: restore(weight, weight.device)):
        weight.grad, loss = None, F.linear(inputs, weight).sum()
        move()
        (loss + weight.sum()).backward()
        torch.testing.assert_close(weight.grad, inputs.sum(0).expand(8, 8) + 1)
    assert type(weight) is nn.Parameter
    assert not vars(weight)
    assert seen
    assert all(each is weight for each in seen)


def test_a_mapped_file_is_read_in_the_weights_dtype_and_never_written(tmp_path):
    values = torch.randn(ROWS, COLUMNS).bfloat16()
    (path := tmp_path / "weights").write_bytes(
        content := bytes(24) + values.view(torch.uint8).numpy().tobytes()
    )
    weight = nn.Parameter(torch.empty(ROWS, COLUMNS, device="meta"))
    with path.open("rb") as file:
        map_weight(weight, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), 24, torch.bfloat16)
    assert torch.equal(weight, values.float())
    weight.data.add_(1e-4)
    assert torch.equal(weight, values.float() + 1e-4)
    assert path.read_bytes() == content


@pytest.mark.parametrize("device", DEVICES)
def test_an_ordinary_tensor_that_is_given_its_data_raises_and_does_not_crash(device):
    weight, plain = pair(device)
    plain.data = weight.data.clone()
    with pytest.raises(RuntimeError, match=r"other\.data\.copy_\(weight\)"):
        plain.sum()


def test_a_write_through_its_address_is_seen_and_spares_its_copies():
    weight, plain = pair("cpu", window=2**16)
    other, _ = copy.deepcopy(weight), weight.sum()
    ctypes.memset(weight.data_ptr(), 0, weight.nbytes)
    assert not weight.any()
    assert torch.equal(torch.from_dlpack(other.detach()), plain)


def test_a_cast_of_a_widened_weight_takes_no_memory():
    weight, plain = pair("cpu", window=2**16, dtype=torch.bfloat16)
    assert is_streamed(twice := weight.float().half())
    assert torch.equal(twice, plain.float().half())
