"""`export` refuses what `build` does, before it loads the model."""

import pytest

RANGE = {"batch": [1, 2, 10_000]}


@pytest.mark.parametrize("command", [["export"], ["build"], ["build", "--check"]], ids=" ".join)
@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"builder": {"buckets": {"batch": list(range(1, 10_001))}}}, "the limit is 64"),
        ({"builder": {"buckets": {"batch": [20_000]}}}, "no profile holds the bucket"),
        ({"profiles": [RANGE] * 65}, "65 profiles, but the limit is 64"),
        (
            {"profiles": [RANGE] * 5, "builder": {"buckets": {"batch": list(range(1, 65))}}},
            "320 buckets in all, but the limit is 256",
        ),
        ({"target": "rtx", "builder": {"plugins": ["net.py"]}}, "does not support plugins"),
        ({"target": "rtx", "builder": {"version_compatible": True}}, "no lean runtime"),
        ({"target": "tensorrt", "builder": {"compute_capabilities": [8.9]}}, "it is for `rtx`"),
        ({"target": "tensorrt-11.3", "builder": {"refit": True}}, "can drop a layer's bias"),
    ],
    ids=range(8),
)
def test_every_command_refuses_it_at_once(project, command, keys, words):
    project.write("net.py", "raise SystemExit('the model must not be loaded')")
    model = {"model": {"torch": "net.py:Net"}, "inputs": {"x": {"shape": ["batch", 4]}}}
    recipe = project.recipe(**model | {"profiles": [RANGE]} | keys)
    assert words in " ".join(project.error(*command, recipe, exits=2).split())
