import copy
import io
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn

import lowmem
from tests import architectures
from tests.support import assert_same_state, fingerprint, mlp, peak_of
from tests.training.test_resume import files_limited_to


@pytest.mark.parametrize("name", ["gpt2", "t5", "resnet"])
def test_weights_load_without_lowmem_and_with_it(name, tmp_path):
    saved, plainly, ours = (architectures.build(name)[0] for _ in range(3))
    lowmem.save_weights(saved.to(memory_format=torch.channels_last), tmp_path / "new" / "w.safetensors")
    plainly.load_state_dict(load_file(tmp_path / "new" / "w.safetensors"))
    before = fingerprint(ours)
    lowmem.load_weights(ours, tmp_path / "new" / "w.safetensors")
    assert_same_state(plainly, saved)
    assert_same_state(ours, saved)
    assert fingerprint(ours) == before


def test_a_tied_weight_needs_only_one_of_its_names(tmp_path):
    saved, other = architectures.gpt2(), architectures.gpt2()
    saved.save_pretrained(tmp_path)
    lowmem.load_weights(other, tmp_path / "model.safetensors")
    assert_same_state(other, saved)


def prefixed(state, prefix):
    return {prefix + name: tensor for name, tensor in state.items()}


WRITERS = {
    "safetensors": lambda state, path: save_file(prefixed(state, "module."), path),
    "torch": torch.save,
    "ddp": lambda state, path: torch.save(prefixed(state, "module."), path),
    "compiled": lambda state, path: torch.save({"model": prefixed(state, "_orig_mod.")}, path),
    "lightning": lambda state, path: torch.save({"epoch": 3, "state_dict": prefixed(state, "model.")}, path),
    "legacy": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
}


def tells_offsets():
    torch.save(torch.ones(1), file := io.BytesIO())
    file.seek(0)
    return torch.load(file, map_location="meta").untyped_storage()._checkpoint_offset is not None


@pytest.mark.parametrize("kind", WRITERS)
def test_other_files_load_one_tensor_at_a_time(kind, tmp_path):
    saved, other = mlp(9, 256), mlp(9, 256)
    WRITERS[kind](saved.state_dict(), tmp_path / "file")
    peak = peak_of(lambda: lowmem.load_weights(other, tmp_path / "file"))
    assert_same_state(other, saved)
    if peak > 256 * 256 * 4 and kind != "legacy" and not tells_offsets():
        pytest.skip("this torch does not tell where a tensor lies in its file, so the file is mapped whole")
    assert peak <= 256 * 256 * 4 or kind == "legacy"


def test_a_file_from_a_gpu_loads_without_one(tmp_path, monkeypatch):
    saved, other = mlp(), mlp()
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
        torch.save(saved.state_dict(), tmp_path / "gpu.pt")
    lowmem.load_weights(other, tmp_path / "gpu.pt")
    assert_same_state(other, saved)


@given(
    st.lists(st.integers(0, 3), max_size=3),
    st.sampled_from(
        [torch.bfloat16, torch.float64, torch.bool, torch.int8, torch.complex64, torch.complex128]
    ),
    st.sampled_from([lowmem.save_weights, lambda model, path: torch.save(model.state_dict(), path)]),
)
def test_any_buffer_survives(tmp_path_factory, shape, dtype, save):
    def make():
        module = nn.Linear(1, 1)
        strided = (5 * torch.randn(*shape, 3)).to(dtype)[..., 1]
        module.register_buffer("odd", strided.permute(tuple(reversed(range(len(shape))))))
        return module

    saved, other, path = make(), make(), tmp_path_factory.mktemp("weights") / "file"
    save(saved, path)
    lowmem.load_weights(other, path)
    assert_same_state(other, saved)


def test_extra_state_and_lazy_modules(tmp_path):
    class Counts(nn.Module):
        seen = 0

        def get_extra_state(self):
            return {"seen": self.seen}

        def set_extra_state(self, state):
            self.seen = state["seen"]

    saved, other = nn.Sequential(nn.Linear(3, 2), Counts()), nn.Sequential(nn.LazyLinear(2), Counts())
    saved[1].seen = 7
    lowmem.save_weights(saved, tmp_path / "w")
    lowmem.load_weights(other, tmp_path / "w")
    assert other[1].seen == 7
    assert torch.equal(other[0].weight, saved[0].weight)


class RunsCode:
    def __reduce__(self):
        return pytest.fail, ("code from the file ran",)


def cut(write):
    def write_half(path):
        write(mlp().state_dict(), path)
        path.write_bytes(path.read_bytes()[:-200])

    return write_half


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@pytest.mark.parametrize(
    ("write", "message"),
    [
        (cut(save_file), "is damaged"),
        (cut(torch.save), "is damaged"),
        (lambda path: path.write_text("<html>Not found</html>"), "is damaged"),
        (lambda path: path.write_bytes(b""), "is damaged"),
        (lambda path: None, "No such file"),
        (lambda path: torch.save([1, 2], path), "no weights by name"),
        (lambda path: torch.save({"state_dict": RunsCode()}, path), "could run code"),
        (lambda path: path.write_bytes(pickle.dumps(RunsCode())), "is damaged|could run code"),
        (lambda path: lowmem.save_weights(mlp(outputs=5), path), r"shapes differ for 8.*\(5,"),
        (lambda path: lowmem.save_weights(mlp(depth=3), path), "it lacks 8.weight, 8.bias"),
        (lambda path: lowmem.save_weights(mlp(depth=5), path), "the model lacks 10"),
    ],
)
def test_a_bad_file_is_refused_and_changes_nothing(write, message, tmp_path):
    model = mlp()
    before = copy.deepcopy(model)
    write(tmp_path / "file")
    with pytest.raises(lowmem.ConfigError, match=message):
        lowmem.load_weights(model, tmp_path / "file")
    assert_same_state(model, before)


def test_a_failed_save_leaves_the_earlier_file(tmp_path):
    lowmem.save_weights(mlp(), tmp_path / "w")
    before = (tmp_path / "w").read_bytes()
    with pytest.raises(lowmem.LowmemError, match="Cannot save"), files_limited_to(1000):
        lowmem.save_weights(mlp(), tmp_path / "w")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]
