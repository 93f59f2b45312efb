"""GradientAccumulation: makes one update from several batches or micro-batches."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from lowmem._torch.modules import BatchNorm
from lowmem.base.findings import Inexact, NotSplit, WarnOnce
from lowmem.base.samples import SPLIT_FN_ADVICE, count_samples, is_time_first, split_evenly
from lowmem.core.strategy import Context, Hooks, InternalHooks, Nesting, Strategy
from lowmem.errors import ConfigError, explains_positions, require_count, require_function
from lowmem.loss.loss_share import EXACT_ALTERNATIVE
from lowmem.strategies.savings_check import SavingsCheck


@explains_positions
@dataclass(frozen=True, repr=False, kw_only=True)
class GradientAccumulation(Strategy):
    """Makes one update from several smaller passes. Exact, unless BatchNorm or the loss couples samples.

    Args:
        steps: Make one update from this many batches, as if they were one.
        micro_batch_size: Run each batch in even micro-batches of at most this many samples.
        split_fn: `split_fn(batch, size)` gives the micro-batches, where lowmem cannot find the samples.
        weight_fn: `weight_fn(micro_batch)` gives the loss's denominator, where lowmem cannot infer it.
    """

    _nesting = Nesting.ACTIVATIONS
    steps: int | None = None
    micro_batch_size: int | None = None
    split_fn: Callable[[Any, int], Iterable[Any]] | None = None
    weight_fn: Callable[[Any], float | Tensor] | None = None

    def __post_init__(self) -> None:
        require_count("steps", self.steps)
        require_count("micro_batch_size", self.micro_batch_size)
        require_function("split_fn", self.split_fn)
        require_function("weight_fn", self.weight_fn)
        if self.micro_batch_size is None and (self.steps is None or self.split_fn is not None):
            raise ConfigError(
                f"{self!r} does not say how to accumulate. Give micro_batch_size=8 to run each batch in "
                "micro-batches (split_fn needs it), or steps=4 to make one update from four batches."
            )

    def hooks(self, context: Context) -> Hooks:
        splitter = _Splitter(self, context)
        steps = self.steps if self.steps != 1 else None
        guessing = self.micro_batch_size is not None and self.split_fn is None
        time_first = filter(is_time_first, context.model.modules()) if guessing else ()
        return InternalHooks(
            split=splitter.split,
            keeps_batches_whole=self.micro_batch_size is None,
            batches_per_update=steps,
            weight_fn=self.weight_fn,
            around_forward=SavingsCheck(self, context).of_activations(splitter.freed),
            wrap=dict.fromkeys(time_first, splitter.refuse_split_sequences),
        )


class _Splitter:
    """The part that cuts each batch into micro-batches, and warns where that is useless or not exact."""

    def __init__(self, strategy: GradientAccumulation, context: Context) -> None:
        self._strategy, self._context = strategy, context
        self._norms = {name: m for name, m in context.model.named_modules() if isinstance(m, BatchNorm)}
        self._warn = WarnOnce()
        self._sizes: list[int] = []  # Of the latest micro-batches.
        self._has_accumulated = (strategy.steps or 1) > 1

    def split(self, batch: Any) -> list[Any]:
        strategy, size = self._strategy, self._strategy.micro_batch_size
        coupled = next((name for name, norm in self._norms.items() if _uses_batch_statistics(norm)), None)
        if size is None:
            micro_batches = [batch]
        elif strategy.split_fn is not None:
            micro_batches = self._checked(strategy.split_fn(batch, size))
        else:
            # BatchNorm cannot take the statistics of a single sample.
            micro_batches = split_evenly(batch, size, smallest=1 if coupled is None else 2)
        self._sizes = [count_samples(each) for each in micro_batches]
        if micro_batches and self._context.in_step:
            self._has_accumulated |= len(micro_batches) > 1
            self._check(coupled)
        return micro_batches

    def freed(self, activations: int, _: int) -> int | None:
        return activations * (len(self._sizes) - 1) if len(self._sizes) > 1 else None

    def refuse_split_sequences(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Wrap a layer that reads (time, batch, features), to see which of the two was cut."""
        shape: Any = getattr(args[0], "shape", ()) if args else ()
        was_cut = len(self._sizes) > 1 and len(shape) == 3 and shape[0] in self._sizes
        if was_cut and shape[1] not in self._sizes:
            raise ConfigError(
                "The batch cannot be split along its first dimension: the model passes that to a layer with "
                f"batch_first=False, so it is time and not samples. {SPLIT_FN_ADVICE}"
            )
        return call(*args, **kwargs)

    def _check(self, coupled: str | None) -> None:
        if not self._has_accumulated:
            self._warn("whole", NotSplit(self._strategy))
        elif coupled is not None:
            cause = (
                f"BatchNorm ({coupled!r}) takes its statistics from each micro-batch, not the whole batch."
            )
            self._warn("BatchNorm", Inexact(cause, EXACT_ALTERNATIVE, self._strategy))

    @staticmethod
    def _checked(micro_batches: Any) -> list[Any]:
        if isinstance(micro_batches, Tensor | dict) or not isinstance(micro_batches, Iterable):
            raise ConfigError(
                f"split_fn returned a {type(micro_batches).__name__}. Return a list of smaller batches."
            )
        return list(micro_batches)


def _uses_batch_statistics(norm: nn.Module) -> bool:
    return norm.training or norm.running_mean is None
