"""Works through a large tensor in chunks, so that temporaries stay small."""

from torch import Tensor

from lowmem._torch.modes import has_values

_ON_CPU = 2**18  # Elements. They stay in the cache from one operation to the next.
_ON_ACCELERATOR = 2**22  # Enough to hide the launch of each kernel.


def chunks(tensor: Tensor) -> list[slice]:
    """Slices of the first dimension. Those of a flat tensor start at multiples of 8."""
    rows = len(tensor)
    step = max(1, (_ON_CPU if tensor.is_cpu else _ON_ACCELERATOR) * rows // max(1, tensor.numel()))
    slices = [slice(start, min(start + step, rows)) for start in range(0, rows, step)]
    return slices if has_values(tensor) else slices[:1]  # In a dry run the rest would only repeat it.
