"""The checks take each side of each converted branch, and the summary says what was converted."""

import numpy as np
import pytest

from support import built, flows, modules
from trtbuild.accuracy.cases import load_cases

NEVER = "return -x if (x.sin() > 2).any() else x"
RANGED = {"x": flows.INPUTS["x"] | {"range": [0, 1]}}


def export(project, body, **keys):
    return project.result("export", flows.recipe(project, body, **keys))


@pytest.mark.parametrize(
    "condition",
    [
        "x.max() > 5e4",
        "0.7 < x.mean() < 0.7001",
        "x[0, 0, 0] > 5 and x[0, 0, 1] < -5 and abs(x[0, 0, 2] - 1) < 0.05",
        "x[0, 0, 0] == 42",
    ],
)
def test_a_wrong_side_that_few_inputs_take_fails_the_check(project, condition):
    body = f"""
        if {condition}:
            return x * (2 if torch.compiler.is_exporting() else 3)
        return x"""
    assert "(other branch)" in project.error(
        "export",
        flows.recipe(project, body, inputs={"x": {"shape": [1, 2, 4]}}, profiles=[]),
        exits=1,
    )


def test_a_wrong_side_that_only_one_size_takes_fails_the_check(project):
    body = """
        if x.shape[1] == 37:
            x = x * (2 if torch.compiler.is_exporting() else 3)
        return -x if x.sum() > 0 else x"""
    recipe = flows.recipe(project, body, profiles=[{"batch": [1, 2, 4], "length": [1, 4, 60]}])
    assert "length=37" in project.error("export", recipe, exits=1)


def test_a_wrong_later_trip_fails_the_check(project):
    body = """
        trips = 0
        while x.abs().max() > 300:
            x = x / 2 + trips * torch.compiler.is_exporting() * 9
            trips += 1
        return x"""
    assert "other branch" in project.error("export", flows.recipe(project, body), exits=1)


def test_the_search_finds_a_token_and_keeps_to_its_range(project):
    source = modules.forward("return x.float() * (2 if x[0, 1] == 7311 else 1)")
    inputs = {"x": {"dtype": "int64", "shape": ["batch", 4], "range": [0, 9000]}}
    manifest = project.result("export", modules.recipe(project, source, inputs))
    assert manifest["control_flow"][0]["sides"] == [True, False]
    stored = load_cases(project.folder / "build" / "net.npz")  # `verify` needs what was found.
    found = [case.inputs["x"] for case in stored if case.point.kind == "other branch"]
    assert [(each[0, 1], 0 <= each.min() <= each.max() < 9000) for each in found] == [(7311, True)]


def test_a_side_that_no_input_takes_is_refused(project):
    error = project.error("export", flows.recipe(project, NEVER), exits=3)
    assert modules.place(project, NEVER) in error
    assert "makes the condition True" in error
    assert "`range` for `x`" in error


def test_unless_the_range_rules_it_out(project):
    manifest = export(project, "return -x if x.max() > 1.5 else x", inputs=RANGED)
    assert manifest["control_flow"][0]["sides"] == [False]
    assert any("it is not checked" in each for each in manifest["warnings"])


def test_or_the_data(project):
    np.savez("samples.npz", x=np.random.default_rng(0).random((8, 5, 4), np.float32))
    warnings = export(project, NEVER, data="samples.npz")["warnings"]
    assert any("from `data` makes the condition True" in each for each in warnings)


def test_the_search_goes_through_preprocessing(project):
    source = modules.forward("return (-x if x.mean() > 0.9 else x).mean((2, 3))")
    inputs, steps = (
        {"x": {"shape": ["batch", 3, 8, 8]}},
        {"x": {"dtype": "uint8", "scale": 1 / 255}},
    )
    manifest = project.result("export", modules.recipe(project, source, inputs, preprocess=steps))
    assert manifest["control_flow"][0]["sides"] == [True, False]


def test_a_loop_that_never_ends_on_a_blank_input_does_not_hang_the_build(project):
    manifest = export(project, "while x.norm() < 10:\n    x = x * 2\nreturn x")
    assert len(manifest["control_flow"][0]["trips"]) >= 3
    assert any("The plan would not return" in each for each in manifest["warnings"])


def test_a_single_trip_count_is_a_warning(project):
    body = "y = x.sin().sum() * 0 + 8\nwhile y > 1:\n    y, x = y / 2, x + 1\nreturn x"
    assert any("makes 3 trips on every input" in each for each in export(project, body)["warnings"])


def test_the_summary_names_only_the_function_that_blocks(project):
    recipe = flows.recipe(project, "return self.one(flipped_if_negative(x))")
    summary = project.run("export", recipe, "--report", "report.html").stdout
    line = modules.place(project, "if x.sum() < 0").rstrip(":")
    note = f"flipped_if_negative ({line}): `if` on data as a select; checked both ways"
    assert [each.split(None, 1) for each in summary.splitlines() if " as a" in each] == [
        ["converted", note]
    ]
    assert "passed over" not in summary
    assert "as a select" in (project.folder / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "body",
    [
        "return x + x if x.shape[1] > 5 else 2 * x",
        "for _ in range(3):\n    x = self.one(x)\nreturn x",
        "assert x.isfinite().all()\nreturn -x if self.total.item() > 0 else x",
    ],
)
def test_a_model_that_exports_as_it_is_is_not_converted(project, body):
    assert export(project, body)["control_flow"] == []


def test_a_test_of_a_buffer_is_no_branch(project):
    body = """
        if self.total.item() > 0:
            self.calls += 1
        return -x if x.sum() > 0 else x"""
    assert len(export(project, body)["control_flow"]) == 1


def test_a_dropped_raise_is_a_warning(project):
    body = """
        if x.max() > 1e9:
            raise ValueError("too large")
        return -x if x.sum() > 0 else x"""
    (warning,) = (each for each in export(project, body)["warnings"] if "`raise`" in each)
    assert modules.place(project, "raise ValueError") in warning


def test_a_replacement_may_branch(project):
    project.write("forms.py", "def flipped(x):\n    return x.sin() if x.sum() >= 0 else -x\n")
    model = {"replace": {"net.flipped_if_negative": "forms.py:flipped"}}
    manifest = export(project, "return flipped_if_negative(x)", model=model)
    assert [each["function"] for each in manifest["control_flow"]] == ["flipped"]
    flows.assert_right(project, built.emulation(), 1e-5)
