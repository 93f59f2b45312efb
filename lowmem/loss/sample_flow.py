"""Follows the samples of a batch through the operators of a forward, to prove that they stay apart.

It reads the same forward at two batch sizes. The dimension whose length differs between them holds the
samples, so each operator needs only a rule for whether it works along that dimension. A tensor is
`Rows`, a `Total` or `Mean` over the samples, `None` if it is the same for any batch, or else a `Doubt`.
"""

import math
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lowmem._torch import operators as kinds
from lowmem.base.nested import map_tensors, tensors_in
from lowmem.base.tensors import storage_of


class OperatorCall(NamedTuple):
    """One call of an operator, with all its arguments by name, and the shapes that its tensors had then."""

    operator: Any
    arguments: dict[str, Any]
    outputs: list[Tensor]
    input_shapes: list[torch.Size]
    output_shapes: list[torch.Size]


@dataclass(frozen=True)
class Rows:
    """A tensor whose index `i` along `dim` depends on sample `i // inner % samples` alone."""

    dim: int
    inner: int = 1
    is_position: bool = False  # Whether it holds each sample's own index, as `arange(len(x))` does.


@dataclass(frozen=True)
class Total:
    """A sum over the samples, perhaps kept from 0 by a floor or an offset."""

    is_guarded: bool = False


@dataclass(frozen=True)
class Mean:
    """A total divided by a count. Means can be added only if their counts are the same."""

    count: Hashable


@dataclass(frozen=True)
class Doubt:
    """Why a tensor may depend on the batch as a whole, and whether it is certain to."""

    reason: str
    is_certain: bool = False


Kind = Rows | Total | Mean | Doubt | None
BY_SAMPLES = Mean("samples")
_SHARED_DRAW = Doubt("it draws one random number for the whole batch")
_NO_REDUCTION, _MEAN_REDUCTION = 0, 1


class SampleFlow:
    """What is known of each tensor of a forward on `sizes[0]` samples, beside one on `sizes[1]`."""

    def __init__(self, sizes: tuple[int, int], inputs: list[Tensor]) -> None:
        self._sizes = sizes
        self._kinds: dict[int, Kind] = {id(tensor): Rows(0) for tensor in inputs}
        self._aliases: defaultdict[Any, set[int]] = defaultdict(set)
        # Tensors that were computed in the same way have the same number.
        self._numbers: dict[int, Hashable] = {}
        for tensor in inputs:
            self._aliases[storage_of(tensor)].add(id(tensor))

    def kind_of(self, tensor: Tensor) -> Kind:
        if id(tensor) in self._kinds:
            return self._kinds[id(tensor)]
        is_alias = any(self._kinds[other] for other in self._aliases.get(storage_of(tensor), ()))
        return Doubt("it reads a tensor's memory past torch's operators") if is_alias else None

    def follow(self, call: OperatorCall, smaller: OperatorCall) -> None:
        step = _Step(call, smaller, self._sizes, self)
        number = id(call) if step.is_random else hash((call.operator, self.number_of(call.arguments)))
        for index, (output, kind) in enumerate(zip(call.outputs, step.results(), strict=True)):
            aliases = self._aliases[storage_of(output)]
            if step.writes and not (kind is None or (isinstance(kind, Rows) and not kind.is_position)):
                doubt = kind if isinstance(kind, Doubt) else Doubt("it overwrites part of a total")
                self._kinds.update(dict.fromkeys(aliases, doubt))
            if step.writes:
                self._numbers.update({other: (number, other) for other in aliases})
            aliases.add(id(output))
            self._kinds[id(output)], self._numbers[id(output)] = kind, (number, index)

    def number_of(self, value: Any) -> Hashable:
        return repr(map_tensors(lambda tensor: self._numbers.get(id(tensor), id(tensor)), value))


class _Step:
    """One operator at both sizes, and the rules that say what its outputs are."""

    def __init__(
        self, call: OperatorCall, smaller: OperatorCall, sizes: tuple[int, int], flow: SampleFlow
    ) -> None:
        self._call, self._smaller, self._sizes, self._flow = call, smaller, sizes, flow
        self._name, self._arguments = kinds.name_of(call.operator), call.arguments
        self._inputs = [] if self._name in kinds.FACTORIES else list(tensors_in(call.arguments))
        self._kinds = list(map(flow.kind_of, self._inputs))
        self._rows = [kind for kind in self._kinds if isinstance(kind, Rows)]
        self._changed = {
            name
            for name, value in call.arguments.items()
            if next(tensors_in(value), None) is None and repr(value) != repr(smaller.arguments[name])
        }
        self.is_random = torch.Tag.nondeterministic_seeded in call.operator.tags
        self.writes = bool(kinds.written_arguments(call.operator))

    def results(self) -> list[Kind]:
        count = len(self._call.outputs)
        if doubts := [kind for kind in self._kinds if isinstance(kind, Doubt)]:
            # LayerDrop tosses its coin even where no layer can be dropped.
            is_idle_coin = self._name == "lt" and repr(self._arguments["other"]) in ("0", "0.0")
            is_idle_coin &= doubts == [_SHARED_DRAW]
            return [None if is_idle_coin else max(doubts, key=lambda doubt: doubt.is_certain)] * count
        if any(isinstance(kind, Total | Mean) for kind in self._kinds):
            return [self._of_totals()] * count
        if self._rows and (pooled := self._pooled()):
            return [pooled, *[Total()] * (count - 1)]  # A loss may also return its count of labels.
        if self._rows and self._name in kinds.COMPARING and self._is_along_samples():
            return [self._mixes()] * count
        if not self._changed <= kinds.SIZE_ARGUMENTS:
            return [self._unknown()] * count
        return [self._of_rows(index) if self._rows else self._of_shared(index) for index in range(count)]

    def _unknown(self) -> Doubt:
        return Doubt(f"lowmem cannot show that {self._name} keeps the samples apart")

    def _mixes(self) -> Doubt:
        return Doubt(f"{self._name} combines different samples", is_certain=True)

    def _kind(self, argument: str) -> Kind:
        value = self._arguments.get(argument)
        return self._flow.kind_of(value) if isinstance(value, Tensor) else None

    def _sample_dim(self, index: int) -> int | Doubt | None:
        """The one dimension of an output that grows in proportion to the batch."""
        shape, small = self._call.output_shapes[index], self._smaller.output_shapes[index]
        dims = [dim for dim, pair in enumerate(zip(shape, small, strict=False)) if pair[0] != pair[1]]
        in_step = all(shape[dim] * self._sizes[1] == small[dim] * self._sizes[0] for dim in dims)
        if len(shape) != len(small) or not in_step or any(shape[dim] % self._sizes[0] for dim in dims):
            return self._unknown()
        if len(dims) > 1:
            return self._mixes() if self._name in kinds.PRODUCTS else self._unknown()
        return dims[0] if dims else None

    def _of_shared(self, index: int) -> Kind:
        dim = self._sample_dim(index)
        if not isinstance(dim, int):
            depends_on_size = self._unknown() if self._changed else None
            return dim or (_SHARED_DRAW if self.is_random else depends_on_size)
        inner = self._call.output_shapes[index][dim] // self._sizes[0]
        if self._name == "arange" and self._arguments["end"] == self._sizes[0] and inner == 1:
            return Rows(dim, is_position=True)
        return Rows(dim, inner) if self._name in kinds.FACTORIES | kinds.REPEATS else self._unknown()

    def _pooled(self) -> Kind:
        """What a sum, a mean or a loss gives if it runs over the samples."""
        if any(kind.is_position for kind in self._rows) or len(set(self._rows)) > 1 or self._changed:
            return None
        if self._name in ("sum", "mean") and self._is_along_samples():
            return Total() if self._name == "sum" else BY_SAMPLES
        reduction = self._arguments.get("reduction", _NO_REDUCTION)
        if self._name not in kinds.LOSSES or reduction == _NO_REDUCTION or self._rows[0].dim:
            return None
        if reduction == _MEAN_REDUCTION and self._name in kinds.COUNTING_LOSSES:
            return Mean(self._flow.number_of([self._arguments[name] for name in kinds.WHAT_IS_COUNTED]))
        return BY_SAMPLES if reduction == _MEAN_REDUCTION else Total()

    def _is_along_samples(self) -> bool:
        dims = self._arguments.get("dim", self._arguments.get("dims"))
        dims = [dims] if isinstance(dims, int) else dims
        first = next(index for index, kind in enumerate(self._kinds) if kind)
        rank = len(self._call.input_shapes[first])
        return not dims or self._rows[0].dim in [dim % rank for dim in dims]

    def _of_rows(self, index: int) -> Kind:
        dim, first = self._sample_dim(index), self._rows[0]
        is_along = self._name in kinds.ALONG_A_DIM and not kinds.is_pointwise(self._call.operator)
        if isinstance(dim, Doubt):
            return dim
        if is_along and self._is_along_samples() and not (dim is not None and self._moves_whole_batches()):
            return self._unknown()
        if dim is None or len({kind.inner for kind in self._rows}) > 1:
            return self._unknown()
        if self._name in kinds.RESHAPES:
            return self._reshaped(dim)
        if self._name == "squeeze" and self._is_along_samples():
            return Doubt("squeeze would drop the samples' dimension from a micro-batch of one")
        if self._name in kinds.REARRANGEMENTS:
            return replace(first, dim=dim)
        keeps_apart = self._indexes_own_rows() if self._name == "index" else is_along or self._is_row_wise()
        reads_positions = self._name != "index" and any(kind.is_position for kind in self._rows)
        return Rows(dim, first.inner) if keeps_apart and not reads_positions else self._unknown()

    def _moves_whole_batches(self) -> bool:
        """Along the samples, whole copies of the batch may be joined and taken apart, or a table be read."""
        if self._name in ("index_select", "gather"):
            return self._kind("self") is None
        if self._name == "slice":
            starts = ((call.arguments["start"] or 0) for call in (self._call, self._smaller))
            pairs = zip(starts, self._sizes, strict=True)
            aligned = all(start % (size * self._rows[0].inner) == 0 for start, size in pairs)
            return aligned and self._arguments["step"] == 1
        return self._name in ("cat", "split", "split_with_sizes")

    def _reshaped(self, dim: int) -> Kind:
        rows, before, after = self._rows[0], self._call.input_shapes[0], self._call.output_shapes[0]
        inner, rest = divmod(rows.inner * math.prod(before[rows.dim + 1 :]), math.prod(after[dim + 1 :]) or 1)
        if rest or not inner or after[dim] % (inner * self._sizes[0]):
            return self._unknown()
        return replace(rows, dim=dim, inner=inner)

    def _indexes_own_rows(self) -> bool:
        """`x[indices]` reads a table, or takes from each sample's own rows."""
        indexed = self._kind("self")
        indices = [each if each is None else self._flow.kind_of(each) for each in self._arguments["indices"]]
        positions = [dim for dim, kind in enumerate(indices) if isinstance(kind, Rows) and kind.is_position]
        if not isinstance(indexed, Rows):
            return not positions
        own = self._arguments["indices"][indexed.dim : indexed.dim + 1]
        is_whole = not any(each is not None for each in own)
        return not indexed.is_position and positions == ([] if is_whole else [indexed.dim])

    def _is_row_wise(self) -> bool:
        name, arguments, dims = self._name, self._arguments, {kind.dim for kind in self._rows}
        if name in kinds.ELEMENT_WISE | kinds.PRODUCTS | kinds.REPEATS:
            return (
                True  # Had it paired or summed the samples, its output would have no one dimension of them.
            )
        if name in kinds.BATCH_NORMS:  # InstanceNorm folds the samples into the channels.
            return dims == {0} if not arguments.get("training") else self._rows[0].dim == 1
        if name in kinds.ON_THE_LAST_DIMS:
            reach = len(arguments.get("normalized_shape", ())) or len(arguments.get("pad", ())) // 2 or 2
            return max(dims) < len(self._call.input_shapes[0]) - reach
        if name in kinds.RECURRENT:
            return self._sample_dim(1) is not None
        if name == "as_strided":  # Pooling to one pixel restates its strides so.
            shape = self._call.input_shapes[0]
            return list(shape) == arguments["size"] and arguments["stride"][:2] == [math.prod(shape[1:]), 1]
        if name == "embedding":
            return self._kind("weight") is None and not arguments["scale_grad_by_freq"]
        if name in kinds.BATCH_FIRST | kinds.LOSSES:
            return dims == {0} and (self._kind("weight") is None or name in kinds.LOSSES)
        return kinds.is_pointwise(self._call.operator)

    def _of_totals(self) -> Kind:
        name, own, other = self._name, self._kind("self"), self._kind("other")
        if self._rows:
            totals = (tensor for tensor, kind in zip(self._inputs, self._kinds, strict=True) if kind)
            pooled = [each for each in totals if not isinstance(self._flow.kind_of(each), Rows)]
            return self._mixes() if any(each.numel() > 1 for each in pooled) else self._unknown()
        if name == "div" and own == Total() and not self._arguments.get("rounding_mode"):
            divisor, small = self._arguments["other"], self._smaller.arguments["other"]
            if isinstance(other, Total) and divisor.numel() == 1 and not divisor.requires_grad:
                return Mean(self._flow.number_of(divisor))
            if self._changed and math.isclose(divisor * self._sizes[1], small * self._sizes[0]):
                return BY_SAMPLES
        known = {kind for kind in self._kinds if kind}
        if self._changed or len(known) > 1:
            return self._unknown()
        (kind,), is_alone = known, sum(map(bool, self._kinds)) == 1
        if name in kinds.REARRANGEMENTS | kinds.RESHAPES:
            return kind
        if kind == Total(is_guarded=True):
            return self._unknown()
        if name in ("add", "sub", "rsub", "stack", "cat"):
            adds_constant = None in self._kinds or (is_alone and self._arguments.get("other", 0) != 0)
            return Total(is_guarded=True) if adds_constant and kind == Total() else kind
        if name in ("clamp", "clamp_min", "maximum") and self._arguments.get("max") is None:
            return Total(is_guarded=True) if is_alone and kind == Total() else self._unknown()
        is_scaled = is_alone and (name == "mul" or (name == "div" and other is None))
        return kind if is_scaled or name in ("neg", "sum", "mean", "select") else self._unknown()
