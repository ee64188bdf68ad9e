"""Uses bisection to find the few nodes that cause a failure, or the few changes that fix one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Generic, TypeVar

if TYPE_CHECKING:
    import onnx_graphsurgeon as gs

T = TypeVar("T")
_FEW_NODES = 16


@dataclass(frozen=True)
class Condition(Generic[T]):
    """A costly test of a subset of items, such as whether some nodes still fail to build."""

    first: Callable[[Sequence[Sequence[T]]], int | None]
    """Returns the index of the first of several subsets that meets the condition, if any does."""
    at_once: int = 1
    """How many subsets `first` tests in parallel. A search offers it that many at each step."""

    @staticmethod
    def serial(holds: Callable[[Sequence[T]], bool]) -> Condition[T]:
        return Condition(lambda subsets: next((i for i, s in enumerate(subsets) if holds(s)), None))


def smallest_failing(nodes: list[gs.Node], fails: Condition[gs.Node]) -> list[gs.Node]:
    """Shrink a topologically sorted list of nodes to a few that still fail."""
    nodes = _failing_window(nodes, fails)
    nodes = _shortest(len(nodes), lambda count: nodes[:count], fails)
    if len(needed := _ancestors(nodes)) < len(nodes) and fails.first([needed]) is not None:
        nodes = needed
    return _shortest(len(nodes), lambda count: nodes[-count:], fails)


def fewest_sufficient(
    changes: tuple[T, ...], suffice: Condition[T], made: tuple[T, ...] = ()
) -> tuple[T, ...]:
    """Return a minimal subset of `changes` that suffices together with `made`.

    `made` holds the changes that are applied in any case. With all of `changes` they must suffice.
    """
    if len(changes) == 1:
        return changes
    # Try as many parts as can be tested at once. If none suffices alone, try the two halves.
    for count in dict.fromkeys([min(max(suffice.at_once, 2), len(changes)), 2]):
        parts = [changes[start:end] for start, end in pairwise(_cuts(0, len(changes), count))]
        if (index := suffice.first([made + each for each in parts])) is not None:
            return fewest_sufficient(parts[index], suffice, made)
    first, second = parts  # Each half holds a change that is needed.
    found = fewest_sufficient(first, suffice, made + second)
    return found + fewest_sufficient(second, suffice, made + found)


def _failing_window(nodes: list[T], fails: Condition[T]) -> list[T]:
    """Keep halving the node list while one half still fails, so that later builds are small.

    The middle half is tried too, in case the failing nodes straddle the midpoint.
    """
    while len(nodes) > _FEW_NODES:
        half, quarter = len(nodes) // 2, len(nodes) // 4
        halves = nodes[:half], nodes[half:], nodes[quarter : quarter + half]
        if (index := fails.first(halves)) is None:
            break
        nodes = halves[index]
    return nodes


def _shortest(most: int, take: Callable[[int], list[T]], fails: Condition[T]) -> list[T]:
    """Return `take(n)` for the smallest `n` at which it fails. It must fail at `most`."""
    too_few, enough = 0, most
    while enough - too_few > 1:
        counts = _cuts(too_few, enough, fails.at_once + 1)
        index = fails.first([take(count) for count in counts[1:-1]])
        too_few, enough = counts[-2:] if index is None else counts[index : index + 2]
    return take(enough)


def _cuts(low: int, high: int, parts: int) -> list[int]:
    """Return `low`, `high` and the integers between them that make up to `parts` even parts."""
    return sorted({low + (high - low) * index // parts for index in range(parts + 1)})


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
