from collections import namedtuple

import pytest
import timm
import torch
import transformers
from torch import nn
from torchvision import models

import lowmem
from lowmem import CheckpointBlocks
from lowmem.model.blocks import find_blocks, repeated_blocks
from tests import architectures
from tests.support import (
    assert_trains_as_plain,
    fingerprint,
    labelled,
    mlp,
    peak_of,
    squared_output,
    tiny_model,
    train,
    training_peak,
)


def names(model, blocks):
    name_of = {module: name for name, module in model.named_modules()}
    return ["+".join(name_of[module] for module in block.modules) for block in blocks]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("layer1", ["layer1"]),
        ("layer1.*", ["layer1.0", "layer1.1"]),
        ("layer[34]", ["layer3", "layer4"]),
        ("*.downsample", ["layer2.0.downsample", "layer3.0.downsample", "layer4.0.downsample"]),
        ("conv1..maxpool", ["conv1+bn1+relu+maxpool"]),
        ("layer1.0..layer1.1", ["layer1.0+layer1.1"]),
        ("layer1.*.conv1..bn1", ["layer1.0.conv1+layer1.0.bn1", "layer1.1.conv1+layer1.1.bn1"]),
        (models.resnet.BasicBlock, [f"layer{stage}.{index}" for stage in "1234" for index in "01"]),
        ("_forward_impl", [""]),
    ],
)
def test_names_resolve(name, expected):
    with torch.device("meta"):
        model = models.resnet18()
    assert names(model, find_blocks(model, name)) == expected


@tiny_model
@pytest.mark.parametrize(
    "blocks",
    [
        lambda model: ["conv1..maxpool", models.resnet.BasicBlock],
        lambda model: [[model.layer1, "layer2.*"]],
        lambda model: ["layer2", "layer2.*", "layer2.0.conv1..bn1"],
        lambda model: ["layer2.*.conv1..bn2"],
    ],
)
def test_named_blocks_train_as_plain(blocks):
    model, batch, _ = architectures.build("resnet")
    assert_trains_as_plain(model, [CheckpointBlocks(*blocks(model))], [batch] * 2)


def moe():
    config = transformers.MixtralConfig(
        hidden_size=16, num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=2, vocab_size=50
    )
    return transformers.MixtralForCausalLM(config)


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (models.resnet50, {"Bottleneck": 16}),
        (models.efficientnet_b0, {"MBConv": 16}),
        (models.densenet121, {"_DenseLayer": 58}),
        (models.vit_b_16, {"EncoderBlock": 12}),
        (lambda: timm.create_model("swin_tiny_patch4_window7_224"), {"SwinTransformerBlock": 12}),
        (lambda: timm.create_model("convnext_tiny"), {"ConvNeXtBlock": 18}),
        (architectures.t5, {"T5Block": 4}),
        (architectures.lora, {"LlamaDecoderLayer": 3}),
        (lambda: architectures.gpt2(n_layer=1), {"GPT2Block": 1}),
        (moe, {"MixtralDecoderLayer": 2}),
        (
            lambda: nn.Transformer(batch_first=True),
            {"TransformerEncoderLayer": 6, "TransformerDecoderLayer": 6},
        ),
    ],
)
def test_finds_repeated_blocks(build, expected):
    with torch.device("meta"):
        found = [type(block.modules[0]).__name__ for block in repeated_blocks(build())]
    assert {kind: found.count(kind) for kind in expected} == expected


def test_flat_layers_are_grouped_into_runs():
    def build():
        return mlp(depth=24, width=32), labelled(2048)

    assert training_peak(build, [CheckpointBlocks()]) < 0.5 * training_peak(build, [])


Pair = namedtuple("Pair", "left right")


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, inputs, *, mask=None, scale=1.0):
        hidden = self.linear(inputs["pair"].left * inputs["pair"].right).tanh() * mask * scale
        return {"pair": Pair(hidden.sin(), hidden.cos()), "extra": [None, "text", (hidden.sum(),)]}


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Branching() for _ in range(3))

    def encode(self, x):
        state = {"pair": Pair(x, x)}
        for block in self.blocks:
            state = block(state, mask=x > -1, scale=2.0)
        return state

    def forward(self, x):
        state = self.encode(x)
        return state["pair"].left + state["extra"][2][0]


@tiny_model
@pytest.mark.parametrize("blocks", [(), ("blocks",), ("encode",), ("encode", Branching), ("blocks.0..2",)])
def test_keywords_nested_outputs_and_methods(blocks):
    assert_trains_as_plain(Nested(), [CheckpointBlocks(*blocks)], [torch.randn(5, 8)] * 2, squared_output)


@pytest.mark.parametrize("build", [architectures.llama, architectures.lora])
def test_saves_as_much_as_transformers_own_checkpointing(build):
    def peak(strategies, stock=False):
        def run():
            model, ids = build(num_hidden_layers=8), torch.randint(50, (128, 64))
            if stock:
                model.gradient_checkpointing_enable()
            batch = {"input_ids": ids, "labels": ids}
            lowmem.Trainer(model, strategies, train_data=[batch], device="cpu").fit(max_steps=2)

        return peak_of(run)

    ours = peak([CheckpointBlocks("model.layers")])
    assert ours < 0.35 * peak([])
    assert ours < 1.05 * peak([], stock=True)


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ("layr1", r"nearest names are \['layer1'"),
        ("conv1..maxpol", "End it with one of .*'maxpool'"),
        ("maxpool..conv1", "not a later sibling"),
        ("..conv1", "matches no module"),
        ("train", "matches no module"),
        (nn.LSTM, "has no LSTM"),
        (nn.Linear(1, 1), "not part of this model"),
        (3, "does not name a block"),
        ([], "empty list"),
    ],
)
def test_bad_names(block, message):
    with torch.device("meta"):
        model = models.resnet18()
    before = fingerprint(model)
    with pytest.raises(lowmem.ConfigError, match=message):
        lowmem.apply(model, [CheckpointBlocks(block)])
    assert fingerprint(model) == before


def test_nothing_repeated():
    with pytest.raises(lowmem.ConfigError, match="found no blocks"):
        lowmem.apply(mlp(depth=1), [CheckpointBlocks()])


@pytest.mark.parametrize(
    ("block", "samples", "message"),
    [
        (nn.Linear, 2048, "single operation"),
        (nn.Tanh, 2048, "single operation"),
        ("forward", 2048, "whole model"),
        ("0..5", 2, "weights dominate"),
    ],
)
def test_warns_once_why_it_saves_nothing(block, samples, message):
    with pytest.warns(lowmem.LowmemWarning, match=message) as caught:
        train(mlp(width=256), [CheckpointBlocks(block)], [labelled(samples)] * 3)
    assert len(caught) == 1


def test_warns_of_a_block_that_never_runs():
    model = nn.ModuleDict({"used": mlp(), "unused": mlp()})
    with pytest.warns(lowmem.LowmemWarning, match="no part of the model was checkpointed"):
        train(model, [CheckpointBlocks("unused")], [torch.randn(4, 8)], lambda m, x: m["used"](x).sum())
