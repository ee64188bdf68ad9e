"""A graph's cases, and the verdict on results that a test makes up for them."""

import numpy as np

from trtbuild.accuracy.cases import Case
from trtbuild.accuracy.cpu.session import Session
from trtbuild.accuracy.limits import Limits
from trtbuild.accuracy.output_analysis import analyze_outputs
from trtbuild.accuracy.verdict import check_cases
from trtbuild.profiles.points import Point
from trtbuild.recipe.precision import Precision
from trtbuild.recipe.schema.accuracy import Criteria

SAMPLE = Point("sample", 0, {})


def cases_of(graph, *feeds):
    run = Session(graph)
    return analyze_outputs(graph, [Case(SAMPLE, feed, run(feed)) for feed in feeds])


def judge_case(case, actual, limits):
    return check_cases([case], [actual], limits).checks[0].outputs


def judge(name, actual, expected, limits):
    """Judge one array against another, knowing nothing of the graph that made them."""
    case = Case(SAMPLE, {}, {name: np.asarray(expected)})
    return judge_case(case, {name: np.asarray(actual)}, limits)[0]


def problems(case, precision="fp16", **actual):
    """What is wrong with these outputs, as one text. An output that is left out is right."""
    checks = judge_case(case, case.expected | actual, Limits(Precision(precision), Criteria()))
    return "; ".join(f"{check.name} {check.problem}" for check in checks if check.problem)
