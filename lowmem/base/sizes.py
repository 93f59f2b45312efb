"""Byte counts as people write them."""

import re
from numbers import Real

from lowmem.errors import ConfigError

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?b?)|(b))?\s*", re.IGNORECASE)


def parse_size(size: int | float | str) -> int:
    """Bytes from a number, "8GiB", "7.5 GB" or "8g". As on a graphics card, a bare "g" is binary."""
    match = _SIZE.fullmatch(size) if isinstance(size, str) else None
    if match is not None:
        number, prefix, suffix, in_bytes = match.groups()
        base = 1000 if (suffix or "").lower() == "b" else 1024
        count, has_unit = (
            float(number) * base ** " kmgt".index((prefix or " ").lower()),
            bool(prefix or in_bytes),
        )
    elif isinstance(size, Real) and 0 <= float(size) < float("inf"):
        count, has_unit = float(size), False
    else:
        raise ConfigError(
            f"{size!r} is not a size. Write a count of bytes, or a string like '8GiB' or '7.5 GB'."
        )
    if count < 1024 and not has_unit:
        raise ConfigError(
            f"The size {size!r} would be in bytes, which cannot be meant. Add a unit: '{size}GiB'."
        )
    return int(count)


def unit_for(size: float) -> tuple[str, int]:
    """The name of the unit to show this size in, and its bytes."""
    for unit, bytes_in_unit, from_count in (("GiB", 2**30, 10), ("MiB", 2**20, 1), ("KiB", 2**10, 1)):
        if abs(size) >= from_count * bytes_in_unit:
            return unit, bytes_in_unit
    return "B", 1


def format_size(size: float, *, signed: bool = False) -> str:
    sign, (unit, bytes_in_unit) = "+" if signed and size else "", unit_for(size)
    count = size / bytes_in_unit
    return (
        f"{count:{sign}.0f} B" if unit == "B" else f"{count:{sign},.{0 if abs(count) >= 50 else 1}f} {unit}"
    )
