"""Evaluation, which reduces each batch to a few numbers, so that memory does not grow with the data."""

import dataclasses
import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lowmem.base.nested import describe, map_tensors, to_device
from lowmem.base.samples import count_samples
from lowmem.core import deferred
from lowmem.errors import ConfigError, require_function
from lowmem.loss.denominators import lead_term, read_terms
from lowmem.loss.lightning_steps import RunPosition
from lowmem.loss.loss_share import checked_share
from lowmem.loss.objective import Objective, find_loss, read_loss, scalars_in
from lowmem.planning.recording.rehearsal import scene_of_batch
from lowmem.step.applied import AppliedStrategies
from lowmem.step.gradient_sync import NO_BATCH
from lowmem.step.window import RunningLoss
from lowmem.training.data.data_sharding import END
from lowmem.training.data.feed import Feed
from lowmem.training.run_state import RunState

_TARGET_KEYS = ("labels", "label", "targets", "target")


class Evaluator:
    """Computes a run's loss and metrics over some data, with all its processes."""

    def __init__(self, run: RunState, eval_fn: Callable[[Any, Any], Any] | None, metrics: Any) -> None:
        require_function("eval_fn", eval_fn)
        if metrics is not None and not callable(getattr(metrics, "items", None)):
            raise ConfigError(f"metrics is {describe(metrics)}. Name each one, as in {{'accuracy': fn}}.")
        self._run, self._eval_fn = run, eval_fn
        self._functions: dict[str, Any] = {}
        self._objects: dict[str, Any] = {}  # These have update() and compute(), as in torchmetrics.
        for name, metric in metrics.items() if metrics is not None else ():
            if not isinstance(metric, type) and hasattr(metric, "update") and hasattr(metric, "compute"):
                self._objects[name] = metric
            else:
                require_function(f"The metric {name!r}", metric)
                self._functions[name] = metric

    def __call__(self, applied: AppliedStrategies, feed: Feed) -> dict[str, float]:
        for metric in self._objects.values():
            if isinstance(metric, nn.Module):
                metric.to(self._run.device)
            metric.reset()
        own: defaultdict[str, RunningLoss] = defaultdict(RunningLoss)
        lightning = self._run.setup.objective.lightning
        while feed.peek() is not END:
            lightning.position = RunPosition(self._run.epoch, self._run.step, feed.position)
            self._add_batch(own, applied, feed.peek())
            feed.advance()
        # FSDP's weights were left whole for losses that come after forward.
        if reshard := getattr(self._run.setup.model, "reshard", None):
            reshard()
        totals: defaultdict[str, RunningLoss] = defaultdict(RunningLoss)
        for of_process in applied.sync.processes.exchange(own):
            for name, running in of_process.items():
                totals[name].merge(running)
        results = {name: float(each.loss) if each.total_share else math.nan for name, each in totals.items()}
        for name, metric in self._objects.items():
            if isinstance(value := metric.compute(), Mapping):
                results |= {f"{name}_{key}": _number(f"{name}_{key}", each) for key, each in value.items()}
            else:
                results[name] = _number(name, value)
            metric.reset()
        return results | {name: _number(name, each) for name, each in lightning.finish_validation().items()}

    def _add_batch(self, totals: dict[str, RunningLoss], applied: AppliedStrategies, batch: Any) -> None:
        run, micro_batches = self._run, [] if batch is NO_BATCH else list(applied.split(batch))
        if run.budget is not None:
            micro_batches = list(chain(*map(self._split_to_fit, micro_batches)))
        of_batch: defaultdict[str, RunningLoss] = defaultdict(RunningLoss)
        outputs: list[Any] = []
        for micro_batch, counts in applied.sync.passes(micro_batches):
            with applied.sync.around_pass():
                micro_batch = to_device(micro_batch, run.device)
                if not counts:
                    with deferred.expecting():  # FSDP must keep the same weights as in a pass that counts.
                        self._forward(applied, micro_batch, run.setup.objective)
                    continue
                for name, (value, share, counted) in self._score(applied, micro_batch, outputs).items():
                    # A fully masked micro-batch has a loss of 0/0.
                    of_batch[name].add(_number(name, value) if share else 0.0, share, counted)
        for name, running in of_batch.items():
            share = sum(map(count_samples, micro_batches)) if running.constant else running.total_share
            totals[name].add(running.loss if share else 0.0, share, counted=True)
        if metrics := list(filter(self._needs_all_outputs, self._objects.values())):
            for output, target in chain(*run.processes.exchange(outputs)):
                for metric in metrics:
                    metric.update(*to_device((output, target), run.device))

    def _split_to_fit(self, batch: Any) -> list[Any]:
        assert self._run.budget is not None
        scene = scene_of_batch(self._run.setup, batch) if self._eval_fn is None else None
        return self._run.budget.split_for_inference(batch, scene)

    def _needs_all_outputs(self, metric: Any) -> bool:
        """A metric object must see every process's outputs, unless it joins them as torchmetrics does."""
        parts = metric.modules() if isinstance(metric, nn.Module) else [metric]
        return self._run.processes.count > 1 and not any(getattr(p, "sync_on_compute", False) for p in parts)

    def _score(self, applied: AppliedStrategies, micro_batch: Any, outputs: list[Any]) -> dict[str, Any]:
        """Return each scalar of one micro-batch, with its share and whether that grows with the batch."""
        samples, objective = count_samples(micro_batch), self._run.setup.objective
        with LossWatcher(micro_batch, samples) as watcher, deferred.expecting():
            scalars, output, target = self._forward(applied, micro_batch, watcher.watching(objective))
        scores: dict[str, Any] = {name: (value, samples, True) for name, value in scalars.items()}
        if "loss" in scores and applied.parts.weight_fn:
            scores["loss"] = scalars["loss"], checked_share(applied.parts.weight_fn(micro_batch)), True
        elif "loss" in scores:
            scores["loss"] = scalars["loss"], *watcher.share_of(scalars["loss"])
        if not (self._functions or self._objects):
            return scores
        if target is None:
            raise ConfigError(
                "metrics need each batch's output and target, which lowmem cannot tell apart here. "
                "Pass eval_fn(model, batch) that returns (output, target)."
            )
        output = deferred.computed(output)
        scores |= {name: (metric(output, target), samples, True) for name, metric in self._functions.items()}
        if any(map(self._needs_all_outputs, self._objects.values())):
            outputs.append(map_tensors(lambda tensor: tensor.to("cpu", copy=True), (output, target)))
        for metric in self._objects.values():
            if not self._needs_all_outputs(metric):
                metric.update(output, target)
        return scores

    def _forward(self, applied: AppliedStrategies, batch: Any, objective: Objective) -> tuple[Any, Any, Any]:
        """Return the scalars by name, the output and the target."""
        model = self._run.setup.model
        if self._eval_fn is None:
            outcome = objective(model, batch, applied.run)
            if objective.loss_fn is None and isinstance(batch, Mapping):
                outcome.target = next((batch[key] for key in _TARGET_KEYS if key in batch), None)
                logits = outcome.output.get("logits") if isinstance(outcome.output, Mapping) else None
                if logits is None:
                    outcome.target = None
                outcome.output = logits
            return {"loss": outcome.loss, **outcome.scalars}, outcome.output, outcome.target
        result = applied.run(self._eval_fn, model, batch)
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


def _number(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise ConfigError(
            f"{name!r} came out as {describe(value)}, but results are scalars. Reduce it, say with .mean()."
        ) from None


class LossWatcher(TorchFunctionMode):
    """Finds a loss's denominator in evaluation, where the model leaves no graph to read it from.

    It gives `loss_fn` a graph of its own. For a loss computed elsewhere, it notes torch's loss functions.
    """

    def __init__(self, batch: Any, samples: int) -> None:
        super().__init__()
        self._batch, self._samples = batch, samples
        self._seen: set[tuple[float, bool]] = set()
        self._sums: list[Tensor] = []

    def share_of(self, loss: Any) -> tuple[float, bool]:
        """Return the denominator, and whether it grows with the batch. By default it counts the samples."""
        if any(loss is each for each in self._sums):
            return 1.0, False
        return next(iter(self._seen)) if len(self._seen) == 1 else (self._samples, True)

    def watching(self, objective: Objective) -> Objective:
        if objective.loss_fn is None:
            return objective
        return dataclasses.replace(objective, loss_fn=partial(self._with_graph, objective.loss_fn))

    def _with_graph(self, loss_fn: Any, output: Any, target: Any) -> Any:
        with torch.enable_grad():
            result = loss_fn(map_tensors(_with_new_graph, output), target)
        if isinstance(loss := find_loss(result), Tensor) and loss.numel() == 1:
            term = lead_term(read_terms(loss, self._batch, self._samples))
            self._seen = {(term.denominator, term.counted)}
        return map_tensors(Tensor.detach, result)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if kwargs.get("reduction") == "sum":
            self._sums.append(result)
        elif func is F.cross_entropy or func is F.nll_loss:
            call = inspect.signature(func).bind(*args, **kwargs)
            call.apply_defaults()
            target, weight = call.arguments["target"], call.arguments["weight"]
            if call.arguments["reduction"] == "mean" and not target.is_floating_point():
                labels = target[target != call.arguments["ignore_index"]]
                self._seen.add((labels.numel() if weight is None else float(weight[labels].sum()), True))
        return result


class _StartGraph(torch.autograd.Function):
    """Gives a tensor a graph without copying it. It arrives in a list, so that it stays writable."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tensor: list[Tensor]) -> Tensor:
        return tensor[0].detach()


def _with_new_graph(tensor: Tensor) -> Tensor:
    if isinstance(tensor, deferred.Deferred):
        return tensor.with_graph(_with_new_graph)
    if not tensor.is_floating_point():
        return tensor
    return _StartGraph.apply(torch.empty(0, requires_grad=True), [tensor])
