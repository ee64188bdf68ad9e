from pathlib import Path

import pytest

from trtbuild import load_recipe
from trtbuild.recipe.checkouts import Move, files_of


def test_a_recipe_knows_its_own_file_then_its_bases(project):
    base = project.recipe("base", model={"onnx": "net.onnx"})
    child = project.recipe("sub/child", extends="../base.yaml")
    assert files_of(load_recipe("sub/child.yaml", {"precision": "fp16"})) == [child, base]
    assert files_of(load_recipe("net.onnx")) == []


@pytest.mark.parametrize("root", ["/runner/work", "D:\\a\\work"])
def test_only_the_move_itself_is_forgiven(root):
    move, here = Move(f"{root}/recipes/net.yaml", Path("/new/recipes/net.yaml")), Path("/new")
    old = {"torch": f"{root}/net.py:Net", "weights": "/data/best.pt", "shape": [1, "batch"]}
    new = old | {"torch": f"{here / 'net.py'}:Net"}
    assert move.same(old, new)
    for change in ({"torch": "/new/other.py:Net"}, {"shape": [1]}, {"more": 1}, {"weights": "/b"}):
        assert not move.same(old, new | change)
