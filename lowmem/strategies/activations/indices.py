"""Stores the 64-bit indices of pooling and sorting in as few bytes as their range needs."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from lowmem._torch.modes import has_values
from lowmem.base.tensors import small_chunks
from lowmem.saved_tensors.packing import Keep, Restore, Use

_WINDOWED = {"MaxPool2DWithIndices": 2, "MaxPool3DWithIndices": 3}
_POOLED_DIMS = {
    **_WINDOWED,
    **{f"{kind}MaxPool{dims}D": dims for kind in ("Adaptive", "Fractional") for dims in (2, 3)},
}
_ALONG_A_DIM = ("Max", "Min", "Sort", "Topk", "Kthvalue", "Median", "Mode")
_WINDOW_SETTINGS = ("kernel_size", "stride", "padding", "dilation")
_OUTSIDE = 255


def pack_indices(tensor: Tensor, uses: Sequence[Use], keep: Keep) -> Restore | None:
    """None unless one of the uses is by the operation that made the indices."""
    for use in uses:
        kind, settings = use.operation.kind, use.operation.settings
        if math.prod(use.shape) != len(tensor):
            continue
        if kind in _WINDOWED and (restore := _by_window(tensor, use, keep)):
            return restore
        if kind in _POOLED_DIMS:
            return _narrowed(tensor, math.prod(use.operation.shapes["self"][-_POOLED_DIMS[kind] :]), keep)
        if kind in _ALONG_A_DIM and "self_sym_sizes" in settings:
            sizes = settings["self_sym_sizes"]
            dim = (settings["dim"] + 2**63) % 2**64 - 2**63  # Autograd shows a negative one as unsigned.
            return _narrowed(tensor, sizes[dim], keep)
    return None


def _narrowed(tensor: Tensor, count: int, keep: Keep) -> Restore | None:
    for dtype in (torch.int8, torch.int16, torch.int32):  # Signed, since a kernel may mark "none" with -1.
        if count - 1 <= torch.iinfo(dtype).max:
            restore = keep(tensor.to(dtype))
            return lambda: restore().long()
    return None


class _Windows:
    """The windows of a max-pool. An index is its window's first position plus one of a few steps."""

    def __init__(self, use: Use) -> None:
        dims, settings = _WINDOWED[use.operation.kind], use.operation.settings
        image, self.counts = use.operation.shapes["self"][-dims:], use.shape[-dims:]
        given = [settings[name] or settings["kernel_size"] for name in _WINDOW_SETTINGS]
        self.kernel, self.stride, self.padding, self.dilation = (
            list(each) * dims if len(each) == 1 else list(each) for each in given
        )
        # How far the index moves with one input element, along each dimension.
        self.pitch = [math.prod(image[dim + 1 :]) for dim in range(dims)]
        # The elements that are stored between one window and the next: channels, if they come last.
        strides = zip(use.stride[-dims:], self.counts, strict=True)
        self.inner = min((step for step, size in strides if size > 1), default=1)

    def firsts(self, device: torch.device) -> Tensor:
        return self._grid(self.counts, self.stride, device)[:, None] - self._flat(self.padding)

    def steps(self, device: torch.device) -> Tensor:
        return self._grid(self.kernel, self.dilation, device)

    @property
    def longest_step(self) -> int:
        return self._flat([(size - 1) * gap for size, gap in zip(self.kernel, self.dilation, strict=True)])

    def planes(self, flat: Tensor) -> Tensor:
        """A view of the flat indices as (planes, windows, inner)."""
        return flat.view(-1, math.prod(self.counts), self.inner)

    def _flat(self, position: Sequence[int]) -> int:
        return sum(each * pitch for each, pitch in zip(position, self.pitch, strict=True))

    def _grid(self, sizes: Sequence[int], gaps: Sequence[int], device: torch.device) -> Tensor:
        grid = torch.zeros((), dtype=torch.int64, device=device)
        for size, gap, pitch in zip(sizes, gaps, self.pitch, strict=True):
            grid = grid[..., None] + torch.arange(size, device=device) * (gap * pitch)
        return grid.flatten()


def _by_window(tensor: Tensor, use: Use, keep: Keep) -> Restore | None:
    windows = _Windows(use)
    if math.prod(windows.kernel) > _OUTSIDE or len(tensor) % (math.prod(windows.counts) * windows.inner):
        return None
    steps, before = windows.steps(tensor.device), windows.firsts(tensor.device) - 1
    # From a step to its number, with a place at each end for an index outside its window.
    numbers = tensor.new_full((windows.longest_step + 3,), _OUTSIDE, dtype=torch.uint8)
    numbers[steps + 1] = torch.arange(len(steps), dtype=torch.uint8, device=tensor.device)
    codes = torch.empty_like(tensor, dtype=torch.uint8)
    source, target = windows.planes(tensor), windows.planes(codes)
    for chunk in small_chunks(source):
        places = (source[chunk] - before).clamp_(0, len(numbers) - 1)
        torch.index_select(numbers, 0, places.view(-1), out=target[chunk].view(-1))
    # A kernel may give that for a window of -inf. CUDA's give 0 then, so nothing has to wait for the answer.
    if has_values(tensor) and not tensor.is_cuda and codes.max() == _OUTSIDE:
        return None
    return partial(_from_windows, keep(codes), windows)


def _from_windows(restore_codes: Restore, windows: _Windows) -> Tensor:
    codes = restore_codes()
    steps, firsts = windows.steps(codes.device), windows.firsts(codes.device)
    steps = torch.nn.functional.pad(steps, (0, _OUTSIDE + 1 - len(steps)))
    indices = torch.empty_like(codes, dtype=torch.int64)
    source, target = windows.planes(codes), windows.planes(indices)
    for chunk in small_chunks(source):
        torch.index_select(steps, 0, source[chunk].view(-1).int(), out=target[chunk].view(-1))
        target[chunk].add_(firsts)
        if codes.is_cuda:
            target[chunk].masked_fill_(source[chunk] == _OUTSIDE, 0)
    return indices
