from support.graphs import graph, in_a_branch, ops
from trtbuild.graph import walk


def test_tidy_orders_a_chain_too_long_for_recursion():
    chain = " ".join(f"v{n + 1} = Neg(v{n})" for n in range(3000))
    net = graph(f"(float[2] v0) => (float[2] v3000) {{ {chain} dead = Relu(v7) }}")
    net.nodes.reverse()
    walk.tidy(net)
    assert [node.outputs[0].name for node in net.nodes] == [f"v{n + 1}" for n in range(3000)]


def test_tidy_keeps_what_only_a_body_reads_and_tells_its_names_apart():
    text = in_a_branch("float[2] x", "float[2]", "r = Neg(outer)")
    net = graph(text.replace("square = ", "outer = Relu(x) square = "))
    names = [tensor.name for tensor in walk.tensors(net)]
    assert ops(net)["Relu"] == 1
    assert len(set(names)) == len(names)
