import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trtbuild import RecipeError, load_recipe
from trtbuild.recipe.yaml.document import Document
from trtbuild.recipe.yaml.loading import recipes_of
from trtbuild.recipe.yaml.validation import known_keys


@pytest.mark.parametrize(
    ("lines", "line", "what", "fix"),
    [
        ("precison: fp16", 2, "unknown key `precison`", "`precision`"),
        ("builder:\n  tf32: no\n  Workspace: 1G", 4, "`builder.Workspace`", "`workspace`"),
        ("workspace: 1G", 2, "unknown key `workspace`", "`builder.workspace`"),
        ("inputs:\n  x:\n    shap: [1]", 4, "`inputs.x.shap`", "`shape`"),
        ("profiles:\n- a: 1\n- a: {min: 1, opt: 1, mx: 1}", 4, "`profiles[1].a.mx`", "`max`"),
        ("verify:\n  outputs:\n    y: {tolerence: 1}", 4, "y.tolerence", "`tolerance`"),
        ("extend: base.yaml", 2, "unknown key `extend`", "`extends`"),
        ("precision: fp61", 2, "cannot be `fp61`", "`fp16`"),
        ("outputs: [no]", 2, "should be a name", "in quotes"),
        ("builder: [1]", 2, "should be a mapping", ""),
        ("builder:\n  optimization_level: 6", 3, "less than or equal to 5, and is `6`", ""),
        ("profiles:\n- batch: [8, 4, 1]", 3, "min <= opt <= max", ""),
    ],
)
def test_an_error_has_the_file_line_key_and_nearest_key(project, lines, line, what, fix):
    project.write("net.yaml", f"model: {{onnx: net.onnx}}\n{lines}\n")
    with pytest.raises(RecipeError) as caught:
        load_recipe("net.yaml")
    assert caught.value.where == f"net.yaml:{line}"
    assert what in caught.value.what
    assert fix in (caught.value.fix or "")


WORDS = ["fp16", "a.py:f", "4G", "random", "batch", "~nobody-at-all/x", "a\0b", ""]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(WORDS) | st.text(),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["x", "shape", "min", "images"]), inner, max_size=2)
    ),
    max_leaves=4,
)


@settings(max_examples=25)
@given(VALUES | st.sampled_from(WORDS))
def test_any_value_of_any_key_is_read_or_refused_with_its_place(value):
    base = Document({"model": {"onnx": "net.onnx"}}, {(): "net.yaml"})
    for key in (*known_keys(), "matrix", "inputs.x.shape", "inputs.x.range", "profiles.0.batch"):
        try:
            recipes = recipes_of(base, "net", {key: value})
        except RecipeError as error:
            assert error.where in (f"--set {key}", "net.yaml")
            continue
        for recipe in recipes:  # what a manifest stores reads back the same
            stored = Document(recipe.as_json(), {(): "net.json"})
            assert recipes_of(stored, "net", {})[0].as_json() == recipe.as_json()
