import os
from dataclasses import dataclass

from lowmem.core.strategy import Context, Hooks, InternalHooks, Nesting, Strategy
from lowmem.storage.files import Directory, check_directory
from lowmem.strategies.activations.offloader import Offloader
from lowmem.strategies.activations.tally import PackedBytes

_ADVICE = "The rest is in tensors too small to be worth moving. Use a larger batch, or remove the strategy."


@dataclass(frozen=True, repr=False)
class OffloadActivations(Strategy):
    """Moves activations off the device until backward needs them. Exact.

    From a CUDA device they go to pinned host memory, and from any other to files.

    Args:
        directory: A folder on the disk to use, also for a CUDA device. By default, a temporary one.
    """

    _nesting = Nesting.ACTIVATIONS
    directory: Directory = None

    def __post_init__(self) -> None:
        check_directory(self.directory)
        if self.directory is not None:
            object.__setattr__(self, "directory", os.fspath(self.directory))  # So that its repr is code.

    def hooks(self, context: Context) -> Hooks:
        tally = PackedBytes(self, context, _ADVICE)
        offloader = Offloader(self.directory, context, tally)
        return InternalHooks(pack=offloader, around_forward=tally.around_forward, on_exit=offloader.release)
