"""Chooses which moments of which parameters leave the device, where only a share of the state must."""

from collections.abc import Mapping

from torch import Tensor

SMALLEST_PACKED = 4096  # Biases and norms take little, and are the most sensitive to rounding.


def staying_moments(sizes: Mapping[Tensor, Mapping[str, int]], share: float) -> dict[Tensor, set[str]]:
    """The names of the moments that stay, given the bytes of each. At least `share` of those leave.

    One moment of every parameter leaves before a second of any. That spreads the copies over the whole
    update, where the kernels can hide them.
    """
    missing = share * sum(size for moments in sizes.values() for size in moments.values())
    candidates = [
        (place, size, param, name)
        for param, moments in sizes.items()
        for place, (name, size) in enumerate(moments.items())
        if param.numel() >= SMALLEST_PACKED
    ]
    leaving, too_large = [], []
    for candidate in sorted(candidates, key=lambda each: (each[0], -each[1])):
        if candidate[1] <= missing:
            leaving.append(candidate)
            missing -= candidate[1]
        else:
            too_large.append(candidate)
    too_large.sort(key=lambda each: each[1])
    if missing > 0 and too_large:
        # The smallest of the rest makes up the share, and some that were chosen may then stay after all.
        missing -= too_large.pop(0)[1]
        for candidate in sorted(leaving, key=lambda each: -each[1]):
            if candidate[1] <= -missing:
                too_large.append(candidate)
                missing += candidate[1]
    staying = {param: set(moments) for param, moments in sizes.items() if param.numel() < SMALLEST_PACKED}
    for _, _, param, name in too_large:
        staying.setdefault(param, set()).add(name)
    return staying
