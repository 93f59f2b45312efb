"""Arithmetic on gradients of any dtype or layout."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from lowmem._torch.tensors import is_sharded, local, multiply_all, stored_values
from lowmem.base.devices import kind_of

HALF_DTYPES = (torch.float16, torch.bfloat16)
_NORM_CHUNK = 2**20


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def gradients_of(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def values_of(gradient: Tensor) -> Tensor:
    """The numbers that this process stores, to change in place."""
    return stored_values(gradient).detach()


def multiply(parameters: Iterable[Tensor], factor: float | Tensor) -> None:
    if not isinstance(factor, Tensor) and factor == 1:
        return
    alike: defaultdict[tuple[torch.device, torch.dtype], list[Tensor]] = defaultdict(list)
    for values in map(values_of, gradients_of(parameters)):
        alike[values.device, values.dtype].append(values)
    for (device, dtype), group in alike.items():
        if isinstance(factor, Tensor):  # One kernel serves a whole group only if the dtypes agree.
            multiply_all(group, factor.to(device, torch.promote_types(dtype, torch.float32)))
        else:
            multiply_all(group, factor)


def total_norm(parameters: Iterable[Tensor]) -> Tensor:
    """The 2-norm of all gradients, in at least fp32, where fp16's range would overflow."""
    gradients = gradients_of(parameters)
    norm = norm_of([gradient for gradient in gradients if not is_sharded(gradient)])
    if shards := [local(gradient) for gradient in gradients if is_sharded(gradient)]:
        squares = norm_of(shards).square()
        torch.distributed.all_reduce(squares)
        return (squares + norm.square()).sqrt()
    return norm


def norm_of(gradients: list[Tensor]) -> Tensor:
    gradients = [g.coalesce().values() if g.is_sparse else g for g in gradients]
    full = [gradient for gradient in gradients if gradient.dtype not in HALF_DTYPES]
    norms = [torch.nn.utils.get_total_norm(full)] if full or not gradients else []
    for gradient in gradients:
        if gradient.dtype in HALF_DTYPES:
            norms += [torch.linalg.vector_norm(chunk, dtype=torch.float32) for chunk in _row_chunks(gradient)]
    return norms[0] if len(norms) == 1 else torch.nn.utils.get_total_norm(norms)


class RunningNorm:
    """The norm of gradients that come one by one. A list of their norms would fragment a CPU's heap."""

    def __init__(self) -> None:
        self._squares: Tensor | None = None

    def add(self, gradient: Tensor) -> None:
        square = norm_of([gradient]).square()
        self._squares = (
            square if self._squares is None else self._squares.add_(square.to(self._squares.device))
        )

    @property
    def norm(self) -> Tensor:
        return torch.zeros(()) if self._squares is None else self._squares.sqrt()


def clip_factor(norm: Tensor, max_norm: float) -> Tensor:
    """What `clip_grad_norm_` multiplies by."""
    return torch.clamp(max_norm / (norm + 1e-6), max=1.0)


def row_slices(tensor: Tensor, elements: int) -> list[slice]:
    """Runs of whole rows that hold about `elements` numbers each."""
    rows = max(1, elements * len(tensor) // max(1, tensor.numel()))
    return [slice(start, start + rows) for start in range(0, len(tensor), rows)]


def _row_chunks(tensor: Tensor) -> Iterator[Tensor]:
    # A CPU makes an fp32 copy of whatever it takes the norm of.
    if kind_of(tensor.device) == "cpu" and tensor.numel() > _NORM_CHUNK:
        yield from (tensor[rows] for rows in row_slices(tensor, _NORM_CHUNK))
    else:
        yield tensor
