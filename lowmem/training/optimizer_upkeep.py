"""What an optimizer needs besides its steps: the model's present parameters, and its own two modes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from lowmem.base.findings import warn
from lowmem.base.gradients import parameters_of
from lowmem.base.optimizers import members_of, set_optimizer_mode
from lowmem.step.setup import Setup


@contextmanager
def evaluation_weights(optimizer: Any, *, is_training: bool) -> Iterator[None]:
    """`is_training` is whether `fit` is about to step it. Otherwise only the optimizer may know its mode."""
    holders = [*getattr(optimizer, "param_groups", ()), getattr(optimizer, "__dict__", {})]
    was_training = is_training or any(holder.get("train_mode") is True for holder in holders)
    set_optimizer_mode(optimizer, training=False)
    try:
        yield
    finally:
        if was_training:
            set_optimizer_mode(optimizer, training=True)


def group_positions(setup: Setup) -> list[list[list[int | None]]]:
    """Return where each group's parameters are in the model, for each optimizer."""
    positions = {each: index for index, each in enumerate(_names(setup))}
    return [
        [[positions.get(each) for each in group["params"]] for group in optimizer.param_groups]
        for optimizer in members_of(setup.optimizer)
    ]


def add_saved_groups(setup: Setup, saved: list[list[list[int | None]]], undo: ExitStack) -> None:
    """Give each optimizer the parameters that it gained in the saved run, if it had begun as it is now."""
    parameters = dict[int | None, Tensor](enumerate(_names(setup)))
    for optimizer, now, then in zip(members_of(setup.optimizer), group_positions(setup), saved, strict=False):
        if len(now) > len(then) or any(a != b[: len(a)] for a, b in zip(now, then, strict=False)):
            continue
        held, groups = set(parameters_of(setup.optimizer or optimizer)), optimizer.param_groups
        for index, positions in enumerate(then):
            gained = positions[len(now[index]) if index < len(now) else 0 :]
            if not all(each in parameters and parameters[each] not in held for each in gained):
                break
            if index == len(groups):  # Loading gives it its settings, so those of another group will do.
                groups.append({**groups[0], "params": []})
                undo.callback(groups.pop)
            own = groups[index]["params"]
            undo.callback(own.__delitem__, slice(len(own), None))
            own.extend(parameters[each] for each in gained)


def _names(setup: Setup) -> dict[Tensor, str]:
    return {each: name for module in setup.modules for name, each in module.named_parameters()}


class ParameterWatch:
    """Notices parameters that were replaced, added or unfrozen since the optimizer was built."""

    def __init__(self, setup: Setup, *, is_default: bool) -> None:
        self._setup, self._is_default = setup, is_default
        self._remember(_names(setup))

    def follow_model(self) -> bool:
        """Give them to the default optimizer, or warn if the user's lacks them. Return if any changed."""
        optimizer = self._setup.optimizer
        # FSDP swaps the parameters as it gathers them, and the model cannot be changed once it is sharded.
        if optimizer is None or hasattr(self._setup.model, "reshard"):
            return False
        present, held = _names(self._setup), set(parameters_of(optimizer))
        removed = {each for each in held if each in self._known and each not in present}
        has_changed = bool(removed) or any(each not in self._known for each in present)
        lacking = [each for each in present if each not in held]
        if self._is_default and has_changed:
            for group in optimizer.param_groups:
                group["params"][:] = [each for each in group["params"] if each not in removed]
            for each in removed:
                optimizer.state.pop(each, None)
            first, order = optimizer.param_groups[0]["params"], {each: i for i, each in enumerate(present)}
            first.extend(each for each in lacking if each not in self._known)
            # In the model's order, a save also fits a Trainer that is built on the changed model.
            first.sort(key=lambda each: order.get(each, len(order)))
        elif idle := [
            present[each] for each in lacking if each.requires_grad and each not in self._trainable
        ]:
            warn(
                f"The optimizer does not hold {', '.join(idle[:3])}{' and others' * (len(idle) > 3)}, which "
                "were added or unfrozen after it was built, so they will not train. Pass them to "
                "trainer.optimizer.add_param_group, or freeze them."
            )
        self._remember(present)
        return has_changed

    def _remember(self, present: dict[Tensor, str]) -> None:
        self._known = set(present)
        self._trainable = {each for each in present if each.requires_grad}
