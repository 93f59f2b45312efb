"""What the budget "min" stands for, and when a little more memory is worth having."""

from lowmem.base.sizes import format_size
from lowmem.planning.solver import Solution, Solver

NEAR_THE_MINIMUM = 1.05
_SLIGHTLY_LARGER, _MANY_TIMES = 1.25, 3.0
_NEGLIGIBLE_SHARE, _NEGLIGIBLE_BYTES = 0.01, 16 * 2**20


def is_much_faster(solution: Solution, other: Solution) -> bool:
    return other.seconds >= _MANY_TIMES * solution.seconds


def near_the_minimum(solver: Solver) -> Solution:
    """The fastest plan near the smallest peak, unless negligibly more memory makes it many times faster.

    With the weights offloaded, so little is left that a few samples are more than 5% of it.
    """
    smallest = solver.smallest()
    near = solver.fastest(NEAR_THE_MINIMUM * smallest.peak) or smallest
    negligible = min(_NEGLIGIBLE_SHARE * solver.plain().peak, _NEGLIGIBLE_BYTES)
    larger = solver.fastest(smallest.peak + negligible)
    return larger if larger and is_much_faster(larger, near) else near


def slower_than_needed(solver: Solver, smallest: Solution) -> str | None:
    """For the smallest plan, the words for a slightly larger one that is many times faster."""
    larger = solver.fastest(_SLIGHTLY_LARGER * smallest.peak)
    if larger is None or not is_much_faster(larger, smallest):
        return None
    return (
        f"The smallest plan needs {format_size(smallest.peak)}, and should take "
        f"{smallest.seconds / larger.seconds:.0f} times as long as one for {format_size(larger.peak)}. "
        "Give that as the budget, if you have the memory."
    )
