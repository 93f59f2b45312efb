"""Renames and converts a file's entries by the libraries' own rules, as `from_pretrained` does."""

import copy
from collections import defaultdict
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from torch import Tensor

from lowmem._torch.modules import HF_RENAME
from lowmem.base.devices import is_out_of_memory
from lowmem.training.saving.hugging_face.kinds import DIFFUSERS_MODEL, TRANSFORMERS_MODEL, is_a
from lowmem.training.saving.tensor_files import Contents, shapes_of

_Part = tuple[str, str]  # An entry's name in the file, and the pattern of the converter that it matched.


def spellings(name: str, root: Any) -> list[str]:
    """A model with a head puts a prefix before the names of its base model. The likeliest comes first."""
    prefix = root.base_model_prefix if is_a(root, TRANSFORMERS_MODEL) else ""
    if not prefix:
        return [name]
    without = [name.removeprefix(f"{prefix}.")] if name.startswith(f"{prefix}.") else []
    return [*without, f"{prefix}.{name}", name]


def converted(root: Any, contents: Contents, wanted: Collection[str]) -> tuple[Contents, list[str]]:
    """Return the entries under the model's names, where it has them, and those that failed to convert."""

    def known(name: str) -> str | None:
        return next((each for each in spellings(name, root) if each in wanted), None)

    origins: dict[str, tuple[Contents, str]] = {}
    groups: defaultdict[str, list[_Part]] = defaultdict(list)
    renamed, converters = _rules_applied(root, list(contents.shapes))
    for name, (new, pattern) in renamed.items():
        if (target := known(new)) and pattern is not None:
            groups[target].append((name, pattern))
        else:
            target = target or known(name) or name
            origins[name if target in origins else target] = contents, name
    failed, latest = [], _Latest()
    for target, parts in groups.items():
        convert = partial(_convert, root, converters[parts[0][1]], target, parts)
        try:
            shapes = shapes_of(convert(partial(_layout, contents)))
        except Exception as error:  # It may be a shape that is wrong, or an operation that needs values.
            if is_out_of_memory(error):
                raise
            failed += [name for name, _ in parts]
        else:
            results = Contents(shapes, partial(latest.take, partial(convert, contents.read)))
            origins |= {name: (results, name) for name in shapes}
    return Contents.gathered(origins), failed


class _Latest:
    """Holds the further results of one conversion, such as the key and value split off with a query."""

    def __init__(self) -> None:
        self._results: dict[str, Tensor] = {}

    def take(self, convert: Callable[[], dict[str, Tensor]], name: str) -> Tensor:
        if name not in self._results:
            self._results.clear()
            self._results = convert()
        return self._results.pop(name)


def _rules_applied(root: Any, names: list[str]) -> tuple[dict[str, tuple[str, str | None]], dict[str, Any]]:
    """Return each entry's new name with the pattern of its converter, if any, and those converters."""
    if is_a(root, TRANSFORMERS_MODEL):
        try:
            from transformers import core_model_loading as rules
            from transformers.conversion_mapping import get_model_conversion_mapping
        except ImportError:  # Before version 5, transformers has no such rules.
            pass
        else:
            transforms = get_model_conversion_mapping(root)
            renamings = [each for each in transforms if isinstance(each, rules.WeightRenaming)]
            converters = [each for each in transforms if isinstance(each, rules.WeightConverter)]
            # The order puts expert 2 before expert 10.
            ordered = sorted(names, key=rules.dot_natural_key)
            return (
                {name: rules.rename_source_key(name, renamings, converters) for name in ordered},
                {pattern: each for each in converters for pattern in each.source_patterns},
            )
    old_names = {name: name for name in names}
    if is_a(root, DIFFUSERS_MODEL) and hasattr(root, HF_RENAME):
        getattr(root, HF_RENAME)(old_names)
    return {old: (new, None) for new, old in old_names.items()}, {}


def _layout(contents: Contents, name: str) -> Tensor:
    return contents.stored[name].layout if name in contents.stored else contents.read(name).to("meta")


def _convert(
    root: Any, converter: Any, target: str, parts: list[_Part], read: Callable[[str], Tensor]
) -> dict[str, Tensor]:
    converter = copy.deepcopy(converter)
    for name, pattern in parts:
        converter.add_tensor(target, name, pattern, partial(read, name))
    results = converter.convert(target, model=root, config=root.config)
    return {name: value[0] if isinstance(value, list) else value for name, value in results.items()}
