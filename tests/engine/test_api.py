"""`trtbuild.Engine`."""

import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import trtbuild
from support import graphs
from trtbuild.accuracy.cpu.session import Session
from trtbuild.engine.runtime import loaded_plan
from trtbuild.graph.io import files
from trtbuild.targets import table
from trtbuild.targets.target import resolve

TF32_NOISE = 5e-3


@pytest.fixture
def dense(project):
    """A plan's path, and what it should compute."""
    project.run("build", project.onnx_recipe())
    session = Session(files.load(project.folder / "net.onnx"))
    return "build/net.plan", lambda x: session({"x": x})["y"]


def engine_for(project, text, **keys):
    project.run("build", project.onnx_recipe(graphs.model(text), **keys))
    return trtbuild.Engine("build/net.plan")


@pytest.mark.no_gpu
def test_needs_a_gpu(dense):
    with pytest.raises(trtbuild.MachineError, match="needs an NVIDIA GPU"):
        trtbuild.Engine(dense[0])


@pytest.mark.gpu
class TestOnAGpu:
    @pytest.mark.parametrize("cuda_graphs", [True, False])
    @pytest.mark.parametrize("kind", ["numpy", "torch"])
    def test_results_stay_right_as_shapes_repeat_and_change(self, dense, kind, cuda_graphs):
        import torch

        plan, reference = dense
        engine = trtbuild.Engine(plan, cuda_graphs=cuda_graphs)
        sizes = [1] * 4 + [8] * 4 + [4] * 4 + [2, 4, 2, 2, 2]
        inputs = [graphs.normal(size, 32, seed=seed) for seed, size in enumerate(sizes)]
        convert = np.asarray if kind == "numpy" else lambda x: torch.tensor(x).cuda()
        kept = [engine(x=convert(x))["y"] for x in inputs]
        dropped = [engine(x=convert(x))["y"].tolist() for x in inputs]
        for x, one, other in zip(inputs, kept, dropped, strict=True):
            np.testing.assert_allclose(one.tolist(), reference(x), atol=TF32_NOISE)
            np.testing.assert_allclose(other, reference(x), atol=TF32_NOISE)
        assert type(kept[0]).__module__ == kind
        assert bool(engine._caller.latest.graphs) == cuda_graphs

    @pytest.mark.parametrize("max_shapes", [2, 256])
    def test_threads_with_mixed_shapes_and_kinds_of_array(self, dense, max_shapes):
        import torch

        plan, reference = dense
        engine = trtbuild.Engine(plan, warm_up=True, max_shapes=max_shapes)
        inputs = [graphs.normal(1 + seed % 8, 32, seed=seed) for seed in range(64)]
        expected = list(map(reference, inputs))

        def worst_error(thread):
            picks = np.random.default_rng(thread).integers(len(inputs), size=500)
            convert = (lambda x: torch.tensor(x).cuda()) if thread % 2 else np.asarray
            with torch.cuda.stream(torch.cuda.Stream()):
                results = [engine(x=convert(inputs[pick]))["y"].tolist() for pick in picks]
            return max(np.abs(y - expected[i]).max() for y, i in zip(results, picks, strict=True))

        with ThreadPoolExecutor(4) as pool:
            assert max(pool.map(worst_error, range(4))) < TF32_NOISE
        assert len(engine._caller.plan.shapes) == min(max_shapes, 8)

    def test_only_shapes_that_repeat_get_a_context_where_graphs_need_one(self, dense, monkeypatch):
        """This is how `Engine` runs on mainline TensorRT."""
        shared = replace(table.FEATURES["shared_contexts"], releases=table.Releases(None))
        monkeypatch.setitem(table.FEATURES, "shared_contexts", shared)
        monkeypatch.setattr(loaded_plan, "MAX_DEDICATED_CONTEXTS", 2)
        plan, reference = dense
        engine = trtbuild.Engine(plan)
        for seed, size in enumerate([1, 2, 3, 4, 5] * 5 + [6] * 20 + [1, 2, 3, 4, 7, 8]):
            x = graphs.normal(size, 32, seed=seed)
            np.testing.assert_allclose(engine(x=x)["y"], reference(x), atol=TF32_NOISE)
        shapes = {key[0][0]: prepared for key, prepared in engine._caller.plan.shapes.items()}
        assert shapes[6].graphs and not shapes[7].graphs
        assert shapes[7].context is shapes[8].context is not shapes[6].context

    def test_torchs_default_stream_stays_in_order_without_graphs(self, dense):
        import torch

        plan, reference = dense
        engine, x = trtbuild.Engine(plan, cuda_graphs=False), graphs.normal(5, 32)
        on_gpu, slow = torch.tensor(x).cuda(), torch.ones(4096, 4096, device="cuda")
        for factor in range(1, 9):
            late = on_gpu * factor + (slow @ slow)[0, 0] * 0
            actual = (engine(x=late)["y"] / factor).cpu()
            np.testing.assert_allclose(actual, reference(x), atol=TF32_NOISE)

    def test_takes_and_gives_the_arrays_of_another_library(self, dense):
        cupy = pytest.importorskip("cupy")
        plan, reference = dense
        engine = trtbuild.Engine(plan)
        for seed in range(8):
            x = graphs.normal(3, 32, seed=seed)
            y = engine(x=cupy.asarray(x))["y"]
            np.testing.assert_allclose(y.get(), reference(x), atol=TF32_NOISE)

    def test_kernels_ship_beside_the_plan(self, dense):
        pytest.importorskip("tensorrt_rtx")
        plan, reference = dense
        saved = trtbuild.Engine(plan, warm_up=True).save_kernels()
        assert saved.name == "net.kernels" and saved.stat().st_size > 0
        x = graphs.normal(4, 32)
        np.testing.assert_allclose(trtbuild.Engine(plan)(x=x)["y"], reference(x), atol=TF32_NOISE)

    def test_picks_the_narrowest_profile(self, dense):
        engine = trtbuild.Engine(dense[0])
        for size, profile in [(4, 1), (5, 0)]:
            engine({"x": graphs.normal(size, 32)})
            assert engine._caller.latest_profile == profile

    def test_takes_views_on_a_side_stream(self, dense):
        import torch

        plan, reference = dense
        engine, x = trtbuild.Engine(plan), graphs.normal(32, 5)
        with torch.cuda.stream(torch.cuda.Stream()):
            on_gpu = torch.tensor(x).cuda()
            transposed = engine(x=on_gpu.T)["y"].cpu()
            unaligned = engine(x=on_gpu.view(5, 32)[1:])["y"].cpu()
        np.testing.assert_allclose(transposed, reference(x.T), atol=TF32_NOISE)
        np.testing.assert_allclose(unaligned, reference(x.reshape(5, 32)[1:]), atol=TF32_NOISE)

    @pytest.mark.parametrize(
        ("inputs", "message"),
        [
            ({"x": graphs.normal(9, 32)}, r"shapes x\[9, 32\]\n  profile 0: x\[1..8, 32\]"),
            ({"x": graphs.normal(32)}, r"no profile"),
            ({"x": np.ones((1, 32))}, "as float32, not float64"),
            ({"xx": graphs.normal(1, 32)}, "did you mean `x`"),
            ({}, "missing the input x"),
        ],
    )
    def test_refuses_what_the_plan_cannot_take(self, dense, inputs, message):
        with pytest.raises(trtbuild.RecipeError, match=message):
            trtbuild.Engine(dense[0])(inputs)

    def test_shape_tensors_go_in_and_come_out(self, project):
        engine = engine_for(
            project,
            """(float[1] x, int64[1] size) => (float[n] y, int64[1] shape) {
                y = Expand(x, size)
                shape = Shape(y)
            }""",
            inputs={"size": {"values": ["n"]}},
            profiles=[{"n": [1, 4, 8]}],
        )
        for size in (3, 3, 3, 8, 4):
            result = engine(x=[2.0], size=[size])
            assert (result["y"].tolist(), result["shape"].tolist()) == ([2.0] * size, [size])

    def test_an_output_whose_size_depends_on_the_data(self, project):
        import torch

        if resolve("auto").flavor == "rtx":
            pytest.skip("TensorRT-RTX has no NonZero")
        engine = engine_for(project, "(float[6] x) => (int64[1, n] y) { y = NonZero(x) }")
        for values in ([0, 1, 0, 0, 0, 0], [1, 1, 1, 0, 1, 1], [0] * 6):
            x = np.float32(values)
            assert engine(x=x)["y"].tolist() == [np.flatnonzero(x).tolist()]
            assert engine(x=torch.tensor(x).cuda())["y"].tolist() == [np.flatnonzero(x).tolist()]

    def test_keeps_compiled_kernels(self, dense, tmp_path):
        pytest.importorskip("tensorrt_rtx")
        plan, reference = dense
        x = graphs.normal(4, 32)
        trtbuild.Engine(plan)(x=x)
        gc.collect()
        (kept,) = (tmp_path / "cache" / "kernels").iterdir()
        assert kept.stat().st_size > 0
        np.testing.assert_allclose(trtbuild.Engine(plan)(x=x)["y"], reference(x), atol=TF32_NOISE)
        kept.write_bytes(b"damaged")
        np.testing.assert_allclose(trtbuild.Engine(plan)(x=x)["y"], reference(x), atol=TF32_NOISE)
