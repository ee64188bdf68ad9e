from pathlib import Path

import pytest

from trtbuild import RecipeError, load_recipe
from trtbuild.recipe import load_recipes

MODEL = {"onnx": "net.onnx"}


def test_extends_merges_mappings_and_replaces_the_rest(project):
    builder = {"workspace": "1GiB", "tf32": False}
    project.recipe("bases/base", name="base", model=MODEL, builder=builder, outputs=["a", "b"])
    changes = {"builder": {"workspace": "2GiB"}, "outputs": ["c"]}
    recipe = load_recipe(project.recipe("child", extends="bases/base.yaml", **changes))
    assert (recipe.builder.workspace, recipe.builder.tf32) == (2 << 30, False)
    assert (recipe.name, recipe.outputs) == ("child", ("c",))
    assert recipe.model.onnx == project.folder / "bases" / "net.onnx"


def test_an_empty_key_undoes_what_is_inherited(project):
    project.recipe("base", model=MODEL, target="rtx")
    recipe = load_recipe(project.write("child.yaml", "extends: base.yaml\ntarget:\nname:"))
    assert (recipe.target, recipe.name) == ("auto", "child")


def test_an_empty_precision_is_not_taken_for_fp32(project):
    with pytest.raises(RecipeError, match=r"net\.yaml:2: `precision` has no value"):
        load_recipe(project.write("net.yaml", "model: {onnx: a}\nprecision:"))


def test_an_inherited_mistake_is_shown_in_its_own_file(project):
    project.write("base.yaml", "model: {onnx: a}\nprofiles:\n- batch:\n    min: 1\ntarget: x")
    project.write("child.yaml", "extends: base.yaml\nprofiles: [{batch: 1}]")
    with pytest.raises(RecipeError, match=r"base\.yaml:5: `target`"):
        load_recipe("child.yaml")
    project.write("child.yaml", "extends: base.yaml\nprofiles: [{batch: {opt: 1, max: 1}}]")
    with pytest.raises(RecipeError, match=r"child\.yaml:2: `profiles\[0\]\.batch\.min` is missing"):
        load_recipe("child.yaml")


@pytest.mark.parametrize(
    ("bases", "words"),
    [
        (["r0"], "cycle: r0.yaml -> r0.yaml"),
        (["r1", "r2", "r1"], "r1.yaml -> r2.yaml -> r1.yaml"),
        (["absent"], "does not exist"),
        ([f"r{n + 1}" for n in range(40)], "more than 32 files"),
    ],
)
def test_a_broken_chain_of_extends_is_refused(project, bases, words):
    for index, base in enumerate(bases):
        project.recipe(f"r{index}", extends=f"{base}.yaml")
    with pytest.raises(RecipeError, match=words):
        load_recipe("r0.yaml")


def test_a_matrix_makes_a_named_recipe_of_each_combination(project):
    matrix = {"precision": ["fp32", "FP16"], "builder.optimization_level": [1, 5]}
    path = project.recipe(model=MODEL, matrix=matrix)
    found = {r.name: (r.precision, r.builder.optimization_level) for r in load_recipes(path)}
    assert found == {f"net-{p}-{n}": (p, n) for p in ("fp32", "fp16") for n in (1, 5)}
    assert [r.name for r in load_recipes(path, {"precision": "fp16"})] == ["net-1", "net-5"]
    with pytest.raises(RecipeError, match="makes 4 recipes"):
        load_recipe(path)


def test_paths_in_a_matrix_start_from_its_file(project):
    path = project.recipe("sub/net", matrix={"model.onnx": ["../a.onnx", "b.onnx"]})
    found = [recipe.model.onnx.relative_to(project.folder) for recipe in load_recipes(path)]
    assert found == [Path("a.onnx"), Path("sub/b.onnx")]


@pytest.mark.parametrize(
    ("matrix", "words"),
    [
        ("\n  precision:\n  - fp16\n  - fp17", "net.yaml:5: `precision` cannot be `fp17`"),
        ("{precison: [fp16]}", "did you mean `precision`"),
        ("{precision: fp16}", "maps keys to lists"),
        ("{precision: [fp16, FP16]}", "a value twice"),
        ({f"model.args.{key}": [1, 2] for key in "abcdefghijk"}, "2048 builds; the limit is 1024"),
    ],
)
def test_a_bad_matrix_is_refused(project, matrix, words):
    project.write("net.yaml", f"model: {{onnx: net.onnx}}\nmatrix: {matrix}")
    with pytest.raises(RecipeError, match=words):
        load_recipes("net.yaml")


@pytest.mark.parametrize("profiles", [[{"batch": 1, "size": 2}], {"batch": 1, "size": 2}])
def test_overrides_reach_into_lists_and_names_with_dots(project, profiles):
    overrides = {"profiles[0].batch": [1, 2, 4], 'inputs."input.1".range': [0, 9]}
    recipe = load_recipe(project.recipe(model=MODEL, profiles=profiles), overrides)
    assert {name: span.max for name, span in recipe.profiles[0].items()} == {"batch": 4, "size": 2}
    assert recipe.inputs["input.1"].range == (0, 9)


@pytest.mark.parametrize(
    ("key", "words"),
    [
        ("builder.workspac", "--set builder.workspac: unknown key"),
        ("profiles.batch", "put an index before it"),
        ("profiles.3.batch", "no entry 3"),
        ("extends", "only in the file"),
        ("", "is not a valid key"),
    ],
)
def test_a_bad_override_is_refused(project, key, words):
    with pytest.raises(RecipeError, match=words):
        load_recipe(project.recipe(model=MODEL, profiles=[{"batch": 1}]), {key: 1})


@pytest.mark.parametrize("name", ["../up", "/etc/x", "a/b", "..\\up", "C:x", "..", "", "a\nb"])
def test_a_name_stays_in_the_output_folder(project, name):
    with pytest.raises(RecipeError, match="cannot name a file"):
        load_recipe(project.recipe(model=MODEL, name=name))
