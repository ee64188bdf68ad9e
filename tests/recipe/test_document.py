import codecs
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trtbuild import RecipeError, load_recipe
from trtbuild.recipe.yaml.document import parse_value
from trtbuild.recipe.yaml.loading import parse_override

CLEAN = """model: {onnx: nets/net.onnx}
precision: fp16  # café
builder:
  workspace: 4GiB
  sparsity: true
verify: {tolerance: 0.001}
"""
SAVED = {
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "BOM": codecs.BOM_UTF8 + CLEAN.encode(),
    "UTF-16": CLEAN.encode("utf-16"),
    "document markers": f"---\n{CLEAN}...\n".encode(),
    "no-break spaces": CLEAN.replace(" ", "\xa0").encode(),
    "trailing tabs": CLEAN.replace("\n", "\t\n").encode(),
    **{
        typed: CLEAN.replace(clean, typed).encode()
        for clean, typed in [
            ("fp16", "FP16"),
            ("fp16", "float16"),
            ("fp16", "\u201cfp16\u201d"),
            ("4GiB", "4 GB"),
            ("4GiB", "4096m"),
            ("0.001", "1e-3"),
            ("0.001", "'1E-3'"),
            ("true", "Yes"),
            ("nets/", ".\\nets\\"),
        ]
    },
}


def refusal(project, text):
    with pytest.raises(RecipeError) as caught:
        load_recipe(project.write("net.yaml", text).name)
    return caught.value


@pytest.mark.parametrize("form", SAVED)
def test_a_recipe_reads_the_same_however_it_was_saved(project, form):
    clean = load_recipe(project.write("net.yaml", CLEAN))
    assert (clean.builder.workspace, clean.verify.tolerance) == (4 << 30, 0.001)
    (project.folder / "net.yaml").write_bytes(SAVED[form])
    assert load_recipe("net.yaml").as_json() == clean.as_json()


@pytest.mark.parametrize(
    ("text", "value"),
    [("010", 10), ("1:30", "1:30"), ("1_000", 1000), ("1_2", "1_2"), ("'7'", "7"), ("-.5e1", -5.0)],
)
def test_numbers_are_decimal(text, value):
    assert parse_value(text, "--set") == value


def test_a_programs_words_keep_their_spelling_on_the_command_line():
    assert parse_override("model.program.2=007") == ("model.program.2", "007")
    assert parse_override("model.program=[run.py, 1.10]")[1][1] == "1.10"


@pytest.mark.parametrize("name", ["1.10", "007", "no", "2024-13-01"])
def test_a_name_keeps_its_spelling(project, name):
    assert load_recipe(project.write("net.yaml", f"name: {name}\n{CLEAN}")).name == name


@pytest.mark.parametrize(
    ("lines", "line", "words"),
    [
        ("precision: fp16\nprecision: fp32", 3, "also at net.yaml:2"),
        ("builder:\n\tworkspace: 1GiB", 3, "not tabs"),
        ("precision:fp16\ntarget: rtx", 2, "a space after"),
        ("profiles: [{batch:8}]", 2, "a space after"),
        ("keep:\n  */Pow: fp32", 3, "in quotes"),
        ('data: "C:\\models"', 2, "single quotes"),
        ("outputs: [a, b\nprecision: fp16\ntarget: rtx", 2, "not valid YAML"),
        ("data: !!python/name:os.getcwd ''", 2, "no tag"),
        ("? [a]\n: 1", 2, "plain name"),
    ],
)
def test_bad_yaml_is_refused_at_its_line(project, lines, line, words):
    error = refusal(project, f"model: {{onnx: net.onnx}}\n{lines}\n")
    assert error.where == f"net.yaml:{line}"
    assert words in str(error)


def test_anchors_and_merges_are_read(project):
    text = f"{CLEAN}profiles:\n- &small {{batch: 1, size: 2}}\n- {{<<: *small, size: 4}}"
    second = load_recipe(project.write("net.yaml", text)).profiles[1]
    assert (second["batch"].max, second["size"].max) == (1, 4)


LIMITS = {
    "alias bomb": "a0: &a0 [x]\n"
    + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(20)),
    "merge bomb": "a0: &a0 {x: 1}\n"
    + "".join(f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n}, ' * 9}]}}\n" for n in range(12)),
    "alias of itself": "a: &a [*a]",
    "deep nesting": "a: " + "[" * 5000,
}


@pytest.mark.parametrize("kind", LIMITS)
def test_a_recipe_past_the_limits_is_refused(project, kind):
    assert "at most 100000 values" in refusal(project, LIMITS[kind]).what


def test_what_is_no_recipe_is_refused(project):
    assert "larger than 1 MiB" in refusal(project, "#" * (2 << 20)).what
    assert "holds none" in refusal(project, "# nothing").what
    (project.folder / "net.yaml").write_bytes(CLEAN.encode("cp1252"))
    with pytest.raises(RecipeError, match="UTF-8"):
        load_recipe("net.yaml")


PIECES = [*"[]{}:,-?&*!|>'\"#\n\t\\ ", ": ", "<<", "a", "1", "!!int ", "!!bool ", "!!float ", "~"]


@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=12).map("".join), min_size=20))
def test_any_text_is_a_value_or_a_recipe_error(texts):
    for text in texts:
        with suppress(RecipeError):
            assert isinstance(parse_value(text, "--set"), dict | list | str | int | float | None)
