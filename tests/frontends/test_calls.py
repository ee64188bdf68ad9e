"""A model is called as its user calls it: by any method, with any arguments, and with state."""

import numpy as np
import pytest

import trtbuild
from support import graphs, modules
from support.project import statuses
from trtbuild.accuracy.cpu.session import Session
from trtbuild.graph.io import files

DELAY = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("past", torch.ones(1, 2))
        def forward(self, chunk):
            joined = torch.cat([self.past, chunk], 1)
            self.past = joined[:, -2:]
            return joined[:, 2:] - joined[:, :-2]
"""
CHUNK = {"chunk": {"shape": [1, 8]}}
SUMMING = """(float[batch, 4] x, float[batch, 4] total)
    => (float[batch, 4] y, float[batch, 4] after) {
    after = Add(x, total)
    y = Neg(after)
}"""


def built(project):
    return Session(files.load(project.folder / "build/net.onnx"))


def input_names(manifest):
    return [each["name"] for each in manifest["bindings"]["inputs"]]


def summing(project, **keys):
    keys = {"profiles": [{"batch": [1, 2, 4]}], "state": {"total": "after"}} | keys
    return project.onnx_recipe(graphs.model(SUMMING), **keys)


def test_a_method_with_nested_and_constant_arguments(project):
    source = """
        class Net(nn.Module):
            def mix(self, x, extra, pairs, gain, bias=1.0):
                y = gain * (x + extra["side"] * pairs[0][1].sum() - pairs[0][0].sum())
                return {"x": y if bias is None else y + bias, "unused": x.sum()}
    """
    inputs = {
        "x": {"shape": ["batch", 4]},
        "extra.side": {"shape": ["batch", 1]},
        "pairs.0.0": {"shape": [2]},
        "pairs.0.1": {"shape": [3]},
        "gain": {"value": 2},
        "bias": {"value": None},
    }
    path = modules.recipe(project, source, inputs, model={"method": "mix"}, outputs={"x": "mixed"})
    manifest = project.result("build", path)
    assert input_names(manifest) == list(inputs)[:4]
    x, ones = graphs.normal(3, 4), lambda *shape: np.ones(shape, np.float32)
    given = {"x": x, "extra.side": ones(3, 1), "pairs.0.0": ones(2), "pairs.0.1": ones(3)}
    (result,) = built(project)(given).items()
    assert result[0] == "mixed"
    np.testing.assert_allclose(result[1], 2 * (x + 1), atol=1e-5)


def test_a_method_that_is_not_there(project):
    path = modules.recipe(project, modules.forward("return x"), model={"method": "froward"})
    assert "did you mean `forward`" in project.error("export", path, exits=2)


def test_a_constant_for_an_onnx_input_and_a_renamed_output(project):
    path = summing(
        project, state={}, inputs={"total": {"value": [[1, 2, 3, 4]]}}, outputs={"y": "out"}
    )
    manifest = project.result("export", path)
    assert (input_names(manifest), modules.output_names(manifest)) == (["x"], ["out"])
    assert (
        built(project)({"x": np.zeros((2, 4), np.float32)})["out"].tolist()
        == [[-1, -2, -3, -4]] * 2
    )


class TestState:
    def test_a_model_that_hides_it_is_refused(self, project):
        error = project.error("export", modules.recipe(project, DELAY, CHUNK, []), exits=3)
        assert "past" in error and "state:" in error

    def test_a_table_that_is_filled_once_is_none(self, project):
        source = """
            class Net(nn.Module):
                table = None
                def forward(self, x):
                    if self.table is None:
                        self.table = torch.arange(4.0)
                    return x + self.table
        """
        assert (
            statuses(project.result("export", modules.recipe(project, source)))["source"]
            == "passed"
        )

    def test_a_hook_that_the_first_call_installs_fires_once(self, project):
        source = """
            class Net(nn.Module):
                def __init__(self):
                    super().__init__()
                    self.inner, self.is_hooked = nn.Identity(), False
                def forward(self, x):
                    if not self.is_hooked:
                        self.inner.register_forward_hook(lambda module, args, result: result * 2)
                        self.is_hooked = True
                    return self.inner(x)
        """
        project.run("export", modules.recipe(project, source))
        (result,) = built(project)({"x": np.ones((2, 4), np.float32)}).values()
        assert (result == 2).all()

    def test_a_buffer_becomes_an_input_and_an_output(self, project):
        path = modules.recipe(project, DELAY, CHUNK, [], state={"past": "next_past"})
        past = project.result("build", path)["bindings"]["inputs"][-1]
        assert (past["name"], past["fed_by"], past["initial"]) == ("past", "next_past", [[1.0]])
        chunk = graphs.normal(1, 8)
        result = built(project)({"chunk": chunk, "past": np.zeros((1, 2), np.float32)})
        np.testing.assert_array_equal(result["next_past"], chunk[:, -2:])

    def test_the_checks_run_calls_in_a_row(self, project):
        kinds = [
            case["kind"]
            for case in project.result("export", summing(project))["accuracy"][0]["cases"]
        ]
        assert {"step 1", "step 16"} <= set(kinds)

    def test_an_output_that_is_not_there(self, project):
        error = project.error("export", summing(project, state={"total": "afer"}), exits=2)
        assert "did you mean `after`" in error

    @pytest.mark.gpu
    def test_each_stream_has_its_own(self, project):
        import torch

        cases = project.result("build", summing(project))["accuracy"][-1]["cases"]
        assert (
            sum(case["runner"] == "Engine with state" for case in cases) == 17
        )  # with one long run
        assert statuses(project.result("verify", "build/net.json"))["engine"] == "passed"
        engine, x = trtbuild.Engine("build/net.plan"), np.ones((2, 4), np.float32)
        other = engine.new_stream()
        for step in range(1, 6):
            assert engine(x=x)["y"].tolist() == (-step * x).tolist()
            assert other(x=torch.tensor(2 * x[:1]).cuda())["y"].tolist() == [[-2 * step] * 4]
        with pytest.raises(trtbuild.RecipeError, match="reset"):
            engine(x=x[:1])
        engine.reset()
        assert engine(x=x[:1])["y"].tolist() == [[-1] * 4]
        assert engine(x=x, total=x)["after"].tolist() == (2 * x).tolist()

    @pytest.mark.gpu
    def test_a_stream_starts_from_the_buffers_value(self, project):
        project.run("build", modules.recipe(project, DELAY, CHUNK, [], state={"past": "next_past"}))
        engine, chunk = trtbuild.Engine("build/net.plan"), np.full((1, 8), 3, np.float32)
        firsts = [next(iter(engine(chunk=chunk).values()))[0, 0] for _ in range(2)]
        assert firsts == [2, 0]


class TestNoise:
    NOISY = modules.forward("return x.tanh() + 0.5 * torch.randn_like(x)")

    def test_both_sides_of_a_check_get_the_same(self, project):
        path = modules.recipe(project, self.NOISY, target="tensorrt-10.16", precision="fp16")
        found = statuses(project.result("export", path))
        assert (found["source"], found["precision"]) == ("passed", "passed")
        assert graphs.ops(files.load(project.folder / "build/net.onnx")).keys() & {
            "RandomNormal",
            "RandomNormalLike",
        }
