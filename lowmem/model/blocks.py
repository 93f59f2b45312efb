"""Resolves the ways a user can name a block."""

import difflib
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from lowmem._torch.modules import child_slots
from lowmem.errors import ConfigError

BlockName = nn.Module | type[nn.Module] | str


@dataclass(frozen=True)
class Block:
    """One module's method, or the forwards of a run of siblings."""

    modules: tuple[nn.Module, ...]
    method: str = "forward"


def has_forward(module: nn.Module) -> bool:
    """False for a ModuleList and the like, which only hold other modules."""
    return getattr(type(module), "forward", None) is not nn.Module.forward or "forward" in vars(module)


def block_names(strategy: str, given: tuple[Any, ...]) -> tuple[BlockName, ...]:
    """A strategy's arguments, checked, with lists among them spread out."""
    names = [name for each in given for name in (each if isinstance(each, list | tuple) else [each])]
    if given and not names:
        raise ConfigError(
            f"{strategy} got an empty list, so it would save nothing. "
            f"Name some blocks, or write {strategy}() to have them found."
        )
    for name in names:
        _check_block_name(name)
    return tuple(names)


def require_blocks(strategy: object, model: nn.Module, found: list[Block]) -> list[Block]:
    blocks = [block for block in dict.fromkeys(found) if block.modules]
    if not blocks:
        children = [name for name, _ in model.named_children()][:8]
        raise ConfigError(
            f"{strategy!r} found no blocks in {type(model).__name__}, whose children are {children}. "
            "Name the modules or methods to recompute, or use CheckpointSequential()."
        )
    return blocks


def _check_block_name(name: Any) -> None:
    if not (isinstance(name, nn.Module | str) or (isinstance(name, type) and issubclass(name, nn.Module))):
        raise ConfigError(
            f"{name!r} does not name a block. Give a module, a module class, a name or glob such as "
            "'layer1.*', a method's name, or a run such as 'conv1..maxpool'."
        )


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
    modules = dict(model.named_modules(remove_duplicate=False))
    if pattern in modules:
        return {pattern: modules[pattern]}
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
