"""OffloadOptimizer and QuantizeOptimizer in a loop that calls backward() and optimizer.step() itself."""

import copy
import gc
import io
import warnings
import weakref
from contextlib import ExitStack, nullcontext
from functools import partial

import pytest
import torch
from torch import nn, optim

import lowmem
from lowmem import OffloadOptimizer, QuantizeOptimizer
from lowmem.core.strategy import Context
from lowmem.step.optimizer_takeover import OptimizerTakeover
from lowmem.storage.store import is_offloaded
from tests.cuda.support import counting_waits
from tests.support import (
    assert_same_state,
    classify,
    flat,
    hook_counts,
    labelled,
    mlp,
    peak_of,
    seed,
    train_plainly,
)

OFFLOAD = OffloadOptimizer()
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


class Unknown(optim.Adam):
    """It takes one whole step. Adam's own wrapper of the hooks runs inside that of this class."""

    def step(self, closure=None):
        return super().step(closure)


class SharpnessAware(optim.SGD):
    """It moves the weights before it calls the closure."""

    def step(self, closure=None):
        params = self.param_groups[0]["params"]
        shifts = [0.1 * param.grad for param in params]
        torch._foreach_add_([param.data for param in params], shifts)
        loss = closure()
        torch._foreach_sub_([param.data for param in params], shifts)
        super().step()
        return loss


def job(device="cpu"):
    seed()
    return mlp(3, 210).to(device), [[each.to(device) for each in labelled()] for _ in range(3)]


def backward(model, optimizer, batch):
    optimizer.zero_grad()
    (loss := classify(model, batch)).backward()
    return loss.detach()


def moment_of(optimizer, model):
    return next(each for each in optimizer.state[model[2].weight].values() if each.ndim)


def assert_as_plain(loop, device="cpu", strategy=OFFLOAD):
    """`loop(model, data)` makes its optimizer, and returns that and what it has seen."""
    (reference, data), model = job(device), job(device)[0]
    plain, expected = loop(reference, data)
    with lowmem.apply(model, [strategy]):
        optimizer, seen = loop(model, data)
        torch.testing.assert_close(optimizer.state_dict(), plain.state_dict(), check_device=False)
    assert is_offloaded(moment_of(optimizer, model))
    assert_same_state(model, reference, 1e-6)
    torch.testing.assert_close(seen, expected)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", [optim.AdamW, partial(optim.SGD, momentum=0.9), Unknown])
def test_with_clipping_a_scheduler_hooks_and_gradients_that_stay(kind, device):
    def loop(model, data):
        optimizer, seen = kind(model.parameters(), lr=0.01), []
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        optimizer.register_step_pre_hook(lambda *_: seen.append(model[2].weight.grad.mul_(2).clone()))
        optimizer.register_step_post_hook(lambda *_: seen.append(model[2].weight.detach().clone()))
        for batch in data:
            backward(model, optimizer, batch)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            assert optimizer.step() is None
            scheduler.step()
            seen.append(flat(each.grad for each in model.parameters()))
        return optimizer, seen

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", "Unknown works on most of its state")
        assert_as_plain(loop, device)


@pytest.mark.parametrize("given", [True, False])
def test_an_optimizer_and_scheduler_from_before_and_every_patch_undone(given):
    runs = []
    for strategies in ([], [OFFLOAD]):
        model, data = job()
        optimizer = optim.Adam(model.parameters())
        scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

        def patches(model=model, optimizer=optimizer):
            cells = [each.cell_contents for each in optim.Adam.step.__closure__]
            return hook_counts(model, optimizer), cells, optim.Optimizer.load_state_dict, set(vars(optimizer))

        train_plainly(model, data[:1], optimizer=optimizer)
        before = patches()
        with pytest.raises(KeyError), lowmem.apply(model, strategies, optimizer=optimizer if given else None):  # noqa: PT012
            for batch in data:
                train_plainly(model, [batch], optimizer=optimizer)
                scheduler.step()
            raise KeyError
        assert patches() == before
        runs.append(model)
    assert is_offloaded(moment_of(optimizer, model))
    assert_same_state(*runs, 1e-6)


@pytest.mark.parametrize("kind", [optim.Adam, Unknown, partial(SharpnessAware, momentum=0.9)])
@pytest.mark.parametrize("by_name", [True, False])
def test_a_closure_runs_as_the_optimizer_would_run_it(kind, by_name):
    def loop(model, data):
        optimizer, seen = kind(model.parameters(), lr=0.01), []

        def closure(batch):
            seen.append(backward(model, optimizer, batch))
            return seen[-1]

        for batch in data:
            closure(batch)
            call = partial(closure, batch)
            seen.append(optimizer.step(closure=call) if by_name else optimizer.step(call))
        return optimizer, seen

    assert_as_plain(loop)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("fused", [True, False])
def test_a_grad_scaler_unscales_and_skips(fused, device):
    def loop(model, data):
        optimizer, scaler, seen = optim.Adam(model.parameters(), fused=fused), torch.GradScaler(device), []
        for batch, factor in zip(data * 2, [torch.inf, 1, torch.inf, 1], strict=False):
            optimizer.zero_grad()
            scaler.scale(classify(model, batch) * factor).backward()
            scaler.step(optimizer)
            scaler.update()
            seen += [scaler.get_scale(), model[2].weight.grad.nan_to_num(0, 0, 0)]
        return optimizer, seen

    assert_as_plain(loop, device)


@pytest.mark.parametrize("given", [True, False])
def test_several_optimizers_and_none_of_another_model(given):
    (reference, data), model, other = job(), job()[0], job()[0]
    for each in (reference, model):
        optimizers = [optim.Adam(each[:3].parameters()), optim.RMSprop(each[3:].parameters(), 1e-3)]
        others = optim.Adam(other.parameters())
        with lowmem.apply(each, [OFFLOAD] * (each is model), optimizer=optimizers if given else None):
            for batch, optimizer in zip(data * 2, optimizers * 3, strict=True):
                train_plainly(each, [batch], optimizer=optimizer)
            train_plainly(other, data, optimizer=others)
    assert_same_state(model, reference, 1e-6)
    assert is_offloaded(moment_of(optimizers[0], model))
    assert is_offloaded(optimizers[1].state[model[4].weight]["square_avg"])
    assert not is_offloaded(moment_of(others, other))


def test_two_applies_may_end_in_any_order():
    (first, data), second, stacks = job(), job()[0], (ExitStack(), ExitStack())
    for model, stack in zip((first, second), stacks, strict=True):
        stack.enter_context(lowmem.apply(model, [OFFLOAD]))
    with stacks[1]:
        train_plainly(first, data[:1], optimizer=optim.Adam(first.parameters()))
        stacks[0].close()
        train_plainly(second, data[:1], optimizer=(optimizer := optim.Adam(second.parameters())))
    assert is_offloaded(moment_of(optimizer, second))


@pytest.mark.parametrize("strategy", [OFFLOAD, QuantizeOptimizer()], ids=repr)
def test_the_state_is_never_whole_in_the_first_step_or_a_load(strategy):
    model, file, kept = mlp(13, 256), io.BytesIO(), []
    weights = sum(weight.nbytes for weight in model.parameters())
    with lowmem.apply(model, [strategy]):
        first, second = optim.Adam(model.parameters()), optim.Adam(model.parameters())
        backward(model, first, labelled())
        assert peak_of(first.step) < weights
        torch.save(first.state_dict(), file)
        kept.append(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        assert peak_of(lambda: second.load_state_dict(kept[0])) < weights
        torch.testing.assert_close(second.state_dict(), first.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("strategy", [OFFLOAD, QuantizeOptimizer()], ids=repr)
def test_a_plain_step_works_after_the_exit(strategy, device):
    (reference, data), model = job(device), job()[0]
    start, optimizer = flat(reference.parameters()), optim.Adam(model.parameters())
    train_plainly(reference, data * 2, optimizer=optim.Adam(reference.parameters()))
    for batches in (data[:2], data[2:]):
        with lowmem.apply(model, [strategy]):
            model.to(device)  # As a host does.
            train_plainly(model, batches, optimizer=optimizer)
        stored = moment_of(optimizer, model)
        assert device == "cpu" or stored.is_pinned() == strategy.exact
        assert is_offloaded(stored) if strategy.exact else stored.dtype == torch.int8
    train_plainly(model, data, optimizer=optimizer)
    moves = [flat(each.parameters()) - start for each in (model, reference)]
    assert (moves[0] - moves[1]).norm() <= (1e-4 if strategy.exact else 0.1) * moves[1].norm()


def test_state_that_a_host_moves_after_a_load_leaves_before_the_closure():
    model, data = job()
    with lowmem.apply(model, [OFFLOAD]):
        train_plainly(model, data[:1], optimizer=(optimizer := optim.Adam(model.parameters())))
        optimizer.load_state_dict(optimizer.state_dict())
        for state in optimizer.state.values():  # Lightning does this.
            state.update({name: value.clone() for name, value in state.items()})
        assert optimizer.step(lambda: is_offloaded(moment_of(optimizer, model)))


def test_a_second_apply_does_not_restore_the_state_first():
    model = mlp(13, 256)
    optimizer, weights = optim.Adam(model.parameters()), sum(each.nbytes for each in model.parameters())
    backward(model, optimizer, labelled())
    for _ in range(2):
        with lowmem.apply(model, [QuantizeOptimizer()]):
            assert peak_of(optimizer.step) < weights


def test_an_optimizer_that_the_host_drops_is_freed():
    model, data = job()
    with lowmem.apply(model, [OFFLOAD]):
        train_plainly(model, data[:1], optimizer=(optimizer := optim.Adam(model.parameters())))
        moment = weakref.ref(moment_of(optimizer, model))
        del optimizer
        gc.collect()
        assert moment() is None


def test_what_cannot_be_stored_is_said():
    model, data = job()
    with lowmem.apply(model, [QuantizeOptimizer()]):
        with pytest.raises(lowmem.ConflictError, match="centered"):
            train_plainly(model, data, optimizer=optim.RMSprop(model.parameters(), centered=True))
        assert_same_state(model, job()[0])
        with pytest.warns(lowmem.LowmemWarning, match="SGD keeps no state"):
            train_plainly(model, data, optimizer=optim.SGD(model.parameters()))
        optimizer = optim.LBFGS(model.parameters(), max_iter=2)
        with pytest.warns(lowmem.LowmemWarning, match="LBFGS"):
            optimizer.step(partial(backward, model, optimizer, data[0]))


@pytest.mark.parametrize("other", [lowmem.StepInBackward(), lowmem.Half(torch.bfloat16)], ids=repr)
def test_beside_a_strategy_that_needs_the_runner_that_one_is_named(other):
    model, data = job()
    with lowmem.apply(model, [OFFLOAD, other]), pytest.raises(lowmem.ConfigError) as error:
        train_plainly(model, data)
    assert str(error.value).startswith(f"{other!r} works through Runner.step")


def update_of(strategy, model, optimizer):
    return strategy.hooks(Context(model=model, device=model[0].weight.device, optimizer=optimizer)).update


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", [optim.Adam, Unknown])
@pytest.mark.filterwarnings("ignore:Unknown works on most")
def test_the_update_may_change_from_step_to_step(kind, device):
    (reference, data), model, events = job(device), job(device)[0], []
    optimizer, shares = kind(model.parameters()), [None, 1, 0.2, "too small", 0.7, None]

    def update_for(stepping):
        events.append("asked")
        if (share := shares.pop(0)) == "too small":
            raise lowmem.ConfigError(share)
        return share and update_of(OffloadOptimizer(share=share), model, stepping)

    def closure():
        events.append("closure")
        return backward(model, optimizer, data[0])

    offloaded = []
    with OptimizerTakeover(model, update_for, lambda: events.append("stepped")).watching():
        while shares:
            with pytest.raises(lowmem.ConfigError) if shares[0] == "too small" else nullcontext():
                optimizer.step(closure)
            offloaded.append(sum(is_offloaded(each) for s in optimizer.state.values() for each in s.values()))
    step = ["closure", "asked", "stepped"]
    assert events == step * 3 + step[:2] + step * 2
    assert offloaded == ([0, 4, 1, 1, 3, 0] if kind is optim.Adam else [0, 4, 2, 2, 4, 0])
    train_plainly(reference, data[:1] * 5, optimizer=kind(reference.parameters()))
    assert_same_state(model, reference, 1e-6)


@pytest.mark.parametrize("kind", [optim.Adam, partial(optim.LBFGS, max_iter=3)])
def test_an_own_step_is_left_bit_for_bit_and_the_runner_alone(kind):
    (reference, data), model, asked = job(), job()[0], []

    def update_for(optimizer):
        asked.append(optimizer)
        return None if kind is optim.Adam else update_of(OFFLOAD, model, optimizer)

    with OptimizerTakeover(model, update_for).watching():
        for each in (reference, model):
            optimizer = kind(each.parameters())
            optimizer.step(partial(backward, each, optimizer, data[0]))
            with lowmem.apply(each, [], optimizer=optimizer, forward_fn=classify) as runner:
                runner.step(data[1])
    assert asked == [optimizer]
    assert_same_state(model, reference)


@pytest.mark.cuda
def test_only_a_save_waits_for_the_state():
    model, data = job("cuda")
    optimizer = optim.Adam(model.parameters())
    with lowmem.apply(model, [OFFLOAD]), counting_waits() as waits:
        train_plainly(model, data[:1], optimizer=optimizer)
        counts = [waits()[0]]
        for action in (optimizer.step, optimizer.state_dict, lambda: copy.copy(optimizer)):
            action()
            counts.append(waits()[0])
    assert [count - counts[0] for count in counts] == [0, 0, 1, 2]
