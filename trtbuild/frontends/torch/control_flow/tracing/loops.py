"""Traces one trip of a loop, with markers that let `folding.py` repeat it."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from trtbuild.frontends.torch.control_flow.sites import Site, Unconvertible
from trtbuild.frontends.torch.control_flow.tracing import branches, markers
from trtbuild.frontends.torch.control_flow.tracing.carried import Carried, Collected, Template
from trtbuild.frontends.torch.control_flow.tracing.paths import Exits, Jump, Outcome, Paths
from trtbuild.frontends.torch.control_flow.tracing.sequences import Steps
from trtbuild.frontends.torch.control_flow.tracing.tracer import Condition
from trtbuild.frontends.torch.control_flow.tracing.values import Snapshot, Unusable

_log = logging.getLogger(__name__)
_MOST_TRACES = 8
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
    tracer, before = paths.tracer, paths.save()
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

    try:
        with tracer.region(loop.site, None) as region:
            return _Tracing(paths, loop, first).run()
    except Unconvertible as error:
        _log.info("tracing the first trip at %s by itself, since %s", loop.site.place, error.cause)
        tracer.undo(region)
        paths.load(before)
    with branches.side(tracer, loop.site, True):
        return paths.branch(loop.site, first, lambda: paths.in_turn(peeled()), lambda: Jump.NEXT)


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
        self._written: dict[int, tuple[Any, Carried]] = {}
        """The older tensors that a trip changes in place."""

    def run(self) -> Outcome:
        tracer, site = self._tracer, self._loop.site
        # A loop in a branch that is not taken may still be run, and then it might never end.
        goes_on = tracer.as_tensor(branches.both(tracer, self._first, tracer.path()))
        index, condition = Carried(tracer.as_tensor(0)), Carried(goes_on)
        for _ in range(_MOST_TRACES):
            number = tracer.mark(site)
            with branches.side(tracer, site, True) as region:
                self._start(number, [index, condition])
                exits = self._trip(index.start)
                after = self._joined(exits)
                condition.end = tracer.as_tensor(after.items.pop(_GOES_ON))
                index.end, fits = index.start + 1, self._template.fits(after)
                for tensor, carried in self._written.values():
                    carried.end = tensor.clone()
            if fits and region.written.keys() <= self._written.keys():
                self._finish(number, [index, condition], exits)
                return self._outcome(exits)
            for key, (tensor, before) in region.written.items():
                self._written.setdefault(key, (tensor, Carried(before)))
            for tensor, carried in self._written.values():
                tracer.overwrite(tensor, carried.initial)
        raise Unconvertible(
            site,
            f"the variables of this loop still change their types after {_MOST_TRACES} trips",
            "give each variable its final shape and dtype before the loop",
        )

    @property
    def _carried(self) -> list[Carried]:
        return [*self._template.parts(Carried), *(each for _, each in self._written.values())]

    def _start(self, number: int, own: list[Carried]) -> None:
        tracer, steps, slots = self._tracer, self._loop.steps, itertools.count()
        for each in (*own, *self._carried):
            each.start = markers.trip_start(number, next(slots), each.initial)
            tracer.set_holds_data(each.start, each is not own[0] or not self._has_sized_steps)
        if steps and self._has_sized_steps:
            tracer.indexer.add_counter(own[0].start, steps.count)
        for tensor, each in self._written.values():
            tracer.overwrite(tensor, each.start)
        self._paths.load(_without_flags(self._template.at_start()))

    @property
    def _has_sized_steps(self) -> bool:
        return self._loop.steps is not None and not torch.is_tensor(self._loop.steps.count)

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

    def _finish(self, number: int, own: list[Carried], exits: Exits) -> None:
        tracer, loop = self._tracer, self._loop
        is_counted = self._has_sized_steps and exits.keys() == {Jump.NEXT}
        count = loop.steps.count if loop.steps and is_counted else None
        carried, lists = [*own, *self._carried], self._template.parts(Collected)
        starts, ends = [each.start for each in carried], [each.end for each in carried]
        rows = [each.row for each in lists if is_counted]
        results = iter(markers.trip_end(number, count, starts, ends, rows))
        for each in carried:
            each.result = next(results)
        for tensor, each in self._written.values():
            tracer.overwrite(tensor, each.result)
        tracer.found[loop.site] = tracer.found.get(loop.site, False) or not is_counted
        for collected in lists:
            if is_counted:
                collected.finish(next(results))
            else:
                collected.set_result([Unusable(_unknown_length(loop.site))])
                collected.result = Unusable(_unknown_length(loop.site))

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
