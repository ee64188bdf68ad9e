"""A threshold beside a top-k gives a padded result and its count, where shapes must be fixed."""

import pytest

from support import modules
from support.project import statuses

KEYPOINTS = """
    places = torch.nonzero(x[0] > 0.5)
    scores = x[0][tuple(places.t())]
    best, order = scores.topk(min(20, len(scores)))
    return {"points": places[order].flip(1).float(), "scores": best}
"""
DESCRIPTORS = """
    places = torch.nonzero(x[0] > 0.5)
    scores = x[0][tuple(places.t())]
    best, order = scores.topk(min(20, len(scores)))
    features = torch.stack([x, x.sin(), x.cos()], 1)
    sampled = F.grid_sample(features, places[order].view(1, 1, -1, 2) / 8 - 1, align_corners=True)
    return {"scores": best, "descriptors": F.normalize(sampled.reshape(1, 3, -1), dim=1)[0]}
"""
IMAGE = {"x": {"shape": [1, "height", 6]}}, [{"height": [2, 8, 16]}]


def test_keypoints_are_padded_and_counted(project):
    recipe = modules.recipe(project, modules.forward(KEYPOINTS), *IMAGE, target="rtx")
    manifest = project.result("build", recipe)
    assert modules.output_names(manifest) == ["points", "scores", "points_shape", "scores_shape"]
    assert statuses(manifest)["passes"] == "passed"


def test_descriptors_are_sampled_at_the_padded_keypoints(project):
    recipe = modules.recipe(project, modules.forward(DESCRIPTORS), *IMAGE, target="rtx")
    manifest = project.result("build", recipe)
    assert manifest["bindings"]["outputs"][1]["shape"] == [3, 20]
    assert statuses(manifest)["passes"] == "passed"


@pytest.mark.parametrize("order", [1, 2])
def test_a_norm_leaves_out_the_padding(project, order):
    body = KEYPOINTS.replace('"scores": best', f'"norm": (best + 1).norm({order})')
    recipe = modules.recipe(project, modules.forward(body), *IMAGE, target="rtx")
    assert statuses(project.result("build", recipe))["passes"] == "passed"


def test_a_refusal_names_the_op_that_cannot_be_padded(project):
    body = KEYPOINTS.replace('"scores": best', '"product": best.prod()')
    recipe = modules.recipe(project, modules.forward(body), *IMAGE, target="rtx")
    assert "`thresholded_topk` left it alone: ReduceProd" in project.error("build", recipe, exits=3)


@pytest.mark.gpu
@pytest.mark.parametrize("body", [KEYPOINTS, DESCRIPTORS], ids=["keypoints", "descriptors"])
def test_keypoints_in_a_plan(project, body):
    recipe = modules.recipe(project, modules.forward(body), *IMAGE)
    assert statuses(project.result("build", recipe))["engine"] == "passed"
