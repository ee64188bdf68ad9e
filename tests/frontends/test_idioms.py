"""Ways of writing a model that are common in research code, and that export with no edit."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from support import modules
from support.project import statuses
from trtbuild.frontends.torch.exporting.translations.resizing import resample

IMAGE = (
    {"x": {"shape": [1, 2, "height", "width"]}},
    [{side: {"min": 8, "opt": 12, "max": 24, "step": 4} for side in ("height", "width")}],
)
POSITION_TABLE = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(torch.arange(2738.0).sin().view(1, 2, 37, 37))

        def forward(self, x):
            factors = [float(side // 4 + 0.1) / 37.0 for side in x.shape[2:]]
            fit = min(16 / x.shape[2], 32 / x.shape[3])
            table = F.interpolate(self.table, scale_factor=factors, mode="bicubic")
            return F.avg_pool2d(x, 4) + table, F.interpolate(x, scale_factor=fit)
"""
MODES = [
    *((mode, rank, False) for mode in ("nearest", "nearest-exact") for rank in (1, 2, 3)),
    *((mode, 2, smooth) for mode in ("bilinear", "bicubic") for smooth in (False, True)),
    ("linear", 1, False),
    ("trilinear", 3, False),
]


def exporter(project, source, *shapes):
    manifest = project.result("export", modules.recipe(project, source, *shapes))
    assert statuses(manifest)["export"] == "passed"
    return manifest["exporter"]


@given(
    st.sampled_from(MODES), st.integers(1, 12), st.integers(1, 24), st.sampled_from([0.13, 0.61])
)
def test_resampling_by_a_factor_equals_torch(form, old, new, excess):
    mode, rank, antialias = form
    x = torch.randn(1, 2, old, *[4] * (rank - 1), generator=torch.Generator().manual_seed(old))
    factors = [(new + excess) / old, *[1.5] * (rank - 1)]
    expected = F.interpolate(x, scale_factor=factors, mode=mode, antialias=antialias)
    actual = resample(x, expected.shape[2:], factors, mode, antialias=antialias)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_a_scale_factor_from_the_size(project):
    manifest = project.result("build", modules.recipe(project, POSITION_TABLE, *IMAGE))
    assert (manifest["exporter"], statuses(manifest)["export"]) == ("dynamo", "passed")


@pytest.mark.gpu
def test_a_scale_factor_from_the_size_in_a_plan(project):
    recipe = modules.recipe(project, POSITION_TABLE, *IMAGE, precision="fp16")
    assert statuses(project.result("build", recipe))["engine"] == "passed"


def test_a_size_that_python_rounds_down_by_accident_is_found(project):
    source = modules.forward("return F.interpolate(x, scale_factor=16 / x.shape[2], mode='linear')")
    recipe = modules.recipe(project, source, {"x": {"shape": [1, 1, "n"]}}, [{"n": [8, 12, 64]}])
    error = project.error("export", recipe, exits=1)
    assert "n=49" in error
    assert "pass the `size`" in error


def test_tensors_cached_by_shape(project):
    source = """
        import functools

        BY_TEXT, LAST = {}, None

        @functools.lru_cache
        def area(height, width):
            return torch.arange(height)[:, None] * torch.arange(width) / 9

        def columns(x, seen={}):
            if x.shape not in seen:
                seen[x.shape] = torch.arange(x.shape[3]).float()
            return seen[x.shape]

        class Net(nn.Module):
            shared = {}

            def forward(self, x):
                global LAST
                height, width = x.shape[2:]
                if LAST is None or len(LAST) != width:
                    LAST = torch.arange(width).sin()
                if str(x.shape) not in BY_TEXT:
                    BY_TEXT[str(x.shape)] = torch.linspace(0, 1, height)[:, None]
                ramps = self.shared.setdefault(x.device, {})
                if int(width) not in ramps:
                    ramps[int(width)] = torch.linspace(1 / width - 1, 1 - 1 / width, width)
                cached = BY_TEXT[str(x.shape)] + ramps[int(width)] + LAST
                return x + area(height, width) + columns(x) + cached
    """
    assert exporter(project, source, *IMAGE) == "dynamo"


def test_a_table_of_special_sizes_is_no_cache(project):
    source = modules.forward("return -x if x.shape[2:] in {(20, 8), (99, 99)} else x")
    error = project.error("export", modules.recipe(project, source, *IMAGE), exits=1)
    assert "height=20, width=8" in error


def test_a_function_that_is_scripted_while_tracing(project):
    source = """
        @torch.jit.script_if_tracing
        def grow(x: torch.Tensor, limit: float):
            while bool(x.abs().sum() < limit):
                x = x * 1.5 + 0.1 * float(len(x))
            return x

        class Net(nn.Module):
            def forward(self, x):
                return grow(x, 100.0)
    """
    assert exporter(project, source) == "torchscript"


LIBRARY_OPS = """
    @torch.library.custom_op("NAME::squash", mutates_args=())
    def squash(x: torch.Tensor, by: int) -> torch.Tensor:
        return x.cummax(1).values / (by + x.abs())

    @torch.library.custom_op("NAME::bump", mutates_args=("x",))
    def bump(x: torch.Tensor) -> None:
        x.add_(1)

    torch.library.define("NAME::outer", "(Tensor x, SymInt by) -> Tensor")
    torch.library.impl("NAME::outer", "cpu")(lambda x, by: 2 * squash(x, by))

    class Net(nn.Module):
        def forward(self, x):
            y = torch.ops.NAME.outer(x, len(x))
            bump(y)
            return y
"""


def test_library_ops_in_torch_code_are_traced_through(project):
    assert exporter(project, LIBRARY_OPS.replace("NAME", "traced_through")) == "dynamo"


def test_a_branch_on_data_inside_a_library_op_is_found(project):
    source = LIBRARY_OPS.replace("NAME", "branching").replace(
        "x.add_(1)", "x.add_(1 if x.max() < 1000 else 2)"
    )
    error = project.error("export", modules.recipe(project, source), exits=3)
    assert modules.place(project, "x.max() < 1000") in error


def test_a_kernel_with_no_symbolic_is_refused_at_its_line(project):
    source = """
        import ctypes

        @torch.library.custom_op("opaque::copy", mutates_args=())
        def copy(x: torch.Tensor) -> torch.Tensor:
            y = torch.zeros_like(x)
            ctypes.memmove(y.data_ptr(), x.data_ptr(), 16)
            return y

        copy.register_fake(torch.empty_like)

        class Net(nn.Module):
            def forward(self, x):
                return copy(x)
    """
    error = project.error("export", modules.recipe(project, source), exits=3)
    assert modules.place(project, "return copy(x)") in error
    assert "builder.plugins" in error
