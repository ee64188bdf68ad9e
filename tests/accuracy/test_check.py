import numpy as np
import onnx

from support import graphs
from support.precisions import BATCHES, Export
from support.project import statuses
from trtbuild.data.edge_cases import EDGE_CASES
from trtbuild.precision.rewrite import policy


def test_a_faulty_pass_is_blamed_with_the_first_wrong_tensor(project):
    project.write(
        "faulty.py",
        """
        def swap(graph):
            next(node for node in graph.nodes if node.op == "Relu").op = "Abs"
        """,
    )
    recipe = project.onnx_recipe(passes={"extra": "faulty.py:swap"}, precision="fp16")
    error = project.error("export", recipe, exits=1)
    assert "the passes stage is wrong" in error
    assert "the first tensor that differs is `hidden`, of Relu `relu`" in error


def test_an_overflow_is_named(project, monkeypatch):
    text = """(float[batch, 8] x) => (float[batch, 8] y) {
        [double] a = Add(x, x)
        [square] b = Mul(a, a)
        y = Sqrt(b)
    }"""
    monkeypatch.setattr(policy, "LARGEST", np.inf)  # as if the ranges had not shown it
    np.save(project.folder / "x.npy", graphs.normal(4, 8, scale=500))
    keys = {"profiles": BATCHES, "precision": "fp16", "data": "x.npy", "verify": {"max_trials": 0}}
    error = project.error("export", project.onnx_recipe(graphs.model(text), **keys), exits=1)
    assert "net.yaml:" in error
    assert "is `b`, of Mul `square`: it overflows" in error
    assert not (project.folder / "build" / "net.onnx").exists()


def test_near_ties_of_argmax_and_top_k_need_no_fp32(project):
    text = """(float[batch, 32] x) => (int64[batch] best, int64[batch, 3] first) {
        scores = MatMul(x, w)
        best = ArgMax<axis = 1, keepdims = 0>(scores)
        values, first = TopK(scores, k)
    }"""
    twins = graphs.normal(32, 8).repeat(2, axis=1) + graphs.normal(32, 16, seed=1, scale=1e-5)
    export = Export.of(project, graphs.model(text, w=twins, k=[3]), precision="fp16")
    assert statuses(export.manifest)["precision"] == "passed"
    assert (export.report["trials"], set(export.layers.values())) == (0, {"fp16"})


def test_a_wrong_index_fails(project):
    text = "(float[batch, 32] x) => (int64[batch, 1] y) { y = ArgMax<axis = 1>(x) }"
    project.write("faulty.py", "def swap(graph):\n    graph.nodes[0].op = 'ArgMin'")
    keys = {"profiles": BATCHES, "passes": {"extra": "faulty.py:swap"}}
    error = project.error("export", project.onnx_recipe(graphs.model(text), **keys), exits=1)
    assert "differs in 100.0% of its integers" in error


def test_the_manifest_has_the_metrics_that_were_asked_for(project):
    export = Export.of(project, graphs.dense(), precision="bf16", verify={"cosine": 0.999})
    check = next(c for c in export.manifest["accuracy"] if c["stage"] == "precision")
    usual = [case for case in check["cases"] if case["kind"] not in EDGE_CASES]
    assert all(0.999 <= case["outputs"][0]["metrics"]["cosine"] < 1 for case in usual)
    onnx.checker.check_model(project.folder / "build" / "net.onnx", full_check=True)


def test_a_model_that_no_cpu_runs_is_refused(project):
    node = "y = com.microsoft.BiasSoftmax<is_inner_broadcast = 0>(x, x)"
    text = f"(float[1, 8] x) => (float[1, 8] y) {{ {node} }}"
    error = project.error("export", project.onnx_recipe(graphs.model(text)), exits=3)
    assert "no result could be checked" in " ".join(error.split())
