"""The manifest and `inspect` tell a C++ caller which buffers must share an address."""

from pathlib import Path

import pytest

from support import graphs
from trtbuild.commands.inspection.plan import _state_rules
from trtbuild.graph.sizes import shapes
from trtbuild.passes.speed.kv_cache import with_aliases
from trtbuild.records.manifest import Manifest

STORED = Path(__file__).parents[1] / "release/c915b55/build"


def test_only_a_cache_that_is_written_in_place_is_marked():
    graph = graphs.graph(
        """(float[1, 2, 8, 4] past, float[1, 2, 1, 4] new) => (float[1, 2, 8, 4] present) {
            present = TensorScatter(past, new)
        }""",
        opset=24,
    )
    marked = with_aliases(graph, map(shapes.spec_of, graph.inputs))
    assert {spec.name: spec.is_aliased for spec in marked} == {"past": True, "new": False}


@pytest.mark.parametrize(("name", "words"), [("decoder", "one address"), ("stream", "swap")])
def test_inspect_says_it_for_a_stored_build_too(name, words):
    rules = list(_state_rules(Manifest.read(STORED / f"{name}.json")))
    assert rules and all(words in text for _, text in rules)
