"""Finds a model's blocks: those that a user names, and those that the model repeats."""

import difflib
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import pairwise
from typing import Any

from torch import nn

from lowmem._torch.modules import child_slots, tree_of
from lowmem.errors import ConfigError

BlockName = nn.Module | type[nn.Module] | str
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


@dataclass(frozen=True)
class Block:
    """A part of the model to recompute: one module's method, or the forwards of a run of modules."""

    modules: tuple[nn.Module, ...]
    method: str = "forward"


def has_forward(module: nn.Module) -> bool:
    """Whether it can be called, unlike a ModuleList, which only holds other modules."""
    return getattr(type(module), "forward", None) is not nn.Module.forward or "forward" in vars(module)


_FOR_A_NUMBER = {
    "CheckpointBlocks": " For a number of segments, write CheckpointSequential({0}).",
    "CheckpointTiles": " A number needs its name, as in CheckpointTiles(tile_size={0}), or effort=...",
}


def block_names(strategy: str, given: tuple[Any, ...]) -> tuple[BlockName, ...]:
    """Check a strategy's arguments, and flatten the lists among them."""
    names = [name for each in given for name in (each if isinstance(each, list | tuple) else [each])]
    if given and not names:
        raise ConfigError(
            f"{strategy} got an empty list, so it would save nothing. "
            f"Name some blocks, or write {strategy}() to have them found."
        )
    for name in names:
        is_module_class = isinstance(name, type) and issubclass(name, nn.Module)
        if not (is_module_class or isinstance(name, nn.Module | str)):
            for_number = _FOR_A_NUMBER.get(strategy, "") if isinstance(name, int | float) else ""
            raise ConfigError(
                f"{name!r} does not name a block. Give a module, a module class, a name or glob such as "
                "'layer1.*', a method's name, or a run such as 'conv1..maxpool'." + for_number.format(name)
            )
    return tuple(names)


def require_blocks(strategy: object, model: nn.Module, names: tuple[BlockName, ...]) -> list[Block]:
    """The blocks with these names, or the repeated ones if there are no names. It raises if it finds none."""
    found = [each for name in names for each in find_blocks(model, name)] if names else repeated_blocks(model)
    blocks = [block for block in dict.fromkeys(found) if block.modules]
    if not blocks:
        children = [name for name, _ in model.named_children()][:8]
        raise ConfigError(
            f"{strategy!r} found no blocks in {type(model).__name__}, whose children are {children}. "
            "Name the modules or methods to recompute, or use CheckpointSequential()."
        )
    return blocks


def find_blocks(model: nn.Module, name: BlockName) -> list[Block]:
    if isinstance(name, nn.Module):
        if not any(module is name for module in model.modules()):
            raise ConfigError(
                f"The {type(name).__name__} given as a block is not part of this model. "
                "Pass one of the model's own modules, or its name."
            )
        return _as_blocks([name])
    if isinstance(name, type):
        return _as_blocks(_of_class(model, name))
    if ".." in name:
        return _runs(model, name)
    if matches := _matching(model, name):
        return _as_blocks(_outermost(matches))
    if "+" in name:
        return [Block(tuple(find_module(model, each.strip()) for each in name.split("+")))]
    return _methods(model, name)


def find_module(model: nn.Module, name: str) -> nn.Module:
    matches = _matching(model, name)
    if not matches:
        raise _no_match(model, name)
    if len(matches) > 1:
        raise ConfigError(
            f"{name!r} matches {list(matches)[:5]}, where one module is needed. Name it in full."
        )
    return next(iter(matches.values()))


def _matching(model: nn.Module, pattern: str) -> dict[str, nn.Module]:
    named: nn.Module | None = model
    for part in pattern.split(".") if pattern else ():
        named = None if named is None else child_slots(named).get(part)
    if named is not None:
        return {pattern: named}
    modules = dict(model.named_modules(remove_duplicate=False))
    del modules[""]
    # The second form finds names under the prefix that PEFT, DDP or torch.compile adds.
    for glob in (pattern, f"*.{pattern}"):
        if matches := {name: module for name, module in modules.items() if fnmatchcase(name, glob)}:
            return matches
    return {}


def _outermost(named: dict[str, nn.Module]) -> list[nn.Module]:
    def has_matching_parent(name: str) -> bool:
        return any(name[:index] in named for index, letter in enumerate(name) if letter == ".")

    return [module for name, module in named.items() if not has_matching_parent(name)]


def _as_blocks(modules: list[nn.Module]) -> list[Block]:
    blocks = []
    for module in modules:
        blocks += [Block((module,))] if has_forward(module) else _as_blocks(list(module.children()))
    return blocks


def _of_class(model: nn.Module, kind: type[nn.Module]) -> list[nn.Module]:
    named = {name: module for name, module in model.named_modules() if name and isinstance(module, kind)}
    if named or isinstance(model, kind):
        return _outermost(named) or [model]
    present = sorted({type(module).__name__ for module in model.modules()})
    nearest = difflib.get_close_matches(kind.__name__, present, n=5, cutoff=0)
    raise ConfigError(f"The model has no {kind.__name__}. Name a class that it has, such as {nearest}.")


def _runs(model: nn.Module, name: str) -> list[Block]:
    start, _, end = name.partition("..")
    starts = _matching(model, start) if start else {}
    if not starts:
        raise _no_match(model, start)
    end_parent, _, last = end.rpartition(".")
    runs = []
    for full_name in starts:
        parent, _, first = full_name.rpartition(".")
        siblings = child_slots(model.get_submodule(parent))
        names = [key for key, module in siblings.items() if module is not None]
        if end_parent in ("", start.rpartition(".")[0]) and last in names[names.index(first) :]:
            chosen = [siblings[key] for key in names[names.index(first) : names.index(last) + 1]]
            members = _as_blocks([module for module in chosen if module is not None])
            runs.append(Block(tuple(block.modules[0] for block in members)))
    if not runs:
        raise ConfigError(
            f"{name!r} is not a run, since {end!r} is not a later sibling of {start!r}. "
            f"End it with one of {names[names.index(first) :]}."
        )
    return runs


def _methods(model: nn.Module, name: str) -> list[Block]:
    owner, _, method = name.rpartition(".")

    def defining(modules: dict[str, nn.Module]) -> dict[str, nn.Module]:
        own = method == "forward" or not hasattr(nn.Module, method)
        return {
            key: each for key, each in modules.items() if own and callable(getattr(type(each), method, None))
        }

    if owner:
        owners = defining(_matching(model, owner))
    else:
        owners = defining({"": model}) or defining(dict(model.named_modules()))
    if not owners:
        raise _no_match(model, name)
    return [Block((module,), method) for module in _outermost(owners)]


def _no_match(model: nn.Module, name: str) -> ConfigError:
    names = [each for each, _ in model.named_modules() if each]
    names += [key for key, value in vars(type(model)).items() if callable(value) and key[0] != "_"]
    nearest = difflib.get_close_matches(name, names, n=5, cutoff=0)
    return ConfigError(
        f"{name!r} matches no module or method of {type(model).__name__}. The nearest names are {nearest}. "
        "Use one from model.named_modules()."
    )


def repeated_blocks(model: nn.Module) -> list[Block]:
    """The outermost repeated modules that hold no series of blocks, or else runs of plain layers."""
    counts = Counter(_kind(module) for _, module in model.named_modules(remove_duplicate=False))
    blocks = [Block((module,)) for module in dict.fromkeys(_search(model, counts))]
    return blocks or flat_runs(model)


def flat_runs(model: nn.Module) -> list[Block]:
    return [run for module in model.modules() for run in _flat_runs(module)]


def outer_modules(model: nn.Module) -> list[nn.Module]:
    """The modules that lie inside none of the repeated blocks."""
    blocks = [block.modules[0] for block in repeated_blocks(model) if len(block.modules) == 1]
    inner = {module for block in blocks for module in tree_of(block)[1:]}
    return [module for module in tree_of(model) if module not in inner]


def _kind(module: nn.Module) -> object:
    """A plain Sequential is known by what it holds."""
    return tuple(map(type, module)) if type(module) is nn.Sequential else type(module)


def _submodules(module: nn.Module) -> list[nn.Module]:
    return [child for name, child in module.named_children() if name != "parametrizations"]


def _search(parent: nn.Module, counts: Counter[object]) -> Iterator[nn.Module]:
    for module in _submodules(parent):
        if _submodules(module):
            repeated = counts[_kind(module)] > 1 or isinstance(parent, nn.ModuleList)
            wraps_one_module = type(module) is nn.Sequential and len(module) == 1
            if repeated and has_forward(module) and not (wraps_one_module or _is_stage(module)):
                yield module
            else:
                yield from _search(module, counts)
        elif isinstance(parent, _CONTAINERS) and counts[_kind(module)] > 1 and _is_custom_layer(module):
            yield module


def _is_custom_layer(module: nn.Module) -> bool:
    """Whether it is a block written with bare parameters and functions."""
    stock = any(kind.__module__.startswith("torch.nn.modules.") for kind in type(module).__mro__[:-2])
    return not stock and any(weight.ndim > 1 for weight in module.parameters())


def _is_stage(module: nn.Module) -> bool:
    """Whether it holds a series of blocks itself. A mixture's experts run side by side, not in series."""
    for name, holder in module.named_modules():
        if isinstance(holder, _CONTAINERS) and "expert" not in name:
            parts = [
                part
                for part in _submodules(holder)
                if _submodules(part) and not isinstance(part, nn.Sequential)
            ]
            if len(parts) > len(set(map(type, parts))):
                return True
    return False


def _flat_runs(module: nn.Module) -> list[Block]:
    """About √n runs of a list of n plain layers, each starting at one with a weight matrix."""
    if not isinstance(module, nn.Sequential | nn.ModuleList):
        return []
    layers = [layer for layer in module if layer is not None and has_forward(layer)]
    starts = [i for i, layer in enumerate(layers) if any(_is_matrix(w) for w in layer.parameters())]
    if len(starts) < 3 or any(isinstance(layer, _CONTAINERS) for layer in layers):
        return []
    cuts = [*starts[:: math.ceil(math.sqrt(len(starts)))], len(layers)]
    return [Block(tuple(layers[start:end])) for start, end in pairwise(cuts)]


def _is_matrix(weight: nn.Parameter) -> bool:
    return nn.parameter.is_lazy(weight) or weight.ndim > 1
