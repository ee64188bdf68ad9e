"""On a GPU, int8 and fp8 stay only in the layers where they are faster than fp16."""

import json

import pytest

import trtbuild
from support import modules
from support.project import statuses
from trtbuild.cache.store import Cache
from trtbuild.engine.worker.timing import ProfiledLayer
from trtbuild.pipeline.artifacts import manifests
from trtbuild.pipeline.context import BuildContext
from trtbuild.pipeline.optimize.eight_bits import regions, to_leave_in_fp16
from trtbuild.pipeline.part_pipeline import Pipeline
from trtbuild.pipeline.stages.export import export_parts
from trtbuild.records.precision import LayerPrecision, SlowerLayers
from trtbuild.report.precision import precision_rows

NET = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.wide = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(2)))
            self.head = nn.Linear(WIDTH, 16)
        def forward(self, x):
            return self.head(self.wide[1](self.wide[0](x).relu()).relu())
"""


def recipe(project, rows, width, **keys):
    inputs = {"x": {"shape": [rows, width], "range": [-1, 1]}}
    source = NET.replace("WIDTH", str(width))
    return modules.recipe(project, source, inputs, [], precision="int8", data="random", **keys)


def kernels(*rows):
    return [ProfiledLayer(name="", nodes=nodes.split(), dtype="", ms=ms) for nodes, ms in rows]


def test_a_region_pays_for_the_kernels_that_quantize_its_input():
    layers = [
        LayerPrecision(node=node, op="MatMul", module=module, precision=precision, compute_share=1)
        for node, module, precision in [
            ("q", "block.0.qkv", "int8"),
            ("up", "block.0.fc1", "int8"),
            ("q2", "block.1.qkv", "int8"),
            ("head", "head", "fp16"),
        ]
    ]
    in_int8 = kernels(("quantize", 3), ("q", 1), ("up", 2), ("", 3), ("q2/Gemm_0", 1), ("head", 9))
    in_fp16 = kernels(("q up", 6), ("q2", 3), ("head", 1))
    assert [
        (each.modules, each.nodes, each.quantized_ms, each.fp16_ms)
        for each in regions(layers, "int8", in_int8, in_fp16)
    ] == [("block.*.qkv", ("q", "q2"), 8, 6), ("block.*.fc1", ("up",), 2, 3)]


@pytest.mark.parametrize(
    ("quantized_ms", "mixed_ms", "fp16_ms", "left"),
    [
        (0.5, 0.6, 1, ""),
        (0.9, 0.8, 1, "b"),
        (2, 0.99, 1, "ab"),
        (0.3, 0.211, 0.2, "ab"),
        (0.03, 0.025, 0.02, ""),
    ],
)
def test_the_fastest_plan_wins_if_it_gains_enough(quantized_ms, mixed_ms, fp16_ms, left):
    every = tuple(
        SlowerLayers(modules=name, nodes=(name,), quantized_ms=ms, fp16_ms=2)
        for name, ms in (("a", 1), ("b", 3))
    )
    times = quantized_ms, mixed_ms, fp16_ms
    chosen = to_leave_in_fp16(every, lambda *plans: [times[len(each)] for each in plans])
    assert "".join(each.modules for each in chosen) == left


def test_a_slower_region_stays_in_fp16_and_the_summary_says_why(project):
    with Cache(project.folder / "regions") as cache:
        context = BuildContext(trtbuild.load_recipe(recipe(project, 4, 32)), cache)
        (part,) = export_parts(context).parts
        pipeline = Pipeline(context, part, context.recipe)
        head = pipeline.lowered.record.precision.layers[-1].node
        slower = (SlowerLayers(modules="head", nodes=(head,), quantized_ms=2, fp16_ms=1),)
        manifest = manifests.of_graph(Pipeline(context, part, context.recipe, slower=slower))[0]
        assert pipeline.as_in(manifest).slower == slower
    assert [each.precision for each in manifest.precision.layers] == ["int8", "int8", "fp16"]
    rows = list(precision_rows(manifest.precision, manifest.slower_layers))
    assert ("kept", "1 node in fp16: int8 is not faster there on this GPU") in rows
    assert ("speed", "head (1 layer): 2.000 ms in int8, 1.000 in fp16") in rows


@pytest.mark.gpu
def test_each_layer_is_in_eight_bits_or_says_that_it_was_slower(project):
    path = recipe(project, 4096, 2048)
    (outcome,) = json.loads(project.run("build", path, "--json", "-q").stdout)
    assert outcome["stage_seconds"]["timing"] > 0
    manifest = outcome["result"]
    slower = {name for each in manifest["slower_layers"] for name in each["nodes"]}
    for layer in manifest["precision"]["layers"]:
        assert layer["precision"] == ("fp16" if layer["node"] in slower else "int8")
    assert statuses(manifest)["engine"] == "passed"
    forced = project.result("build", path, "--set", "calibration.if_faster=false")
    assert {each["precision"] for each in forced["precision"]["layers"]} == {"int8"}
