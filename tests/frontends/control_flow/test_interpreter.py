"""On plain values, an interpreted function does what Python does."""

import contextlib
import inspect

import pytest

from trtbuild.frontends.torch.control_flow.observer import Observer
from trtbuild.frontends.torch.control_flow.python.interpreter import Function
from trtbuild.frontends.torch.control_flow.python.scope import Enclosing
from trtbuild.frontends.torch.control_flow.python.source import definition_of

OFFSET = 10


def arguments(n, /, scale=2, *rest, flag=False, **named):
    return n * scale + OFFSET, rest, flag, named


def loops(n):
    seen = []
    for i in range(n):
        for j in range(3):
            if j == i:
                break
            if (i + j) % 2:
                continue
            seen.append((i, j))
        else:
            if i == 3:
                break
            seen.append("done")
    while n > 0:
        n -= 2
    else:
        seen.append(n)
    return seen


def operators(n):
    calls = []

    def noted(value):
        calls.append(value)
        return value

    chain = 0 < noted(n) <= noted(3)
    picked = (noted(n) and "yes") or noted("no")
    if (double := 2 * n) > 2 and not noted(n % 2):
        picked += str(double)
    total: int = sum(i * n for i in range(4) if i != n)
    return chain, picked, total, max([n, 2], key=lambda v: -v), n in (1, 2), n is not True, calls


def scopes(n):
    count = 0

    @(lambda function: lambda: function() * 2)
    def bump(by=n):
        nonlocal count
        count += by
        return count

    return bump(), bump(), count, [lambda i=i: i + count for i in range(2)][1]()


def exceptions(n):
    steps = []
    with contextlib.suppress(KeyError), contextlib.nullcontext(n) as given:
        steps.append({0: "zero"}[given])
    try:
        assert n != 2, "two"
        steps.append(1 / n)
    except ZeroDivisionError:
        return steps
    except AssertionError as error:
        steps.append(str(error)[:3])
    else:
        steps.append("fine")
    finally:
        steps.append("last")
    return steps


class Base:
    def scaled(self, n):
        return n * 3


class Child(Base):
    __private = 4

    def scaled(self, n):
        return super().scaled(n) + self.__private


def interpreted(function):
    made = Function(definition_of(function.__code__), Observer())
    return made.bound(inspect.signature(function), Enclosing(function))


@pytest.mark.parametrize("n", range(6))
@pytest.mark.parametrize("function", [arguments, loops, operators, scopes, exceptions])
def test_it_gives_pythons_result(function, n):
    assert interpreted(function)(n) == function(n)


def test_arguments_are_bound_as_in_python():
    assert interpreted(arguments)(1, 3, 4, flag=True, n=5) == (13, (4,), True, {"n": 5})


def test_a_method_reaches_its_base_class_and_its_private_names():
    assert interpreted(Child.scaled)(Child(), 2) == 10
