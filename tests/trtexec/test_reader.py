import re

import onnx
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from support import graphs
from support.project import REPOSITORY
from trtbuild import RecipeError
from trtbuild.recipe.yaml.document import parse_value
from trtbuild.trtexec import flags
from trtbuild.trtexec.reader import read_command


@pytest.fixture
def read(project):
    def run(arguments, inputs=None):
        if inputs:
            text = f"({inputs}) => (float[1] y) {{ [only] y = Identity(w) }}"
            onnx.save(graphs.model(text, w=graphs.normal(1)), "net.onnx")
        return read_command(f"trtexec --onnx=net.onnx {arguments}", target="tensorrt")

    return run


@pytest.mark.parametrize(
    ("arguments", "span"),
    [
        ("--minShapes=x:1 --maxShapes=x:8", [1, 8, 8]),
        ("--minShapes=x:1 --optShapes=x:4", [1, 4, 4]),
        ("--optShapes=x:4 --maxShapes=x:8", [4, 4, 8]),
        ("--minShapes=x:2", 2),
        ("--shapes=x:3 --minShapes=x:1 --maxShapes=x:8", [1, 8, 8]),
        ("--minShapes=*:1,x:2 --maxShapes=*:8", [2, 8, 8]),
    ],
)
def test_a_missing_bound_is_filled_in_as_trtexec_does(read, arguments, span):
    assert read(arguments, "float[n] x").values["profiles"] == [{"n": span}]


def test_with_no_model_axes_share_a_name_only_if_they_share_a_range(read):
    values = read("--minShapes=a:1x3x8x8,b:1x5,c:2x5 --maxShapes=a:4x3x9x9,b:4x7,c:4x5").values
    assert {name: each["shape"] for name, each in values["inputs"].items()} == {
        "a": ["batch", 3, "height", "width"],
        "b": ["batch", "sequence"],
        "c": ["c_0", 5],
    }


def test_a_name_that_the_model_uses_for_different_ranges_is_split(read):
    values = read("--minShapes=x:1x2 --maxShapes=x:4x9", "float[any,any] x").values
    assert values["inputs"] == {"x": {"shape": ["any", "x_1"]}}
    assert values["profiles"] == [{"any": [1, 4, 4], "x_1": [2, 9, 9]}]


def test_an_input_left_out_follows_the_dimensions_that_it_shares(read):
    draft = read("--minShapes=b:1 --maxShapes=b:4", "float[n] a, float[n] b")
    assert (draft.values["profiles"], draft.warnings) == ([{"n": [1, 4, 4]}], [])


def test_the_numbers_of_a_shape_tensor_are_its_values(read):
    values = read("--minShapes=size:3x8 --maxShapes=size:3x64", "int64[2] size").values
    assert values["inputs"] == {"size": {"values": [3, "size_1"]}}


@pytest.mark.parametrize(
    ("arguments", "size", "warning"),
    [
        ("--memPoolSize=workspace:4096", "4GiB", ""),
        ("--memPoolSize=workspace:0.5g", "512MiB", "8.6 read"),
        ("--memPoolSize=workspace:100M", "100MiB", ""),
        ("--memPoolSize=workspace:2GB", "2GiB", "as 2 bytes"),
        ("--memPoolSize=workspace:1048577B", "1048577B", ""),
    ],
)
def test_a_workspace_has_the_size_that_was_meant(read, arguments, size, warning):
    draft = read(arguments, "float[1] x")
    assert draft.values["builder"] == {"workspace": size}
    assert [warning in each for each in draft.warnings] == [True] * bool(warning)


@pytest.mark.parametrize(
    ("arguments", "values", "said"),
    [
        ("--fp16=false", {"precision": "fp16"}, "ignores a switch's value"),
        ("--bf16", {"precision": "bf16"}, "11 removed --bf16"),
        ("--int8", {"precision": "int8"}, "not calibrated"),
        ("--fp16 --stronglyTyped", {}, "Left out --fp16"),
        ("--fp16 --layerPrecisions=only:fp32", {"precision": "fp16"}, "without obey or prefer"),
        (
            "--fp16 --precisionConstraints=prefer --layerPrecisions=*:fp16,gone:fp32,on*:fp32",
            {"precision": "fp16", "keep": {"on*": "fp32"}},
            "gone:fp32: the model has no such node",
        ),
        ("--sparsity=force", {"builder": {"sparsity": True}}, "overwrote the weights"),
        ("--inputIOFormats=fp16:chw+hwc", {"bindings": {"x": "float16"}}, ""),
        ("--inputIOFormats=fp32:chw,int32:chw", {"bindings": {"ids": "int32"}}, ""),
        ("--inputIOFormats=chw", {}, "always linear"),
    ],
)
def test_flags_become_keys_and_traps_are_named(read, arguments, values, said):
    draft = read(arguments, "float[1] x, int64[1] ids")
    common = {"name": "net", "model": {"onnx": "net.onnx"}, "target": "tensorrt"}
    assert parse_value(draft.text(), "draft") == common | values
    assert said in " ".join(draft.text().replace("#", " ").split())


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--FP16", "did you mean --fp16"),
        ("--saveEngine a.plan", "--saveEngine=VALUE"),
        ("--shapes=y:1x3", "no input `y`"),
        ("--shapes=x:1x4", r"do not fit the model's input x: float32\[n, 3\]"),
        ("--shapes=x:${N}x3", "put in the variable's value"),
        ("--shapes=x:-1x3", "not a shape"),
        ("--minShapes=x:1 --maxShapes=x:1x3", "differ in rank"),
        ("--profile=1 --optShapes=x:1x3", "count up from 0"),
        ("--workspace=1 --workspace=2", "given twice"),
        ("--runtimePlatform=WindowsAMD64", "--runtimePlatform: "),
        ("--safe --uff=a", "--safe: .*\n.*--uff: "),
    ],
)
def test_what_has_no_recipe_is_refused_by_name(read, arguments, words):
    with pytest.raises(RecipeError, match=words):
        read(arguments, "float[n,3] x")


def test_a_password_is_never_repeated(read):
    with pytest.raises(RecipeError, match="--remoteAutoTuningConfig") as caught:
        read("--remoteAutoTuningConfig=ssh://me:secret@board")
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("flag", [flag for flag in flags.KNOWN if flag != "onnx"])
def test_no_flag_is_passed_over_in_silence(read, flag):
    plain = read("").text()
    try:
        assert read(f"--{flag}=1" if flag not in flags.SWITCHES else f"--{flag}").text() != plain
    except RecipeError as error:
        assert f"--{flags.SYNONYMS.get(flag, flag)}: " in error.what


def test_the_migration_page_lists_every_flag():
    page = (REPOSITORY / "docs" / "migration.md").read_text(encoding="utf-8")
    assert set(flags.KNOWN) - set(re.findall(r"`--?(\w+)", page)) == set()


PIECES = [*"x:1*,'\"\\ \n$-+.0", "x:1x3", "x:2x3", "fp32", "chw", "obey", "workspace:", "scalar"]
WORDS = st.builds(
    "--{}={}".format,
    st.sampled_from([*flags.VALUED, *flags.BOUNDS * 4, "int8", "fp16"]),
    st.lists(st.sampled_from(PIECES), min_size=1, max_size=3).map("".join),
)


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(WORDS, max_size=3), st.booleans())
def test_any_command_gives_yaml_or_a_recipe_error(project, read, words, has_model):
    (project.folder / "net.onnx").unlink(missing_ok=True)
    try:
        draft = read(" ".join(words), "float[n,3] x" * has_model)
    except RecipeError:
        return
    assert parse_value(draft.text(), "draft") == {k: v for k, v in draft.values.items() if v}
