"""What stands in for the parts that an older torch lacks, run on any torch."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import lowmem
from lowmem._torch import saved_tensors, shape_rules
from lowmem.base import graph
from lowmem.saved_tensors import pack_chain
from tests.support import assert_trains_as_plain, labelled, mlp, tiny_model, training_peak


@pytest.fixture(autouse=True)
def as_on_an_older_torch(monkeypatch):
    monkeypatch.setattr(pack_chain, "_HAS_NODE_HOOK", False)
    monkeypatch.setattr(saved_tensors, "_TORCH_SHOWS", False)


def test_compression_finds_the_operations_by_itself():
    def build():
        return mlp(12, 32, activation=lambda: nn.Sequential(nn.ReLU(), nn.Dropout())), labelled(2048)

    strategies = [lowmem.CompressActivations()]
    assert training_peak(build, strategies) < 0.7 * training_peak(build, [])
    model, batch = build()
    assert_trains_as_plain(model, strategies, [batch, batch])


@tiny_model
@pytest.mark.parametrize("whose", ["torch", "lowmem"])
def test_looking_at_a_checkpoint_does_not_recompute_it(whose):
    model, calls = nn.Sequential(mlp(2)), []
    model[0][1].register_forward_hook(lambda *_: calls.append(1))
    x = torch.randn(600, 8)
    with lowmem.apply(model, [lowmem.CheckpointBlocks("0")] if whose == "lowmem" else []):
        output = model(x) if whose == "lowmem" else checkpoint(model, x, use_reentrant=False)
        loss = output.square().sum()
        saved = [each for node in graph.upstream(loss.grad_fn) for each in saved_tensors.saved_by(node)]
        assert len(calls) == 1
        assert any(each.data is output and each.unpack_hook is None for each in saved)
        assert any(each.unpack_hook is not None for each in saved)
        loss.backward()
    assert len(calls) == 2


@pytest.mark.parametrize("options", [(), (None, False), (None, True, False)])
def test_fused_attention_has_the_shapes_of_the_kernel(options):
    layer, x = nn.MultiheadAttention(8, 2).requires_grad_(False), torch.randn(3, 5, 8)
    operator = torch.ops.aten._native_multi_head_attention.default
    arguments = (x, x, x, 8, 2, *layer.parameters(), *options)
    ours, real = shape_rules._RULES[operator](*arguments), operator(*arguments)
    assert [getattr(each, "shape", None) for each in ours] == [getattr(each, "shape", None) for each in real]
