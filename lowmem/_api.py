"""The public names. `lowmem` itself is the only public path to them."""

from lowmem.core.strategy import Context, Hooks, Strategy
from lowmem.errors import BudgetError, ConfigError, ConflictError, LowmemError, LowmemWarning
from lowmem.hosts.apply import apply
from lowmem.measuring.meter import measure
from lowmem.planning.planner import Plan, plan
from lowmem.reports.comparison import Comparison, compare
from lowmem.reports.profiling import MemoryReport, estimate, profile
from lowmem.reports.verification import Verdict, verify
from lowmem.step.applied import Runner
from lowmem.strategies.accumulation import GradientAccumulation
from lowmem.strategies.activations.compress_activations import CompressActivations
from lowmem.strategies.activations.offload_activations import OffloadActivations
from lowmem.strategies.checkpoint.checkpoint_blocks import CheckpointBlocks
from lowmem.strategies.checkpoint.checkpoint_sequential import CheckpointSequential
from lowmem.strategies.logits.chunked_loss import ChunkedLoss
from lowmem.strategies.no_grad import NoGrad
from lowmem.strategies.optimizer.state import OffloadOptimizer, QuantizeOptimizer
from lowmem.strategies.optimizer.step_in_backward import StepInBackward
from lowmem.strategies.precision import Autocast, Half
from lowmem.strategies.tiles.checkpoint_tiles import CheckpointTiles
from lowmem.strategies.weights.offload_weights import OffloadWeights
from lowmem.strategies.weights.shard import Shard
from lowmem.training.callbacks import Callback, EarlyStopping, LogTo, SaveBest, SaveState
from lowmem.training.history import History
from lowmem.training.saving.weights import load_weights, save_weights
from lowmem.training.trainer import Trainer

__all__ = [
    "Autocast",
    "BudgetError",
    "Callback",
    "CheckpointBlocks",
    "CheckpointSequential",
    "CheckpointTiles",
    "ChunkedLoss",
    "Comparison",
    "CompressActivations",
    "ConfigError",
    "ConflictError",
    "Context",
    "EarlyStopping",
    "GradientAccumulation",
    "Half",
    "History",
    "Hooks",
    "LogTo",
    "LowmemError",
    "LowmemWarning",
    "MemoryReport",
    "NoGrad",
    "OffloadActivations",
    "OffloadOptimizer",
    "OffloadWeights",
    "Plan",
    "QuantizeOptimizer",
    "Runner",
    "SaveBest",
    "SaveState",
    "Shard",
    "StepInBackward",
    "Strategy",
    "Trainer",
    "Verdict",
    "apply",
    "compare",
    "estimate",
    "load_weights",
    "measure",
    "plan",
    "profile",
    "save_weights",
    "verify",
]
