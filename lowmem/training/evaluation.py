"""Reduces each batch to a few numbers, so that memory does not grow with the data."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lowmem.core.batches import describe, to_device
from lowmem.core.errors import ConfigError, require_function
from lowmem.core.objective import Objective, read_loss, scalars_in
from lowmem.core.samples import count_samples
from lowmem.core.session import Session
from lowmem.training.feed import no_batches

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
        self, model: nn.Module, session: Session, data: Iterable[Any], device: torch.device
    ) -> dict[str, float]:
        for metric in self._objects.values():
            if isinstance(metric, nn.Module):
                metric.to(device)
            metric.reset()
        sums: dict[str, list[float]] = {}
        is_empty = True
        for batch in data:
            is_empty = False
            for piece in session.split(batch):
                for name, (value, weight) in self._score(model, session, to_device(piece, device)).items():
                    total = sums.setdefault(name, [0.0, 0.0])
                    if weight:  # A fully masked batch has a loss of 0/0.
                        total[0] += _number(name, value) * weight
                        total[1] += weight
        if is_empty:
            raise no_batches("The evaluation data")
        results = {name: total / weight if weight else float("nan") for name, (total, weight) in sums.items()}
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

    def _score(self, model: nn.Module, session: Session, piece: Any) -> dict[str, tuple[Any, float]]:
        """Each scalar of one piece, with its weight."""
        samples = count_samples(piece)
        with _LabelCounter() as counter:
            scalars, output, target = self._run(model, session, piece)
        scores: dict[str, tuple[Any, float]] = {name: (value, samples) for name, value in scalars.items()}
        if "loss" in scores and len(set(counter.denominators)) == 1:
            scores["loss"] = scalars["loss"], counter.denominators[0]
        if (self._functions or self._objects) and target is None:
            raise ConfigError(
                "metrics need each batch's output and target, which lowmem cannot tell apart here. "
                "Pass eval_fn(model, batch) that returns (output, target)."
            )
        scores.update({name: (metric(output, target), samples) for name, metric in self._functions.items()})
        for metric in self._objects.values():
            metric.update(output, target)
        return scores

    def _run(self, model: nn.Module, session: Session, piece: Any) -> tuple[dict[str, Any], Any, Any]:
        if self._eval_fn is None:
            outcome = self._objective(model, piece, session.run)
            if self._objective.loss_fn is None and isinstance(piece, Mapping):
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
        if self._objective.loss_fn is None:
            if not (self._functions or self._objects):
                raise ConfigError(
                    "eval_fn returned (output, target), but there is no loss_fn or metric to score them "
                    "with. Pass metrics={...}, or return a mapping of scalars."
                )
            return {}, output, target
        outcome = read_loss(self._objective.loss_fn(output, target), "loss_fn")
        return {"loss": outcome.loss, **outcome.scalars}, output, target


def _number(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise ConfigError(
            f"{name!r} came out as {describe(value)}, but results are scalars. Reduce it, say with .mean()."
        ) from None


class _LabelCounter(TorchFunctionMode):
    """Notes what each mean cross-entropy divides by, since without a graph it cannot be read later."""

    def __init__(self) -> None:
        super().__init__()
        self.denominators: list[float] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is F.cross_entropy or func is F.nll_loss:
            call = inspect.signature(func).bind(*args, **(kwargs or {}))
            call.apply_defaults()
            target: Tensor = call.arguments["target"]
            if call.arguments["reduction"] == "mean" and not target.is_floating_point():
                labels, weight = target[target != call.arguments["ignore_index"]], call.arguments["weight"]
                self.denominators.append(labels.numel() if weight is None else float(weight[labels].sum()))
        return result
