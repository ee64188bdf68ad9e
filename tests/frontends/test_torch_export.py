"""Kinds of torch model, from the recipe to a graph that matches."""

import gc

import onnx
import pytest
import torch

from support import modules
from support.project import statuses


def ops(project):
    return [node.op_type for node in onnx.load(project.folder / "build" / "net.onnx").graph.node]


def test_keyword_inputs_and_nested_outputs(project):
    body = 'return {"sum": x + y, "parts": [x * scale, {"last": y[:, -1]}], "none": None, "x2": x}'
    inputs = {name: {"shape": ["batch", 4]} for name in ("y", "x")}
    recipe = modules.recipe(project, modules.forward(body, "x, scale=2, *, y"), inputs)
    manifest = project.result("export", recipe)
    assert modules.output_names(manifest) == ["sum", "parts.0", "parts.1.last", "x2"]
    assert [each["name"] for each in manifest["bindings"]["inputs"]] == ["y", "x"]


def test_a_field_with_an_inputs_name_gets_another(project):
    recipe = modules.recipe(project, modules.forward('return {"x": 2 * x, "y": -x}'))
    assert modules.output_names(project.result("export", recipe)) == ["out_x", "y"]


def test_cond_keeps_both_sides(project):
    body = "return torch.cond(x.sum() > 0, lambda x: x.cumprod(1), lambda x: x.cos(), (x,))"
    manifest = project.result("build", modules.recipe(project, modules.forward(body)))
    assert manifest["exporter"] == "dynamo"
    assert {"Cos", "Mul", "Where"} <= set(ops(project))


def test_a_check_on_data_is_no_branch(project):
    body = """
        assert x.isfinite().all()
        if x.abs().max() > 1e6:
            raise ValueError("too large")
        return x.relu()
    """
    manifest = project.result("export", modules.recipe(project, modules.forward(body)))
    assert manifest["exporter"] == "torchscript"
    assert any("the dynamo exporter was passed over" in each for each in manifest["warnings"])


def test_the_columns_of_chosen_rows_are_no_loop_over_data(project):
    body = """
        chosen = x[x[:, 0] > 0]
        if x.abs().max() > 1e6:
            raise ValueError("too large")
        left, top, right, bottom = chosen.unbind(1)
        return ((right - left) * (bottom - top)).sum()
    """
    recipe = modules.recipe(project, modules.forward(body), {"x": {"shape": ["batch", 4]}})
    manifest = project.result("export", recipe, "--set", "target=tensorrt")
    assert (manifest["exporter"], statuses(manifest)["export"]) == ("torchscript", "passed")


def test_a_size_stays_dynamic_through_an_imported_helper(project):
    project.write("helpers.py", "def whole(size):\n    return int(size)\n")
    source = "from helpers import whole\n" + modules.forward(
        "return x + torch.arange(whole(x.shape[0]))[:, None]"
    )
    manifest = project.result("export", modules.recipe(project, source))
    assert (manifest["exporter"], statuses(manifest)["export"]) == ("dynamo", "passed")


def test_a_librarys_check_and_a_row_assigned_by_a_mask(project):
    body = """
        torch._check_tensor_all(x.isfinite())
        y = 2 * x
        y[x[:, 0] > 99] = torch.arange(4.0)
        y[x[:, 1] > 0] = -torch.arange(4.0)
        return y
    """
    manifest = project.result("build", modules.recipe(project, modules.forward(body)))
    assert (manifest["exporter"], statuses(manifest)["passes"]) == ("dynamo", "passed")


def test_a_harmless_branch_on_a_size_is_checked_on_both_sides(project):
    body = "return x + x if x.shape[0] == 23 else 2 * x"
    recipe = modules.recipe(project, modules.forward(body), profiles=[{"batch": [1, 8, 32]}])
    export = project.result("export", recipe)["accuracy"][1]
    assert [case["sizes"] for case in export["cases"] if case["kind"] == "branch"] == [
        {"batch": 23}
    ]


def test_a_cache_on_the_module_survives_the_trace(project):
    source = """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.grids = [torch.zeros(0)]
                self(torch.zeros(2, 4))

            def forward(self, x):
                if self.grids[0].shape[0] != x.shape[0]:
                    self.grids[0] = torch.arange(x.shape[0])[:, None].float()
                return x + self.grids[0]
    """
    assert statuses(project.result("export", modules.recipe(project, source)))["export"] == "passed"


def test_a_shape_tensor_input(project):
    body = "return F.interpolate(x, size=(size[0], size[1]), mode='bilinear')"
    inputs = {"x": {"shape": [1, 2, 4, 4]}, "size": {"values": ["height", "width"]}}
    profiles = [{"height": [4, 8, 16], "width": [4, 6, 12]}, {"height": 32, "width": 32}]
    recipe = modules.recipe(project, modules.forward(body, "x, size"), inputs, profiles)
    manifest = project.result("build", recipe)
    checked = [case["sizes"] for case in manifest["accuracy"][1]["cases"]]
    assert {"height": 32, "width": 32} in checked
    assert manifest["bindings"]["inputs"][1]["values"] == ["height", "width"]


class Checked(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(4)  # it has a `raise` of its own
        self.head = torch.nn.Linear(4, 6)

    def forward(self, x, scale: float = 2.0):
        if x.dim() != 2 or x.shape[1] != 4:
            raise ValueError("give rows of four")
        y = self.head(self.norm(x)) * scale
        return {"pooled": torch.nn.functional.adaptive_avg_pool1d(y[:, None], 3), "y": y}


def saved_recipe(project, file, **keys):
    keys = {"inputs": {"x": {"shape": ["batch", 4]}}, "profiles": [{"batch": [1, 2, 4]}]} | keys
    return project.recipe(model={"torch": file}, **keys)


@pytest.mark.parametrize("how", ["script", "trace", "freeze"])
def test_a_saved_torchscript_module(project, how):
    model = Checked().eval()
    if how == "trace":
        saved = torch.jit.trace(model, torch.ones(2, 4), strict=False)
    else:
        saved = (
            torch.jit.freeze(torch.jit.script(model))
            if how == "freeze"
            else torch.jit.script(model)
        )
    saved.save("net.pt")
    manifest = project.result("build", saved_recipe(project, "net.pt"))
    assert modules.output_names(manifest) == ["pooled", "y"]
    assert "If" not in ops(project)


def test_scripted_adaptive_pooling_at_dynamic_sizes(project):
    torch.jit.script(torch.nn.AdaptiveAvgPool2d((3, 2))).save("net.pt")
    inputs = {"input": {"shape": [2, 3, "height", "width"]}}
    profiles = [{"height": [2, 7, 16], "width": [3, 8, 12]}]
    recipe = saved_recipe(project, "net.pt", inputs=inputs, profiles=profiles)
    assert statuses(project.result("build", recipe))["passes"] == "passed"


def test_a_saved_program(project):
    shapes = {"x": {0: torch.export.Dim("batch")}, "scale": None}
    arguments = (torch.ones(2, 4),), {"scale": 3.0}
    program = torch.export.export(Checked().eval(), *arguments, dynamic_shapes=shapes)
    torch.export.save(program, "net.pt2")
    manifest = project.result("build", saved_recipe(project, "net.pt2"))
    assert modules.output_names(manifest) == ["pooled", "y"]
    unnamed = project.error("export", saved_recipe(project, "net.pt2", inputs={}), exits=2)
    assert "x: {shape: [x_0, 4]}" in unnamed
    wider = saved_recipe(project, "net.pt2", inputs={"x": {"shape": ["batch", "width"]}})
    assert "fixes axis 1" in project.error("export", wider, exits=2)


@pytest.mark.parametrize("content", ["checkpoint", "text", "nothing"])
def test_a_file_that_is_no_saved_model(project, content):
    if content == "checkpoint":
        torch.save(Checked().state_dict(), "net.pt")
    elif content == "text":
        project.write("net.pt", "some text")
    error = project.error("export", saved_recipe(project, "net.pt"), exits=2)
    assert ("there is no file" if content == "nothing" else "weights: net.pt") in error


def test_nothing_keeps_the_weights_once_the_model_is_exported(project):
    source = "def Net(): return nn.Sequential(nn.Linear(4, 1237), nn.ReLU()).eval()"
    project.run("export", modules.recipe(project, source, {"input": {"shape": ["batch", 4]}}))
    gc.collect()
    alive = (each for each in gc.get_objects() if type(each) is torch.nn.Parameter)
    assert [1237, 4] not in [list(each.shape) for each in alive]


@pytest.mark.parametrize("outputs", [[], {"x": "y", "out_x": "y"}])
def test_two_outputs_with_one_name_are_refused(project, outputs):
    source = modules.forward("return {'x': x * 2, 'out_x': x * 3}")
    error = project.error("export", modules.recipe(project, source, outputs=outputs), exits=2)
    assert "outputs" in error and ("`y`" if outputs else "`out_x`") in error
