import copy
import json
import random
import shutil
import subprocess
import sys
import warnings
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler

import lowmem
from tests.support import assert_same_state, labelled, mlp, peak_of, seed, tiny_model
from tests.training.runs import Average, Noisy, StopAt, build, network, with_table

ROOT = Path(__file__).parents[2]
pytestmark = tiny_model


def assert_same_run(resumed, unbroken):
    assert_same_state(resumed.model, unbroken.model)
    assert resumed.history.losses == unbroken.history.losses
    timeless = [[{**epoch, "seconds": 0} for epoch in each.history.epochs] for each in (resumed, unbroken)]
    assert timeless[0] == timeless[1]
    torch.testing.assert_close(
        *(each.optimizer.state_dict()["state"] for each in (resumed, unbroken)), rtol=0, atol=0
    )


def assert_resumes(make, path, step, epochs=3):
    unbroken = make(0)
    unbroken.fit(epochs=epochs)
    draws = torch.rand(1), random.random(), np.random.rand()
    broken = make(0)
    broken.fit(max_steps=step)
    broken.save(path)
    resumed = make(1)
    resumed.load(path)
    assert resumed.step == step
    resumed.fit(epochs=epochs)
    assert_same_run(resumed, unbroken)
    assert (torch.rand(1), random.random(), np.random.rand()) == draws


@settings(max_examples=12)
@given(st.integers(1, 5), st.integers(3, 7), st.integers(1, 2), st.booleans(), st.booleans())
def test_resumes_bit_for_bit_from_any_update(tmp_path_factory, step, size, steps, own_generator, drop_last):
    def make(seed):
        strategies = [lowmem.GradientAccumulation(steps=steps, micro_batch_size=2)]
        generator = torch.Generator().manual_seed(seed) if own_generator else None
        return build(seed, strategies, batch_size=size, generator=generator, drop_last=drop_last)

    assert_resumes(make, tmp_path_factory.mktemp("run"), step)


class Stream(IterableDataset):
    def __iter__(self):
        dataset = Noisy()
        return (dataset[index] for index in random.sample(range(22), 22))


def weighted():
    return DataLoader(Noisy(), 5, sampler=WeightedRandomSampler(range(1, 23), 22))


@pytest.mark.parametrize(
    "data",
    [
        lambda: DataLoader(Noisy(), 5, shuffle=True, num_workers=1),
        lambda: DataLoader(
            list(zip(Noisy().inputs, Noisy().classes, strict=True)),
            5,
            True,
            num_workers=1,
            persistent_workers=True,
        ),
        lambda: DataLoader(Stream(), 5),
        lambda: [(Noisy().inputs[i::5], Noisy().classes[i::5]) for i in range(5)],
        weighted,
    ],
    ids=["random workers", "persistent workers", "stream", "list", "weighted"],
)
@pytest.mark.parametrize("step", [1, 3, 4])
def test_resumes_on_any_kind_of_data(data, step, tmp_path):
    assert_resumes(lambda seed: build(seed, data=data()), tmp_path, step)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.NAdam])
def test_half_resumes_with_its_state_in_the_same_dtypes(dtype, optimizer, tmp_path):
    assert_resumes(
        partial(build, strategies=[lowmem.Half(dtype)], optimizer=optimizer), tmp_path, 4, epochs=2
    )


def test_skipped_batches_are_not_loaded(tmp_path):
    trainer = build()
    trainer.fit(max_steps=2)
    trainer.save(tmp_path)
    dataset = Noisy()
    resumed = build(data=DataLoader(dataset, 5, shuffle=True))
    resumed.load(tmp_path)
    resumed.fit()
    assert dataset.reads == 2


@pytest.mark.parametrize("every_steps", [None, 1, 3])
@pytest.mark.parametrize("step", [3, 4])
def test_every_save_of_save_state_resumes(every_steps, step, tmp_path):
    def make(seed, *callbacks):
        average = Average()
        generator = torch.Generator().manual_seed(seed)
        return build(seed, callbacks=[*callbacks, average], generator=generator), average

    unbroken, expected = make(0)
    unbroken.fit(epochs=3)
    make(0, lowmem.SaveState(tmp_path, every_steps=every_steps, keep=None), StopAt(step))[0].fit(epochs=3)
    for save in tmp_path.iterdir():
        resumed, average = make(1)
        resumed.load(save)
        resumed.fit(epochs=3)
        assert_same_run(resumed, unbroken)
        assert torch.equal(average.weight, expected.weight)


@pytest.mark.skipif(sys.platform != "linux", reason="forks and sends SIGKILL")
def test_a_run_killed_at_any_moment_ends_with_the_unbroken_weights(tmp_path):
    moments = [*range(1, 62, 2), 0]
    command = [sys.executable, "-m", "tests.training.runs", tmp_path, *map(str, moments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True)
    codes = done.stdout.split()
    assert codes.count("-9") > 15
    assert set(codes) == {"-9", "0"}, done.stderr
    assert "damaged" not in done.stderr
    unbroken = with_table(build())
    unbroken.fit(epochs=4)
    torch.testing.assert_close(
        load_file(tmp_path / "final.safetensors"), unbroken.model.state_dict(), rtol=0, atol=0
    )


@pytest.mark.parametrize(
    "before", [[], [lowmem.Half(torch.bfloat16)], [lowmem.Autocast(torch.float16)]], ids=repr
)
@pytest.mark.parametrize("after", [[lowmem.CheckpointSequential()], [lowmem.Half()]], ids=repr)
def test_loads_under_other_strategies(before, after, tmp_path):
    first = build(strategies=before)
    first.fit(max_steps=3)
    first.save(tmp_path)
    second = build(1, after)
    second.load(tmp_path)
    moments = [each.optimizer.state[each.model[0].weight]["exp_avg"].float() for each in (first, second)]
    torch.testing.assert_close(*moments, rtol=0.01, atol=1e-6)
    first.fit(max_steps=4)
    assert len(second.fit(max_steps=4).losses) == 4
    torch.testing.assert_close(
        second.model[0].weight.float(), first.model[0].weight.float(), rtol=0, atol=0.02
    )


def test_state_keeps_dtypes_that_load_state_dict_would_cast(tmp_path):
    first, second = build(), build(1)
    first.fit(max_steps=1)
    extra = {"codes": torch.ones(16, 8, dtype=torch.uint8), "wide": torch.ones(16, 8).double()}
    first.optimizer.state[first.model[0].weight].update(extra)
    first.save(tmp_path)
    second.load(tmp_path)
    torch.testing.assert_close(
        second.optimizer.state[second.model[0].weight], first.optimizer.state[first.model[0].weight]
    )


def test_loss_module_prompt_lbfgs_and_plateau_are_saved(tmp_path):
    class Scaled(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.rand(()))

        def forward(self, output, target):
            return F.cross_entropy(output * self.scale, target)

    data = [labelled(), labelled()]

    def make(value, with_prompt):
        seed(value)
        model, loss, prompt = mlp(), Scaled(), torch.randn(8, requires_grad=True)
        optimizer = torch.optim.LBFGS([*model.parameters(), prompt if with_prompt else loss.scale], 0.1, 2)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
        how = (
            {"forward_fn": lambda m, b: F.cross_entropy(m(b[0] + prompt), b[1])}
            if with_prompt
            else {"loss_fn": loss}
        )
        return lowmem.Trainer(
            model,
            train_data=data,
            val_data=data,
            optimizer=optimizer,
            scheduler=scheduler,
            device="cpu",
            **how,
        )

    for with_prompt in (False, True):
        assert_resumes(partial(make, with_prompt=with_prompt), tmp_path, 5, epochs=4)


def test_another_batch_size_resumes_at_the_same_sample(tmp_path):
    first = build(strategies=[], data=DataLoader(Noisy(24), 4))
    first.fit(max_steps=4)
    first.save(tmp_path)
    dataset = Noisy(24)
    second = build(strategies=[], data=DataLoader(dataset, 8))
    second.load(tmp_path)
    second.fit()
    assert (dataset.reads, second.step) == (8, 5)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-9])


def flip(path):
    content = bytearray(path.read_bytes())
    content[-30] ^= 1
    path.write_bytes(content)


def make_newer(path):
    path.write_text(json.dumps({**json.loads(path.read_text()), "version": 3}))


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        *[(f"{part}*", truncate, "bytes, and .* were written") for part in ("weights", "optimizer", "state")],
        ("optimizer*", flip, "has changed"),
        ("state*", Path.unlink, "is missing"),
        ("*.json", truncate, "cut short"),
        ("*.json", lambda path: path.write_text('{"format": "other"}'), "not lowmem's"),
        ("*.json", Path.unlink, "not a saved run"),
        ("*.json", make_newer, "version 3.*Upgrade lowmem"),
    ],
)
def test_a_bad_save_is_refused_and_changes_nothing(name, damage, message, tmp_path):
    first = build()
    first.fit(max_steps=2)
    first.save(tmp_path)
    damage(next(tmp_path.glob(name)))
    second = build(1, [lowmem.Half()])
    before = copy.deepcopy(second.model)
    with pytest.raises(lowmem.ConfigError, match=message):
        second.load(tmp_path)
    assert_same_state(second.model, before)
    assert second.step == 0


def test_a_run_that_does_not_fit_is_refused(tmp_path):
    build().save(tmp_path)
    wider = network()
    wider[4] = nn.Linear(16, 5)
    before = copy.deepcopy(wider)
    with pytest.raises(lowmem.ConfigError, match=r"4.weight \(\(4, 16\) in the file, \(5, 16\) in the model"):
        lowmem.Trainer(wider, device="cpu").load(tmp_path)
    assert_same_state(wider, before)
    with pytest.raises(lowmem.ConfigError, match="saved with AdamW, and this run has SGD"):
        build(optimizer=torch.optim.SGD).load(tmp_path)
    with (
        pytest.warns(lowmem.LowmemWarning, match="goes on with its own, which has reached 0.01"),
        pytest.warns(lowmem.LowmemWarning, match="scheduler StepLR, and this run has None"),
    ):
        lowmem.Trainer(network(), device="cpu").load(tmp_path)


@contextmanager
def files_limited_to(size):
    resource = pytest.importorskip("resource")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("room", [500, 2000, 9000], ids=["weights", "optimizer", "state"])
def test_a_save_that_runs_out_of_room_leaves_the_one_before(room, tmp_path):
    trainer = build()
    trainer.fit(max_steps=1)
    trainer.save(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    trainer.fit(max_steps=2)
    with pytest.raises(lowmem.LowmemError, match=r"Cannot save.*intact"), files_limited_to(room):
        trainer.save(tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    trainer.save(tmp_path)
    assert len(list(tmp_path.iterdir())) == len(before)


def test_resume_passes_over_a_damaged_save_but_never_starts_again(tmp_path):
    unbroken = build(callbacks=[lowmem.SaveState(tmp_path)])
    unbroken.fit(epochs=3)
    older, latest = sorted(tmp_path.iterdir())
    truncate(next(latest.glob("weights*")))
    resumed = build(1, callbacks=[lowmem.SaveState(tmp_path, resume=True, keep=None)])
    with pytest.warns(lowmem.LowmemWarning, match=f"{latest.name} is damaged"):
        resumed.fit(epochs=3)
    assert_same_run(resumed, unbroken)
    shutil.rmtree(max(tmp_path.iterdir()))
    truncate(next(older.glob("state*")))
    with (
        warnings.catch_warnings(action="ignore"),
        pytest.raises(lowmem.ConfigError, match=r"No save .* is whole"),
    ):
        build(callbacks=[lowmem.SaveState(tmp_path, resume=True)]).fit()


def test_keep_deletes_only_this_runs_own_files(tmp_path):
    build(callbacks=[lowmem.SaveState(tmp_path)]).fit()
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "000000-step-0").mkdir()
    trainer = build(callbacks=[lowmem.SaveState(tmp_path, keep=1)])
    trainer.fit()
    (tmp_path / "000002-step-3" / "plot.png").write_text("mine")
    trainer.fit(epochs=4)
    kept = ["000000-step-0", "000001-step-3", "000002-step-3", "000005-step-12", "notes.txt"]
    assert sorted(path.name for path in tmp_path.iterdir()) == kept
    assert [path.name for path in (tmp_path / "000002-step-3").iterdir()] == ["plot.png"]


def test_state_that_would_not_load_is_refused_before_training(tmp_path):
    class Holds(lowmem.Callback):
        def state_dict(self):
            return {"path": tmp_path, "fine": np.float64(1)}

    trainer = build(callbacks=[Holds(), lowmem.SaveState(tmp_path)])
    with pytest.raises(lowmem.ConfigError, match=r"state of Holds cannot be saved.*Path\)"):
        trainer.fit()
    assert trainer.step == 0


def test_saving_and_loading_copy_one_tensor_at_most(tmp_path):
    def make():
        return lowmem.Trainer(mlp(9, 256), train_data=[labelled()], loss_fn=F.cross_entropy, device="cpu")

    trainer, largest = make(), 256 * 256 * 4
    trainer.fit()
    assert peak_of(lambda: trainer.save(tmp_path)) < largest / 2
    weights = sum(weight.nbytes for weight in trainer.model.parameters())
    assert peak_of(lambda: make().load(tmp_path)) <= 3 * weights + largest


def test_the_saved_run_of_format_1_opens_and_trains_on():
    """Written by `build(callbacks=[Average()])` after `fit(max_steps=4)`. It must never be written again."""
    fixture = ROOT / "tests/fixtures/run-format-1"
    trainer = build(1, callbacks=[average := Average()])
    trainer.load(fixture)
    assert (trainer.step, trainer.epoch, len(trainer.history.losses)) == (4, 1, 4)
    assert average.weight.shape == (16, 8)
    unbroken = build()
    unbroken.fit(epochs=2)
    trainer.fit(epochs=2)
    assert trainer.history.losses == pytest.approx(unbroken.history.losses, rel=2e-3)
    assert_same_state(trainer.model, unbroken.model, 2e-3)


def test_a_save_of_format_1_resumes_in_the_first_call_that_it_has_not_passed():
    trainer = build(1, callbacks=[Average()])
    trainer.load(ROOT / "tests/fixtures/run-format-1")
    with pytest.warns(lowmem.LowmemWarning, match="fit did nothing"):
        trainer.fit(DataLoader(Noisy(), 2), epochs=1)
    trainer.fit(epochs=2)
    unbroken = build()
    unbroken.fit(epochs=2)
    assert trainer.history.losses == pytest.approx(unbroken.history.losses, rel=2e-3)


@pytest.mark.cuda
@pytest.mark.parametrize("devices", [("cuda", "cpu"), ("cpu", "cuda"), ("cuda", "cuda")])
def test_state_loads_on_another_device(devices, tmp_path):
    data = [labelled(), labelled()]
    first, second = (
        lowmem.Trainer(mlp(), train_data=data, loss_fn=F.cross_entropy, device=d) for d in devices
    )
    first.fit(max_steps=1)
    first.save(tmp_path)
    second.load(tmp_path)
    assert second.fit(epochs=2).losses == pytest.approx(first.fit(epochs=2).losses, rel=1e-3)
