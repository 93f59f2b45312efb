import copy
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import lowmem
from lowmem import GradientAccumulation
from tests.support import assert_same_state, labelled, mlp, peak_of, seed, sgd, train_plainly


def trainer_for(model, strategies=(), **options):
    return lowmem.Trainer(
        model, strategies, loss_fn=F.cross_entropy, optimizer=sgd(model), device="cpu", **options
    )


class Notes(lowmem.Callback):
    def __init__(self):
        self.added = []

    def on_update(self, trainer):
        self.added.append(trainer.added_strategies)


def test_a_larger_batch_is_planned_for_before_it_runs_and_plans_are_kept():
    reference, data = mlp(6, 64), [labelled(size) for size in (100, 3000, 90, 3000)]
    model, notes = copy.deepcopy(reference), Notes()
    train_plainly(reference, data)
    assert peak_of(lambda: trainer_for(model, budget="2MiB", callbacks=[notes]).fit(data)) <= 2 * 2**20
    assert_same_state(model, reference, 1e-5)
    small, large = notes.added[:2]
    assert (small, bool(large), notes.added[2:]) == ([], True, [small, large])


def test_a_plan_may_change_in_the_middle_of_an_accumulated_update():
    reference, data = mlp(6, 64), [labelled(100), labelled(3000)]
    trainer = trainer_for(copy.deepcopy(reference), [GradientAccumulation(steps=2)], budget="4MiB")
    trainer.fit(data)
    train_plainly(reference, [[torch.cat(parts) for parts in zip(*data, strict=True)]])
    assert_same_state(trainer.model, reference, 1e-5)
    assert trainer.added_strategies


def test_the_example_batch_is_planned_for_and_too_little_fails_before_training():
    model = mlp(6, 64)
    before = copy.deepcopy(model)
    trainer = trainer_for(model, budget="700KiB", example_batch=labelled(20_000))
    with pytest.raises(lowmem.BudgetError, match=r"batch \d"):
        trainer.fit([labelled()])
    assert_same_state(model, before)
    with pytest.raises(lowmem.ConfigError, match="Pass budget"):
        trainer_for(model, example_batch=labelled())


def test_unfreezing_or_another_shape_of_the_same_size_is_planned_for():
    def loss(model, batch):
        return model(batch[0]).square().mean() + batch[1].mean()

    model, long, short = mlp(6, 64), torch.randn(4, 700, 8), torch.randn(4, 10, 8)
    trainer = lowmem.Trainer(model, forward_fn=loss, budget="3MiB", device="cpu")
    trainer.fit([(short, long)])
    assert not trainer.added_strategies
    assert peak_of(lambda: trainer.fit([(long, short)])) <= 3 * 2**20
    model[:-1].requires_grad_(False)
    trainer.fit()
    model.requires_grad_(True)
    assert peak_of(trainer.fit) <= 3 * 2**20


def test_a_loss_that_is_no_mean_is_never_split():
    model, batch = mlp(6, 64), (torch.randn(3000, 8), torch.randn(3000, 4))
    trainer = lowmem.Trainer(model, loss_fn=lambda a, b: F.mse_loss(a, b).sqrt(), budget="4MiB", device="cpu")
    trainer.fit([batch])
    assert [type(each) for each in trainer.added_strategies] not in ([], [GradientAccumulation])


def test_validation_keeps_to_the_budget():
    trainer, batch, scores = trainer_for(mlp(2, 256), budget="2MiB"), labelled(4000), {}
    trainer.fit([labelled()])
    assert peak_of(lambda: scores.update(trainer.evaluate([batch]))) < 2 * 2**20
    assert scores["loss"] == pytest.approx(
        F.cross_entropy(trainer.model(batch[0]), batch[1]).item(), rel=1e-5
    )


def convolutions():
    return nn.Sequential(nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 1, 3, padding=1))


def test_predict_keeps_to_the_budget():
    model, images, outputs = convolutions(), torch.randn(32, 1, 64, 64), []
    trainer = lowmem.Trainer(model, budget="8MiB", device="cpu")
    assert peak_of(lambda: outputs.extend(trainer.predict([images]))) <= 8 * 2**20
    torch.testing.assert_close(outputs, [model(images).detach()])


def test_predict_cuts_slabs_where_splitting_would_change_the_output():
    model, images, outputs = convolutions().append(nn.Softmax(dim=0)), torch.randn(32, 1, 64, 64), []
    trainer = lowmem.Trainer(model, budget="8MiB", device="cpu")
    assert peak_of(lambda: outputs.extend(trainer.predict([images]))) <= 8 * 2**20
    torch.testing.assert_close(outputs, [model(images).detach()])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_on_one_large_image_keeps_to_the_budget(mode):
    model, image, outputs = convolutions(), torch.randn(1, 1, 256, 256), []
    with lowmem.apply(model, budget="4MiB"), mode():
        assert peak_of(lambda: outputs.append(model(image))) <= 4 * 2**20
    torch.testing.assert_close(outputs, [model(image).detach()])


def test_validation_on_one_image_that_cannot_be_cut_says_that_it_does_not_fit():
    small, large = ([tuple(torch.randn(2, 1, 1, side, side))] for side in (16, 256))
    model = convolutions().insert(1, nn.Softmax(2)).insert(1, nn.Softmax(3))
    trainer = lowmem.Trainer(model, loss_fn=F.mse_loss, budget="4MiB", device="cpu")
    with pytest.warns(lowmem.LowmemWarning, match="over the budget of 4.0 MiB"):
        trainer.fit(small, large)


def test_a_function_of_the_users_is_split_where_nothing_else_fits():
    reference, data = mlp(2, 16, outputs=512), [(torch.randn(2000, 8), torch.randn(2000))] * 2

    def forward_fn(model, batch):
        return (model(batch[0]).tanh().sum(1) - batch[1]).square().mean()

    model = copy.deepcopy(reference)
    trainer = lowmem.Trainer(
        model, forward_fn=forward_fn, optimizer=sgd(model, 1e-4), budget="2MiB", device="cpu"
    )
    with pytest.warns(lowmem.LowmemWarning, match="only in micro-batches"):
        assert peak_of(lambda: trainer.fit(data)) <= 2 * 2**20
    train_plainly(reference, data, forward_fn, sgd(reference, 1e-4))
    assert_same_state(model, reference, 1e-5)


def test_a_run_with_a_budget_resumes_with_its_plans(tmp_path):
    data = [labelled(3000), labelled(2000)]

    def make(value):
        seed(value)
        return trainer_for(mlp(6, 64), budget="2MiB", train_data=data)

    unbroken, resumed = make(0), make(1)
    unbroken.fit(max_steps=1)
    unbroken.save(tmp_path)
    unbroken.fit(max_steps=3)
    resumed.load(tmp_path)
    resumed.fit(max_steps=3)
    assert_same_state(resumed.model, unbroken.model)


class RunsOut(TorchDispatchMode):
    """Raises once, as an allocator would, at a chosen call of an operator after `armed` is set."""

    def __init__(self, operator, call):
        super().__init__()
        self.operator, self.remaining, self.armed = operator, call, False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if self.armed and func.overloadpacket.__name__ == self.operator:
            self.remaining -= 1
            if self.remaining == 0:
                raise RuntimeError(
                    "DefaultCPUAllocator: can't allocate memory: you tried to allocate 1 bytes"
                )
        return func(*args, **(kwargs or {}))


class Arms(lowmem.Callback):
    def __init__(self, fault):
        self.fault = fault

    def on_fit_start(self, trainer):
        self.fault.armed = True


def noisy_network():
    blocks = [
        nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.Tanh(), nn.Dropout(0.2)) for _ in range(4)
    ]
    return nn.Sequential(nn.Linear(8, 64), *blocks, nn.Linear(64, 4))


@pytest.mark.filterwarnings("ignore:.*changes what this model learns")
@pytest.mark.parametrize(("operator", "steps"), [("tanh", 1), ("tanh_backward", 1), ("tanh_backward", 2)])
def test_running_out_repeats_the_same_update_under_a_tighter_plan(operator, steps):
    data, strategies = [labelled(500) for _ in range(4)], [GradientAccumulation(steps=2)] * (steps - 1)
    reference, fault = noisy_network(), RunsOut(operator, 7)
    trainer = trainer_for(copy.deepcopy(reference), strategies, budget="1GiB", callbacks=[Arms(fault)])
    seed()
    expected = trainer_for(reference, strategies).fit(data).losses
    seed()
    with fault, pytest.warns(lowmem.LowmemWarning, match="ran out of memory") as caught:
        trainer.fit(data)
    assert sum("ran out" in str(each.message) for each in caught) == 1
    assert trainer.added_strategies
    assert trainer.history.losses == pytest.approx(expected, rel=1e-5)
    assert_same_state(trainer.model, reference, 1e-5)


def test_an_update_that_is_half_made_is_never_repeated():
    model, fault = mlp(), RunsOut("addcdiv_", 3)
    trainer = lowmem.Trainer(
        model, loss_fn=F.cross_entropy, budget="1GiB", callbacks=[Arms(fault)], device="cpu"
    )
    with fault, pytest.raises(RuntimeError, match="middle of an update"):
        trainer.fit([labelled()])


def test_without_a_budget_the_error_says_what_filled_memory_and_the_fix():
    fault = RunsOut("tanh_backward", 1)
    with fault, pytest.raises(RuntimeError, match=r'(?s)allocate memory.*activations \d.*budget="auto"'):
        trainer_for(mlp(), callbacks=[Arms(fault)]).fit([labelled(2000)])


UNDER_A_LIMIT = """
import copy, resource, psutil, torch, lowmem
from tests.support import *

torch.set_num_threads(1)
reference, batch = mlp(12, 256), labelled(20_000)
model = copy.deepcopy(reference)
train_plainly(reference, [batch] * 2)
options = {"train_data": [batch], "forward_fn": classify, "optimizer": sgd(model), "device": "cpu"}
lowmem.Trainer(model, **options)
limit = psutil.Process().memory_info().data + 200 * 2**20
resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
try:
    lowmem.Trainer(model, **options).fit()
except RuntimeError as error:
    print(error, *error.__notes__)
lowmem.Trainer(model, budget="auto", **options).fit(max_steps=2)
assert_same_state(model, reference, 1e-5)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_DATA to hold")
def test_auto_finishes_under_a_real_limit_at_which_plain_training_dies():
    variables = os.environ | {"MALLOC_MMAP_THRESHOLD_": "65536"}
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    done = subprocess.run(
        [sys.executable, "-c", UNDER_A_LIMIT], env=variables, cwd=root, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "can't allocate memory" in done.stdout
    assert 'budget="auto"' in done.stdout


@pytest.mark.cuda
def test_auto_respects_a_gpus_share():
    model, batch = mlp(24, 32), labelled(100_000)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(250 * 2**20 / torch.cuda.mem_get_info()[1])
    try:
        trainer = lowmem.Trainer(model, loss_fn=F.cross_entropy, budget="auto", device="cuda")
        assert len(trainer.fit([batch], max_steps=2).losses) == 2
        assert trainer.added_strategies
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
