"""Warns, once, where ChunkedLoss is seen to save nothing."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from lowmem.core.strategy import Context, Strategy
from lowmem.strategies.logits.formula import Formula
from lowmem.strategies.savings_check import SavingsCheck

COPIES_IN_PLAIN_BACKWARD = 3  # The log-probabilities, their gradient, and the logits' gradient.


class LogitsSavings:
    """Is told of training alone. Only the widest layer matters, since the others may be wrong guesses."""

    def __init__(self, strategy: Strategy, context: Context, heads: list[nn.Linear]) -> None:
        self._check = SavingsCheck(strategy, context)
        self._widest = max((head.out_features for head in heads), default=0)
        self._freed_bytes = 0
        self._why_never_deferred: str | None = None
        self._why_computed: dict[int, str] = {}  # By the number of classes.
        self._forwards = 0
        self._in_forward = False

    def deferred(self, formula: Formula) -> None:
        self._widest = max(self._widest, formula.classes)
        logits = (formula.rows - formula.arithmetic.chunk_size) * formula.classes
        self._freed_bytes += COPIES_IN_PLAIN_BACKWARD * logits * max(4, formula.dtype.itemsize)

    def never_deferred(self, reason: str) -> None:
        self._why_never_deferred = reason

    def computed(self, classes: int, cause: str) -> None:
        self._why_computed[classes] = (
            f"an output of {classes:,} classes, which it took for the logits, goes into `{cause}`. That "
            "cannot be done in chunks, so it is computed whole. Pass the logits to cross_entropy with only "
            "reshapes, slices and element-wise changes in between, or remove the strategy."
        )
        if not self._in_forward:
            self._warn(self._why_computed.get(self._widest))

    @contextmanager
    def watching_forward(self) -> Iterator[None]:
        self._in_forward = True
        try:
            yield
        finally:
            self._in_forward = False
        self._warn(self._why_computed.get(self._widest))
        if torch.is_grad_enabled() and self._check.in_training:
            self._forwards += 1
            self._judge()

    def _judge(self) -> None:
        if self._forwards == 1 and self._freed_bytes:
            self._warn(self._check.weights_dominate(self._freed_bytes))
        elif self._forwards == 1:
            self._warn(self._why_never_deferred)
        elif self._forwards == 2 and not self._freed_bytes:  # After the first, the loss could still run it.
            self._warn(
                "the layer that it took for the output layer did not run in training. Compute the logits "
                "by calling the model's last nn.Linear, or remove the strategy."
            )

    def _warn(self, reason: str | None) -> None:
        if reason:
            self._check.conclude(reason)
