"""Follows every path through a function at once, including those that leave early.

Where `return`, `break` or `continue` depends on a traced value, a statement has several exits. Each
has the condition under which it is taken, and the function's variables at that point.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, TypeAlias

from trtbuild.frontends.torch.control_flow.sites import OPERATORS, Site
from trtbuild.frontends.torch.control_flow.tracing import branches, values
from trtbuild.frontends.torch.control_flow.tracing.branches import Merger
from trtbuild.frontends.torch.control_flow.tracing.tracer import Condition, Tracer
from trtbuild.frontends.torch.control_flow.tracing.values import Snapshot

RESULT = "<the result>"
"""The variable that holds what the function returns."""
ARGUMENTS = "<an argument>"
"""The variable that holds the function's list and dict arguments, which its caller sees too."""


class Jump(Enum):
    """Says where the function goes on after a statement."""

    NEXT = auto()
    BREAK = auto()
    CONTINUE = auto()
    RETURN = auto()
    FINISHED = auto()
    """This leaves an unrolled `while` whose condition no longer holds."""
    PAST_ELSE = auto()
    """This is a `break` on its way past the `else` of its loop."""


@dataclass(frozen=True)
class Exit:
    taken: Condition
    variables: Snapshot
    site: Site
    """The branch that made this exit conditional."""


Exits: TypeAlias = dict[Jump, Exit]
Outcome: TypeAlias = Jump | Exits
"""A plain `Jump` is certain, and its variables are those that the function has now."""


class Raised(BaseException):
    """Ends a side of a branch at a `raise` statement. The plan takes the other side instead."""

    def __init__(self, site: Site) -> None:
        super().__init__()
        self.site = site


class Paths:
    """Follows the paths through one call of a function, whose variables are in `scope`."""

    def __init__(self, tracer: Tracer, scope: dict[str, Any]) -> None:
        self.tracer, self.scope = tracer, scope

    def save(self, jump: Jump = Jump.NEXT) -> Snapshot:
        """Return a snapshot of the variables that may be read after `jump`."""
        names = (RESULT, ARGUMENTS) if jump is Jump.RETURN else self._names()
        return Snapshot({}, {name: values.snapshot(self.scope.get(name)) for name in names})

    def load(self, variables: Snapshot) -> None:
        for name in self._names():
            del self.scope[name]
        self.scope.update({name: values.restore(each) for name, each in variables.items.items()})

    def exits(self, site: Site, outcome: Outcome) -> Exits:
        if isinstance(outcome, Jump):
            return {outcome: Exit(True, self.save(outcome), site)}
        return outcome

    def branch(
        self,
        site: Site,
        condition: Condition,
        one: Callable[[], Outcome],
        other: Callable[[], Outcome],
    ) -> Outcome:
        """Run `one` if the condition holds, and else `other`."""
        if isinstance(condition, bool):
            return one() if condition else other()
        before, merger, sides = self.save(), Merger(self.tracer, site, condition), []
        for holds, run in ((condition, one), (branches.negated(condition), other)):
            self.load(before)
            try:
                with branches.side(self.tracer, site, holds):
                    sides.append(self.exits(site, run()))
            except Raised as raised:
                if run is other and not sides:
                    raise
                self.tracer.assertions.add(raised.site)
        if len(sides) == 1:
            self.tracer.found.pop(site, None)
            return self._settled(sides[0])
        return self._settled(_merged(merger, site, *sides))

    def in_turn(self, outcomes: Iterator[Outcome]) -> Outcome:
        """Run statements one after another. Each runs when its outcome is asked for."""
        waiting: list[tuple[Merger, Site, Exits]] = []
        result: Outcome = Jump.NEXT
        try:
            with ExitStack() as regions:
                for result in outcomes:
                    if isinstance(result, dict) and (going := result.get(Jump.NEXT)):
                        gone = {jump: each for jump, each in result.items() if each is not going}
                        waiting.append(
                            (Merger(self.tracer, going.site, going.taken), going.site, gone)
                        )
                        regions.enter_context(branches.side(self.tracer, going.site, going.taken))
                        self.load(going.variables)
                        result = Jump.NEXT
                    elif result is not Jump.NEXT:
                        break
        except Raised as raised:
            if not waiting:
                raise
            self.tracer.assertions.add(raised.site)
            result = self._settled(waiting.pop()[2])
        for merger, site, gone in reversed(waiting):
            result = _merged(merger, site, self.exits(site, result), _among_themselves(gone))
        return self._settled(result) if isinstance(result, dict) else result

    def redirected(self, outcome: Outcome, old: Jump, new: Jump) -> Outcome:
        """Make one jump go where another does, as `continue` goes to the end of a loop's body."""
        if isinstance(outcome, Jump):
            return new if outcome is old else outcome
        if old not in outcome:
            return outcome
        exits = dict(outcome)
        moved = exits.pop(old)
        if kept := exits.get(new):
            merger = Merger(self.tracer, moved.site, moved.taken)
            taken = branches.either(self.tracer, moved.taken, kept.taken)
            moved = Exit(taken, merger.variables(moved.variables, kept.variables), moved.site)
        return self._settled(exits | {new: moved})

    def _settled(self, exits: Exits) -> Outcome:
        """Turn a single exit into a plain `Jump`."""
        exits = {jump: each for jump, each in exits.items() if each.taken is not False}
        if len(exits) > 1:
            return exits
        ((jump, only),) = exits.items()
        self.load(only.variables)
        return jump

    def _names(self) -> list[str]:
        return [name for name in self.scope if name != OPERATORS and not name.startswith("__")]


def _among_themselves(exits: Exits) -> Exits:
    """Return these exits for the case that one of them is known to be taken."""
    return exits if len(exits) > 1 else {j: replace(each, taken=True) for j, each in exits.items()}


def _merged(merger: Merger, site: Site, one: Exits, other: Exits) -> Exits:
    jumps, merged = list(one | other), {}
    for jump in jumps:
        pair = one.get(jump), other.get(jump)
        taken = len(jumps) == 1 or merger.condition(
            *(each.taken if each else False for each in pair)
        )
        variables = merger.variables(*(each.variables if each else None for each in pair))
        merged[jump] = Exit(taken, variables, site)
    return merged
