"""Reports count the other modules that a step calls, and the tensors in any kind of batch."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import lowmem
from lowmem.base.samples import split_evenly
from tests.support import assert_same_state, hook_counts, long_cases, sgd

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
REPORTS = [lowmem.profile, lowmem.estimate]
WIDE = 4 * 128 * 1024  # The bytes of a wide layer's weight.


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(128, 1024, bias=False), nn.Linear(1024, 128, bias=False))
        self.decoder = nn.Linear(128, 1024, bias=False)

    def encode(self, x):
        return self.encoder(x)


def student():
    return nn.Linear(128, 128, bias=False)


def distilling(teacher):
    def forward(model, x):
        with torch.no_grad():
            target = teacher(x)
        return F.mse_loss(model(x), target)

    return forward


def weights_in(report, forward_fn, device="cpu", model=None, **options):
    found = report(model or student(), torch.randn(4, 128), forward_fn=forward_fn, device=device, **options)
    return found.breakdown["weights"] - 4 * 128 * 128


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("report", REPORTS)
def test_a_module_counts_only_if_the_step_calls_it(report, device):
    vae, unused = Autoencoder().to(device), Autoencoder().to(device)
    before, hooks = copy.deepcopy(vae), hook_counts(vae, sgd(vae))

    def forward(model, x, sampling=False):
        return unused.encode(x) if sampling else F.mse_loss(model(x), vae.encode(x))

    assert weights_in(report, forward, device) == 3 * WIDE
    assert_same_state(vae, before)
    assert hook_counts(vae, sgd(vae)) == hooks
    assert all(type(each) is nn.Parameter and each.grad is None for each in vae.parameters())


@pytest.mark.parametrize("report", REPORTS)
def test_the_peak_with_a_teacher_is_that_of_a_plain_loop(report):
    with lowmem.measure("cpu") as plain:
        model, forward, x = student(), distilling(Autoencoder().encode), torch.randn(4, 128)
        optimizer = sgd(model)
        for _ in range(2):
            forward(model, x).backward()
            optimizer.step()
            optimizer.zero_grad()
    found = report(model, x, forward_fn=forward, optimizer=optimizer, device="cpu")
    assert found.peak_bytes == pytest.approx(plain.peak_bytes, rel=0.02)


@pytest.mark.parametrize("report", REPORTS)
def test_what_is_shared_or_trained_counts_once(report):
    model, other = student(), Autoencoder().encoder
    assert weights_in(report, distilling(nn.Sequential(*other, copy.copy(model))), model=model) == 2 * WIDE
    optimizer = sgd(nn.ModuleList([model, other]))
    forward = lambda model, x: other(model(x)).sum()  # noqa: E731
    assert weights_in(report, forward, model=model, optimizer=optimizer) == 2 * WIDE


@pytest.mark.skipif(torch.__version__ < "2.14", reason="an older Adam may count steps on the meta device")
def test_a_teacher_on_the_meta_device_is_estimated():
    with torch.device("meta"):
        assert weights_in(lowmem.estimate, distilling(Autoencoder().encoder)) == 2 * WIDE


def compiled_in_place(module):
    module.compile(backend="eager")
    return module


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "convert", [torch.jit.script, *long_cases(partial(torch.compile, backend="eager"), compiled_in_place)]
)
@pytest.mark.parametrize("report", REPORTS)
def test_a_scripted_or_compiled_teacher_counts(report, convert):
    assert weights_in(report, distilling(convert(Autoencoder().encoder))) == 2 * WIDE


@pytest.mark.cuda
def test_a_teacher_on_the_host_takes_nothing_of_the_gpu():
    teacher = Autoencoder().encoder
    assert weights_in(lowmem.profile, distilling(lambda x: teacher(x.cpu()).cuda()), "cuda") == 0


def test_compare_and_plan_count_a_teacher():
    job = {"forward_fn": distilling(Autoencoder().encode), "device": "cpu"}
    assert lowmem.compare(student(), torch.randn(4, 128), {"a": []}, **job)["a"].peak_bytes > 3 * WIDE
    assert lowmem.plan(student(), torch.randn(4, 128), "1GiB", **job).peak_bytes > 3 * WIDE


class Graph:
    """Like torch_geometric's, it is callable and moves in place."""

    def __init__(self, x):
        self.store = {"x": x}

    def __call__(self):
        return iter(self.store)

    def to(self, device):
        self.store["x"] = self.x.to(device)
        return self

    @property
    def x(self):
        return self.store["x"]


def geometric(x):
    data = pytest.importorskip("torch_geometric.data")
    return data.Batch.from_data_list([data.Data(x=half) for half in x.chunk(2)])


def medical(x):
    return Graph(pytest.importorskip("monai.data").MetaTensor(x))


@pytest.mark.parametrize(
    ("device", "home"),
    [("cpu", "cpu"), *(pytest.param("cuda", at, marks=pytest.mark.cuda) for at in ("cpu", "cuda"))],
)
@pytest.mark.parametrize("holding", [Graph, *long_cases(geometric, medical)])
@pytest.mark.parametrize("report", REPORTS)
def test_any_batch_object_counts_and_stays_as_it_was(report, holding, device, home):
    graph = holding(torch.ones(1024, 128)).to(home)
    x = graph.x
    found = report(
        student(), graph, forward_fn=lambda model, each: model(each.x.mul_(2)).sum(), device=device
    )
    assert found.breakdown["batch"] == pytest.approx(WIDE, rel=0.02)
    assert graph.x is x
    assert x.eq(1).all()


def test_a_graph_is_not_repeated_in_each_micro_batch():
    with pytest.raises(lowmem.ConfigError, match="holds a Graph"):
        split_evenly((Graph(torch.ones(8, 2)), torch.ones(8)), 4)
