"""What a C++ caller needs to allocate its buffers and make a call."""

import json

from support import graphs


def test_an_output_that_grows_as_a_dimension_shrinks_is_bounded(project):
    text = """(float[long] x, float[short] head) => (float[?] rest, float[long] all) {
        start = Shape(head)
        rest = Slice(x, start, end)
        all = Relu(x)
    }"""
    profiles = [{"long": [8, 10, 16], "short": [1, 3, 4]}]
    recipe = project.onnx_recipe(graphs.model(text, end=[99]), profiles=profiles)
    assert [each["largest_outputs"] for each in project.result("build", recipe)["profiles"]] == [
        {"rest": [15], "all": [16]},
        {"rest": [7], "all": [10]},
    ]
    assert "rest is at most [15], 60 bytes" in project.run("inspect", "build/net.plan").stdout


def test_inspect_gives_the_padding_rule(project):
    project.run("build", project.onnx_recipe(builder={"buckets": {"batch": [8]}}))
    said = project.run("inspect", "build/net.json").stdout
    assert "fill the end of batch: x with 0" in said
    assert "output y, slice axis 0 back to batch" in said
    facts = json.loads(project.run("inspect", "build/net.json", "--json").stdout)
    assert facts["manifest"]["profiles"][2]["largest_outputs"] == {"y": [8, 32]}
