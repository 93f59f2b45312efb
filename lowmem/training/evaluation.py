"""Reduces each batch to a few numbers, so that memory does not grow with the data."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

import torch
from torch import nn

from lowmem.base.nested import describe, map_tensors, to_device
from lowmem.base.samples import count_samples
from lowmem.core import deferred
from lowmem.errors import ConfigError, require_function
from lowmem.loss.loss_share import given_weight
from lowmem.loss.objective import Objective, read_loss, scalars_in
from lowmem.step.applied import AppliedStrategies
from lowmem.step.gradient_sync import NO_BATCH
from lowmem.step.window import RunningLoss
from lowmem.training.data.data_sharding import END
from lowmem.training.data.feed import Feed
from lowmem.training.loss_watcher import LossWatcher

_TARGET_KEYS = ("labels", "label", "targets", "target")


class Evaluator:
    def __init__(self, objective: Objective, eval_fn: Callable[[Any, Any], Any] | None, metrics: Any) -> None:
        require_function("eval_fn", eval_fn)
        if metrics is not None and not callable(getattr(metrics, "items", None)):
            raise ConfigError(f"metrics is {describe(metrics)}. Name each one, as in {{'accuracy': fn}}.")
        self._objective, self._eval_fn = objective, eval_fn
        self._functions: dict[str, Any] = {}
        self._objects: dict[str, Any] = {}
        for name, metric in metrics.items() if metrics is not None else ():
            stateful = (
                not isinstance(metric, type) and hasattr(metric, "update") and hasattr(metric, "compute")
            )
            if not stateful:
                require_function(f"The metric {name!r}", metric)
            (self._objects if stateful else self._functions)[name] = metric

    def __call__(
        self,
        model: nn.Module,
        session: AppliedStrategies,
        feed: Feed,
        device: torch.device,
        split_further: Callable[[Any], list[Any]] | None,
    ) -> dict[str, float]:
        for metric in self._objects.values():
            if isinstance(metric, nn.Module):
                metric.to(device)
            metric.reset()
        own: defaultdict[str, RunningLoss] = defaultdict(RunningLoss)
        while feed.peek() is not END:
            pieces = [] if feed.peek() is NO_BATCH else list(session.split(feed.peek()))
            if split_further is not None:
                pieces = [part for piece in pieces for part in split_further(piece)]
            self._add_batch(own, model, session, pieces, device)
            del pieces
            feed.advance()
        if hasattr(model, "reshard"):  # FSDP's weights were left whole for losses that come after forward.
            model.reshard()  # type: ignore[operator]
        totals: defaultdict[str, RunningLoss] = defaultdict(RunningLoss)
        for of_process in session.sync.processes.exchange(own):
            for name, tally in of_process.items():
                totals[name].merge(tally)
        results = {
            name: float(tally.loss) if tally.total_share else math.nan for name, tally in totals.items()
        }
        for name, metric in self._objects.items():
            value = metric.compute()
            named = (
                {f"{name}_{key}": v for key, v in value.items()}
                if isinstance(value, Mapping)
                else {name: value}
            )
            results.update({key: _number(key, each) for key, each in named.items()})
            metric.reset()
        return results

    def _add_batch(
        self,
        totals: dict[str, RunningLoss],
        model: nn.Module,
        session: AppliedStrategies,
        pieces: list[Any],
        device: torch.device,
    ) -> None:
        of_batch: defaultdict[str, RunningLoss] = defaultdict(RunningLoss)
        shared: list[Any] = []
        for piece, counts in session.sync.turns(pieces):
            with session.sync.passing():
                piece = to_device(piece, device)
                if not counts:
                    self._run(model, session, piece, self._objective)
                    continue
                for name, (value, weight, counted) in self._score(model, session, piece, shared).items():
                    # A fully masked piece has a loss of 0/0.
                    of_batch[name].add(_number(name, value) if weight else 0.0, weight, counted)
        for name, tally in of_batch.items():
            weight = sum(map(count_samples, pieces)) if tally.constant else tally.total_share
            totals[name].add(tally.loss if weight else 0.0, weight, counted=True)
        if unsynchronised := self._unsynchronised(session):
            for output, target in chain(*session.sync.processes.exchange(shared)):
                for metric in unsynchronised:
                    metric.update(*to_device((output, target), device))

    def _unsynchronised(self, session: AppliedStrategies) -> list[Any]:
        """Metric objects that must be shown every process's outputs. torchmetrics joins its own."""
        several = session.sync.processes.count > 1
        return [each for each in self._objects.values() if several and not _joins_processes(each)]

    def _score(
        self, model: nn.Module, session: AppliedStrategies, piece: Any, shared: list[Any]
    ) -> dict[str, tuple[Any, float, bool]]:
        """Each scalar of one piece, with its weight and whether that grows with the batch."""
        samples = count_samples(piece)
        with LossWatcher(piece, samples) as watcher, deferred.expecting():
            scalars, output, target = self._run(model, session, piece, watcher.watching(self._objective))
        scores: dict[str, tuple[Any, float, bool]] = {
            name: (value, samples, True) for name, value in scalars.items()
        }
        if "loss" in scores:
            weight = (
                (given_weight(session.parts.weight_fn(piece)), True)
                if session.parts.weight_fn
                else watcher.weight(scalars["loss"])
            )
            scores["loss"] = scalars["loss"], *weight
        if (self._functions or self._objects) and target is None:
            raise ConfigError(
                "metrics need each batch's output and target, which lowmem cannot tell apart here. "
                "Pass eval_fn(model, batch) that returns (output, target)."
            )
        if self._functions or self._objects:
            output = deferred.computed(output)
        scores.update(
            {name: (metric(output, target), samples, True) for name, metric in self._functions.items()}
        )
        if unsynchronised := self._unsynchronised(session):
            shared.append(map_tensors(lambda tensor: tensor.to("cpu", copy=True), (output, target)))
        for metric in self._objects.values():
            if not any(metric is other for other in unsynchronised):
                metric.update(output, target)
        return scores

    def _run(
        self, model: nn.Module, session: AppliedStrategies, piece: Any, objective: Objective
    ) -> tuple[dict[str, Any], Any, Any]:
        if self._eval_fn is None:
            outcome = objective(model, piece, session.run)
            if objective.loss_fn is None and isinstance(piece, Mapping):
                outcome.target = next((piece[key] for key in _TARGET_KEYS if key in piece), None)
                logits = outcome.output.get("logits") if isinstance(outcome.output, Mapping) else None
                if logits is None:
                    outcome.target = None
                outcome.output = logits
            return {"loss": outcome.loss, **outcome.scalars}, outcome.output, outcome.target
        result = session.run(self._eval_fn, model, piece)
        if isinstance(result, Mapping):
            return {**result, **scalars_in(result)}, None, None
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise ConfigError(
                f"eval_fn returned {describe(result)}. Return (output, target), or a mapping of scalars."
            )
        output, target = result
        if objective.loss_fn is None:
            if not (self._functions or self._objects):
                raise ConfigError(
                    "eval_fn returned (output, target), but there is no loss_fn or metric to score them "
                    "with. Pass metrics={...}, or return a mapping of scalars."
                )
            return {}, output, target
        outcome = read_loss(objective.loss_fn(output, target), "loss_fn")
        return {"loss": outcome.loss, **outcome.scalars}, output, target


def _joins_processes(metric: Any) -> bool:
    parts = metric.modules() if isinstance(metric, nn.Module) else [metric]
    return any(getattr(part, "sync_on_compute", False) for part in parts)


def _number(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise ConfigError(
            f"{name!r} came out as {describe(value)}, but results are scalars. Reduce it, say with .mean()."
        ) from None
