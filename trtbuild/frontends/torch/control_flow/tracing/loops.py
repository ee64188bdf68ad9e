"""Traces one trip of a loop, with markers that let `folding.py` repeat it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from trtbuild.frontends.torch.control_flow.sites import SIDE_EFFECT, Site, Unconvertible
from trtbuild.frontends.torch.control_flow.tracing import branches, markers
from trtbuild.frontends.torch.control_flow.tracing.carried import Carried, Growing, Template
from trtbuild.frontends.torch.control_flow.tracing.paths import Exits, Jump, Outcome, Paths
from trtbuild.frontends.torch.control_flow.tracing.sequences import Steps
from trtbuild.frontends.torch.control_flow.tracing.tracer import Condition, Region
from trtbuild.frontends.torch.control_flow.tracing.values import Snapshot
from trtbuild.frontends.torch.control_flow.tracing.writes import Writes

_log = logging.getLogger(__name__)
_MOST_TRACES = 8
MOST_UNROLLED = 64  # Each trip that may be the last nests the remaining ones in another If.
_GOES_ON = "<the loop's condition>"
_ENDED_BY = {Jump.BREAK: "<the break>", Jump.RETURN: "<the return>"}


@dataclass(frozen=True)
class Loop:
    """Describes a `for` over `steps`, or a `while` with a `test`."""

    site: Site
    trip: Callable[[Any], Outcome]
    """Runs the body on an item of `steps`."""
    steps: Steps | None = None
    test: Callable[[], Condition] | None = None


def trace(paths: Paths, loop: Loop, first: Condition = True) -> Outcome:
    """Trace a loop. For a `while`, `first` is the value of its test before the first trip.

    The first trip often differs from the others, as when it replaces None by a tensor. So if the
    loop cannot be converted as it is, that trip is traced by itself, before the loop.
    """
    if loop.steps:
        first = _has_trips(paths, loop.steps)
    if first is False:
        return Jump.NEXT

    def peeled() -> Iterator[Outcome]:
        outcome = loop.trip(loop.steps.item(0) if loop.steps else None)
        yield paths.redirected(outcome, Jump.CONTINUE, Jump.NEXT)
        rest = replace(loop, steps=loop.steps and loop.steps.after(1))
        second = _has_trips(paths, rest.steps) if rest.steps else rest.test and rest.test()
        yield Jump.NEXT if second is False else _Tracing(paths, rest, second).run()

    result = _attempt(paths, loop.site, _Tracing(paths, loop, first).run)
    if not isinstance(result, Unconvertible):
        return result
    _log.info("tracing the first trip at %s by itself, since %s", loop.site.place, result.cause)
    with branches.side(paths.tracer, loop.site, True):
        return paths.branch(loop.site, first, lambda: paths.in_turn(peeled()), lambda: Jump.NEXT)


def attempt(paths: Paths, loop: Loop, first: Condition = True) -> Outcome | Unconvertible:
    """Trace a loop. If that fails, undo it and return why."""
    return _attempt(paths, loop.site, partial(trace, paths, loop, first))


def unroll(paths: Paths, loop: Loop, first: Condition, error: Unconvertible) -> Outcome:
    """Trace each trip of a `while` under its own condition. Raise `error` if there are too many."""

    def trips() -> Iterator[Outcome]:
        condition = first
        for _ in range(MOST_UNROLLED):
            paths.tracer.note_branch(loop.site, condition)
            yield paths.branch(loop.site, condition, lambda: Jump.NEXT, lambda: Jump.FINISHED)
            yield paths.redirected(loop.trip(None), Jump.CONTINUE, Jump.NEXT)
            condition = loop.test and loop.test()
        raise error

    return paths.redirected(paths.in_turn(trips()), Jump.FINISHED, Jump.NEXT)


def _attempt(paths: Paths, site: Site, run: Callable[[], Outcome]) -> Outcome | Unconvertible:
    before, found = paths.save(), dict(paths.tracer.found)
    try:
        with paths.tracer.region(site, None) as region:
            return run()
    except Unconvertible as error:
        if error.site.keyword == SIDE_EFFECT:  # It has happened, and cannot be undone.
            raise
        paths.tracer.undo(region)
        paths.tracer.found = found
        paths.load(before)
        return error


def _has_trips(paths: Paths, steps: Steps) -> Condition:
    condition = steps.count > 0
    return (
        paths.tracer.sizes.decide(condition) if isinstance(condition, torch.SymBool) else condition
    )


class _Tracing:
    """Traces a trip again and again, until it has seen all that the loop changes."""

    def __init__(self, paths: Paths, loop: Loop, first: Condition) -> None:
        self._paths, self._tracer, self._loop, self._first = paths, paths.tracer, loop, first
        variables = paths.save()
        flags = dict.fromkeys(_ENDED_BY.values(), False)
        variables = variables.with_items(variables.items | flags)
        self._template = Template(self._tracer, loop.site, variables, runs=first is True)
        self._writes = Writes(self._tracer)

    def run(self) -> Outcome:
        tracer, site = self._tracer, self._loop.site
        # A plan may run both sides of a branch, and a loop on the wrong side might never end.
        goes_on = tracer.as_tensor(branches.both(tracer, self._first, tracer.path()))
        index, condition = Carried(tracer.as_tensor(0)), Carried(goes_on)
        for _ in range(_MOST_TRACES):
            number = tracer.mark(site)
            with branches.side(tracer, site, True) as region:
                self._start(number, [index, condition], region)
                exits = self._trip(index.start)
                after = self._joined(exits)
                condition.end = tracer.as_tensor(after.items.pop(_GOES_ON))
                index.end, fits = index.start + 1, self._template.fits(after)
                count = self._count if exits.keys() == {Jump.NEXT} else None
                fits &= self._writes.fit(region, index.start, count)
            if fits:
                self._finish(number, [index, condition], count)
                return self._outcome(exits)
            self._writes.undo()
        raise Unconvertible(
            site,
            f"the variables of this loop still change their types after {_MOST_TRACES} trips",
            "give each variable its final shape and dtype before the loop",
        )

    @property
    def _carried(self) -> list[Carried]:
        return [*self._template.parts(Carried), *self._writes.carried]

    @property
    def _count(self) -> Any:
        """The number of trips unless the loop is left early, if sizes alone decide it, or None."""
        steps = self._loop.steps
        return None if steps is None or torch.is_tensor(steps.count) else steps.count

    def _start(self, number: int, own: list[Carried], region: Region) -> None:
        tracer, index = self._tracer, own[0]
        for slot, each in enumerate([*own, *self._carried]):
            each.start = each.end = markers.trip_start(number, slot, each.initial)
            tracer.set_holds_data(each.start, each is not index or self._count is None)
        if self._count is not None:
            tracer.indexer.add_counter(index.start, self._count)
        self._writes.start(region, index.start, self._count)
        self._paths.load(_without_flags(self._template.at_start()))

    def _trip(self, index: Any) -> Exits:
        paths, loop = self._paths, self._loop

        def statements() -> Iterator[Outcome]:
            outcome = loop.trip(loop.steps.item(index) if loop.steps else None)
            yield paths.redirected(outcome, Jump.CONTINUE, Jump.NEXT)
            goes_on = index + 1 < loop.steps.count if loop.steps else loop.test and loop.test()
            paths.scope[_GOES_ON] = goes_on
            yield Jump.NEXT

        return paths.exits(loop.site, paths.in_turn(statements()))

    def _joined(self, exits: Exits) -> Snapshot:
        """Merge the exits of a trip into one set of variables, with flags for how it ended."""
        joined: Snapshot | None = None
        for jump, each in sorted(exits.items(), key=lambda pair: pair[0] is not Jump.NEXT):
            flags = {name: jump is ending for ending, name in _ENDED_BY.items()}
            variables = each.variables.with_items({_GOES_ON: False} | each.variables.items | flags)
            if joined is not None:
                merger = branches.Merger(self._tracer, each.site, each.taken)
                variables = merger.variables(variables, joined)
            joined = variables
        assert joined
        return joined

    def _finish(self, number: int, own: list[Carried], count: Any) -> None:
        """Mark the end of the trip. `count` is None if the data decides the number of trips."""
        tracer, site = self._tracer, self._loop.site
        carried, lists = [*own, *self._carried], self._template.parts(Growing)
        starts, ends = [each.start for each in carried], [each.end for each in carried]
        rows = [] if count is None else [*(each.row for each in lists), *self._writes.rows]
        results = iter(markers.trip_end(number, count, starts, ends, rows))
        for each in carried:
            each.result = next(results)
        for collected in lists:
            if count is None:
                collected.give_up(_unknown_length(site))
            else:
                collected.finish(next(results))
        self._writes.finish(list(results))
        tracer.note_loop(site, on_data=count is None)

    def _outcome(self, exits: Exits) -> Outcome:
        """Load the variables after the loop, and return the ways in which it can have ended."""
        paths, variables = self._paths, self._template.at_end()
        paths.load(_without_flags(variables))
        endings, going = [jump for jump in _ENDED_BY if jump in exits], exits.get(Jump.NEXT)
        is_endless = self._first is True and (not going or going.variables.items[_GOES_ON] is True)
        *others, last = endings if is_endless and endings else [*endings, Jump.NEXT]
        result: Callable[[], Outcome] = partial(Jump, last)
        for jump in others:
            flag = variables.items[_ENDED_BY[jump]]
            result = partial(paths.branch, self._loop.site, flag, partial(Jump, jump), result)
        return result()


def _without_flags(variables: Snapshot) -> Snapshot:
    flags = _ENDED_BY.values()
    return variables.with_items({k: v for k, v in variables.items.items() if k not in flags})


def _unknown_length(site: Site) -> Unconvertible:
    return Unconvertible(
        site,
        "this loop adds to a list, and the data decides how many trips it makes, so the list's "
        "length depends on data, but the shapes in a plan cannot",
        "keep a running sum or the last item instead, or write each item into a tensor of the "
        "largest length",
    )
