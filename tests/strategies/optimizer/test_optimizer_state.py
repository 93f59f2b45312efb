"""OffloadOptimizer and QuantizeOptimizer. Offloading's exactness is held in test_step_in_backward.py."""

import copy
import io
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_digits
from torch import nn, optim
from torch.utils.data import DataLoader, TensorDataset

import lowmem
from lowmem import Half, OffloadOptimizer, QuantizeOptimizer, StepInBackward
from lowmem.storage import eight_bit
from tests.cuda.support import gpu, simulated_only
from tests.support import (
    assert_same_state,
    flat,
    labelled,
    mlp,
    peak_of,
    seed,
    tiny_model,
    train,
    train_plainly,
)
from tests.training.test_resume import files_limited_to

SETS = [
    [StepInBackward()],
    [OffloadOptimizer()],
    [QuantizeOptimizer()],
    [OffloadOptimizer(), QuantizeOptimizer(), StepInBackward()],
    [Half(torch.bfloat16), OffloadOptimizer(), StepInBackward()],
    [Half(), QuantizeOptimizer()],
]


def trainer_for(strategies, value=0, make_optimizer=optim.AdamW, width=210):
    seed(0)
    data = [labelled(4) for _ in range(4)]
    seed(value)
    model = mlp(2, width)
    optimizer = make_optimizer(model.parameters(), lr=0.003)
    return lowmem.Trainer(
        model, strategies, train_data=data, loss_fn=F.cross_entropy, optimizer=optimizer, device="cpu"
    )


def state_bytes(optimizer):
    return sum(value.nbytes for state in optimizer.state.values() for value in state.values())


@pytest.mark.parametrize("strategies", SETS, ids=repr)
def test_resumes_bit_for_bit(strategies, tmp_path):
    unbroken, broken, resumed = trainer_for(strategies), trainer_for(strategies), trainer_for(strategies, 1)
    unbroken.fit(max_steps=4)
    broken.fit(max_steps=2)
    broken.save(tmp_path)
    resumed.load(tmp_path)
    assert state_bytes(resumed.optimizer) == state_bytes(broken.optimizer)
    resumed.fit(max_steps=4)
    assert_same_state(resumed.model, unbroken.model)


@pytest.mark.parametrize("strategies", SETS, ids=repr)
def test_resumes_bit_for_bit_in_an_own_loop(strategies):
    data, models = [labelled(4)] * 2, [mlp(2, 210), mlp(2, 210)]
    first, second = (optim.AdamW(model.parameters()) for model in models)
    with lowmem.apply(models[0], strategies, optimizer=first, loss_fn=F.cross_entropy) as runner:
        list(map(runner.step, data))
        torch.save([each.state_dict() for each in (models[0], first, runner)], file := io.BytesIO())
        list(map(runner.step, data))
    with lowmem.apply(models[1], strategies, optimizer=second, loss_fn=F.cross_entropy) as runner:
        saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        for owner, state in zip((models[1], second, runner), saved, strict=True):
            owner.load_state_dict(state)
        list(map(runner.step, data))
    assert_same_state(*models)


@pytest.mark.parametrize("strategies", SETS[1:5], ids=repr)
@pytest.mark.parametrize("direction", [1, -1], ids=["added", "removed"])
@pytest.mark.parametrize("through_a_file", [False, True])
def test_state_carries_over_when_strategies_change(strategies, direction, through_a_file, tmp_path):
    plain = trainer_for([])
    start = flat(plain.model.parameters())
    plain.fit(max_steps=4)
    before, after = ([], strategies)[::direction]
    trainer = trainer_for(before)
    trainer.fit(max_steps=2)
    if through_a_file:
        trainer.save(tmp_path)
        trainer = trainer_for(after, 1)
        trainer.load(tmp_path)
    trainer.strategies = after if through_a_file else after or [s for s in before if isinstance(s, Half)]
    trainer.fit(max_steps=4)
    moves = [flat(each.model.parameters()) - start for each in (trainer, plain)]
    exact = all(strategy.exact for strategy in strategies)
    assert (moves[0] - moves[1]).norm() <= (1e-4 if exact else 0.15) * moves[1].norm()


def test_offloaded_state_is_never_resident_even_in_the_first_step_or_a_load(tmp_path):
    def make():
        model = mlp(9, 512)
        return lowmem.Trainer(
            model, [StepInBackward(), OffloadOptimizer()], loss_fn=F.cross_entropy, device="cpu"
        )

    def train_and_save():
        trainer = make()
        trainer.fit([labelled()], max_steps=2)
        trainer.save(tmp_path)

    weights = sum(weight.nbytes for weight in mlp(9, 512).parameters())
    assert peak_of(train_and_save) < 1.2 * weights
    assert peak_of(lambda: make().load(tmp_path)) < 1.3 * weights


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_files_are_in_the_directory_and_a_kill_leaves_none(tmp_path):
    script = f"""
import os, torch, lowmem
model = torch.nn.Linear(100, 100)
strategies = [lowmem.OffloadOptimizer({str(tmp_path)!r})]
trainer = lowmem.Trainer(model, strategies, forward_fn=lambda m, x: m(x).sum(), device="cpu")
trainer.fit([torch.ones(100)])
print(open("/proc/self/maps").read(), flush=True)
os.kill(os.getpid(), 9)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout.count(str(tmp_path)), os.listdir(tmp_path)) == (-9, 1, [])


def test_a_folder_that_cannot_serve_is_refused_before_any_change(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(lowmem.ConfigError, match="not a writable folder"):
        trainer_for([OffloadOptimizer(tmp_path / "file")])
    if Path("/dev/shm").is_mount():
        with pytest.raises(lowmem.ConfigError, match="folder in memory"):
            trainer_for([OffloadOptimizer("/dev/shm")])
    trainer = trainer_for([OffloadOptimizer(tmp_path), Half()])
    before = copy.deepcopy(trainer.model)
    nearly_full = shutil.disk_usage(tmp_path)._replace(free=1024)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: nearly_full)
    with pytest.raises(lowmem.ConfigError, match=r"needs 172 KiB in .* has 1\.0 KiB free"):
        trainer.fit()
    assert_same_state(trainer.model, before)


def test_a_disk_that_fills_later_is_an_error_and_not_a_crash():
    with files_limited_to(1000), pytest.raises(lowmem.LowmemError, match="Cannot offload"):
        trainer_for([OffloadOptimizer()]).fit()


@pytest.mark.parametrize("strategy", [OffloadOptimizer(), QuantizeOptimizer()], ids=repr)
def test_warns_of_an_optimizer_without_state(strategy):
    with pytest.warns(lowmem.LowmemWarning, match="keeps no state"):
        trainer_for([strategy], make_optimizer=optim.SGD).fit()


@given(st.integers(1, 700), st.integers(-30, 30), st.booleans())
def test_eight_bits_are_close_and_unbiased(count, exponent, signed):
    values = torch.randn(count) * 10.0**exponent
    values = values if signed else values.abs()
    noises = (torch.arange(32) + 0.5) / 32
    rounded = torch.stack(
        [eight_bit.decode(*eight_bit.encode(values, signed, noise), signed) for noise in noises]
    )
    assert (rounded - values).abs().max() <= 0.017 * values.abs().max()
    assert (rounded.mean(0) - values).abs().max() <= 0.0005 * values.abs().max()


def test_the_eight_bit_format_stays_as_it_was_saved():
    codes, scales = torch.tensor([-127, 0, 64]), torch.tensor([2.0])
    assert eight_bit.decode(codes, scales, True).tolist() == pytest.approx([-2, 0, 2 * (64 / 127) ** 2])
    assert eight_bit.decode(codes[1:], scales, False).tolist() == pytest.approx([0, 2 * (64 / 255) ** 4])
    assert eight_bit.scales_name("exp_avg", True) == "exp_avg.signed_scales"


@pytest.mark.parametrize(
    "make_optimizer",
    [
        optim.Adam,
        optim.RMSprop,
        optim.Adagrad,
        optim.Adamax,
        partial(optim.SGD, momentum=0.9, weight_decay=0.01),
        partial(optim.AdamW, fused=True),
    ],
)
def test_quantized_updates_follow_the_optimizers_own(make_optimizer):
    reference = nn.Sequential(nn.Conv2d(30, 150, 3), nn.Flatten(), nn.Tanh(), nn.Linear(150, 333))
    reference.to(memory_format=torch.channels_last)
    model, start = copy.deepcopy(reference), flat(reference.parameters())
    data = [(torch.randn(8, 30, 3, 3), torch.randint(333, (8,))) for _ in range(5)]
    train_plainly(reference, data, optimizer=(plain := make_optimizer(reference.parameters(), lr=1e-3)))
    train(model, [QuantizeOptimizer()], data, optimizer=(ours := make_optimizer(model.parameters(), lr=1e-3)))
    moves = [flat(each.parameters()) - start for each in (model, reference)]
    assert (moves[0] - moves[1]).norm() < 0.08 * moves[1].norm()
    assert state_bytes(ours) < 0.26 * state_bytes(plain)


def test_quantized_adam_learns_real_data_as_fp32_does():
    digits = load_digits()
    data = TensorDataset(torch.tensor(digits.data).float() / 16, torch.tensor(digits.target))
    losses = []
    for strategies in ([], [QuantizeOptimizer()]):
        seed()
        model, loader = mlp(2, 128, 64, 10), DataLoader(data, 64, shuffle=True)
        trainer = lowmem.Trainer(model, strategies, loss_fn=F.cross_entropy, device="cpu")
        trainer.fit(loader, epochs=8)
        losses.append(trainer.evaluate([data.tensors])["loss"])
    assert losses[0] < 0.2
    assert losses[1] == pytest.approx(losses[0], rel=0.01)


def test_a_plain_optimizer_never_takes_codes_for_moments():
    quantized, plain = trainer_for([QuantizeOptimizer()]), trainer_for([])
    quantized.fit()
    plain.optimizer.load_state_dict(quantized.optimizer.state_dict())
    with pytest.raises(KeyError):
        train_plainly(plain.model, [labelled()], optimizer=plain.optimizer)
    assert len(plain.fit().losses) == 4


def test_quantizing_refuses_what_it_would_spoil():
    with pytest.raises(lowmem.ConfigError, match="only quantized to 8"):
        QuantizeOptimizer(4)
    with pytest.raises(lowmem.ConflictError, match="centered"):
        trainer_for([QuantizeOptimizer()], make_optimizer=partial(optim.RMSprop, centered=True))


def packing_optimizer(library):
    if library == "bitsandbytes":
        return pytest.importorskip("bitsandbytes").optim.Adam8bit
    return pytest.importorskip("torchao.optim").AdamW8bit


@pytest.mark.parametrize("library", ["bitsandbytes", "torchao"])
@pytest.mark.parametrize("strategies", [[], [StepInBackward(), OffloadOptimizer()]], ids=repr)
def test_a_users_own_8_bit_optimizer_trains_and_resumes(library, strategies, tmp_path):
    make = partial(trainer_for, make_optimizer=packing_optimizer(library), width=256)
    with torch.compiler.set_stance("force_eager"):
        reference, first, second = make([]), make(strategies), make(strategies, 1)
        seed(0)
        train_plainly(reference.model, [labelled(4) for _ in range(4)], optimizer=reference.optimizer)
        first.fit(max_steps=2)
        first.save(tmp_path)
        second.load(tmp_path)
        second.fit()
    assert_same_state(second.model, reference.model, 1e-6)
    with pytest.raises(lowmem.ConflictError, match="pack it already"):
        make([QuantizeOptimizer()])


@tiny_model
@pytest.mark.parametrize("strategies", SETS[:5], ids=repr)
@pytest.mark.usefixtures("without_onednn")
def test_reports_know_these_strategies(strategies):
    model, batch, job = mlp(3, 700), labelled(), {"loss_fn": F.cross_entropy, "device": "cpu"}
    weights = sum(weight.nbytes for weight in model.parameters())
    measured, estimated = (
        report(model, batch, strategies, **job) for report in (lowmem.profile, lowmem.estimate)
    )
    assert estimated.peak_bytes == pytest.approx(measured.peak_bytes, rel=0.05)
    assert estimated.offloaded_bytes == measured.offloaded_bytes
    if strategies == [OffloadOptimizer()]:
        assert measured.offloaded_bytes == pytest.approx(2 * weights, rel=0.01)
        assert measured.breakdown["optimizer"] < 0.02 * weights
        assert "Offloaded: 7.5 MiB" in str(measured)
    if StepInBackward() in strategies:
        assert measured.breakdown["gradients"] < 0.1 * weights
    verdict = lowmem.verify(model, batch, strategies, **job)
    assert verdict.ok, verdict


def test_advice_names_them_where_weights_dominate():
    advice = lowmem.estimate(mlp(3, 700), labelled(), loss_fn=F.cross_entropy, device="cpu").advice
    best = next(each for each in advice if each.exact)
    assert "StepInBackward()" in best.code or "OffloadWeights()" in best.code  # Either frees the gradients.
    assert "OffloadOptimizer()" in best.code
    assert any(each.code == "strategies=[QuantizeOptimizer()]" and each.helps for each in advice)


@pytest.mark.cuda
@simulated_only
@pytest.mark.parametrize("kind", [optim.Adam, optim.AdamW])
def test_row_chunks_take_the_fused_kernel_and_leave_the_state_as_it_was(kind):
    start, data = mlp(2, 300).cuda(), [tuple(part.cuda() for part in labelled())] * 3
    models, kernels, states = [], [], []
    for foreach in (True, None):
        models.append(model := copy.deepcopy(start))
        optimizer, before = kind(model.parameters(), foreach=foreach), gpu.counters().kernels
        train(model, [StepInBackward()], data, optimizer=optimizer)
        kernels.append(gpu.counters().kernels - before)
        states.append(optimizer.state_dict()["state"])
    assert kernels[1] < 0.8 * kernels[0]
    assert optimizer.param_groups[0]["fused"] is None
    assert_same_state(*models, 1e-4)
    torch.testing.assert_close(*states, rtol=1e-3, atol=1e-4)


@pytest.mark.cuda
@pytest.mark.parametrize("in_files", [False, True])
def test_state_leaves_the_gpu(in_files, tmp_path):
    reference, data = mlp(2, 300).cuda(), [tuple(part.cuda() for part in labelled())] * 3
    model = copy.deepcopy(reference)
    train_plainly(reference, data, optimizer=optim.Adam(reference.parameters()))
    optimizer = optim.Adam(model.parameters())
    train(
        model, [StepInBackward(), OffloadOptimizer(tmp_path if in_files else None)], data, optimizer=optimizer
    )
    assert_same_state(model, reference, 1e-4)
    moment = optimizer.state[model[2].weight]["exp_avg"]
    assert (moment.is_cuda, moment.is_pinned()) == (False, not in_files)
