"""Memory that CUDA's allocator and libraries take beside a kernel's outputs, which a dry run cannot see."""

import gc
import os
import re
from typing import Any

import torch
from torch import Tensor

from lowmem._torch.modes import DisableTorchFunction
from lowmem._torch.operators import FUSED_ADDMM
from lowmem.base.tensors import is_plain, size_in_bytes
from lowmem.measuring.allocation_log import address_of

aten = torch.ops.aten
_THREADS = 2  # cuBLAS has workspaces for each thread, and backward runs on one of its own.
_BLOCK = 512
_USES_CUBLAS = {
    *(aten.mm, aten.addmm, aten.addmm_, aten.bmm, aten.baddbmm, aten.baddbmm_, FUSED_ADDMM),
    *(aten.mv, aten.addmv, aten.dot),
}


def in_whole_blocks(size: int) -> int:
    return size + -size % _BLOCK


def uses_cublas(func: Any) -> bool:
    return func.overloadpacket in _USES_CUBLAS


def cublas_workspaces(device: torch.device) -> list[int]:
    """The sizes of those that one thread takes for its first matrix products, and then keeps."""
    if hasattr(torch.backends.cuda, "cublas_workspace_size"):
        with torch.cuda.device(device):
            return [torch.backends.cuda.cublas_workspace_size()]
    # An older torch does not tell, and keeps a second one for cuBLASLt.
    configured = re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", ""))
    default = [(4096, 8)] if torch.cuda.get_device_capability(device)[0] == 9 else [(4096, 2), (16, 8)]
    return [sum(1024 * int(kib) * int(count) for kib, count in configured or default), 2**20]


def held_by_cublas(device: torch.device) -> dict[int, int]:
    """The size at each address. A workspace is a block of its size that no tensor owns."""
    segments = [each for each in torch.cuda.memory_snapshot() if each["device"] == device.index]
    with DisableTorchFunction():
        tensors = [each for each in gc.get_objects() if issubclass(type(each), Tensor) and is_plain(each)]
        owned = {address_of(each) for each in tensors if each.is_cuda}
    blocks = [
        block
        for each in segments
        for block in each["blocks"]
        if block["state"] == "active_allocated" and block["address"] not in owned
    ]
    return {
        block["address"]: block["size"]
        for size in cublas_workspaces(device)
        for block in [each for each in blocks if each["requested_size"] == size][:_THREADS]
    }


def kernel_workspace_bytes(func: Any, args: Any, output: Any) -> int:
    if func is aten.convolution.default:
        return _transposed(args[0], args[1], output)
    if func is aten.convolution_backward.default:
        return _transposed(args[1], args[2], args[0])
    return 0


def _transposed(image: Tensor, weight: Tensor, result: Tensor) -> int:
    """Tensor cores need channels last, so cuDNN transposes any other layout into its workspace."""
    settings: Any = torch.backends.cudnn
    in_tf32 = (
        settings.conv.fp32_precision == "tf32" and torch.cuda.get_device_capability(image.device)[0] >= 8
    )
    on_tensor_cores = image.element_size() < 4 or (image.dtype == torch.float32 and in_tf32)
    if not on_tensor_cores or image.stride(1) == 1 or weight.shape[1] == 1:
        return 0
    return sum(map(size_in_bytes, (image, weight, result)))
