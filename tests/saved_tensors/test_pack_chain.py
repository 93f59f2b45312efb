"""The chain of saved-tensor hooks: packers that change, tensor subclasses and second graphs."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import Tensor, nn
from torch.testing._internal.two_tensor import TwoTensor
from torchvision import tv_tensors

import lowmem
from lowmem import CompressActivations, OffloadActivations
from lowmem.model.patching import chain
from lowmem.saved_tensors.pack_chain import PackChain
from lowmem.storage.store import counting_offloaded
from tests.support import (
    assert_same_state,
    assert_trains_as_plain,
    mlp,
    peak_of,
    sgd,
    tiny_model,
    train_plainly,
)

pytestmark = tiny_model
ROWS, WIDTH = 64, 32
LAYER_BYTES = 4 * ROWS * WIDTH


class Shifting:
    """A packer whose tensors come back right only through itself."""

    moves = True

    def __init__(self, shift=1):
        self.shift, self.packed = shift, 0

    def pack(self, tensor, uses, keep):
        self.packed += 1
        restore = keep(tensor.roll(self.shift))
        return [lambda: restore().roll(-self.shift)] * len(uses)


def tanhs(x, count=3):
    for _ in range(count):
        x = x.tanh()
    return x + 1


def assert_plain_gradient(output, x, count):
    expected = x
    for _ in range(count):
        expected = tanhs(expected)
    assert torch.equal(*(torch.autograd.grad(each.sum(), x)[0] for each in (output, expected)))


def test_packers_change_in_the_middle_of_a_forward():
    first, second, packing = Shifting(1), Shifting(2), PackChain([], nn.Identity(), None)

    def forward(x):
        x = tanhs(x)
        packing.use([first])
        assert first.packed == 3  # What was held until now goes at once.
        x = tanhs(x)
        x.sin()
        packing.use([])
        x = tanhs(x)
        assert first.packed == 6
        packing.use([second])
        return tanhs(x)

    x = torch.randn(ROWS, WIDTH, requires_grad=True)
    output = chain(packing.around([], always=True), forward)(x)
    packing.use([])
    assert (first.packed, second.packed) == (6, 6)
    assert_plain_gradient(output, x, 4)


def test_without_packers_the_hooks_only_hold():
    packing, x = PackChain([], nn.Identity(), None), torch.randn(64 * ROWS, WIDTH, requires_grad=True)
    assert packing.around([]) == []
    hooked = chain(packing.around([], always=True), tanhs)
    assert peak_of(lambda: torch.autograd.grad(hooked(x).sum(), x)) == peak_of(
        lambda: torch.autograd.grad(tanhs(x).sum(), x)
    )
    assert_plain_gradient(hooked(x), x, 1)


def test_a_run_stays_open_across_inner_calls_of_one_chain():
    model, x = mlp(2, WIDTH, inputs=WIDTH), torch.randn(ROWS, WIDTH)
    hooks = OffloadActivations(blocks="0..2").hooks(lowmem.Context(model=model, device=x.device))
    packing = PackChain([hooks.pack], model, None)

    def layer(index):
        return chain([*packing.around([]), hooks.wrap[model[index], "forward"]], model[index])

    def forward(x):
        return model[4](layer(2)(layer(1)(layer(0)(x).sin()).sin()).sin())

    expected = torch.autograd.grad(forward(x).sum(), model[0].weight)
    with counting_offloaded() as counter:
        loss = chain(packing.around([]), forward)(x).sum()
    assert counter.held == 3 * LAYER_BYTES
    assert torch.equal(*expected, *torch.autograd.grad(loss, model[0].weight))


class Tagged(Tensor):
    """Hands its tag on to each result, as MONAI's MetaTensor does with its metadata."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        if isinstance(result, Tagged):
            result.tag = next((each.tag for each in args if hasattr(each, "tag")), None)
        return result


@pytest.mark.parametrize("wrap", [lambda x: x.as_subclass(Tagged), tv_tensors.Image], ids=["own", "Image"])
def test_subclasses_with_metadata_are_packed_like_plain_tensors(wrap):
    def run(strategies, x):
        with counting_offloaded() as counter, lowmem.apply(model, strategies):
            output = model(x)
            return type(output), counter.held, torch.autograd.grad(output.sum(), model.parameters())

    model = nn.Sequential(
        *mlp(2, WIDTH, activation=nn.GELU), nn.Linear(4, 4 * WIDTH), nn.ReLU6(), nn.Identity()
    )
    x = torch.randn(1, 4 * ROWS, 8)
    with tv_tensors.set_return_type("TVTensor"):
        kind, _, expected = run([], wrap(x))
        for strategies in ([OffloadActivations()], [OffloadActivations(), CompressActivations()]):
            found = run(strategies, wrap(x))
            assert found[:2] == (kind, run(strategies, x)[1])
            assert all(map(torch.equal, found[2], expected))
    assert kind is not Tensor


def test_subclasses_that_dispatch_stay_as_they_are():
    packer, x = Shifting(), TwoTensor(torch.randn(ROWS, WIDTH), torch.randn(ROWS, WIDTH)).requires_grad_()
    output = chain(PackChain([packer], nn.Identity(), None).around([]), tanhs)(x)
    assert packer.packed == 0
    assert_plain_gradient(output, x, 1)


def poisson_loss(model, batch):
    x = batch.detach().requires_grad_()
    (slopes,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    curvatures = [torch.autograd.grad(slopes[:, i].sum(), x, create_graph=True)[0][:, i] for i in range(2)]
    return (sum(curvatures) + 1).square().mean() + model(batch[:8]).square().mean()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_second_graph_is_offloaded_too(device):
    model, batch = mlp(4, WIDTH, inputs=2, outputs=1).to(device), torch.rand(2048, 2).to(device)
    reference = copy.deepcopy(model)
    train_plainly(reference, [batch], poisson_loss)  # This also takes a GPU's workspaces.
    trainer = lowmem.Trainer(
        model,
        [OffloadActivations()],
        train_data=[batch],
        optimizer=sgd(model),
        forward_fn=poisson_loss,
        device=device,
    )
    gc.collect()
    with lowmem.measure(device) as ours:
        trainer.fit()
    assert_same_state(model, reference)
    with lowmem.measure(device) as plain:
        train_plainly(reference, [batch], poisson_loss)
    assert ours.peak_bytes < 0.4 * plain.peak_bytes


def test_what_a_second_graph_reads_of_a_named_block_goes_back_to_the_store():
    def peak(strategies):
        with lowmem.apply(model, strategies, optimizer=sgd(model), forward_fn=poisson_loss) as runner:
            return peak_of(lambda: runner.step(batch))

    model, batch = mlp(4, WIDTH, inputs=2, outputs=1), torch.rand(512, 2)
    assert peak([OffloadActivations(blocks="0..8")]) < peak([])
    assert_trains_as_plain(model, [OffloadActivations(blocks="0..8")], [batch], poisson_loss)


def test_two_threads_save_at_once():
    """A second graph is built on a GPU's thread and on the caller's, if it has tensors on both devices."""

    class Interrupted(Shifting):
        def pack(self, *args):
            restores = super().pack(*args)
            if self.packed == 1:
                with ThreadPoolExecutor() as pool:
                    outputs.append(pool.submit(chain(packing.around([]), tanhs), x).result())
            return restores

    def forward(x):
        held = [x := x.tanh() for _ in range(3)]
        return held[-1] + 1

    packing, outputs = PackChain([Interrupted()], nn.Identity(), None), []
    x = torch.randn(ROWS, WIDTH, requires_grad=True)
    outputs.append(chain(packing.around([]), forward)(x))
    for output in outputs:
        assert_plain_gradient(output, x, 1)
