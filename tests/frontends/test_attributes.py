"""An attribute that forward() sets and that no later call reads is no state."""

import pytest

from support import modules
from support.project import statuses


def test_attributes_that_only_record_a_call(project):
    body = """
        self.last_input = x
        self.last_size = x.shape[0]
        self.seen = {"input": x, "both": [x, x + 1]}
        self.calls = getattr(self, "calls", 0) + 1
        self.register_buffer("last_sum", x.sum(0), persistent=False)
        self.hidden = x.relu()
        return self.hidden + 1
    """
    manifest = project.result("export", modules.recipe(project, modules.forward(body)))
    assert statuses(manifest)["export"] == "passed"


@pytest.mark.parametrize(
    "body",
    [
        "before = getattr(self, 'last', 0)\nself.last = x\nreturn x + before",
        "self.last = getattr(self, 'last', x)\nreturn x + self.last",
    ],
)
def test_one_that_a_later_call_reads_is_refused(project, body):
    path = modules.recipe(project, modules.forward(body), profiles=[{"batch": 2}])
    error = project.error("export", path, exits=3)
    assert "carries state from call to call in `last`" in error
