"""`bench` and `build --tune`."""

import pytest
import yaml

import trtbuild
from support import modules
from support.project import REPOSITORY, statuses
from trtbuild.pipeline.optimize.tuning import shapes_to_time
from trtbuild.records.latency import Trial
from trtbuild.report.latency import recipe_lines, tuning_rows

PROFILES = [{"batch": [1, 4, 8], "length": [8, 16, 32]}, {"batch": [9, 16, 32], "length": 64}]


@pytest.fixture
def recipe(project):
    return trtbuild.load_recipe(project.recipe(model={"onnx": "net.onnx"}, profiles=PROFILES))


def test_each_opt_shape_is_timed_by_default(recipe):
    assert shapes_to_time(recipe.profiles) == [
        {"batch": 4, "length": 16},
        {"batch": 16, "length": 64},
    ]


def test_a_partial_shape_is_filled_from_the_profile_that_holds_it(recipe):
    assert shapes_to_time(recipe.profiles, [{"batch": 20}]) == [{"batch": 20, "length": 64}]


@pytest.mark.parametrize(
    ("shape", "message"),
    [("batch=33", "profile 1: batch=9/16/32"), ("bach=1", "did you mean `batch`"), ("4", "write")],
)
def test_a_wrong_shape_is_refused(project, recipe, shape, message):
    assert message in project.error("bench", "net.yaml", "--shape", shape, exits=2)


def test_tuned_settings_print_as_a_recipe():
    settings = {"precision": "fp16", "passes.skip": ("a", "b"), "builder.specialize": False}
    assert yaml.safe_load("\n".join(recipe_lines(settings | {"builder.aux_streams": 0}))) == {
        "precision": "fp16",
        "passes": {"skip": ["a", "b"]},
        "builder": {"specialize": False, "aux_streams": 0},
    }


def test_a_failed_trial_shows_its_reason():
    trials = [
        Trial(settings={}, median_ms=1, chosen=True),
        Trial(settings={"precision": "fp16"}, failure="holds NaN"),
    ]
    assert [text for _, text in tuning_rows(trials)] == [
        "as written: 1.000 ms (kept)",
        "precision: fp16: holds NaN",
        "nothing beat the recipe",
    ]


@pytest.mark.gpu
def test_bench_times_each_shape_in_its_narrowest_profile(project):
    recipe = project.onnx_recipe()
    project.run("build", recipe)
    latency = project.result("bench", recipe, "--shape", "batch=4", "--shape", "batch=7")["latency"]
    assert [(each["sizes"]["batch"], each["plan_profile"]) for each in latency] == [(4, 1), (7, 0)]
    assert all(0 < each["median_ms"] <= each["p99_ms"] for each in latency)


@pytest.mark.gpu
def test_layers_are_named_by_their_modules(project):
    recipe = REPOSITORY / "configs" / "example.yaml"
    project.run("build", recipe)
    (timing,) = project.result("bench", recipe, "--layers")["latency"]
    assert {"qkv", "head"} <= {name for layer in timing["layers"] for name in layer["modules"]}


@pytest.mark.gpu
def test_tuning_keeps_a_verified_plan_that_its_settings_reproduce(project):
    recipe = project.onnx_recipe(precision="fp16")
    tuned = project.result("build", recipe, "--tune")
    assert statuses(tuned)["engine"] == "passed"
    assert len(tuned["tuning"]) > 1
    (chosen,) = [trial for trial in tuned["tuning"] if trial["chosen"]]
    assert chosen["median_ms"] <= tuned["tuning"][0]["median_ms"]
    again = trtbuild.build(trtbuild.load_recipe(recipe, chosen["settings"]), "again")
    assert again.files["plan"].sha256 == tuned["files"]["plan"]["sha256"]


@pytest.mark.gpu
def test_bench_ranks_the_layers_and_times_torch(project):
    source = """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.large, self.small = nn.Linear(4096, 4096), nn.Linear(4096, 8)
            def forward(self, x):
                return self.small(self.large(x).relu())
    """
    inputs = {"x": {"shape": [2048, 4096], "range": [-1, 1]}}
    recipe = modules.recipe(project, source, inputs, [], precision="fp16")
    project.run("build", recipe)
    options = "--layers", "--against", "torch", "--report", "page.html"
    (timing,) = project.result("bench", recipe, *options)["latency"]
    slowest = max(timing["layers"], key=lambda each: each["ms"])
    assert "large" in slowest["modules"] and 0 < slowest["least_ms"] < slowest["ms"]
    assert min(timing["torch"]["eager_ms"], timing["torch"]["compiled_ms"]) > slowest["least_ms"]
    page = (project.folder / "page.html").read_text(encoding="utf-8")
    assert "torch.compile" in page and " lost: " in page


def test_only_a_torch_model_that_does_the_plans_work_is_timed_against_it(project, recipe):
    assert "no torch model" in project.error("bench", "net.yaml", "--against", "torch", exits=2)
    keys = {"model": {"huggingface": "some/model"}, "kv_cache": {"length": 8}}
    error = project.error("bench", project.recipe(**keys), "--against", "torch", exits=2)
    assert "`kv_cache`" in error
