"""What an optimizer needs besides its steps: the model's present parameters, and its own two modes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from lowmem.base.findings import warn
from lowmem.base.gradients import parameters_of
from lowmem.step.setup import Setup


def set_optimizer_mode(optimizer: Any, *, training: bool) -> None:
    """A schedule-free optimizer trains at one point and is evaluated at another, and moves the weights."""
    if all(callable(getattr(optimizer, name, None)) for name in ("train", "eval")):
        optimizer.train() if training else optimizer.eval()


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


class ParameterWatch:
    """Notices parameters that were replaced, added or unfrozen since the optimizer was built."""

    def __init__(self, setup: Setup, *, is_default: bool) -> None:
        self._setup, self._is_default = setup, is_default
        self._remember(self._present())

    def follow_model(self) -> bool:
        """Give them to the default optimizer, or warn if the user's lacks them. Return if any changed."""
        optimizer = self._setup.optimizer
        # FSDP swaps the parameters as it gathers them, and the model cannot be changed once it is sharded.
        if optimizer is None or hasattr(self._setup.model, "reshard"):
            return False
        present, held = self._present(), set(parameters_of(optimizer))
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

    def _present(self) -> dict[Tensor, str]:
        return {each: name for module in self._setup.modules for name, each in module.named_parameters()}

    def _remember(self, present: dict[Tensor, str]) -> None:
        self._known = set(present)
        self._trainable = {each for each in present if each.requires_grad}
