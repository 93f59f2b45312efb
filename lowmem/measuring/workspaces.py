"""Scratch memory that CPU kernels take beside their outputs, which a dry run cannot see.

Only convolutions take much: oneDNN copies their operands into a blocked layout, unless they are
channels-last already. These rules were fitted to the allocator's events on x86.
"""

from typing import Any

import torch
from torch import Tensor

from lowmem.core.tensors import size_in_bytes

aten = torch.ops.aten


def workspace_bytes(func: Any, args: Any, output: Any, device: torch.device) -> int:
    if device.type != "cpu":
        return 0
    if func is aten.convolution.default:
        image, weight, result = map(size_in_bytes, (args[0], args[1], output))
        return weight if _is_channels_last(output) else max(image + weight, result)
    if func is aten.convolution_backward.default:
        result, image, weight = map(size_in_bytes, args[:3])
        weight_gradient = 4 * args[2].numel() if args[-1][1] else 0  # Summed in fp32.
        if _is_channels_last(args[1]) or _is_channels_last(args[2]):
            return weight + weight_gradient
        strided_input_gradient = 2 * image if args[-1][0] and max(args[4]) > 1 else 0
        both = image + result if args[-1][1] else max(image, result + weight)
        return max(both, weight_gradient, strided_input_gradient)
    return 0


def _is_channels_last(tensor: Tensor) -> bool:
    return tensor.ndim > 3 and tensor.stride(1) == 1 and not tensor.is_contiguous()
