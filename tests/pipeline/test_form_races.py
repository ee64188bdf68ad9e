"""`--tune` races the forms of single layers, and `passes.only` holds the winners."""

import json

import pytest
import yaml

import trtbuild
from support import graphs
from support.project import statuses
from trtbuild.cache.store import Cache
from trtbuild.graph.io import files
from trtbuild.pipeline.context import BuildContext
from trtbuild.pipeline.optimize.form_races import race_forms, winners
from trtbuild.pipeline.part_pipeline import Pipeline
from trtbuild.pipeline.stages.export import export_parts
from trtbuild.records.latency import FormRace, Trial
from trtbuild.report.latency import recipe_lines, tuning_rows


def upsampler(project, seed=0, **keys):
    """Two transposed convolutions of one size, and a larger third."""
    proto = graphs.model(
        """(float[batch, 16, 8, 8] x) => (float[batch, 16, 32, 32] y) {
            ["a"] p = ConvTranspose<strides=[2, 2], pads=[1, 1, 1, 1]>(x, u)
            ["b"] q = ConvTranspose<strides=[2, 2], pads=[1, 1, 1, 1]>(x, v)
            sum = Add(p, q) bent = Tanh(sum) size = Abs(bent) root = Sqrt(size)
            ["up/c"] y = ConvTranspose<strides=[2, 2], pads=[1, 1, 1, 1]>(root, w) }""",
        **{n: graphs.normal(16, 16, 4, 4, seed=seed + i, scale=0.1) for i, n in enumerate("uvw")},
    )
    keys = {"inputs": {"x": {"range": [-1, 1]}}, "verify": {"tolerance": 0.05}} | keys
    return project.onnx_recipe(proto, precision="fp16", profiles=[{"batch": [1, 2, 4]}], **keys)


def raced(project, path, timer):
    with Cache(project.folder / "races") as cache:
        context = BuildContext(trtbuild.load_recipe(path), cache)
        (part,) = export_parts(context).parts
        return race_forms(Pipeline(context, part, context.recipe), timer)


def transposed(path):
    return [node.name for node in files.load(path).nodes if node.op == "ConvTranspose"]


def test_each_size_of_layer_is_raced_once_in_both_forms(project):
    seen = []

    def timer(rewritten, plain, shapes, scratch):
        assert all(each.files["plan"].stat().st_size for each in (rewritten, plain))
        seen.append(set(transposed(plain.files["onnx"])) - set(transposed(rewritten.files["onnx"])))
        return [(2, 1) if seen[-1] == {"up/c"} else (1, 2)]

    races = raced(project, upsampler(project), timer)
    assert seen[0] == {"up/c"} and len(seen) == len(races)
    assert sorted(name for each in races for name in each.nodes) == ["a", "b", "up/c"]
    assert winners(races) == {"subpixels": ("a", "b")}
    again = raced(project, upsampler(project, seed=5), lambda *_: pytest.fail("not cached"))
    assert again == races


def test_layers_that_there_is_no_time_for_keep_their_default(project):
    path = upsampler(project, verify={"tolerance": 0.05, "max_seconds": 1e-9})
    races = raced(project, path, lambda *_: pytest.fail("out of time"))
    assert races and not winners(races)
    rows = tuning_rows([Trial(settings={}, median_ms=1, forms=races)])
    assert "was not timed: `verify.max_seconds` was used up" in next(rows)[1]


@pytest.mark.parametrize(
    ("is_default", "rewritten_ms", "expected"),
    [(True, 1.01, {}), (True, 1.1, {"p": ()}), (False, 0.99, {}), (False, 0.9, {"p": ("n",)})],
)
def test_a_default_gives_way_only_to_a_clear_winner(is_default, rewritten_ms, expected):
    times = {"rewritten_ms": rewritten_ms, "plain_ms": 1}
    race = FormRace(name="p", nodes=("n",), module="", is_default=is_default, **times)
    assert winners([race]) == expected


@pytest.mark.parametrize("target", ["rtx", "tensorrt"])
def test_the_printed_lines_rewrite_those_layers_on_any_target(project, target):
    lines = recipe_lines({"passes.only": {"subpixels": ("up/c", "gone, or: renamed")}})
    path = upsampler(project, target=target, **yaml.safe_load("\n".join(lines)))
    manifest = project.result("export", path)
    assert transposed(project.folder / "build" / "net.onnx") == ["a", "b"]
    assert "does not apply: gone, or: renamed" in json.dumps(manifest["passes"])


def test_only_a_pass_of_single_layers_can_be_limited(project):
    path = upsampler(project, passes={"only": {"cleanup": ["a"]}})
    for options in (["--check"], []):
        assert "single layers" in project.error("build", path, *options, exits=2)


@pytest.mark.gpu
def test_tuning_times_the_forms(project):
    builder = {"specialize": True, "optimization_level": 3, "aux_streams": 0}
    manifest = project.result("build", upsampler(project, builder=builder), "--tune")
    races = manifest["tuning"][0]["forms"]
    assert races and all(each["rewritten_ms"] > 0 < each["plain_ms"] for each in races)
    assert statuses(manifest)["engine"] == "passed"
