"""The same PyTorch training in a fraction of the memory."""

from lowmem.analysis.comparison import Comparison, compare
from lowmem.analysis.profiling import estimate, profile
from lowmem.analysis.report import MemoryReport
from lowmem.analysis.verdict import Verdict
from lowmem.analysis.verification import verify
from lowmem.core.errors import BudgetError, ConfigError, ConflictError, LowmemError, LowmemWarning
from lowmem.core.runner import Runner
from lowmem.core.session import apply
from lowmem.core.strategy import Context, Hooks, Strategy
from lowmem.measuring.meter import measure
from lowmem.planning.plan import Plan
from lowmem.planning.planner import plan
from lowmem.strategies.autocast import Autocast
from lowmem.strategies.checkpoint_blocks import CheckpointBlocks
from lowmem.strategies.checkpoint_sequential import CheckpointSequential
from lowmem.strategies.checkpoint_tiles import CheckpointTiles
from lowmem.strategies.chunked_loss import ChunkedLoss
from lowmem.strategies.compress_activations import CompressActivations
from lowmem.strategies.gradient_accumulation import GradientAccumulation
from lowmem.strategies.half import Half
from lowmem.strategies.no_grad import NoGrad
from lowmem.strategies.offload_activations import OffloadActivations
from lowmem.strategies.offload_optimizer import OffloadOptimizer
from lowmem.strategies.quantize_optimizer import QuantizeOptimizer
from lowmem.strategies.shard import Shard
from lowmem.strategies.step_in_backward import StepInBackward
from lowmem.training.callbacks import Callback, EarlyStopping, SaveBest
from lowmem.training.history import History
from lowmem.training.log_to import LogTo
from lowmem.training.save_state import SaveState
from lowmem.training.saving.weights import load_weights, save_weights
from lowmem.training.trainer import Trainer

__version__ = "0.1.0"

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
