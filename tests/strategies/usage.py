"""Watches a training step from outside, so that a test can prove that a strategy acted."""

import copy
import gc
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import lowmem
from lowmem._torch.tensors import is_streamed
from tests.support import fingerprint, seed, sgd

_PRODUCTS = {"mm", "addmm", "bmm", "convolution"}
_ABOVE_ANY_PEAK = 2**26  # Its pages are never touched.


@dataclass
class Usage:
    """What the last step of a run did and held.

    Attributes:
        forwards: How many times it called `forward_fn`.
        products: The result of each matrix product and convolution in its forwards, on the meta device.
        kept_bytes: What it held on the device when a backward began.
        gradient_bytes: Those of the gradients at the end of backward.
        parameter_bytes: Those of the parameters.
        device_parameter_bytes: Those of the parameters that are not offloaded.
        state_bytes: Those of the optimizer's state, wherever it is.
        device_state_bytes: Those of the optimizer's state that the device's allocator holds.
    """

    forwards: int = 0
    products: list[torch.Tensor] = field(default_factory=list)
    kept_bytes: int = 0
    gradient_bytes: int = 0
    parameter_bytes: int = 0
    device_parameter_bytes: int = 0
    state_bytes: int = 0
    device_state_bytes: int = 0


@dataclass(eq=False)
class Case:
    """A model, a batch and a loss. Every run trains a copy of the model."""

    model: nn.Module
    batch: Any
    forward_fn: Callable
    _usages: dict[tuple, Usage] = field(default_factory=dict)

    def train(self, strategies, rates=(0.1, 0.1)):
        """Make an update at each learning rate. Returns the trained copy and each update's loss."""
        model, losses = copy.deepcopy(self.model), []
        optimizer, watched = sgd(model), _WatchedForward(self.forward_fn, _device_of(model))
        before = fingerprint(model)
        seed()
        with lowmem.apply(model, strategies, optimizer=optimizer, forward_fn=watched) as runner:
            for done, rate in enumerate(rates):
                optimizer.param_groups[0]["lr"] = rate
                while runner.updates == done:  # fp16 skips updates until its loss scale fits.
                    is_last = done == len(rates) - 1
                    loss = watched.step(runner, self.batch) if is_last else runner.step(self.batch)
                losses.append(loss.item())
        assert fingerprint(model) == before
        _count_parameters_and_state(watched.usage, model, optimizer)
        self._usages[tuple(strategies)] = watched.usage
        return model, losses

    def usage(self, strategies):
        if tuple(strategies) not in self._usages:
            self.train(strategies)
        return self._usages[tuple(strategies)]

    def activation_bytes(self, strategies):
        """What is kept for backward, on the device or off it."""
        kept = self.usage(strategies).kept_bytes
        if lowmem.OffloadActivations not in map(type, strategies):
            return kept
        model = copy.deepcopy(self.model)
        options = {"forward_fn": self.forward_fn, "optimizer": sgd(model), "device": _device_of(model)}
        return kept + lowmem.profile(model, self.batch, strategies, **options).offloaded_bytes

    def has_graph_in_inference(self, strategies):
        model = copy.deepcopy(self.model).eval()
        with lowmem.apply(model, strategies):
            return self.forward_fn(model, self.batch).requires_grad


class _WatchedForward:
    """A `forward_fn` that fills in `usage`. It puts no hook on the model, which strategies would heed."""

    def __init__(self, forward_fn, device):
        self._forward_fn, self._device, self.usage = forward_fn, device, None

    def step(self, runner, batch):
        self.usage = Usage()
        gc.disable()  # A GPU's meter would subtract older garbage that is collected meanwhile.
        try:
            with lowmem.measure(self._device) as memory:
                loss = runner.step(batch)
        finally:
            gc.enable()
        self.usage.kept_bytes = memory.peak_bytes - _ABOVE_ANY_PEAK
        return loss

    def __call__(self, model, batch):
        if (usage := self.usage) is None:
            return self._forward_fn(model, batch)

        def count_gradients():
            gradients = [each.grad for each in model.parameters() if each.grad is not None]
            usage.gradient_bytes = sum(each.nbytes for each in gradients)

        def before_backward(_):
            # The meter gives only a peak, so one large tensor puts the peak here.
            torch.empty(_ABOVE_ANY_PEAK, dtype=torch.uint8, device=self._device)
            torch.autograd.Variable._execution_engine.queue_callback(count_gradients)

        usage.forwards += 1
        with _NotingProducts(usage.products):
            loss = self._forward_fn(model, batch)
        loss.register_hook(before_backward)
        return loss


class _NotingProducts(TorchDispatchMode):
    """Adds the shape and dtype of each matrix product and convolution to a list."""

    def __init__(self, products):
        super().__init__()
        self._products = products

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        output = func(*args, **(kwargs or {}))
        if func.overloadpacket.__name__ in _PRODUCTS and output.numel():
            self._products.append(torch.empty_like(output, device="meta"))
        return output


def _count_parameters_and_state(usage, model, optimizer):
    state = [each for entry in optimizer.state.values() for each in entry.values() if torch.is_tensor(each)]
    # A tensor in a mapped file is on the CPU too, but its storage cannot be resized.
    held = [each for each in state if each.device == _device_of(model) and each.untyped_storage().resizable()]
    usage.parameter_bytes = sum(each.nbytes for each in model.parameters())
    usage.device_parameter_bytes = sum(each.nbytes for each in model.parameters() if not is_streamed(each))
    usage.state_bytes = sum(each.nbytes for each in state)
    usage.device_state_bytes = sum(each.nbytes for each in held)


def _device_of(model):
    return next(model.parameters()).device
