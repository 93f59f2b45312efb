"""NoGrad: keeps no graph in eval mode."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from lowmem.base.nested import tensors_in
from lowmem.core.strategy import Context, Hooks, Nesting, Strategy
from lowmem.errors import explains_positions


@explains_positions
@dataclass(frozen=True, repr=False)
class NoGrad(Strategy):
    """Keeps no graph when the whole model is called in eval mode. Exact.

    It stays out of the way inside `Runner.step`, and when an input needs a gradient.
    """

    _nesting = Nesting.NO_GRAD

    def hooks(self, context: Context) -> Hooks:
        def forward(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            inputs = tensors_in((args, kwargs))
            if context.model.training or context.in_step or any(each.requires_grad for each in inputs):
                return call(*args, **kwargs)
            # Not inference_mode, whose tensors would break training if the model cached them.
            with torch.no_grad():
                return call(*args, **kwargs)

        return Hooks(around_forward=forward)
