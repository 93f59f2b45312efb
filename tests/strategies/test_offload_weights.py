"""OffloadWeights trains as the plain loop does, while the device holds only a window of the weights."""

import copy
import gc
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations

import lowmem
from lowmem._torch.tensors import is_streamed
from lowmem.model.footprint import bytes_on
from tests import architectures
from tests.support import (
    DEVICES,
    assert_same_state,
    classify,
    labelled,
    mlp,
    seed,
    tiny_model,
    train,
    train_plainly,
)

pytestmark = tiny_model
SMALL, MIB = lowmem.OffloadWeights(window="64KiB"), 2**20
IN_BACKWARD, STATE, BLOCKS = lowmem.StepInBackward(), lowmem.OffloadOptimizer(), lowmem.CheckpointBlocks()


def adamw(model, **options):
    return torch.optim.AdamW(model.parameters(), lr=1e-2, eps=1e-3, **options)


def on(device, batch):
    if isinstance(batch, dict):
        return {name: each.to(device) for name, each in batch.items()}
    return tuple(each.to(device) for each in batch)


def clipped_loop(model, batches, forward_fn, optimizer, every=1):
    for index, batch in enumerate(batches, 1):
        (forward_fn(model, batch) / every).backward()
        if index % every == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()


def tied_decoder():
    sizes = {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 300, "num_hidden_layers": 2}
    model = architectures.llama(**sizes, tie_word_embeddings=True, pad_token_id=5, use_cache=False)
    return model, architectures.tokens(masked=False, classes=300), architectures.own_loss


class Unusual(nn.Module):
    """Reads weights outside their modules' calls, through parametrizations, and more than once."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(200, 64, padding_idx=3, scale_grad_by_freq=True)
        self.unused, self.shared = nn.Linear(64, 64), nn.Linear(64, 64)
        self.normed = parametrizations.weight_norm(nn.Linear(64, 80))
        self.spectral = parametrizations.spectral_norm(nn.Linear(80, 64))
        self.attention, self.recurrent = nn.MultiheadAttention(64, 2), nn.GRU(64, 64)
        self.positions = nn.Parameter(torch.randn(100, 64))

    def forward(self, ids):
        x = self.table(ids) + self.positions[: len(ids)]
        x = self.shared(self.spectral(self.normed(self.shared(x).tanh())))
        x = self.recurrent(self.attention(x, x, x)[0])[0]
        return x.to(self.table.weight.device) @ self.table.weight.T + self.shared.weight.norm()


def unusual():
    return Unusual(), (torch.randint(8, (12,)), torch.randint(200, (12,))), classify


def diffusion():
    import diffusers

    blocks = {
        "down_block_types": ("DownBlock2D", "AttnDownBlock2D"),
        "up_block_types": ("AttnUpBlock2D", "UpBlock2D"),
    }
    model = diffusers.UNet2DModel(8, 4, 4, **blocks, block_out_channels=(32, 32), layers_per_block=1)
    batch = torch.randn(2, 4, 8, 8), torch.tensor([3, 500])
    return model, batch, lambda model, batch: F.mse_loss(model(*batch).sample, batch[0])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("job", "others"),
    [
        (tied_decoder, [BLOCKS, lowmem.ChunkedLoss(4), IN_BACKWARD, STATE]),
        (tied_decoder, [lowmem.GradientAccumulation(micro_batch_size=2), STATE]),
        (unusual, []),
        (unusual, [IN_BACKWARD]),
        (diffusion, [BLOCKS, IN_BACKWARD, STATE]),
    ],
)
def test_it_makes_the_plain_loops_clipped_updates(job, others, device):
    model, batch, forward_fn = job()
    reference, parameters = copy.deepcopy(model).to(device), list(model.parameters())
    with torch.backends.cudnn.flags(allow_tf32=False):
        clipped_loop(reference, [on(device, batch)] * 2, forward_fn, adamw(reference))
        options = {"max_grad_norm": 0.1, "device": device}
        train(model, [SMALL, *others], [batch] * 2, forward_fn, adamw(model), **options)
    assert_same_state(model, reference, 2e-5)
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert sum(map(is_streamed, parameters)) > 3


class Homemade(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        for weight in self.param_groups[0]["params"]:
            average = self.state[weight].setdefault("average", torch.zeros_like(weight))
            weight.data = weight.data - average.lerp_(weight.grad, 0.5)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "optimizer",
    [lambda model: adamw(model, fused=True), lambda model: Homemade(model.parameters())],
    ids=["fused", "homemade"],
)
def test_a_loop_of_ones_own_may_accumulate_clip_and_go_on_afterwards(optimizer, device):
    model, batch, forward_fn = tied_decoder()
    reference, batches = copy.deepcopy(model).to(device), [on(device, batch)] * 2
    for each in (reference, model):
        stepping = optimizer(each)
        with lowmem.apply(each, [SMALL]) if each is model else nullcontext():
            each.to(device)  # A host moves the model when it begins.
            clipped_loop(each, batches * 2, forward_fn, stepping, every=2)
        clipped_loop(each, batches, forward_fn, stepping, every=2)
    assert_same_state(model, reference, 2e-5)
    assert is_streamed(model.lm_head.weight)


@pytest.mark.parametrize("device", DEVICES)
def test_evaluation_generation_and_saving_work_during_and_after(device, tmp_path):
    model, batch, _ = tied_decoder()
    reference, ids = copy.deepcopy(model).to(device).eval(), batch["input_ids"][:1].to(device)
    options = {"max_new_tokens": 3, "do_sample": False, "attention_mask": torch.ones_like(ids)}
    with lowmem.apply(model.eval(), [SMALL], device=device), torch.inference_mode():
        assert torch.equal(model.generate(ids, **options), reference.generate(ids, **options))
    assert model.device == reference.device
    model.save_pretrained(tmp_path)
    assert_same_state(type(model).from_pretrained(tmp_path).to(device), reference)
    reference.lm_head.weight.data.mul_(2)
    model.load_state_dict(reference.state_dict())
    torch.testing.assert_close(model(ids).logits, reference(ids).logits)


def peak_on(device, run):
    gc.collect()
    with lowmem.measure(device) as memory:
        run()
    return memory.peak_bytes


def wide_tables():
    model = nn.Sequential(nn.Embedding(8192, 128), nn.Linear(128, 128), nn.Linear(128, 8192))
    return model, tuple(torch.randint(8192, (2, 8)))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("other", [IN_BACKWARD, lowmem.GradientAccumulation(micro_batch_size=4)], ids=repr)
def test_the_device_never_holds_a_large_weight_its_gradient_or_its_state(other, device):
    train_plainly(mlp().to(device), [on(device, labelled())])  # cuBLAS takes its workspaces.
    (model, batch), strategies = wide_tables(), [lowmem.OffloadWeights(window="1MiB"), STATE, other]
    options = {"optimizer": adamw(model), "max_grad_norm": 1.0, "device": device}
    assert (
        peak_on(device, lambda: train(model, strategies, [batch] * 2, **options))
        < 0.9 * model[0].weight.nbytes
    )


@pytest.mark.usefixtures("without_onednn")
@pytest.mark.parametrize("device", DEVICES)
def test_autocast_keeps_no_copy_of_the_weights(device):
    model, batch = mlp(24, 256), on(device, labelled(2))
    reference = copy.deepcopy(model).to(device)

    def backward(model):
        with torch.autocast(device, torch.bfloat16):
            loss = classify(model, batch)
        loss.backward()

    backward(reference)
    with lowmem.apply(model, [lowmem.OffloadWeights(window="1MiB")], device=device):
        assert peak_on(device, lambda: backward(model)) < 2 * MIB  # The copies would take 3.
    for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
        assert torch.equal(ours.grad, theirs.grad)


@pytest.mark.parametrize("device", DEVICES)
def test_a_frozen_teacher_leaves_the_device_too(device):
    student, teacher = mlp(2, 64), mlp(4, 128).to(device).eval()

    def distil(model, batch):
        with torch.no_grad():
            target = teacher(batch[0]).softmax(1)
        return F.cross_entropy(model(batch[0]), target)

    reference, batches = copy.deepcopy(student).to(device), [on(device, labelled())] * 2
    train_plainly(reference, batches, distil)
    train(student, [lowmem.OffloadWeights()], batches, distil, device=device)
    assert is_streamed(teacher[2].weight)
    assert_same_state(student, reference, 1e-6)


def test_blocks_and_a_share_choose_what_leaves_and_the_rest_comes_back():
    def streamed_under(strategies):
        lowmem.Trainer(model, strategies, forward_fn=classify, device="cpu").fit([labelled()])
        return [index for index, layer in enumerate(model) if any(map(is_streamed, layer.parameters()))]

    model = mlp(9, 64)
    model[14].requires_grad_(False)
    assert streamed_under([lowmem.OffloadWeights("2..6")]) == [2, 4, 6]
    assert streamed_under([lowmem.OffloadWeights(share=0.375)]) == [2, 10, 14]
    assert streamed_under([]) == []


def quantized_by_torchao():
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(base := mlp(3, 256).requires_grad_(False), quantization.Int8WeightOnlyConfig())
    return base


def quantized_by_bitsandbytes():
    linear = pytest.importorskip("bitsandbytes").nn.Linear4bit
    return nn.Sequential(nn.Linear(8, 256), linear(256, 1024), nn.Tanh(), linear(1024, 256)).to("cpu")


@pytest.mark.parametrize("build", [quantized_by_torchao, quantized_by_bitsandbytes])
def test_quantized_weights_stream_and_are_saved(build, tmp_path):
    def with_adapter():
        seed()
        return nn.Sequential(nn.Linear(8, 8), build())

    model, reference, batches = with_adapter(), with_adapter(), [labelled()] * 2
    kinds = [type(each) for each in model.parameters()]
    before = lowmem.profile(model, batches[0], forward_fn=classify, device="cpu").breakdown["weights"]
    assert train(model, [SMALL], batches) == pytest.approx(train_plainly(reference, batches))
    assert all(map(isinstance, model.parameters(), kinds))
    assert bytes_on(torch.device("cpu"), model) < 0.3 * before
    lowmem.save_weights(model.to("cpu"), tmp_path / "weights.safetensors")
    lowmem.load_weights(loaded := with_adapter(), tmp_path / "weights.safetensors")
    for each in (loaded, copy.deepcopy(model)):
        torch.testing.assert_close(each(batches[0][0]), reference(batches[0][0]))


def test_a_full_disk_is_found_before_anything_moves(monkeypatch):
    model = mlp(4, 128)
    monkeypatch.setattr("shutil.disk_usage", lambda _: type("Usage", (), {"free": 300_000}))
    with pytest.raises(lowmem.LowmemError, match=r"Offloading needs 384 KiB.*directory="):
        train(model, [SMALL], [labelled()])
    assert not any(map(is_streamed, model.parameters()))


@pytest.mark.parametrize(
    ("options", "words"),
    [({"share": 0}, "above 0"), ({"window": "1KiB"}, "at least"), ({"directory": 3}, "folder's path")],
)
def test_bad_arguments_are_explained(options, words):
    with pytest.raises(lowmem.ConfigError, match=words):
        lowmem.OffloadWeights(**options)


def test_a_model_without_values_is_sent_to_load_weights():
    with torch.device("meta"):
        model = mlp(4, 128)
    with pytest.raises(lowmem.ConfigError, match="load_weights"):
        train(model, [SMALL], [labelled()], device="cpu")


@pytest.mark.filterwarnings("error::lowmem.LowmemWarning")
def test_it_warns_where_nothing_can_move():
    with pytest.warns(lowmem.LowmemWarning, match="no weight that it can move"):
        train(mlp(), [SMALL], [labelled()])


@pytest.mark.parametrize("device", DEVICES)
def test_a_state_dict_goes_on_following_weights_that_leave_and_come_back(device):
    model, batches = mlp(3, 128).to(device), [labelled()]
    live, row = model.state_dict(), model[2].weight.data[5]
    for strategies in ([SMALL], []):
        lowmem.Trainer(model, strategies, forward_fn=classify, device=device).fit(batches)
        torch.testing.assert_close(live, model.state_dict(), rtol=0, atol=0)
        assert torch.equal(row, model[2].weight[5])
