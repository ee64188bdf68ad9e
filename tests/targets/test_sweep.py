"""The test models, exported for mainline TensorRT: no form remains that its parser gets wrong."""

import pytest

from support import models
from trtbuild.graph import files, forms, walk
from trtbuild.targets.target import resolve

TARGETS = ("tensorrt-10.3", "tensorrt-10.16", "tensorrt-11")
PRECISIONS = ("fp32", "fp16", "bf16")
QUICK = ("gru_cvae",)
# These are refused in their source, before any target matters: see `tests/test_models.py`.
NEVER_EXPORTED = "gru_cvae_data_branch shape_branch skip_connection squeeze_all unbind_loop".split()


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow)
        for name in models.CASES
        if name not in NEVER_EXPORTED
    ],
)
def test_no_refused_form_remains(project, name):
    for target in TARGETS:
        for precision in PRECISIONS:
            project.run("export", project.case_recipe(name, target=target, precision=precision))
            nodes = list(walk.nodes(files.load(project.folder / "build" / f"{name}.onnx")))
            assert [n.op for n in nodes if not resolve(target).imports(n.op)] == []
            assert [row for n in nodes for row in forms.faults(n, resolve(target))] == []
