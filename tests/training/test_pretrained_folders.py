"""`load_weights` reads what `save_pretrained` wrote, also into a model on the meta device."""

import copy
import json
import shutil

import accelerate
import peft
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn

import lowmem
from lowmem._torch.tensors import is_streamed
from tests.support import assert_same_state, next_draws, peak_of, seed

TOKENS = torch.arange(3, 11).reshape(2, 4)
BATCH = {"input_ids": TOKENS, "labels": TOKENS}
INDEX = "model.safetensors.index.json"
SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}


def llama(kind=transformers.LlamaForCausalLM, **options):
    return kind(transformers.LlamaConfig(**SIZES | {"num_hidden_layers": 2} | options))


def tied():
    return llama(tie_word_embeddings=True)


def bert(kind=transformers.BertForMaskedLM):
    return kind(transformers.BertConfig(**SIZES, num_hidden_layers=1))


def gemma():
    return transformers.GemmaForCausalLM(
        transformers.GemmaConfig(**SIZES, num_hidden_layers=1, num_key_value_heads=1, head_dim=8)
    )


def mixtral():
    """Its experts are saved one by one, and merged as they load."""
    options = {"num_hidden_layers": 1, "num_key_value_heads": 1, "num_local_experts": 11}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**SIZES, **options))


def neox():
    """Its head has another name in the file."""
    return transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(**SIZES, num_hidden_layers=1))


def with_lora(model, **options):
    return peft.get_peft_model(model, peft.LoraConfig(**{"target_modules": ["q_proj"]} | options))


def built(make, device):
    with torch.device(device):
        return make()


def saved(model, folder):
    model.save_pretrained(folder, max_shard_size="100KB")
    return model.eval()


def logits(model):
    with torch.no_grad():
        return model.eval()(TOKENS).logits


def contents_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def values_of(model):
    return {name: each.to("cpu", copy=True) for name, each in model.state_dict().items()}


def assert_same_values(model, reference):
    torch.testing.assert_close(values_of(model), values_of(reference), rtol=0, atol=0)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("make", [tied, bert, gemma, mixtral, neox])
def test_a_folder_of_shards_gives_the_saved_model(make, device, tmp_path):
    reference, model = saved(make(), tmp_path), built(make, device)
    objects = [id(each) for _, each in model.named_parameters(remove_duplicate=False)]
    seed()
    draws = next_draws()
    seed()
    lowmem.load_weights(model, tmp_path)
    assert next_draws() == draws
    assert [id(each) for _, each in model.named_parameters(remove_duplicate=False)] == objects
    assert_same_values(model, reference)
    torch.testing.assert_close(dict(model.named_buffers()), dict(reference.named_buffers()), rtol=0, atol=0)
    torch.testing.assert_close(logits(model), logits(reference))
    assert is_streamed(model.get_input_embeddings().weight) == (device == "meta")


@settings(max_examples=15)
@given(st.data())
def test_any_layout_of_a_folder_loads(tmp_path_factory, data):
    def make():
        return nn.Sequential(nn.Linear(64, 65), nn.BatchNorm1d(65), nn.Linear(65, 64))

    folder, reference = tmp_path_factory.mktemp("folder"), make()
    stem, kind = data.draw(st.sampled_from([("model", "safetensors"), ("pytorch_model", "bin")]))
    dtype = data.draw(st.sampled_from([torch.float32, torch.bfloat16, torch.float64]))
    state = copy.deepcopy(reference).to(dtype).state_dict()
    if kind == "bin" and data.draw(st.booleans()):
        state["0.weight"] = state["0.weight"].T.contiguous().T
        state["2.weight"] = torch.cat([state["2.weight"]] * 2)[64:]
    places = {name: f"{stem}-{data.draw(st.integers(1, 3))}-of-3.{kind}" for name in state}
    for file in set(places.values()):
        shard = {name: each for name, each in state.items() if places[name] == file}
        (torch.save if kind == "bin" else save_file)(shard, folder / file)
    (folder / f"{stem}.{kind}.index.json").write_text(json.dumps({"weight_map": places}))
    model = built(make, data.draw(st.sampled_from(["cpu", "meta"])))
    lowmem.load_weights(model, folder)
    reference.load_state_dict(state)
    assert_same_values(model, reference)


def test_the_hubs_cache_loads_through_its_links(tmp_path):
    reference, snapshot = saved(tied(), tmp_path / "blobs"), tmp_path / "snapshots" / "abc"
    snapshot.mkdir(parents=True)
    for index, path in enumerate(list((tmp_path / "blobs").iterdir())):
        (snapshot / path.name).symlink_to(f"../../blobs/{path.rename(path.with_name(str(index))).name}")
    modified, model = snapshot.stat().st_mtime_ns, built(tied, "meta")
    lowmem.load_weights(model, snapshot)
    assert_same_values(model, reference)
    assert snapshot.stat().st_mtime_ns == modified
    with pytest.raises(lowmem.ConfigError, match="one of the folders in its snapshots"):
        lowmem.load_weights(model, tmp_path)


def test_a_base_models_prefix_may_come_or_go(tmp_path):
    whole = saved(bert(transformers.BertForPreTraining), tmp_path / "whole")
    base = bert(transformers.BertModel)
    with pytest.warns(lowmem.LowmemWarning, match="parts that BertModel lacks.*cls"):
        lowmem.load_weights(base, tmp_path / "whole")
    assert_same_state(base, whole.bert)
    with pytest.raises(lowmem.ConfigError, match=r"it lacks classifier.*only the model's base_model"):
        lowmem.load_weights(bert(transformers.BertForSequenceClassification), tmp_path / "whole")
    reference, model = tied(), tied()
    saved(reference.model, tmp_path / "base")
    lowmem.load_weights(model, tmp_path / "base")
    assert_same_state(model, reference)


def test_old_names_and_buffers_are_understood(tmp_path):
    reference, model = bert(), built(bert, "meta")
    state = {n.replace("LayerNorm.weight", "LayerNorm.gamma"): v for n, v in reference.state_dict().items()}
    old = ("embeddings.position_ids", "embeddings.token_type_ids", "encoder.layer.0.attention.masked_bias")
    torch.save(state | {f"bert.{name}": torch.ones(1) for name in old}, tmp_path / "pytorch_model.bin")
    lowmem.load_weights(model, tmp_path)
    torch.testing.assert_close(logits(model), logits(reference))


def test_a_diffusers_folder_with_a_variant_and_old_names(tmp_path):
    diffusers = pytest.importorskip("diffusers")

    def make():
        return diffusers.AutoencoderKL(block_out_channels=[32], norm_num_groups=8)

    reference, model = make(), built(make, "meta")
    reference.save_pretrained(tmp_path, variant="fp16")
    (file,) = tmp_path.glob("*.safetensors")
    save_file({name.replace(".to_q.", ".query."): v.clone() for name, v in load_file(file).items()}, file)
    lowmem.load_weights(model, tmp_path)
    assert_same_values(model, reference)
    reference.save_pretrained(tmp_path, variant="ema", max_shard_size="100KB")
    with pytest.raises(lowmem.ConfigError, match="several variants"):
        lowmem.load_weights(model, tmp_path)
    lowmem.load_weights(model := make(), next(tmp_path.glob("*.index.*")))
    assert_same_state(model, reference)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"target_modules": ["embed_tokens"], "modules_to_save": ["lm_head"]},
        {"init_lora_weights": "gaussian"},
    ],
)
def test_a_base_folder_loads_under_new_adapters(options, device, tmp_path):
    reference, model = saved(llama(), tmp_path), built(lambda: with_lora(llama(), **options), device)
    trained = [each for each in model.parameters() if each.requires_grad]
    lowmem.load_weights(model, tmp_path)
    torch.testing.assert_close(logits(model), logits(reference))
    model(**BATCH).loss.backward()
    assert sum(bool(each.grad.any()) for each in trained) >= len(trained) / 2


def test_adapters_that_cannot_be_right_are_refused(tmp_path):
    saved(llama(), tmp_path)
    with pytest.raises(lowmem.ConfigError, match=r"use_dora.*add the adapters afterwards"):
        lowmem.load_weights(with_lora(llama(), use_dora=True), tmp_path)
    config = peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[])
    model = built(lambda: peft.get_peft_model(llama(), config), "meta")
    with pytest.raises(lowmem.ConfigError, match=r"ia3_l.*Add adapters after load_weights"):
        lowmem.load_weights(model, tmp_path)
    assert all(each.is_meta for each in model.parameters())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_mapped_model_trains_saves_and_resumes_without_a_write_to_its_files(dtype, tmp_path):
    def trainer(model, *strategies):
        seed()
        saver = lowmem.SaveState(tmp_path / "saves", resume=True)
        return lowmem.Trainer(
            with_lora(model), strategies, train_data=[BATCH], callbacks=[saver], device="cpu"
        )

    def mapped():
        lowmem.load_weights(model := built(tied, "meta"), tmp_path / "base")
        return model

    saved(tied().to(dtype), tmp_path / "base")
    lowmem.load_weights(reference := tied(), tmp_path / "base")
    expected, files = trainer(reference).fit(epochs=3).losses, contents_of(tmp_path / "base")
    shutil.rmtree(tmp_path / "saves")
    first = trainer(mapped(), lowmem.OffloadWeights())
    first.fit(epochs=2)
    resumed = trainer(mapped(), lowmem.OffloadWeights())
    assert resumed.fit(epochs=3).losses == pytest.approx(expected)
    weights = [each for each in resumed.model.parameters() if is_streamed(each) and not each.requires_grad]
    assert not any(each.home.memory.is_writable for each in weights)
    with torch.no_grad():
        weights[0].add_(1)
    lowmem.save_weights(resumed.model, tmp_path / "w")
    lowmem.load_weights(first.model, tmp_path / "w")
    assert_same_values(first.model, resumed.model)
    assert contents_of(tmp_path / "base") == files


def test_a_large_weight_is_mapped_loaded_and_saved_in_little_memory(tmp_path):
    def make():
        return nn.Linear(2**12, 2**12, bias=False)

    reference, model, other = make(), built(make, "meta"), make()
    lowmem.save_weights(reference, tmp_path / "w")
    assert peak_of(lambda: lowmem.load_weights(model, tmp_path / "w")) < 2**16
    assert peak_of(lambda: lowmem.save_weights(model, tmp_path / "w")) <= reference.weight.nbytes / 2
    assert peak_of(lambda: lowmem.load_weights(other, tmp_path / "w")) <= reference.weight.nbytes / 4
    assert torch.equal(other.weight, reference.weight)


def test_tensors_that_only_a_constructor_knows_are_named(tmp_path):
    def make():
        model = nn.Linear(64, 64)
        model.register_buffer("mask", torch.ones(64), persistent=False)
        model.table = torch.arange(64)
        return model

    lowmem.save_weights(reference := make(), tmp_path / "w")
    model = built(make, "meta")
    with pytest.raises(lowmem.ConfigError, match=r"no values for table, mask.*init_empty_weights"):
        lowmem.load_weights(model, tmp_path / "w")
    assert model.weight.is_meta
    with accelerate.init_empty_weights():
        model = make()
    lowmem.load_weights(model, tmp_path / "w")
    assert_same_values(model, reference)


def test_a_mapped_file_keeps_its_values_when_it_is_replaced(tmp_path):
    lowmem.save_weights(reference := nn.Linear(64, 64), tmp_path / "w")
    with torch.device("meta"):
        lowmem.load_weights(model := nn.Linear(64, 64), tmp_path / "w")
    lowmem.save_weights(nn.Linear(64, 64), tmp_path / "w")
    inputs = torch.ones(1, 64)
    torch.testing.assert_close(model(inputs), reference(inputs))


def last_shard(folder):
    return max(folder.glob("*.safetensors"))


def listing(name):
    def edit(folder):
        index = json.loads((folder / INDEX).read_text())
        index["weight_map"]["model.norm.weight"] = name(folder)
        (folder / INDEX).write_text(json.dumps(index))

    return edit


def only(name):
    def replace(folder):
        shutil.rmtree(folder)
        folder.mkdir()
        (folder / name).write_text("{}")

    return replace


def untied():
    with accelerate.init_empty_weights():
        model = tied()
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.clone())
    return model


@pytest.fixture(scope="module")
def good_folder(tmp_path_factory):
    saved(llama(), folder := tmp_path_factory.mktemp("good"))
    return folder


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: last_shard(folder).unlink(), "lacks model-0.*download"),
        (lambda folder: last_shard(folder).write_bytes(last_shard(folder).read_bytes()[:-9]), "is damaged"),
        (lambda folder: last_shard(folder).write_text("version https://git-lfs.github.com/spec"), "lfs pull"),
        (lambda folder: (folder / INDEX).unlink(), "but not their index"),
        (lambda folder: (folder / INDEX).write_text('{"weight_map": {"a'), "not JSON with a weight_map"),
        (lambda folder: (folder / "model.safetensors").symlink_to("gone"), "link to a file that is gone"),
        (listing(lambda folder: None), "not JSON with a weight_map"),
        (listing(lambda folder: f"../{folder.name}/{last_shard(folder).name}"), "outside its folder"),
        (listing(lambda folder: str(last_shard(folder))), "outside its folder"),
        (listing(lambda folder: min(folder.glob("*.safetensors")).name), "different saves"),
        (only("adapter_config.json"), "holds a PEFT adapter"),
        (only("model_index.json"), "holds a pipeline"),
        (only("config.json"), "holds no model.safetensors"),
    ],
)
def test_a_bad_folder_is_refused_and_changes_nothing(spoil, message, good_folder, tmp_path):
    spoil(folder := shutil.copytree(good_folder, tmp_path / "folder"))
    model = llama()
    before = copy.deepcopy(model)
    with pytest.raises(lowmem.ConfigError, match=message):
        lowmem.load_weights(model, folder)
    assert_same_state(model, before)


@pytest.mark.parametrize(
    ("theirs", "ours", "message"),
    [
        (llama, lambda: llama(num_hidden_layers=1), "the model lacks model.layers.1"),
        (llama, lambda: with_lora(llama(num_hidden_layers=3)), r"it lacks .*layers\.2\.self_attn"),
        (llama, lambda: llama(vocab_size=65), "shapes differ"),
        (llama, tied, "different values for .* one tied weight"),
        (tied, untied, r"Call tie_weights\(\) first"),
    ],
)
def test_another_models_folder_is_refused(theirs, ours, message, tmp_path):
    saved(theirs(), tmp_path)
    with pytest.raises(lowmem.ConfigError, match=message):
        lowmem.load_weights(built(ours, "meta"), tmp_path)
