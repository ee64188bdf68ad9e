import pytest

from trtbuild.api import started
from trtbuild.pipeline.stages.export import export_parts

pytestmark = pytest.mark.gpu
MODEL = """
import torch

class Wide(torch.nn.Module):
    def __init__(self, on_the_host=False):
        super().__init__()
        self.conv = torch.nn.Conv2d(768, 768, 3)
        self.offsets = [torch.ones(768, 1, 1)] if on_the_host else [1]

    def forward(self, x):
        return self.conv(x) + self.offsets[0] + torch.arange(2)
"""


@pytest.mark.parametrize(("on_the_host", "note"), [(False, "on the GPU, in"), (True, "on the CPU")])
def test_the_reference_is_true_fp32_wherever_it_runs(project, on_the_host, note):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a torch with CUDA")
    project.write("wide.py", MODEL)
    recipe = project.recipe(
        model={"torch": "wide.py:Wide", "args": {"on_the_host": on_the_host}},
        inputs={"x": {"shape": ["batch", 768, 4, 4]}},
        profiles=[{"batch": [1, 2, 4]}],
    )
    with started(recipe) as context:
        source, export = export_parts(context).parts[0].exported.record.accuracy
    assert note in source.note
    assert max(output.error for case in export.cases for output in case.outputs) < 1e-5
