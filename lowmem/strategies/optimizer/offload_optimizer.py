from dataclasses import dataclass

from lowmem.chunked_update.optimizer_traits import moments
from lowmem.core.strategy import Context, Hooks, Nesting, Strategy
from lowmem.storage.files import Directory, check_directory, scratch_folder
from lowmem.storage.stores import FileStore, PinnedStore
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
        in_memory = context.device.type == "cuda" and self.directory is None
        store = PinnedStore(context.device) if in_memory else FileStore(scratch_folder(self.directory))
        known = None if context.optimizer is None else moments(context.optimizer)
        return Hooks(
            update=update_part(self, context, store=store),
            around_forward=SavingsCheck(self, context).of_optimizer_state(known),
            excludes={"shard": "sharded state cannot leave its device"},
        )
