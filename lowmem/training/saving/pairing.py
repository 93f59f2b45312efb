"""Pairs the names in a file with a model's, and says what does not fit."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from lowmem._torch.modules import EXTRA_STATE
from lowmem.errors import ConfigError
from lowmem.training.saving.entries import base_names, own_tensors
from lowmem.training.saving.tensor_files import Contents
from lowmem.training.saving.tensor_writer import chunks_of, has_same_bits

FOUR_BIT_SETTINGS = ".quant_state.bitsandbytes__"  # Such an entry holds JSON, so its length varies.
COUNTER = "num_batches_tracked"  # Files from before torch counted BatchNorm's batches lack this buffer.
_WRAPPER_PREFIXES = ("", "module.", "model.")


@dataclass
class Pairing:
    """One way to read a file as a model's weights."""

    entries: dict[str, Any]  # The model's.
    contents: Contents
    sources: dict[str, str]  # The file's name for each of the model's that it has.
    unused: list[str]  # The file's names that the model has no place for.
    optional: Collection[str] = ()  # The model's names that the file need not have.
    obstacles: list[str] = field(default_factory=list)  # What else rules it out.
    advice: str = "Build the model as it was when the file was saved."
    note: str = ""  # A warning, which follows the file's path.

    @cached_property
    def aliases(self) -> list[list[str]]:
        """The model's names, with those of a tied weight together."""
        groups: defaultdict[int, list[str]] = defaultdict(list)
        for name, value in self.entries.items():
            groups[id(value) if isinstance(value, Tensor) else id(name)].append(name)
        return list(groups.values())

    @cached_property
    def absent(self) -> list[str]:
        """A tied weight needs only one of its names."""
        return [
            names[0]
            for names in self.aliases
            if not any(name in self.sources or name in self.optional for name in names)
            and not names[0].endswith(COUNTER)
        ]

    @property
    def problems(self) -> list[str]:
        entries, shapes = self.entries, self.contents.shapes
        misshapen = [
            f"{name} ({shapes[source]} in the file, {tuple(entries[name].shape)} in the model)"
            for name, source in self.sources.items()
            if isinstance(entries[name], Tensor)
            and not (nn.parameter.is_lazy(entries[name]) or name.endswith(EXTRA_STATE))
            and FOUR_BIT_SETTINGS not in name
            and entries[name].shape != shapes[source]
        ]
        kinds = {"it lacks": self.absent, "the model lacks": self.unused, "shapes differ for": misshapen}
        return [*self.obstacles, *(f"{what} {some(names)}" for what, names in kinds.items() if names)]


def plain_pairing(model: nn.Module, entries: dict[str, Any], contents: Contents) -> Pairing:
    """Pair names that differ only by a wrapper's prefix."""
    names = [*contents.shapes, *(contents.left_out or ())]
    ours, theirs = max(
        ((_bare(entries, a), _bare(names, b)) for a in _WRAPPER_PREFIXES[:2] for b in _WRAPPER_PREFIXES),
        key=lambda pair: len(pair[0].keys() & pair[1].keys()),
    )
    paired = {name: theirs[bare] for bare, name in ours.items() if bare in theirs}
    sources = {name: source for name, source in paired.items() if source in contents.shapes}
    unused = [name for bare, name in theirs.items() if bare not in ours and name in contents.shapes]
    pairing = Pairing(entries, contents, sources, unused)
    if contents.left_out is not None:
        # The base may be quantized now and not then, so its scales are not expected by name.
        own = own_tensors(model)
        pairing.optional = {*paired, *(n for n in base_names(model, entries) if id(entries[n]) not in own)}
        pairing.advice = "It holds only trained weights. Give the model the same base and the same adapters."
    return pairing


def best_of(pairings: Sequence[Pairing], path: Path) -> Pairing:
    """Return the first that fits, or raise the problems of the one that comes closest."""
    for pairing in pairings:
        if not pairing.problems:
            return pairing
    closest = max(pairings, key=lambda each: len(each.sources))
    raise ConfigError(
        f"{path} does not fit this model: {'; '.join(closest.problems)}. Nothing was loaded. {closest.advice}"
    )


def require_equal_ties(pairing: Pairing, path: Path) -> None:
    contents = pairing.contents
    for names in pairing.aliases:
        sources = list(dict.fromkeys(pairing.sources[name] for name in names if name in pairing.sources))
        stored = [contents.stored[each] for each in sources if each in contents.stored]
        for other in stored[1:]:
            first = stored[0]
            if not all(
                has_same_bits(first.read(rows), other.read(rows).to(first.layout.dtype))
                for rows in chunks_of(first.layout)
            ):
                raise ConfigError(
                    f"{path} has different values for {some(sources)}, which are one tied weight in this "
                    "model. Nothing was loaded. Build the model with tie_word_embeddings=False."
                )


def some(names: Sequence[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def _bare(names: Iterable[str], prefix: str) -> dict[str, str]:
    """Index the names without what DDP, Lightning or torch.compile put before them."""
    return {name.replace("_orig_mod.", "").removeprefix(prefix): name for name in names}
