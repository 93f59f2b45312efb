"""cuDNN's RNNs draw their dropout masks from a state of their own."""

import pytest
import torch
from torch import nn

import lowmem
from tests.support import squared_output, tiny_model

pytestmark = [pytest.mark.cuda, tiny_model]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.out = nn.LSTM(8, 8, 2, dropout=0.5, batch_first=True), nn.Linear(8, 8)

    def forward(self, x):
        return x + self.out(self.rnn(x)[0])


def network():
    return nn.Sequential(*(Recurrent() for _ in range(3))).cuda(), torch.randn(4, 3, 8, device="cuda")


@pytest.mark.parametrize(
    "strategy", [lowmem.CheckpointBlocks(), lowmem.CheckpointTiles(tile_size=2)], ids=repr
)
def test_the_gradient_is_that_of_the_masks_that_forward_drew(strategy):
    """Held against the loss's own slope, since the plain loop draws other masks."""
    model, x = (each.double() for each in network())
    direction = torch.randn_like(x)

    def loss_at(x):
        torch.manual_seed(1)
        return squared_output(model, x)

    with lowmem.apply(model, [strategy]):
        loss_at(x.requires_grad_()).backward()
        slope = (loss_at(x + 1e-6 * direction) - loss_at(x - 1e-6 * direction)) / 2e-6
    assert (x.grad * direction).sum().item() == pytest.approx(slope.item(), rel=1e-6)


def test_verify_accepts_a_checkpoint():
    model, x = network()
    assert lowmem.verify(model, x, [lowmem.CheckpointBlocks()], forward_fn=squared_output)


def test_a_budgeted_step_leaves_the_generator_unset(monkeypatch):
    model, x = network()
    sets, real = [], torch.cuda.set_rng_state

    def data():
        yield x
        monkeypatch.setattr(torch.cuda, "set_rng_state", lambda *args: sets.append(real(*args)))
        yield from [x] * 2

    assert len(lowmem.Trainer(model, forward_fn=squared_output, budget="1GiB").fit(data()).losses) == 3
    assert not sets
