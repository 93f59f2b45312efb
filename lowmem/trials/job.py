"""What `profile`, `estimate`, `compare` and `verify` are asked about."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from lowmem._torch.dry.assumed_cuda import assuming_cuda
from lowmem.base.devices import CPU, Device, choose_device, is_absent_gpu
from lowmem.base.nested import describe, held_tensors
from lowmem.base.optimizers import OptimizerArgument, as_one_optimizer
from lowmem.base.samples import count_samples
from lowmem.base.tensors import has_shards
from lowmem.base.units import Unit
from lowmem.core.claims import Claims, as_strategies
from lowmem.core.strategy import Context, Hooks, Sharding, Strategy
from lowmem.errors import ConfigError
from lowmem.loss.objective import Objective
from lowmem.model.replay.snapshot import has_lazy_parameters
from lowmem.step.applied import AppliedStrategies
from lowmem.step.setup import Setup, default_optimizer
from lowmem.strategies.accumulation import GradientAccumulation

ASSUMED_CARD = "This machine has no GPU, so this assumes an Ampere or later card, with flash attention."


class PlannedSharding(NamedTuple):
    """A strategy that divides the weights. Dry runs go without it, and their figures are corrected for it."""

    strategy: Strategy
    part: Sharding
    units: list[Unit]


@dataclass(frozen=True)
class Job:
    """A model with its loss, optimizer, batch and strategies, as a trial runs it."""

    setup: Setup
    batch: Any
    strategies: tuple[Strategy, ...]
    device: torch.device
    inference: bool = False
    optimizer_settings: dict[str, Any] = field(default_factory=dict)  # Tried in place of the user's.
    opening: tuple[Strategy, ...] = ()  # Those that a budget adds before its first plan.
    assumes_cuda: bool = False  # Whether `device` is a CPU that stands for a GPU in dry runs.
    sharding: PlannedSharding | None = None

    @classmethod
    def of(
        cls,
        model: nn.Module,
        batch: Any,
        strategies: Any,
        loss_fn: Callable[..., Any] | None,
        forward_fn: Callable[[Any, Any], Any] | None,
        optimizer: OptimizerArgument,
        max_grad_norm: float | None,
        device: Device,
        inference: bool = False,
        *,
        may_assume_cuda: bool = False,
        may_shard: bool = False,
    ) -> "Job":
        optimizer = as_one_optimizer(optimizer)
        setup = Setup(model, Objective(loss_fn, forward_fn), optimizer, max_grad_norm=max_grad_norm)
        if has_lazy_parameters(model):
            raise ConfigError(
                "The model has lazy modules, whose sizes are not known yet. Call it on a small batch first."
            )
        if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
            raise ConfigError(
                "The model has TorchScript modules, whose weights lowmem cannot shield from its trial steps. "
                "Pass the model as it was before torch.jit.script or torch.jit.trace."
            )
        if has_shards(model):
            raise ConfigError(
                "The model's weights are divided among processes, so no trial can run on them. Make this "
                "call before the model is sharded, or put lowmem.measure() around fit."
            )
        if isinstance(batch, DataLoader | Iterator):
            raise ConfigError(
                f"batch is {describe(batch)}, where one batch belongs. Pass next(iter(loader))."
            )
        assumes_cuda = may_assume_cuda and is_absent_gpu(device)
        chosen = CPU if assumes_cuda else choose_device(device)
        job = cls(setup, batch, (), chosen, inference, assumes_cuda=assumes_cuda)
        with job.targeting():
            if optimizer is None and not inference:
                setup = dataclasses.replace(setup, optimizer=default_optimizer(setup, chosen))
            setup.objective.check(batch)
            job, strategies = dataclasses.replace(job, setup=setup), as_strategies(strategies)
            return job.with_sharding_apart(strategies) if may_shard else job.under(strategies)

    @contextmanager
    def targeting(self) -> Iterator[None]:
        """All dry runs and calculations for the job belong inside."""
        with ExitStack() as stack:
            if self.assumes_cuda:
                stack.enter_context(assuming_cuda())
            if self.sharding is not None:
                stack.enter_context(self.sharding.part.foreseen(self.sharding.units))
            yield

    def under(self, strategies: Any) -> "Job":
        """The same job with other strategies, which are checked now."""
        if Claims(strategies := as_strategies(strategies), self.context).parts.shard is not None:
            raise ConfigError(
                "A trial step cannot be sharded, since sharding is never undone. Use lowmem.plan, which "
                "calculates its peak, or put lowmem.measure() around fit to see what it saves."
            )
        AppliedStrategies(self.setup, strategies, self.device)
        return dataclasses.replace(self, strategies=tuple(strategies))

    def with_sharding_apart(self, strategies: list[Strategy]) -> "Job":
        """Like `under`, for a plan, which may be for a sharded step."""
        claims = Claims(strategies, self.context)
        if not isinstance(part := claims.parts.shard, Sharding) or not (own := claims.claimant("shard")):
            return self.under(strategies)
        sharding = PlannedSharding(own, part, part.units(claims.recomputed, claims.runs))
        return dataclasses.replace(self, sharding=sharding).under(
            each for each in strategies if each is not own
        )

    @property
    def micro_batch_sizes(self) -> list[int]:
        """The samples in each micro-batch of the batch."""
        return list(
            map(count_samples, AppliedStrategies(self.setup, self.strategies, self.device).split(self.batch))
        )

    @property
    def accumulation(self) -> GradientAccumulation | None:
        return next((each for each in self.strategies if isinstance(each, GradientAccumulation)), None)

    @property
    def casts_weights(self) -> bool:
        return AppliedStrategies(self.setup, self.strategies, self.device).changes_weights_for_good

    @property
    def context(self) -> Context:
        return AppliedStrategies(self.setup, (), self.device).context

    @property
    def offloaded_weights(self) -> list[Tensor]:
        """The parameters that its strategies keep off the device."""
        placement = AppliedStrategies(
            self.setup, (*self.strategies, *self.opening), self.device
        ).parts.placement
        return [] if placement is None else placement.parameters

    @property
    def is_on_meta(self) -> bool:
        return any(tensor.is_meta for tensor in (*self.setup.model.parameters(), *held_tensors(self.batch)))

    def require_values(self) -> None:
        if self.is_on_meta:
            raise ConfigError(
                "The model or batch is on the meta device, so it has no values to run a real step with. "
                "Use lowmem.estimate or lowmem.plan, or build them on a real device."
            )


@dataclass(frozen=True, repr=False)
class Altered(Strategy):
    """A strategy with some of its parts changed, for an experiment."""

    strategy: Strategy
    alter: Callable[[Hooks], Hooks]

    def __post_init__(self) -> None:
        object.__setattr__(self, "_nesting", self.strategy._nesting)

    def hooks(self, context: Context) -> Hooks:
        return self.alter(self.strategy.hooks(context))

    @property
    def exact(self) -> bool:
        return self.strategy.exact

    def __repr__(self) -> str:
        return repr(self.strategy)
