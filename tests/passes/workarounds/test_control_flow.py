import re

import numpy as np
import pytest

from support import modules, plan_program
from support.graphs import graph, normal
from support.project import statuses
from support.rewriting import assert_untouched, context_for

STATIC = {"n": 3, "m": 3}


def choice(other="Neg(x)"):
    return graph(f"""(float[n, m] x, bool[1] flag) => (float[?, m] y) {{
        y = If(flag) <then_branch = a () => (float[n, m] p) {{ p = Relu(x) }},
                      else_branch = b () => (float[?, m] q) {{ q = {other} }}>
    }}""")


def loop(count):
    text = f"""(float[n, m] x) => (float[n, m] y) {{
        shape = Shape(x)
        rows = Gather(shape, zero)
        y = Loop({count}, yes, x) <body = step (int64 i, bool go, float[n, m] v)
            => (bool on, float[n, m] w) {{ on = Identity(go) w = Tanh(v) }}>
    }}"""
    return graph(text, seven=np.int64(7), zero=np.int64(0), yes=np.array(True))


def test_an_if_becomes_where(rewriting):
    rewriting("control_flow", choice(), removes=["If"])


def test_leaves_an_if_that_is_static_or_whose_branches_differ_in_shape():
    assert_untouched("control_flow", choice(), dims=STATIC)
    assert_untouched("control_flow", choice("Concat<axis=0>(x, x)"))


def test_declines_a_branch_whose_shape_depends_on_data():
    assert_untouched("control_flow", choice("Unique<axis=0>(x)"), because="depends on data")


@pytest.mark.parametrize(("count", "dims"), [("seven", {}), ("rows", {"n": 7})])
def test_the_builder_does_not_see_a_constant_count(rewriting, count, dims):
    rewriting("control_flow", loop(count), dims=dims)
    plan = (rewriting.folder / "graph.plan").read_bytes()  # it holds its program as text
    assert set(re.findall(rb'"__d\^(\d+)i32"', plan)) == {b"0"}


def halving(result):
    text = f"""(float[n, m] x) => (float[n, m] y) {{
        rest, y = Loop(, yes, x, x) <body = step (int64 i, bool go, float[n, m] v, float[n, m] r)
            => (bool on, float[n, m] w, float[n, m] s) {{
            w = Mul(v, half)
            size = Abs(w)
            largest = ReduceMax<keepdims=0>(size)
            on = Greater(largest, small)
            s = {result}
        }}>
    }}"""
    return graph(text, half=np.float32(0.5), small=np.float32(0.1), yes=np.array(True))


@pytest.mark.parametrize("dims", [{}, STATIC])
@pytest.mark.parametrize("result", ["Where(on, r, w)", "Div(w, largest)", "Softmax(w)"])
def test_no_kernel_reads_a_carried_tensor_that_it_has_overwritten(rewriting, result, dims):
    plan, net = rewriting.folder / "graph.plan", halving(result)
    assert not rewriting.blockers(net, context_for(net, dims=dims))
    assert any("^v" in each for each in plan_program.reduced_in_place(plan.read_bytes()))
    rewriting("control_flow", net, dims=dims)
    assert not any("^v" in each for each in plan_program.reduced_in_place(plan.read_bytes()))


def test_leaves_a_loop_whose_reduction_only_decides_when_to_stop():
    assert_untouched("control_flow", halving("Add(r, w)"))


def test_leaves_a_loop_that_is_static_or_whose_count_varies():
    assert_untouched("control_flow", loop("seven"), dims=STATIC)
    assert_untouched("control_flow", loop("rows"))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_nan_in_the_branch_not_taken_stays_out_of_the_result(project, precision):
    body = "return torch.cond(x.min() > 0, lambda x: x.log() * 2, lambda x: x.cos() * 3, (x,))"
    recipe = modules.recipe(project, modules.forward(body))
    manifest = project.result("build", recipe, "--set", f"precision={precision}")
    assert statuses(manifest)["passes"] == "passed"


@pytest.mark.parametrize(
    "guarded", ["p = Gather(table, x)", "d = Sub(x, rows) k = Div(rows, d) p = Gather(table, k)"]
)
def test_a_branch_that_is_not_taken_cannot_fail(rewriting, guarded):
    text = f"""(int64[n] x) => (float[n, 4] y) {{
        largest = ReduceMax<keepdims=0>(x)
        fits = Less(largest, rows)
        y = If(fits) <then_branch = a () => (p) {{ {guarded} }},
                      else_branch = b () => (q) {{ r = Mod(x, rows) q = Gather(table, r) }}>
    }}"""
    net = graph(text, rows=np.int64(10), table=normal(10, 4))
    rewriting("control_flow", net, removes=["If"], ranges={"x": (9, 12)})
