from dataclasses import dataclass

from lowmem.chunked_update.optimizer_traits import moments
from lowmem.core.strategy import Context, Hooks, InternalHooks, Nesting, Strategy
from lowmem.storage.files import Directory, check_directory
from lowmem.storage.store import open_store
from lowmem.strategies.optimizer.checks import require_subsets, update_part
from lowmem.strategies.savings_check import SavingsCheck


@dataclass(frozen=True, repr=False)
class OffloadOptimizer(Strategy):
    """Keeps optimizer state off the device, and brings it back a few rows at a time. Exact.

    The state stays offloaded on exit.

    Args:
        directory: Keep it in files on this folder's disk. By default it is in pinned host memory for a
            CUDA device, and otherwise in temporary files.
    """

    _nesting = Nesting.OPTIMIZER_STATE
    directory: Directory = None

    def __post_init__(self) -> None:
        check_directory(self.directory)

    def hooks(self, context: Context) -> Hooks:
        require_subsets(self, context)
        store = open_store(context.device, self.directory, "OffloadOptimizer")
        known = None if context.optimizer is None else moments(context.optimizer)
        return InternalHooks(
            update=update_part(self, context, store=store),
            around_forward=SavingsCheck(self, context).of_optimizer_state(known),
            on_exit=store.arena.close,
            excludes={"shard": "sharded state cannot leave its device"},
        )
