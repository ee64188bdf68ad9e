"""`model.replace` changes the export alone, which is checked against the original model."""

import re
from pathlib import Path

import pytest
import torch
import yaml

from trtbuild.cache.store import Cache
from trtbuild.errors import RecipeError
from trtbuild.frontends.settings import SourceSettings
from trtbuild.frontends.torch.loading.load import load_model
from trtbuild.pipeline.artifacts import locations, provenance
from trtbuild.recipe import load_recipe
from trtbuild.records.manifest import Manifest

ROW = {"x": {"shape": [1, 4]}}
VENDOR = """
    import functools, torch
    from torch import nn, neg
    def one(x): return x + 1
    @torch.no_grad()
    def decorated(x): return x + 1
    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x): return x + 1
    kernel = Kernel.apply
    class Block(nn.Module):
        def forward(self, x): return __class__ and x + 1  # It has a closure cell.
        @property
        def step(self): return 1
    class Child(Block): pass
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.block, self.child, self.partial = Block(), Child(), functools.partial(one)
        def forward(self, x, default=one):
            return {
                "default": default(x), "partial": self.partial(x), "decorated": decorated(x),
                "apply": Kernel.apply(x), "alias": kernel(x), "block": self.block(x),
                "child": self.child(x), "property": x + self.block.step, "builtin": neg(x) + 1,
            }
"""
FORMS = """
    import vendor
    def more(x): return x + 2
    def wrapping(x): return vendor.one(x) + 1
    def method(self, x): return x + 2
    def step(self): return 2
    def builtin(x): return x + 1
    class Block(vendor.Block):
        def forward(self, x): return super().forward(x) + 1
    class Kernel:
        apply = staticmethod(more)
"""


def settings(project, replace):
    project.write("repo/vendor.py", VENDOR)
    project.write("forms.py", FORMS)
    model = {"torch": "repo/vendor.py:Net", "replace": replace}
    return SourceSettings.of(load_recipe(project.recipe(model=model)))


@pytest.mark.parametrize(
    ("name", "substitute", "changed"),
    [
        ("vendor.one", "more", "default partial"),
        ("repo/vendor.py:one", "wrapping", "default partial"),
        ("vendor.decorated", "more", "decorated"),
        ("vendor.Kernel.apply", "more", "apply alias"),
        ("vendor.Kernel", "Kernel", "apply alias"),
        ("vendor.Block.forward", "method", "block child"),
        ("vendor.Child.forward", "method", "child"),
        ("vendor.Block", "Block", "block child"),
        ("vendor.Block.step", "step", "property"),
        ("torch.neg", "builtin", "builtin"),
    ],
)
def test_a_swap_reaches_every_reference_and_is_undone(project, name, substitute, changed):
    def differing():
        return [name for name, value in loaded.module(torch.zeros(())).items() if value != 1]

    with load_model(settings(project, {name: f"forms.py:{substitute}"})) as loaded:
        with loaded.replacements.applied(loaded.module):
            assert differing() == changed.split()
        assert differing() == []
        assert loaded.replacements[0].was_used


@pytest.mark.parametrize(
    ("replace", "words"),
    [
        ({"one": "forms.py:more"}, "package.module.function"),
        ({"/tmp/vendor.py:one": "forms.py:more"}, "package.module.function"),
        ({"vendor.onee": "forms.py:more"}, "did you mean `one`"),
        ({"vendor.Block": "forms.py:more"}, "vendor.Block.forward"),
        ({"vendor.one": "repo/vendor.py:one"}, "by itself"),
        ({"vendor.nn": "forms.py:more"}, "cannot be replaced"),
    ],
)
def test_a_wrong_entry_is_refused(project, replace, words):
    with pytest.raises(RecipeError, match=words), load_model(settings(project, replace)):
        pass


def test_from_a_refusal_to_a_checked_replacement(project):
    project.write(
        "lib/ops.py",
        """
        import torch
        def bend(x): return torch.tensor(eval(str(x.tolist()))) ** 2
        def idle(x): pass
        """,
    )
    project.write(
        "m.py",
        """
        import torch
        from lib.ops import bend
        class Net(torch.nn.Module):
            def forward(self, x): return bend(x) + 1
        """,
    )
    model = {"torch": "m.py:Net"}
    refusal = project.error("export", project.recipe(model=model, inputs=ROW), exits=3)
    assert "def bend(x)" in refusal
    model |= yaml.safe_load(re.search(r"replace: \{.*\}", refusal)[0])
    model["replace"]["lib.ops.idle"] = "export_forms.py:bend"
    recipe = project.recipe(model=model, inputs=ROW)

    project.write("export_forms.py", "def bend(x): return x * x")
    warnings = " ".join(project.result("export", recipe)["warnings"])
    assert "did not reach `lib.ops.idle`" in warnings
    assert "lib.ops.bend" not in warnings
    assert str(project.folder) not in Path("build/net.json").read_text()

    project.write("export_forms.py", "def bend(x): return x * x * x")
    with Cache() as cache:
        built = locations.located(
            Manifest.read(Path("build/net.json")), Path("build"), cache.places
        )
        changed = provenance.changes_since(built, cache.digests).changed
    assert changed == [str(project.folder / "export_forms.py")]
    failure = project.error("export", recipe, exits=3)
    assert "1. the replacement of `lib.ops.bend`" in failure
    assert "2. " not in failure
