"""The pack chain for torch before 2.14, which does not announce the autograd nodes that it makes.

The nodes are found by walking back from what each torch function returns. One that is missed does no harm:
what it saved is then of unknown use, and is kept whole.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lowmem._torch.autograd import Node, active_pack_hook, next_sequence_number, sequence_number
from lowmem._torch.modes import DisableTorchFunction
from lowmem.base import graph
from lowmem.saved_tensors.pack_chain import PackChain, describe_uses
from lowmem.saved_tensors.packing import Packer

_HAS_NODE_HOOK = hasattr(torch.autograd.graph, "node_creation_hook")


def chain_for(packers: Sequence[Packer], model: nn.Module, strategy: object) -> PackChain:
    return (PackChain if _HAS_NODE_HOOK else _WalkingChain)(packers, model, strategy)


class _WalkingChain(PackChain):
    _in_function = False

    def _watching_nodes(self) -> AbstractContextManager[Any]:
        # Moving a tensor is the same for any use, so it need not pay for the walk.
        return nullcontext() if all(packer.moves for packer in self._packers) else _Around(self._run)

    def _run(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self._in_function or active_pack_hook() != self._save:
            return func(*args, **kwargs)
        first, self._in_function = next_sequence_number(), True
        try:
            output = func(*args, **kwargs)
        finally:
            self._in_function = False
        if next_sequence_number() > first:
            with DisableTorchFunction():
                for node in _nodes_since(first, output):
                    describe_uses(node)
                self._look()
        return output

    def _look(self) -> None:
        if not self._in_function:  # What it has saved so far is not described yet.
            super()._look()


class _Around(TorchFunctionMode):
    def __init__(self, run: Callable[..., Any]) -> None:
        super().__init__()
        self._run = run

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        return self._run(func, args, kwargs or {})


def _nodes_since(first: int, output: Any) -> Iterator[Node]:
    results = output if isinstance(output, tuple | list) else [output]
    pending = [result.grad_fn for result in results if isinstance(result, Tensor)]
    seen = set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and sequence_number(node) >= first:
            seen.add(node)
            yield node
            pending += graph.inputs(node)
