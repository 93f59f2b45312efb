"""What this CPU's kernels can do."""

import torch

from lowmem._torch.dry.assumed_cuda import cuda_is_assumed
from lowmem._torch.lookup import private

cpu_has_bf16 = private("torch.cpu:_is_avx512_bf16_supported", "bf16 and budgets on a CPU")
_has_avx512 = private("torch.cpu:_is_avx512_supported", "bf16 and budgets on a CPU")


def cpu_emulates_bf16() -> bool:
    """oneDNN does so on a CPU with AVX-512 but without its bf16 instructions."""
    emulates = bool(torch.backends.mkldnn.enabled) and _has_avx512() and not cpu_has_bf16()
    return emulates and not cuda_is_assumed()


def cpu_stops_at_avx2() -> bool:
    """Without AVX-512, oneDNN uses other kernels for convolutions, and narrower blocks."""
    return torch.backends.cpu.get_cpu_capability() == "AVX2"
