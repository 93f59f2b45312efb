"""Collects every strategy's parts, and refuses conflicts, before the model is touched."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

from torch import nn

from lowmem._torch.compiling import COMPILED_CALL
from lowmem.base.units import Unit
from lowmem.chunked_update.row_linear import by_rows
from lowmem.chunked_update.update import ChunkedUpdate
from lowmem.core.strategy import Context, Hooks, InternalHooks, Stateful, Strategy, Target
from lowmem.errors import ConfigError, ConflictError, require_instance
from lowmem.model.patching import Wrapper
from lowmem.saved_tensors.packing import Packer

_SINGLE_PARTS = {
    "autocast": "set the precision of the forward pass",
    "cast_weights": "convert the weights",
    "shard": "divide the weights among the processes",
    "split": "decide how a batch is split",
    "batches_per_update": "decide how many batches make an update",
    "weight_fn": "give the loss's denominator",
    "loss_scale": "scale the loss",
    "update": "update the weights",
    "placement": "keep weights off the device",
}
_PARTS_OF_A_STEP = ("split", "batches_per_update", "loss_scale", "update", "shard")


def as_strategies(strategies: Any) -> list[Strategy]:
    """Check the user's list. A single strategy is a list of one."""
    if isinstance(strategies, Strategy | type | str) or not isinstance(strategies, Iterable):
        strategies = [] if strategies is None else [strategies]
    listed = list(strategies)
    for strategy in listed:
        require_instance("A strategy", strategy)
        if not isinstance(strategy, Strategy):
            raise ConfigError(
                f"{strategy!r} is not a strategy. Pass Strategy objects, "
                "as in strategies=[CheckpointSequential(), Autocast()], or a plan's `.strategies`."
            )
    return listed


class Claims:
    """The parts of several strategies, merged in the order of `Nesting`.

    Args:
        known: The parts that some of them have given before, which hold those strategies' state.
    """

    def __init__(
        self, strategies: Iterable[Strategy], context: Context, known: Iterable[tuple[Strategy, Hooks]] = ()
    ) -> None:
        ordered = sorted(strategies, key=lambda strategy: strategy._nesting)
        self.optimizer = context.optimizer
        given = {id(strategy): hooks for strategy, hooks in known}
        self.hooks = [(each, given.get(id(each)) or _hooks_of(each, context)) for each in ordered]
        self._check_exclusions()
        self._check_recomputed(context.model)
        self.parts = InternalHooks(**{part: self._single(part) for part in _SINGLE_PARTS})
        self.packers = self._packers()

    def claimant(self, *parts: str) -> Strategy | None:
        """A strategy that gives any of these parts."""
        return next((strategy for part in parts for strategy, _ in self._giving(part)), None)

    @property
    def needing_step(self) -> Strategy | None:
        """A strategy that only works through Runner.step."""
        given = (claim for part in _PARTS_OF_A_STEP for claim in self._giving(part))
        return next((strategy for strategy, value in given if not _only_stores_state(value)), None)

    @property
    def storing_state(self) -> list[Strategy]:
        """The strategies that change how optimizer state is stored, which they can do in any loop."""
        return [strategy for strategy, update in self._giving("update") if _only_stores_state(update)]

    @property
    def around_forward(self) -> list[Wrapper]:
        return [wrapper for _, wrapper in self._giving("around_forward")]

    @property
    def exit_callbacks(self) -> list[Callable[[], None]]:
        return [callback for _, callback in self._giving("on_exit")]

    @property
    def states(self) -> list[tuple[Strategy, Stateful]]:
        return list(self._giving("state"))

    @property
    def recomputed(self) -> set[nn.Module]:
        return {_method(target)[0] for _, wrappers in self._giving("recompute") for target in wrappers}

    @property
    def runs(self) -> list[Unit]:
        return [run for _, runs in self._giving("runs") for run in runs]

    def wrappers(self) -> dict[tuple[nn.Module, str], list[Wrapper]]:
        """Each target's wrappers, outermost first."""
        found: dict[tuple[nn.Module, str], list[Wrapper]] = {}
        for part in ("recompute", "wrap"):
            for _, wrappers in self._giving(part):
                for target, wrapper in wrappers.items():
                    found.setdefault(_method(target), []).append(wrapper)
        row_layers = dict.fromkeys(layer for _, layers in self._giving("row_layers") for layer in layers)
        for layer in row_layers:
            found.setdefault(_method(layer), []).append(partial(by_rows, layer))
        for _, wrappers in self._giving("output_layers"):
            for layer, wrapper in wrappers.items():
                found.setdefault(_method(layer), []).append(
                    partial(wrapper, layer if layer in row_layers else None)
                )
        return found

    def _giving(self, part: str) -> Iterator[tuple[Strategy, Any]]:
        for strategy, hooks in self.hooks:
            value = getattr(hooks, part, None)
            if value is not None and value != {}:
                yield strategy, value

    def _single(self, part: str) -> Any:
        given = list(self._giving(part))
        merged = given[0][1] if given else None
        for index, (strategy, value) in enumerate(given[1:], 1):
            merged = merged.joined(value) if isinstance(merged, ChunkedUpdate) else None
            if merged is None:
                rivals = (other for other, _ in given[:index] if type(other) is type(strategy))
                raise ConflictError(
                    f"{next(rivals, given[0][0])!r} and {strategy!r} both {_SINGLE_PARTS[part]}, "
                    "and only one strategy can. Keep one of them."
                )
        return merged

    def _packers(self) -> list[Packer]:
        given = sorted(self._giving("pack"), key=lambda claim: claim[1].moves)
        for (first, packer), (second, other) in pairwise(given):
            if packer.moves == other.moves:
                raise ConflictError(
                    f"{first!r} and {second!r} both {'move' if packer.moves else 'shrink'} the activations "
                    "that backward needs, and only one strategy can. Keep one of them."
                )
        return [packer for _, packer in given]

    def _check_exclusions(self) -> None:
        parts = [field.name for field in dataclasses.fields(Hooks)]
        for strategy, hooks in self.hooks:
            for part, reason in hooks.excludes.items():
                if part not in parts:
                    raise ConfigError(
                        f"{strategy!r} excludes {part!r}, which is not a part. Name one of {parts}."
                    )
                for other, _ in self._giving(part):
                    if other is not strategy:
                        raise ConflictError(
                            f"{strategy!r} cannot be used with {other!r}: {reason}. Keep one of them."
                        )

    def _check_recomputed(self, model: nn.Module) -> None:
        owners: dict[tuple[nn.Module, str], Strategy] = {}
        for strategy, wrappers in self._giving("recompute"):
            for module, method in map(_method, wrappers):
                target = module, "forward" if method == COMPILED_CALL else method
                if target in owners:
                    name = next((n for n, module in model.named_modules() if module is target[0]), "")
                    raise ConflictError(
                        f"{owners[target]!r} and {strategy!r} both recompute {name or 'the model'!r}. "
                        "Keep one of them, or point them at different parts of the model."
                    )
                owners[target] = strategy


def _only_stores_state(part: object) -> bool:
    return isinstance(part, ChunkedUpdate) and not part.needs_runner


def _method(target: Target) -> tuple[nn.Module, str]:
    return target if isinstance(target, tuple) else (target, "forward")


def _hooks_of(strategy: Strategy, context: Context) -> Hooks:
    hooks = strategy.hooks(context)
    if not isinstance(hooks, Hooks):
        raise ConfigError(f"{strategy!r}.hooks() returned {hooks!r}. Return a lowmem.Hooks(...).")
    for target in (*hooks.recompute, *hooks.wrap):
        if not isinstance(_method(target)[0], nn.Module):
            raise ConfigError(
                f"{strategy!r} wraps {target!r}, which is not a module. Give the module itself, as "
                "context.model.get_submodule(name) does, or (module, 'method')."
            )
    return hooks
