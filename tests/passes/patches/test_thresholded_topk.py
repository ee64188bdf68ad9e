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
IMAGE = {"x": {"shape": [1, "height", 6]}}, [{"height": [2, 8, 16]}]


def test_keypoints_are_padded_and_counted(project):
    recipe = modules.recipe(project, modules.forward(KEYPOINTS), *IMAGE, target="rtx")
    manifest = project.result("build", recipe)
    assert modules.output_names(manifest) == ["points", "scores", "points_shape", "scores_shape"]
    assert statuses(manifest)["passes"] == "passed"


@pytest.mark.gpu
def test_keypoints_in_a_plan(project):
    recipe = modules.recipe(project, modules.forward(KEYPOINTS), *IMAGE)
    assert statuses(project.result("build", recipe))["engine"] == "passed"
