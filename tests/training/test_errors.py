"""After an error or a SIGTERM, the next fit does the right thing."""

import copy
import signal

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

import lowmem
from lowmem.training import signals
from tests.support import assert_same_state, labelled, mlp, seed, sgd

SAMPLES = list(zip(*labelled(22), strict=True))


class Fuse:
    """Raises at the given counts of calls."""

    def __init__(self, *counts):
        self.counts, self.calls = counts, 0

    def __call__(self, *_):
        self.calls += 1
        if self.calls in self.counts:
            raise OSError("a hiccup")


class Indexed(Dataset):
    def __init__(self, fuse):
        self.fuse = fuse

    def __len__(self):
        return len(SAMPLES)

    def __getitem__(self, index):
        self.fuse()
        return SAMPLES[index]


class Streamed(IterableDataset):
    def __init__(self, fuse):
        self.samples = Indexed(fuse)

    def __iter__(self):
        return (self.samples[index] for index in torch.randperm(len(SAMPLES)))


DATA = {
    "shuffled": lambda fuse: DataLoader(Indexed(fuse), 5, shuffle=True),
    "own generator": lambda fuse: DataLoader(
        Indexed(fuse), 5, True, generator=torch.Generator().manual_seed(1)
    ),
    "stream": lambda fuse: DataLoader(Streamed(fuse), 5),
}


def fit_through_errors(make_data, steps, place=None, counts=(), epochs=2):
    seed()
    fuses = {name: Fuse(*counts * (name == place)) for name in ("loader", "forward", "backward", "callback")}
    model, callback = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 4)), lowmem.Callback()
    model[2].register_forward_hook(fuses["forward"])
    model[0].weight.register_hook(fuses["backward"])
    callback.on_update = callback.on_epoch_end = fuses["callback"]
    trainer = lowmem.Trainer(
        model,
        [lowmem.GradientAccumulation(steps=steps)] * (steps > 1),
        train_data=make_data(fuses["loader"]),
        loss_fn=F.cross_entropy,
        optimizer=sgd(model),
        callbacks=[callback],
        device="cpu",
    )
    for _ in counts:
        with pytest.raises(OSError, match="hiccup"):
            trainer.fit(epochs=epochs)
    trainer.fit(epochs=epochs)
    return trainer


@pytest.mark.filterwarnings("ignore:.*BatchNorm")
@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize(
    ("place", "moments"),
    [
        ("loader", [(1,), (8, 30), (18, 19), (22,), (23,)]),
        ("forward", [(1,), (2, 7), (5,)]),
        ("backward", [(3, 4), (5,)]),
        ("callback", [(1, 2), (3,)]),
    ],
)
def test_after_an_error_the_run_ends_as_an_unbroken_one(data, steps, place, moments):
    unbroken = fit_through_errors(DATA[data], steps)
    for counts in moments:
        retried = fit_through_errors(DATA[data], steps, place, counts)
        assert retried.history.losses == unbroken.history.losses, counts
        assert_same_state(retried.model, unbroken.model)


@pytest.mark.filterwarnings("ignore:.*BatchNorm")
@pytest.mark.parametrize("counts", [(2,), (3, 5), (5,)])
def test_an_iterator_gives_the_batches_of_an_open_window_again(counts):
    def make_data(fuse):
        return iter(DataLoader(Indexed(fuse), 5))

    unbroken = fit_through_errors(make_data, 3, epochs=1)
    assert_same_state(fit_through_errors(make_data, 3, "backward", counts, epochs=1).model, unbroken.model)


def test_an_iterator_that_raised_does_not_lose_batches_in_silence():
    with pytest.raises(lowmem.ConfigError, match="Pass a new one"):
        fit_through_errors(lambda fuse: (each for each in DATA["shuffled"](fuse)), 1, "loader", (8,), 1)
    with pytest.warns(lowmem.LowmemWarning, match="the batch that failed may be left out"):
        fit_through_errors(lambda fuse: iter(DATA["shuffled"](fuse)), 1, "loader", (8,), 1)


def test_a_save_after_an_error_holds_the_open_windows_batches(tmp_path):
    def make(fuse):
        seed()
        options = {"train_data": DATA["shuffled"](fuse), "loss_fn": F.cross_entropy, "device": "cpu"}
        return lowmem.Trainer(mlp(), [lowmem.GradientAccumulation(steps=2)], **options)

    (unbroken := make(Fuse())).fit()
    with pytest.raises(OSError, match="hiccup"):
        (broken := make(Fuse(18))).fit()
    broken.save(tmp_path)
    (resumed := make(Fuse())).load(tmp_path)
    resumed.fit()
    assert_same_state(resumed.model, unbroken.model)


@pytest.fixture
def signalled(monkeypatch):
    """Gives a function that trains until a signal comes."""

    def fit_until(number):
        callback = lowmem.Callback()
        callback.on_update = lambda _: signal.raise_signal(number)
        trainer = lowmem.Trainer(mlp(), loss_fn=F.cross_entropy, callbacks=[callback], device="cpu")
        assert not trainer.interrupted
        assert len(trainer.fit([labelled()] * 3).losses) == 1
        return trainer

    monkeypatch.setattr(signals, "_terminations", [])
    defaults = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
    before = {number: signal.signal(number, handler) for number, handler in defaults.items()}
    yield fit_until
    for number, handler in before.items():
        signal.signal(number, handler)


def test_after_sigterm_every_fit_exits_until_the_script_has_asked(signalled):
    first = signalled(signal.SIGTERM)
    second = lowmem.Trainer(mlp(), loss_fn=F.cross_entropy, device="cpu")
    before = copy.deepcopy(second.model)
    assert not second.interrupted
    for trainer in (second, first):
        with pytest.raises(SystemExit) as stop:
            trainer.fit([labelled()])
        assert stop.value.code == 143
    assert_same_state(second.model, before)
    assert first.interrupted
    assert second.fit([labelled()]).losses


def test_ctrl_c_and_a_sigterm_that_the_script_handles_do_not_stick(signalled):
    signalled(signal.SIGINT)
    signal.signal(signal.SIGTERM, lambda *_: None)
    signalled(signal.SIGTERM)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signalled(signal.SIGINT)
