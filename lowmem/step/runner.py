"""What `apply` hands to the user's own loop."""

from typing import Any

from torch import Tensor

from lowmem.step.step import Step


class Runner:
    """Runs training steps under a set of strategies. `lowmem.apply` gives you one."""

    def __init__(self, step: Step) -> None:
        self._step = step

    @property
    def updates(self) -> int:
        """How many updates were made. One that the loss scaler skipped does not count."""
        return self._step.policy.updates

    def step(self, batch: Any) -> Tensor:
        """Run forward, backward and, when it is due, the update. Returns the batch's detached loss."""
        return self._step(batch)

    def flush(self) -> None:
        """Update now from the batches gathered so far, if there are any."""
        self._step.flush()

    def state_dict(self) -> dict[str, Any]:
        """The runner's own state. Save the model, optimizer and scheduler beside it."""
        return self._step.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Carry on from `state_dict()`, also in the middle of an accumulation window."""
        self._step.load_state_dict(state)
