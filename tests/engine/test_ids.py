"""`Engine` refuses ids past their table, and only ids that the source refuses too."""

import numpy as np
import pytest

import trtbuild
from support import graphs
from trtbuild.engine.runtime.bindings import Binding
from trtbuild.engine.runtime.carriers import to_host_array
from trtbuild.engine.runtime.validation import InputValidator
from trtbuild.graph.lookup_tables import with_tables
from trtbuild.graph.sizes import shapes
from trtbuild.records.manifest import Manifest

CONSTANTS = {
    "t": graphs.normal(100, 8),
    "small": graphs.normal(5, 8),
    "flat": graphs.ints(-1),
    **{f"n{n}": np.int64(n) for n in (0, 1, 2, 99, 100)},
    **{f"v{n}": graphs.ints(n) for n in (1, 2)},
}


def refusal(nodes, ids, more_inputs="", **more):
    text = f"(int64[1, 2] ids{more_inputs}) => (float[?] y) {{ {nodes} y = Reshape(r, flat) }}"
    graph = graphs.graph(text, **CONSTANTS)
    inputs = with_tables(graph, list(map(shapes.spec_of, graph.inputs)))
    try:
        InputValidator(inputs, ())({"ids": np.array([ids]), **more})
    except trtbuild.RecipeError as error:
        return error.what
    return None


@pytest.mark.parametrize(
    ("nodes", "good", "bad"),
    [
        ("r = Gather(t, ids)", [-100, 99], [0, 100]),
        ("r = Gather(t, ids)", [0, 0], [-101, 0]),
        ("[node_embedding_2] r = Gather(t, ids)", [0, 99], [-1, 0]),
        ("r = Gather<axis = 1>(t, ids)", [0, 7], [8, 0]),
        ("i = Reshape(ids, flat) j = Cast<to = 6>(i) r = Gather(t, j)", [0, 99], [100, 0]),
        ("i = Add(ids, n2) r = Gather(t, i)", [0, 97], [98, 0]),
        ("i = Transpose(ids) r = GatherND(t, i)", [0, 99], [0, 100]),
        ("a = Gather(t, ids) b = Gather(small, ids) r = Add(a, b)", [0, 4], [5, 0]),
        ("i = Gather<axis = 1>(ids, n1) r = Gather(small, i)", [1000, 4], [0, 5]),
        ("i = Slice(ids, v1, v2, v1) r = Gather(small, i)", [1000, 4], [0, 5]),
        (
            "i, j = Split<axis = 1, num_outputs = 2>(ids) "
            "a = Gather(t, i) b = Gather(small, j) r = Add(a, b)",
            [99, 4],
            [4, 99],
        ),
    ],
)
def test_ids_that_are_looked_up_unchanged(nodes, good, bad):
    assert refusal(nodes, good) is None
    assert "`ids` holds the id" in refusal(nodes, bad)


@pytest.mark.parametrize(
    "nodes",
    [
        "i = Mod(ids, n100) r = Gather(t, i)",
        "i = Min(ids, n99) r = Gather(t, i)",
        "c = Less(ids, n100) i = Where(c, ids, n0) r = Gather(t, i)",
        "r = Cast<to = 1>(ids)",
        """m = ReduceMax<keepdims = 0>(ids) c = Less(m, n100) r = If(c) <
            then_branch = a () => (float[?, ?, ?] p) { p = Gather(t, ids) },
            else_branch = b () => (float[?, ?, ?] q) { z = Mul(ids, n0) q = Gather(t, z) }>""",
    ],
)
def test_ids_that_the_model_makes_fit_are_taken(nodes):
    assert refusal(nodes, [5000, 100]) is None


def test_a_table_that_is_another_input():
    lookup = {"more_inputs": ", float[nodes, 8] x", "x": graphs.normal(3, 8)}
    assert refusal("r = Gather(x, ids)", [0, 2], **lookup) is None
    assert "has 3 rows" in refusal("r = Gather(x, ids)", [0, 3], **lookup)


def build_embedding(project, **keys):
    model = graphs.model(
        "(int64[1, 4] ids, int64[1] count) => (float[1, 4, 8] y) {"
        "e = Gather(t, ids) c = Cast<to = 1>(count) y = Mul(e, c) }",
        t=CONSTANTS["t"],
    )
    inputs = {"ids": {"range": [0, 10]}, "count": {"range": [0, 3]}}
    project.run("build", project.onnx_recipe(model, inputs=inputs, **keys))


@pytest.mark.parametrize("run", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_the_table_decides_and_not_the_range_of_the_samples(project, run):
    build_embedding(project, precision="fp16", bindings={"ids": "int32"})
    manifest = Manifest.read(project.folder / "build/net.json")
    validator = InputValidator(manifest.bindings.inputs, manifest.profiles)
    call = trtbuild.Engine("build/net.plan") if run else validator
    call({"ids": np.int32([[0, 10, 50, 99]]), "count": graphs.ints(7)})
    with pytest.raises(trtbuild.RecipeError, match="holds the id 5000, but its table has 100 rows"):
        call({"ids": np.int32([[100, 5000, 1, 2]]), "count": graphs.ints(1)})
    assert "ids indexes 100 rows" in project.run("inspect", "build/net.plan").stdout


def test_a_torch_embedding_takes_no_negative_id(project):
    model = {"torch": "torch.nn:Embedding", "args": {"num_embeddings": 50, "embedding_dim": 4}}
    inputs = {"input": {"shape": [1, 2], "dtype": "int64", "range": [0, 50]}}
    project.run("export", project.recipe(model=model, inputs=inputs))
    manifest = Manifest.read(project.folder / "build/net.json")
    with pytest.raises(trtbuild.RecipeError, match=r"the id -1, .* the valid ids are 0 to 49"):
        InputValidator(manifest.bindings.inputs, ())({"input": np.int64([[-1, 3]])})


def test_ids_of_the_other_integer_width_are_converted_only_if_no_value_changes():
    narrow = Binding("ids", np.dtype(np.int32), on_host=False)
    for given in (np.int64([7]), [7]):
        converted = to_host_array(given, narrow)
        assert (converted.dtype, converted.tolist()) == (np.int32, [7])
    for given in (np.int64([2**32 + 7]), [7.5], np.float32([7])):
        with pytest.raises(trtbuild.RecipeError, match="takes `ids` as int32"):
            to_host_array(given, narrow)
