"""Each form of Python control flow builds, and is right on inputs that the build did not see."""

import onnx
import pytest

from support import built, flows, plan_program, random_flows
from support.flows import assert_right, build
from support.project import statuses


@pytest.mark.no_gpu
@pytest.mark.parametrize("name", flows.CONVERTED)
def test_builds_and_is_right(project, name):
    ops, body = flows.CONVERTED[name]
    manifest = build(project, body)
    assert " ".join(each["op"] for each in manifest["control_flow"]) == ops
    assert all(len(each["sides"]) == 2 or each["trips"][1:] for each in manifest["control_flow"])
    plan = (project.folder / "build" / "net.plan").read_bytes()
    assert plan[1:4] == b"trt"
    assert not plan_program.overwritten_constants(plan)
    assert_right(project, built.emulation(), 1e-5)


@pytest.mark.no_gpu
@pytest.mark.parametrize("name", flows.OF_EACH_KIND)
def test_builds_in_fp16(project, name):
    manifest = build(project, flows.CONVERTED[name][1], precision="fp16")
    assert statuses(manifest)["precision"] == "passed"
    assert_right(project, built.emulation(), 2e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("name", flows.CONVERTED)
def test_is_right_on_the_gpu(project, name, precision):
    # This one takes the sine of a layer's result, which TF32 alone makes wrong for pixel values.
    builder = {"tf32": (name, precision) != ("submodules_and_helpers", "fp16")}
    manifest = build(project, flows.CONVERTED[name][1], precision=precision, builder=builder)
    assert statuses(manifest)["engine"] == "passed"
    assert_right(project, built.engine(), 2e-2)


@pytest.mark.parametrize("checks", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["if_with_layers", "early_exits", "while_in_a_branch"])
def test_an_if_stays_an_if_at_a_fixed_shape(project, name, checks):
    inputs = {"x": {"shape": [2, 3, 4]}}
    manifest = build(project, flows.CONVERTED[name][1], inputs=inputs, profiles=[])
    assert "If" in {node.op_type for node in onnx.load("build/net.onnx").graph.node}
    assert not plan_program.filled_with_booleans((project.folder / "build/net.plan").read_bytes())
    assert statuses(manifest)["engine" if checks == "gpu" else "passes"] == "passed"


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 8))]
)
def test_a_generated_program_is_right(project, seed):
    inputs = {"x": flows.INPUTS["x"] | {"range": [-3, 3]}}  # Some sides cannot be reached.
    assert build(project, random_flows.generate(seed), inputs=inputs)["control_flow"]
    assert_right(project, built.emulation(), 1e-4)
