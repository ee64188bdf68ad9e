"""What depends on the GPU, the driver and the kind of TensorRT."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

import trtbuild
from support import graphs
from trtbuild.diagnosis import causes
from trtbuild.engine.builder_options import check_precisions
from trtbuild.engine.library import load_tensorrt, log_of
from trtbuild.engine.worker.jobs import BuilderError
from trtbuild.errors import MachineError, RecipeError
from trtbuild.pipeline import context
from trtbuild.recipe import Recipe
from trtbuild.records.manifest import Gpu
from trtbuild.targets.target import resolve


def gpu(capability):
    return Gpu(name="the GPU", compute_capability=capability, memory=1 << 33, driver="CUDA 12.6")


@pytest.mark.parametrize(
    ("capability", "keys", "is_refused"),
    [
        ("7.5", {"precision": "bf16"}, True),
        ("7.5", {"precision": "fp16", "keep": {"head": "bf16"}}, True),
        ("7.5", {"precision": "int8"}, False),
        ("8.0", {"precision": "bf16"}, False),
        ("8.7", {"precision": "fp8"}, True),
        ("8.7", {"precision": "fp8", "builder": {"compute_capabilities": "current"}}, True),
        ("8.7", {"precision": "fp8", "builder": {"compute_capabilities": "8.9"}}, False),
        ("12.0", {"precision": "fp8"}, False),
    ],
)
def test_a_precision_needs_its_gpu(capability, keys, is_refused):
    recipe = Recipe.model_validate(
        {"name": "n", "model": {"onnx": "n.onnx"}, "data": "random"} | keys
    )
    if is_refused:
        with pytest.raises(MachineError, match=f"the GPU has {capability}"):
            check_precisions(recipe, gpu(capability))
    else:
        check_precisions(recipe, gpu(capability))


def test_it_is_refused_before_the_model_loads_and_can_still_be_exported(project, monkeypatch):
    monkeypatch.setattr(context, "find_gpu", lambda index: gpu("7.5"))
    project.write("net.py", "raise SystemError('the model was loaded')")
    recipe = project.recipe(model={"torch": "net.py:Net"}, precision="bf16")
    assert "bf16 needs compute capability 8.0" in project.error("build", recipe, exits=4)
    project.run("export", project.onnx_recipe(precision="bf16"))


@pytest.mark.parametrize(("module", "is_kept"), [("tensorrt", True), ("tensorrt_rtx", False)])
def test_a_cuda_failure_is_an_error_where_building_needs_a_gpu(module, is_kept):
    real = load_tensorrt(resolve("auto").module)
    named = SimpleNamespace(__name__=module, __version__=real.__version__, ILogger=real.ILogger)
    log = log_of.__wrapped__(named)
    log.log(real.ILogger.ERROR, "CUDA initialization failure with error: 35")
    assert bool(log.errors) == is_kept


@pytest.mark.parametrize(("target", "lacks_it"), [("rtx", True), ("tensorrt-10.3", False)])
def test_only_rtx_is_said_to_lack_nonzero(target, lacks_it):
    (node,) = graphs.graph("(float[4] x) => (int64[1, ?] y) { y = NonZero(x) }").nodes
    cause, _ = causes.advice(node, BuilderError(message="out of memory"), resolve(target), ["x"])
    assert ("lacks such an op" in cause) == lacks_it


def test_a_stripped_plan_is_not_run_without_its_weights(project):
    project.run("build", project.onnx_recipe())
    manifest = json.loads((path := project.folder / "build" / "net.json").read_bytes())
    manifest["recipe"]["builder"] = {"strip_weights": True}  # such a build would need a GPU
    path.write_text(json.dumps(manifest))
    with pytest.raises(RecipeError, match="holds no weights"):
        trtbuild.Engine("build/net.plan")


@pytest.mark.gpu
def test_a_plan_that_streams_its_weights_is_right_through_engine(project):
    plain = project.onnx_recipe(graphs.dense(1024), profiles={"batch": 2})
    keys = {"profiles": {"batch": 2}, "builder": {"weight_streaming": True}}
    project.run("build", plain, project.onnx_recipe(graphs.dense(1024), "streamed", **keys))
    expected, streamed = (trtbuild.Engine(f"build/{name}.plan") for name in ("net", "streamed"))
    x = graphs.normal(2, 1024)
    for _ in range(3):
        np.testing.assert_allclose(streamed(x=x)["y"], expected(x=x)["y"], atol=1e-2)


@pytest.mark.gpu
def test_a_plan_with_no_manifest_is_not_taken_for_a_stripped_one(project):
    project.run("build", project.onnx_recipe())
    (project.folder / "build" / "net.json").unlink()
    assert trtbuild.Engine("build/net.plan")(x=graphs.normal(2, 32))["y"].shape == (2, 32)
