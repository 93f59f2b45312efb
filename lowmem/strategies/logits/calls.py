"""A call of one of torch's functions on logits, with formulas in place of their stand-ins."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from torch import Tensor

from lowmem.base.nested import map_leaves
from lowmem.strategies.logits.formula import Formula

_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}


class _Blank:
    """Marks the place of an operand."""

    def __init__(self, number: int) -> None:
        self.number = number


@dataclass(frozen=True)
class Template:
    """A call without its tensors. A step may hold it, since backward must get those as saved tensors."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, *operands: Any) -> Any:
        args, kwargs = _filled((self.args, self.kwargs), operands)
        return self.function(*args, **kwargs)


@dataclass(frozen=True)
class LogitsCall:
    """An operation on logits.

    Attributes:
        operands: Its tensors, in the order of the arguments.
    """

    name: str
    template: Template
    operands: tuple[Any, ...]

    @classmethod
    def of(cls, function: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]) -> Self:
        operands: list[Tensor] = []

        def blank(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            operands.append(leaf)
            return _Blank(len(operands) - 1)

        if not args and "input" in kwargs:
            args, kwargs = (kwargs["input"],), {key: each for key, each in kwargs.items() if key != "input"}
        kwargs = {_NUMPY_NAMES.get(key, key): each for key, each in kwargs.items()}
        return cls(name, Template(function, *map_leaves(blank, (tuple(args), kwargs))), tuple(operands))

    def __call__(self, logits: Tensor) -> Any:
        """The same call on another tensor, in place of its first."""
        return self.template(logits, *self.operands[1:])

    def on(self, operands: Sequence[Any]) -> Self:
        return replace(self, operands=tuple(operands))

    @property
    def args(self) -> tuple[Any, ...]:
        """Those after the first."""
        return _filled(self.template.args[1:], self.operands)

    @property
    def kwargs(self) -> dict[str, Any]:
        return _filled(self.template.kwargs, self.operands)

    def argument(self, index: int, name: str, default: Any = None) -> Any:
        args = self.args
        return args[index] if index < len(args) else self.kwargs.get(name, default)

    @property
    def lead(self) -> Formula:
        return next(each for each in self.operands if isinstance(each, Formula))

    @property
    def is_on_logits(self) -> bool:
        """Whether the first argument is a formula."""
        first = self.template.args[:1]
        return bool(first) and isinstance(first[0], _Blank) and isinstance(self.operands[0], Formula)

    @property
    def is_on_logits_alone(self) -> bool:
        return self.is_on_logits and not any(isinstance(each, Formula) for each in self.operands[1:])

    @property
    def lines_up(self) -> bool:
        return all(map(self.lead.takes, self.operands))


def _filled(arguments: Any, operands: Sequence[Any]) -> Any:
    return map_leaves(lambda leaf: operands[leaf.number] if isinstance(leaf, _Blank) else leaf, arguments)
