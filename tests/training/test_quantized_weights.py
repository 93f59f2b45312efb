"""Weights that are not plain tensors load as they were saved."""

import base64
import json
import warnings
from contextlib import suppress
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save
from torch import nn
from torch.utils._pytree import tree_map_only

import lowmem
from lowmem.training.saving.opaque_values import pack

pytestmark = pytest.mark.filterwarnings("ignore:.*(quantiz|TypedStorage|MatMul8bitLt)")
INPUTS = torch.linspace(-1, 1, 4 * 512).reshape(4, 512)
DATA = [(INPUTS, torch.ones(4, 1))]


@dataclass
class Settings:
    bits: int


class Wrapped(torch.Tensor):
    """A user's own subclass, which nothing has registered with torch.serialization."""

    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner):
        self.inner, self.settings = inner, Settings(8)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        result = func(*tree_map_only(cls, lambda each: each.inner, args), **(kwargs or {}))
        return cls(result) if func.__name__ in ("detach.default", "clone.default") else result

    __torch_function__ = torch._C._disabled_torch_function_impl


def wrapped():
    layer = nn.Linear(512, 256)
    layer.weight = nn.Parameter(Wrapped(layer.weight.detach()), requires_grad=False)
    return layer


def torchao():
    quantization = pytest.importorskip("torchao.quantization")
    layer = nn.Linear(512, 256).requires_grad_(False)
    quantization.quantize_(layer, quantization.Int8WeightOnlyConfig())
    return layer


def four_bit():
    layer = pytest.importorskip("bitsandbytes").nn.Linear4bit(512, 256, quant_type="nf4").to("cpu")
    layer.support_avx512bf16_for_cpu = True  # As on a CPU where it repacks its weight in eval mode.
    return layer


def eight_bit():
    return pytest.importorskip("bitsandbytes").nn.Linear8bitLt(512, 256, has_fp16_weights=False).to("cpu")


def dynamic():
    return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(512, 256)))


def model_with(base):
    return nn.Sequential(base().requires_grad_(False), nn.Linear(256, 1))


@pytest.mark.parametrize("base", [wrapped, torchao, four_bit, eight_bit, dynamic])
@pytest.mark.parametrize("is_used", [False, True], ids=["fresh", "used"])
def test_weights_load_into_another_model_of_their_kind(base, is_used, tmp_path):
    saved, other = model_with(base), model_with(base)
    trusted, weights = set(torch.serialization.get_safe_globals()), list(map(id, other.parameters()))
    if is_used:
        assert not torch.equal(other(INPUTS), saved(INPUTS))
    lowmem.save_weights(saved, tmp_path / "w")
    assert int.from_bytes((tmp_path / "w").read_bytes()[:8], "little") < 2000
    assert torch.equal(load_file(tmp_path / "w")["1.weight"], saved[1].weight)
    lowmem.load_weights(other, tmp_path / "w")
    assert torch.equal(other(INPUTS), saved(INPUTS))
    assert list(map(id, other.parameters())) == weights
    assert set(torch.serialization.get_safe_globals()) == trusted


@pytest.mark.parametrize("base", [wrapped, torchao, four_bit])
def test_a_file_from_torch_save_loads(base, tmp_path):
    saved, other = model_with(base), model_with(base)
    torch.save(saved.state_dict(), tmp_path / "w")
    lowmem.load_weights(other, tmp_path / "w")
    assert torch.equal(other(INPUTS), saved(INPUTS))


@pytest.mark.parametrize("base", [wrapped, torchao, four_bit, eight_bit])
def test_a_run_resumes_bit_for_bit(base, tmp_path):
    data = [(INPUTS, torch.ones(4, 1))]
    first, second = (lowmem.Trainer(model_with(base), loss_fn=F.mse_loss, device="cpu") for _ in range(2))
    first.fit(data)
    first.save(tmp_path)
    second.load(tmp_path)
    assert json.loads((tmp_path / "lowmem-run.json").read_text())["version"] == 2
    assert second.fit(data, epochs=3).losses == first.fit(data, epochs=3).losses


def plain():
    return nn.Linear(512, 256)


@pytest.mark.parametrize(("theirs", "ours"), [(plain, torchao), (torchao, plain), (wrapped, plain)])
def test_weights_of_another_kind_are_refused_and_change_nothing(theirs, ours, tmp_path):
    saved, other = (nn.Sequential(nn.Linear(512, 512), base()) for base in (theirs, ours))
    before = other(INPUTS)
    lowmem.save_weights(saved, tmp_path / "w")
    with pytest.raises(lowmem.ConfigError, match=r"1\.weight.*Nothing was loaded.*quantize the model"):
        lowmem.load_weights(other, tmp_path / "w")
    assert torch.equal(other(INPUTS), before)


def test_a_large_subclass_that_would_not_load_is_not_saved(tmp_path):
    model = wrapped()
    model.weight.origin = tmp_path
    with pytest.raises(lowmem.ConfigError, match=r"would not load safely.*Path"):
        lowmem.save_weights(model, tmp_path / "w")


def test_an_entry_that_the_model_saves_and_never_loads_warns(tmp_path):
    def make(scale):
        model = nn.Linear(2, 2)
        model.register_state_dict_post_hook(lambda _, state, *__: state.update(scale=torch.tensor(scale)))
        return model

    lowmem.save_weights(make(2.0), tmp_path / "w")
    lowmem.load_weights(make(2.0), tmp_path / "w")
    with pytest.warns(lowmem.LowmemWarning, match="saves scale, but"):
        lowmem.load_weights(make(3.0), tmp_path / "w")


@pytest.mark.parametrize("padding", [0, 10**8], ids=["small", "oversized"])
def test_a_file_of_format_1_loads(padding, tmp_path):
    saved, other, path = model_with(wrapped), model_with(wrapped), tmp_path / "w"
    tensors = saved.state_dict()
    encoded = base64.b64encode(pack({"0.weight": tensors.pop("0.weight")}).getvalue()).decode()
    content = save(tensors, {"format": "pt", "lowmem.other_entries": encoded})
    size = int.from_bytes(content[:8], "little")
    with path.open("wb") as file:
        file.write((size + padding).to_bytes(8, "little"))
        file.writelines([content[8 : 8 + size], b" " * padding, content[8 + size :]])
    lowmem.load_weights(other, path)
    assert torch.equal(other(INPUTS), saved(INPUTS))
    for end in (len(content) + padding - 1, 100):
        with path.open("r+b") as file:
            file.truncate(end)
        with pytest.raises(lowmem.ConfigError, match="is damaged"):
            lowmem.load_weights(other, path)


def between_trained_layers(base):
    return nn.Sequential(nn.Linear(512, 512), base().requires_grad_(False), nn.Linear(256, 1))


def gradient_of(model):
    return torch.autograd.grad(model.train()(INPUTS).sum(), model[0].weight, allow_unused=True)[0]


@pytest.mark.parametrize(
    "call",
    [
        lambda trainer, data: trainer.evaluate(data),
        lambda trainer, data: list(trainer.predict([INPUTS])),
        lambda trainer, data: trainer.fit(data, data, epochs=2),
    ],
    ids=["evaluate", "predict", "fit"],
)
def test_evaluation_leaves_four_bit_weights_fit_for_training(call):
    model = between_trained_layers(four_bit)
    weight, gradient = model[1].weight.data.clone(), gradient_of(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    call(lowmem.Trainer(model, loss_fn=F.mse_loss, optimizer=optimizer, device="cpu"), DATA)
    assert torch.equal(model[1].weight.data, weight)
    assert torch.equal(gradient_of(model), gradient)
    assert model[1].support_avx512bf16_for_cpu


def test_training_warns_of_weights_that_the_users_own_evaluation_repacked():
    model = between_trained_layers(four_bit).eval()
    with torch.no_grad(), suppress(RuntimeError):  # Another CPU has no kernel for the repacked weight.
        model(INPUTS)
    with warnings.catch_warnings(action="error"), pytest.raises(lowmem.LowmemWarning, match="repacked"):
        lowmem.Trainer(model, loss_fn=F.mse_loss, device="cpu").fit(DATA)


@pytest.mark.parametrize("base", [wrapped, torchao, four_bit, eight_bit])
def test_saves_share_quantized_weights(base, tmp_path):
    def trainer():
        saver = lowmem.SaveState(tmp_path, resume=True)
        return lowmem.Trainer(model_with(base), loss_fn=F.mse_loss, callbacks=[saver], device="cpu")

    trainer().fit(DATA, epochs=1)
    resumed, other = trainer(), model_with(base)
    resumed.fit(DATA, epochs=2)
    assert len({path.stat().st_ino for path in tmp_path.glob("*/frozen*")}) == 1
    assert all(path.stat().st_size < 2**14 for path in tmp_path.glob("*/weights*"))
    lowmem.load_weights(other, tmp_path)
    assert torch.equal(other(INPUTS), resumed.model(INPUTS))


@pytest.mark.parametrize("base", [torchao, four_bit, eight_bit, dynamic])
def test_trained_weights_load_whether_or_not_the_base_is_quantized(base, tmp_path):
    saved = model_with(base)
    lowmem.save_weights(saved, tmp_path / "w", trainable_only=True)
    assert load_file(tmp_path / "w").keys() == {"1.weight", "1.bias"}
    for other in [model_with(base)] + [model_with(plain)] * (base is not dynamic):
        lowmem.load_weights(other, tmp_path / "w")
        assert torch.equal(other[1].weight, saved[1].weight)
