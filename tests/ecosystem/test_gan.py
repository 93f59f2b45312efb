"""Two models under two applies, where the critic's loss differentiates the critic twice."""

from functools import cache

import pytest
import torch
from torch import nn

import lowmem
from tests.ecosystem import hosts
from tests.ecosystem.hosts import ACCUMULATION, AUTOCAST, BLOCKS, COMPRESS, HALF, OFFLOAD, SEQUENTIAL, TILES
from tests.support import seed, sgd

pytestmark = pytest.mark.xdist_group("gan")  # The plain run is shared.


class Gan(nn.Module):
    def __init__(self):
        super().__init__()
        seed()
        self.generator, self.critic = hosts.network(8, nn.LayerNorm, 4), hosts.network(1, nn.LayerNorm, 4)
        self.batch = torch.randn(1024, 8), torch.randn(1024, 8), torch.rand(1024, 1)

    def critic_loss(self, critic, batch):
        real, noise, mix = batch
        with torch.no_grad():
            fake = self.generator(noise)
        between = (mix * real + (1 - mix) * fake).requires_grad_()
        (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        return (critic(fake) - critic(real)).mean() + (slope.norm(dim=1) - 1).square().mean()

    def generator_loss(self, generator, batch):
        return -self.critic(generator(batch[1])).mean()

    def sides(self):
        """Each model with its optimizer and its loss."""
        sides = (self.critic, self.critic_loss), (self.generator, self.generator_loss)
        return [(model, sgd(model), loss) for model, loss in sides]


def with_runners(gan, strategies):
    critic, generator = (
        lowmem.apply(model, strategies, optimizer=optimizer, forward_fn=loss)
        for model, optimizer, loss in gan.sides()
    )
    with hosts.recorded(gan) as run, critic as first, generator as second:
        for runner in (first, second, first):
            runner.step(gan.batch)
    return run


def by_hand(gan):
    first, second = gan.sides()
    with hosts.recorded(gan) as run:
        for model, optimizer, loss in (first, second, first):
            optimizer.zero_grad()
            loss(model, gan.batch).backward()
            optimizer.step()
    return run


@cache
def plain():
    return by_hand(Gan())


@pytest.mark.parametrize(
    "strategy", [BLOCKS, SEQUENTIAL, COMPRESS, OFFLOAD, AUTOCAST, HALF, ACCUMULATION], ids=repr
)
def test_with_runners(strategy):
    with_runners(Gan(), [strategy]).assert_follows(plain(), strategy, peak_share=0.95)


@pytest.mark.filterwarnings("ignore:.*saves next to nothing:lowmem.LowmemWarning")
@pytest.mark.parametrize("strategy", [hosts.CHUNKED, *hosts.FOR_THE_UPDATE], ids=repr)
def test_strategies_for_other_memory_change_nothing(strategy):
    with_runners(Gan(), [strategy]).assert_follows(plain(), strategy)


@pytest.mark.parametrize("strategy", [SEQUENTIAL, OFFLOAD, AUTOCAST], ids=repr)
def test_in_an_untouched_loop(strategy):
    gan = Gan()
    with lowmem.apply(gan.generator, [strategy]), lowmem.apply(gan.critic, [strategy]):
        by_hand(gan).assert_follows(plain(), strategy, peak_share=0.95)


def test_a_tiled_critic_is_refused_before_any_update():
    gan = Gan()
    with pytest.raises(lowmem.LowmemError, match=r"create_graph.*CheckpointBlocks"):
        with_runners(gan, [TILES])
    assert torch.equal(hosts.state_of(gan), hosts.state_of(Gan()))


@pytest.mark.parametrize("strategy", [COMPRESS, OFFLOAD, AUTOCAST], ids=repr)
def test_one_apply_around_a_module_that_is_never_called_warns(strategy):
    gan = Gan()
    with (
        pytest.warns(lowmem.LowmemWarning, match="without calling it") as caught,
        lowmem.apply(gan, [strategy]),
    ):
        by_hand(gan).assert_follows(plain())
    assert len(caught) == 1


def test_one_apply_that_needs_the_runner_is_refused_there_too():
    gan = Gan()
    with pytest.raises(lowmem.ConfigError, match=r"Runner\.step"), lowmem.apply(gan, [ACCUMULATION]):
        by_hand(gan)
    assert torch.equal(hosts.state_of(gan), hosts.state_of(Gan()))
    by_hand(gan).assert_follows(plain())  # Nothing is left watching the optimizers.
