import dataclasses
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import TensorDataset

import lowmem
from lowmem.base.devices import CPU
from lowmem.model.footprint import bytes_on, other_modules

NAMED, UNNAMED = nn.Linear(2, 2), nn.Linear(2, 2)


def two_layers():
    return nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))


class Distiller:
    def __init__(self, teacher):
        self.parts = {"teacher": (teacher,)}

    def __call__(self, model, batch):
        return model(batch) - self.parts["teacher"][0](batch)


@pytest.mark.parametrize(
    "reaching",
    [
        lambda teacher: lambda model, batch: teacher(batch),
        lambda teacher: lambda model, batch, other=teacher: other(batch),
        lambda teacher: torch.no_grad()(lambda model, batch: teacher(batch)),
        lambda teacher: partial(F.mse_loss, teacher),
        lambda teacher: Distiller(teacher),
        lambda teacher: Distiller(teacher).__call__,
        lambda teacher: [teacher[0], teacher.forward],
    ],
)
def test_the_outermost_module_is_found_however_code_holds_it(reaching):
    teacher = two_layers()
    assert other_modules(two_layers(), [None, reaching(teacher)]) == [teacher]


def test_only_a_global_that_the_code_names_is_found():
    assert other_modules(two_layers(), [lambda model, batch: NAMED(batch)]) == [NAMED]


def test_what_the_model_hides_from_its_modules_is_found_also_under_strategies():
    model, listed, hooked = two_layers(), two_layers(), two_layers()
    model[1].hidden = [listed, model[0], model, nn.ReLU()]
    model[0].register_forward_hook(lambda module, args, output: hooked(output))
    with lowmem.apply(model, [lowmem.CheckpointBlocks(nn.Linear)]):
        assert set(other_modules(model, [model])) == {listed, hooked}


def test_a_module_around_the_model_gives_its_other_children():
    model, teacher = two_layers(), two_layers()
    system = nn.ModuleDict({"student": model, "teacher": teacher})
    assert other_modules(model, [lambda _, batch: system["teacher"](batch)]) == [teacher]


@dataclasses.dataclass
class Record:
    x: torch.Tensor

    def __post_init__(self):
        self.again = self.x, self


class Slotted:
    __slots__ = ("unset", "x")

    def __init__(self, x):
        self.x = x


@pytest.mark.parametrize(
    "holding",
    [
        lambda x: x,
        lambda x: {"a": [x, x.T, x[2:], x[:, :3]], "b": "text"},
        lambda x: (x[:6], x[4:]),
        lambda x: x[None].expand(50, 10, 10),
        lambda x: SimpleNamespace(inner=SimpleNamespace(x=x), source=TensorDataset(torch.ones(1000))),
        Record,
        Slotted,
    ],
)
def test_any_batch_counts_its_memory_once(holding):
    x = torch.ones(10, 10)
    assert bytes_on(CPU, holding(x)) == bytes_on(CPU, holding(x), x) == 400


def test_a_view_of_a_dataset_counts_as_its_own_size():
    data = torch.ones(1000, 100)
    assert bytes_on(CPU, data[10:12], data[500:501]) == 1200
    assert bytes_on(CPU, data[:, :2]) == 8000


def test_a_module_counts_its_weights_buffers_and_tensor_attributes():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.LazyLinear(4))
    model[1].weight, model[1].masks = model[0].weight, [torch.ones(100)]
    model[0].weight.grad = torch.ones(4, 4)
    assert bytes_on(CPU, model, model[0]) == 4 * (16 + 4 + 4) + (4 * 16 + 8) + 400


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_packed_sparse_and_meta_tensors():
    assert bytes_on(CPU, pack_sequence([torch.ones(3, 2), torch.ones(2, 2)])) == 5 * 2 * 4 + 3 * 8
    assert bytes_on(CPU, torch.eye(100).to_sparse()) == 100 * (4 + 2 * 8)
    assert bytes_on(CPU, torch.eye(100).to_sparse_csr()) == 100 * (4 + 8) + 101 * 8
    assert bytes_on(CPU, nn.Linear(100, 100, device="meta")) == 0
    assert bytes_on(torch.device("meta"), nn.Linear(100, 100, device="meta")) == 4 * 10_100


@pytest.mark.long
def test_quantized_weights_count_their_codes_and_scales():
    import bitsandbytes
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    eight = nn.Sequential(nn.Linear(256, 256, bias=False))
    quantize_(eight, Int8WeightOnlyConfig())
    assert 256 * (256 + 4) <= bytes_on(CPU, eight) <= 256 * (256 + 12)

    four = bitsandbytes.nn.Linear4bit(256, 256, bias=False, quant_type="nf4").to("cpu")
    state = four.weight.quant_state
    parts = four.weight, state.absmax, state.code, state.offset, state.state2.absmax, state.state2.code
    assert bytes_on(CPU, four) == bytes_on(CPU, four.weight) == sum(each.nbytes for each in parts)


@pytest.mark.long
def test_graphs_and_medical_images():
    geometric, monai = pytest.importorskip("torch_geometric.data"), pytest.importorskip("monai.data")
    graph = geometric.Data(x=torch.ones(100, 10), edge_index=torch.zeros(2, 50, dtype=torch.long))
    assert bytes_on(CPU, graph) == 4800
    assert bytes_on(CPU, geometric.Batch.from_data_list([graph, graph])) == pytest.approx(11_200, abs=200)
    assert bytes_on(CPU, {"image": monai.MetaTensor(torch.ones(1, 10, 10))}) == 400 + 4 * 4 * 8


@pytest.mark.cuda
def test_on_cuda_it_agrees_with_the_allocator():
    before = torch.cuda.memory_allocated()
    model = nn.Sequential(nn.Linear(30, 7), nn.BatchNorm1d(7)).cuda()
    batch = torch.ones(5, 30, device="cuda"), torch.ones(1000)
    assert bytes_on(torch.device("cuda"), model, batch) == torch.cuda.memory_allocated() - before
    assert bytes_on(CPU, model, batch) == 4000
