"""Uses bisection to find the few nodes that cause a failure, or the few changes that fix one."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

if TYPE_CHECKING:
    import onnx_graphsurgeon as gs

T = TypeVar("T")
_FEW_NODES = 16


def smallest_failing(
    nodes: list[gs.Node], fails: Callable[[Sequence[gs.Node]], bool]
) -> list[gs.Node]:
    """Shrink a topologically sorted list of nodes to a few for which `fails` is still true."""
    nodes = _failing_window(nodes, fails)
    nodes = nodes[: _fewest(len(nodes), lambda count: fails(nodes[:count]))]
    if len(needed := _ancestors(nodes)) < len(nodes) and fails(needed):
        nodes = needed
    return nodes[-_fewest(len(nodes), lambda count: fails(nodes[-count:])) :]


def fewest_sufficient(
    changes: tuple[T, ...], suffice: Callable[[Sequence[T]], bool], made: tuple[T, ...] = ()
) -> tuple[T, ...]:
    """Return a minimal subset of `changes` for which `suffice(made + subset)` is true.

    `made` holds the changes that are applied in any case. `suffice(made + changes)` must be true.
    """
    if len(changes) == 1:
        return changes
    first, second = changes[: len(changes) // 2], changes[len(changes) // 2 :]
    for half in (first, second):
        if suffice(made + half):
            return fewest_sufficient(half, suffice, made)
    found = fewest_sufficient(first, suffice, made + second)
    return found + fewest_sufficient(second, suffice, made + found)


def _failing_window(
    nodes: list[gs.Node], fails: Callable[[Sequence[gs.Node]], bool]
) -> list[gs.Node]:
    """Keep halving the node list while one half still fails, so that later builds are small.

    The middle half is tried too, in case the failing nodes straddle the midpoint.
    """
    while len(nodes) > _FEW_NODES:
        half, quarter = len(nodes) // 2, len(nodes) // 4
        halves = nodes[:half], nodes[half:], nodes[quarter : quarter + half]
        if (failing := next(filter(fails, halves), None)) is None:
            break
        nodes = failing
    return nodes


def _fewest(most: int, suffices: Callable[[int], bool]) -> int:
    """Return the smallest `n` from 1 to `most` for which `suffices(n)` holds, by binary search."""
    return bisect_left(range(most), True, lo=1, key=suffices)


def _ancestors(nodes: list[gs.Node]) -> list[gs.Node]:
    """Return the last node of the list, and the nodes in the list that it depends on."""
    from trtbuild.graph import walk

    needed: list[gs.Node] = []
    read: set[str] = set()
    for node in reversed(nodes):
        if not needed or any(tensor.name in read for tensor in node.outputs):
            needed.append(node)
            read |= {tensor.name for tensor in walk.operands(node)}
    return needed[::-1]
