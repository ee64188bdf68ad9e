import json
import shlex
from pathlib import Path

import onnx
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from onnx import helper

from trtbuild import load_recipe
from trtbuild.profiles.optimization import with_constants_fixed
from trtbuild.profiles.signature import complete
from trtbuild.recipe import Recipe
from trtbuild.records.graph import PassReport
from trtbuild.records.manifest import Bindings, File, Manifest
from trtbuild.trtexec.writer import command_line

NAMES = st.sampled_from(["in:0", "a b", "it's", "'q'", "$(id)", "a*", "no", "7"]) | st.text(
    st.characters(categories=["L", "N", "P", "S"], exclude_characters=","), min_size=1, max_size=6
)
SPANS = st.tuples(st.integers(0, 9), st.integers(0, 99), st.integers(1, 999)).map(
    lambda steps: [sum(steps[: count + 1]) for count in range(3)]
)
OPTIONS = {
    "workspace": st.integers(1 << 20, 1 << 40),
    "optimization_level": st.integers(0, 5),
    "aux_streams": st.integers(0, 8),
    "device": st.integers(0, 3),
    "plugins": st.lists(st.sampled_from(["ops.so", "my libs/more.so"]), unique=True),
    **dict.fromkeys(
        "tf32 sparsity layer_details refit strip_weights weight_streaming".split(),
        st.booleans(),
    ),
}
RTX_OPTIONS = {"compute_capabilities": st.sampled_from([["current"], ["8.6", "12.0"]])}
MAINLINE_OPTIONS = {
    "version_compatible": st.booleans(),
    "timing_cache": st.just("caches/timings"),
    "hardware_compatibility": st.sampled_from(["ampere_plus", "same_compute_capability"]),
}
DLA = {"dla": st.fixed_dictionaries({"core": st.integers(0, 1), "gpu_fallback": st.booleans()})}


@st.composite
def recipes(draw):
    shapes = st.lists(st.sampled_from(["n", "m", 1, 3]), max_size=4)
    inputs = draw(st.dictionaries(NAMES, shapes, min_size=1, max_size=3))
    named = {size: SPANS for shape in inputs.values() for size in shape if isinstance(size, str)}
    target = draw(st.sampled_from(["rtx", "tensorrt-10.3", "tensorrt-11"]))
    options = OPTIONS | (RTX_OPTIONS if target == "rtx" else MAINLINE_OPTIONS)
    options |= DLA if target == "tensorrt-10.3" else {}
    profiles = st.lists(st.fixed_dictionaries(named), min_size=1, max_size=3)
    return {
        "name": "net",
        "model": {"onnx": "net.onnx"},
        "inputs": {name: {"shape": shape} for name, shape in inputs.items()},
        "profiles": draw(profiles) if named else [],
        "target": target,
        "builder": draw(st.fixed_dictionaries({}, optional=options)),
    }


def exported(recipe, out):
    """As much of an export as its command line rests on."""
    specs = tuple(complete(name, given) for name, given in recipe.inputs.items())
    fixed = with_constants_fixed(specs, recipe.profiles)
    infos = [helper.make_tensor_value_info(each.name, 1, each.shape) for each in fixed]
    out.mkdir(exist_ok=True)
    onnx.save(helper.make_model(helper.make_graph([], "g", infos, infos[:1])), out / "net.onnx")
    return Manifest.model_construct(
        name="net",
        target=recipe.target,
        files={"onnx": File(name="net.onnx", sha256="", bytes=0)},
        bindings=Bindings(inputs=specs, outputs=()),
        arithmetic="fp32",
        passes=(),
    )


@settings(max_examples=80, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(recipes())
def test_profiles_and_options_survive_the_way_there_and_back(project, values):
    recipe, out = Recipe.model_validate(values), Path("my build")
    line = command_line(recipe, exported(recipe, out), out)
    project.run("init", "--trtexec", line, "--force", "--target", recipe.target)
    back = load_recipe("net.yaml")
    assert (back.profiles, back.builder) == (recipe.profiles, recipe.builder)
    assert back.model.onnx == project.folder / out / "net.onnx"
    assert shlex.split(line)[1] == "--onnx=my build/net.onnx"


@pytest.mark.parametrize(
    ("target", "start"),
    [
        ("tensorrt-11", "trtexec {files} --minShapes"),
        ("tensorrt-10.3", "trtexec {files} --stronglyTyped --minShapes"),
        (
            "tensorrt-8.6",
            "trtexec {files} --fp16 --precisionConstraints=obey --layerPrecisions=first:fp32 "
            "--outputIOFormats=fp16:chw --minShapes",
        ),
    ],
)
def test_export_prints_the_line_for_its_target(project, target, start):
    keys = {"precision": "fp16", "keep": {"first": "fp32"}, "bindings": {"y": "fp16"}}
    recipe = project.onnx_recipe(target=target, **keys)
    line = start.format(files="--onnx=build/net.onnx --saveEngine=build/net.plan")
    line += "=x:1x32 --optShapes=x:4x32 --maxShapes=x:8x32 --skipInference"
    assert project.run("export", recipe).stdout.endswith(f"    {line}\n")
    assert json.loads(project.run("export", recipe, "--json").stdout)[0]["trtexec"] == line


@pytest.mark.parametrize(("target", "has_it"), [("tensorrt-11", True), ("tensorrt-10.15", False)])
def test_fused_attention_may_decompose_where_trtexec_has_the_flag(project, target, has_it):
    recipe = Recipe(name="net", model={"onnx": "net.onnx"}, target=target)
    passes = (PassReport(name="fuse_attention", changes=("1 Attention",)),)
    manifest = exported(recipe, Path("build")).model_copy(update={"passes": passes})
    assert ("'--decomposableAttentions=*'" in command_line(recipe, manifest, Path())) == has_it


def test_what_trtexec_cannot_say_gets_a_warning_and_no_line(project):
    recipe = project.onnx_recipe(target="tensorrt-8.6", profiles=[{"batch": 1}, {"batch": 2}])
    summary = project.run("export", recipe).stdout
    assert "trtexec 8.6 takes one profile" in summary and "--onnx" not in summary


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ("tensorrt-10.3", "net.plan --fp16 --minShapes"),
        ("tensorrt-10.16", "tensorrt-10.16 has no DLA"),
        ("tensorrt-11.4", "net.plan --minShapes"),
    ],
)
def test_a_dla_gets_the_typing_that_its_release_has(project, target, words):
    recipe = project.onnx_recipe(target=target, precision="fp16", builder={"dla": {"core": 0}})
    summary = project.run("export", recipe).stdout
    assert words in summary and "--stronglyTyped" not in summary
