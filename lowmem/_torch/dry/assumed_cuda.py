"""Makes a dry run take CUDA's kernels on a machine that has no GPU, also with a CPU-only build of torch.

torch cannot run a backward on fake CUDA tensors without a driver. So the tensors stay fake ones of the CPU,
and the few operators that choose by device get CUDA's choice, in the dispatcher. A function mode would not
do, since it sees neither a recomputation in backward nor the calls inside torch's own functions.
"""

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from lowmem._torch.dry.cuda_autocast import autocast_differences, has_own_cpu_rule
from lowmem._torch.dry.cuda_kernels import KERNELS
from lowmem._torch.lookup import private
from lowmem._torch.modes import is_fake

_scoped_library = private("torch.library:_scoped_library", "estimates for a GPU that is not there")
_thread = threading.local()
_one_at_a_time = threading.Lock()  # The dispatcher belongs to the whole process.


def cuda_is_assumed() -> bool:
    """Whether the CPU stands for a GPU in this thread."""
    return getattr(_thread, "assumes_cuda", False)


@contextmanager
def assuming_cuda() -> Iterator[None]:
    """Real tensors and other threads keep the CPU's kernels. It can be nested."""
    if cuda_is_assumed():
        yield
        return
    with _one_at_a_time, _scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            _register(library)
        _thread.assumes_cuda = True
        try:
            yield
        finally:
            _thread.assumes_cuda = False


def _register(library: Any) -> None:
    for operator, kernel in KERNELS.items():
        library.impl(operator, partial(_choose_kernel, operator, kernel), "AutogradCPU")
    for operator, rule in autocast_differences().items():
        own = torch.library.get_kernel(operator, "AutocastCPU") if has_own_cpu_rule(operator) else None
        library.impl(operator, partial(_choose_rule, operator, rule, own), "AutocastCPU", with_keyset=True)


def _choose_kernel(operator: Any, kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A kernel returns None where CUDA does as a CPU does."""
    output = kernel(*args, **kwargs) if cuda_is_assumed() and is_fake(args[0]) else None
    return operator.decompose(*args, **kwargs) if output is None else output


def _choose_rule(operator: Any, rule: Any, own: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    if cuda_is_assumed() and rule is not None:
        with torch.autocast("cpu", torch.get_autocast_dtype("cpu"), enabled=False):
            return rule(operator, *args, **kwargs)
    if own is not None and not cuda_is_assumed():
        return own.call_boxed(keys, *args, **kwargs)
    return operator.redispatch(keys.remove(torch.DispatchKey.AutocastCPU), *args, **kwargs)
