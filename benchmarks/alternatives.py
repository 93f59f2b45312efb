"""Other ways to train in less memory, each written as its own documentation would have it."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import lowmem
from benchmarks import rewrites, trainers
from benchmarks.harness import PLAIN, not_installed, plain_loop, sixteen_bits
from benchmarks.workloads import Workload

# Each one's loop, and the package that it needs.
HOSTS = {
    "Lightning": (trainers.in_lightning, "lightning"),
    "transformers Trainer": (trainers.in_transformers, "transformers"),
    "TRL": (trainers.in_trl, "trl"),
    "TRL without Triton": (trainers.in_trl_without_triton, "trl"),
}


@dataclass(frozen=True)
class Alternative:
    """A `Loop`.

    Attributes:
        host: The one of `HOSTS` that owns the loop, or None for a plain loop.
        segments: For torch's `checkpoint_sequential`.
        checkpoints: Each block is checkpointed.
        keeps: Each block has a selective checkpoint, which keeps these of `rewrites.KEPT`.
        save_on_cpu: torch's hooks move what backward needs, or the checkpoints' inputs, to pinned memory.
        mlp_tiles: How many tiles Liger cuts each MLP's tokens into.
        torchao: Its optimizer keeps gradients and state on the CPU, and runs there.
        ramtorch_window: How many chunks of the model ramtorch streams at once. It updates on the CPU.
        ramtorch_pins: How many more it keeps on the device for good.
        compile_budget: Compiles, with this `activation_memory_budget`.
        pieces: How many micro-batches are accumulated. It needs a host, as `half` does.
        half: The host's smallest 16-bit mode.
        eight_bits: The optimizer's counterpart in bitsandbytes.
    """

    host: str | None = None
    segments: int = 0
    checkpoints: bool = False
    keeps: str | None = None
    save_on_cpu: bool = False
    mlp_tiles: int = 0
    torchao: bool = False
    ramtorch_window: int = 0
    ramtorch_pins: int = 0
    compile_budget: float | None = None
    pieces: int = 1
    half: bool = False
    eight_bits: bool = False

    def __str__(self) -> str:
        parts = [
            self.host,
            self.compile_budget is not None and f"torch.compile, budget {self.compile_budget}",
            self.save_on_cpu and "save_on_cpu",
            self.mlp_tiles and f"Liger, {self.mlp_tiles} tiles",
            self.torchao and "torchao",
            self.ramtorch_window and f"ramtorch, window {self.ramtorch_window}",
            self.ramtorch_pins and f"{self.ramtorch_pins} pinned",
            self.pieces > 1 and f"{self.pieces} micro-batches",
            self.segments and f"checkpoint_sequential, {self.segments} segments",
            self.checkpoints and "checkpoints",
            self.keeps and f"selective checkpoints, keeping {self.keeps}",
            self.half and "16 bits",
            self.eight_bits and "bitsandbytes",
        ]
        return ", ".join(part for part in parts if part) or PLAIN

    @property
    def missing(self) -> list[str]:
        """The packages that it needs and that are not installed."""
        needs = [
            self.host and HOSTS[self.host][1],
            self.mlp_tiles and "liger_kernel",
            self.torchao and "torchao",
            self.ramtorch_window and "ramtorch",
            self.eight_bits and "bitsandbytes",
        ]
        return not_installed(*filter(None, needs))

    @property
    def updates_on_cpu(self) -> bool:
        return self.torchao or self.ramtorch_window > 0

    def liberties(self, job: Workload, device: torch.device) -> list[lowmem.Strategy]:
        """The strategies that change the gradients or the updates as this does. An exact one has none."""
        strategies: list[lowmem.Strategy] = []
        if self.half:
            kind = lowmem.Half if self.host == "Lightning" else lowmem.Autocast
            strategies.append(kind(sixteen_bits(device)))
        if self.eight_bits:
            strategies.append(lowmem.QuantizeOptimizer())
        if self.pieces > 1 and any(isinstance(each, nn.BatchNorm2d) for each in job.model.modules()):
            strategies.append(lowmem.GradientAccumulation(micro_batch_size=len(job.batch[0]) // self.pieces))
        return strategies

    def __call__(self, job: Workload, device: torch.device, after_update: Callable[[], None]) -> None:
        if hasattr(job.model, "config"):  # The cache would keep each layer's keys and values on the device.
            job.model.config.use_cache = False
        if self.ramtorch_window:
            self._in_ramtorch(rewrites.in_chunks(job, device), device, after_update)
        elif self.host:
            HOSTS[self.host][0](self._applied(job, device), device, after_update, self.pieces, self.half)
        else:
            plain_loop(self._applied(job, device), device, after_update)

    def _applied(self, job: Workload, device: torch.device) -> Workload:
        if self.mlp_tiles:
            rewrites.tile_mlps(job.model, self.mlp_tiles)
        if self.checkpoints or self.keeps:
            job = replace(job, model=rewrites.with_checkpoints(job.model, self.keeps, self.save_on_cpu))
        elif self.save_on_cpu:
            job.model.forward = partial(_saving_on_cpu, job.model.forward)
        if self.segments:
            job = replace(job, model=rewrites.Segmented(job.model, self.segments))
        if self.torchao:
            from torchao.optim import CPUOffloadOptimizer

            job.model.to(device)
            offloaded = partial(CPUOffloadOptimizer, optimizer_class=type(job.optimizer))
            job = job.with_optimizer(offloaded, offload_gradients=True, fused=True)
        if self.eight_bits:
            import bitsandbytes

            job = job.with_optimizer(getattr(bitsandbytes.optim, f"{type(job.optimizer).__name__}8bit"))
        return compiled(job, self.compile_budget)

    def _in_ramtorch(self, job: Workload, device: torch.device, after_update: Callable[[], None]) -> None:
        from ramtorch import OffloadModel

        kept = "checkpoint" if self.checkpoints else True
        slots = {"window": self.ramtorch_window, "pin": self.ramtorch_pins}
        with closing(OffloadModel(list(job.model), device=device, keep_activations=kept, **slots)) as model:
            while True:
                model.step(job.batch[0], targets=job.batch[1], loss_fn=job.loss_fn)
                model.flush_grads()
                job.optimizer.step()
                job.optimizer.zero_grad()
                after_update()


def _saving_on_cpu(forward: Callable[..., Any], *inputs: Tensor, **named: Tensor) -> Any:
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        return forward(*inputs, **named)


def compiled(job: Workload, budget: float | None) -> Workload:
    """With this `activation_memory_budget`, or as it is for None."""
    if budget is None:
        return job
    torch._functorch.config.activation_memory_budget = budget
    return replace(job, model=torch.compile(job.model))
