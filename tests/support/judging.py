"""A graph's cases, and the verdict on results that a test makes up for them."""

from trtbuild.accuracy.cases import Case
from trtbuild.accuracy.limits import Limits
from trtbuild.accuracy.meaning import interpreted
from trtbuild.accuracy.session import Session
from trtbuild.accuracy.verdict import judge_case
from trtbuild.profiles.points import Point
from trtbuild.recipe.accuracy import Verify


def cases_of(graph, *feeds):
    run = Session(graph)
    return interpreted(graph, [Case(Point("sample", 0, {}), feed, run(feed)) for feed in feeds])


def problems(case, precision="fp16", **actual):
    """What is wrong with these outputs, as one text. An output that is left out is right."""
    checks = judge_case(case, case.expected | actual, Limits(precision, Verify()))
    return "; ".join(f"{check.name} {check.problem}" for check in checks if check.problem)
