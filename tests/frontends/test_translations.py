"""Each translation equals what it stands for, eagerly and through both exporters."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from support import modules
from support.project import statuses
from trtbuild.frontends.torch.exporting import export
from trtbuild.frontends.torch.exporting.translations import TranslationMode

sizes = st.integers(1, 9)


def assert_translated(function, *args, **kwargs):
    with TranslationMode():
        translated = function(*args, **kwargs)
    torch.testing.assert_close(translated, function(*args, **kwargs), rtol=1e-4, atol=1e-4)


def normal(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


@given(st.lists(st.tuples(sizes, sizes), min_size=1, max_size=3), st.booleans())
def test_adaptive_pools(axes, is_batched):
    old, new = zip(*axes, strict=True)
    x = normal(*[2] * is_batched, 3, *old).round()  # with ties
    assert_translated(getattr(F, f"adaptive_avg_pool{len(axes)}d"), x, new)
    for indices in (False, True):
        pool = getattr(F, f"adaptive_max_pool{len(axes)}d")
        assert_translated(pool, x, new, return_indices=indices)


@given(sizes, sizes, st.sampled_from([1, 2, 4]), st.sampled_from([None, 0.3]))
def test_masked_attention(queries, keys, groups, scale):
    operands = normal(2, 4, queries, 8), normal(2, groups, keys, 8), normal(2, groups, keys, 6)
    mask = normal(2, 1, queries, keys) > 0.5
    attend = F.scaled_dot_product_attention
    for each in (mask, torch.where(mask, normal(keys), -torch.inf)):
        assert_translated(attend, *operands, each, scale=scale, enable_gqa=True)


@pytest.mark.parametrize(
    "call",
    [
        "nn.functional.scaled_dot_product_attention(x, x, x, mask[:, None, None] > 0)",
        "self.layer(x[:, 0], src_key_padding_mask=mask == 0)",
    ],
)
def test_a_masked_row_needs_no_second_exporter(project, call):
    source = f"""
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True)
            def forward(self, x, mask):
                return {call}
    """
    inputs = {"x": {"shape": [2, 2, 8, 16]}, "mask": {"shape": [2, 8], "dtype": "int64"}}
    manifest = project.result("export", modules.recipe(project, source, inputs, []))
    assert manifest["exporter"] == "dynamo"
    assert "all masked" in [case["kind"] for case in manifest["accuracy"][1]["cases"]]


@given(
    st.lists(st.integers(0, 4), min_size=1, max_size=4).filter(any),
    st.sampled_from(["sum", "mean", "max"]),
    st.sampled_from([None, 1, -1]),
    st.booleans(),
)
def test_embedding_bags(lengths, mode, padding_idx, has_end):
    ids, ends = torch.arange(sum(lengths)) * 2 % 5, torch.tensor([0, *lengths]).cumsum(0)
    bag = partial(F.embedding_bag, weight=normal(5, 3), mode=mode, padding_idx=padding_idx)
    weights = normal(len(ids)) if mode == "sum" else None
    offsets = ends if has_end else ends[:-1]
    assert_translated(
        bag, ids, offsets=offsets, include_last_offset=has_end, per_sample_weights=weights
    )
    assert_translated(bag, torch.stack([ids, 4 - ids]))


def test_embedding_bags_build(project, last_stage):
    source = """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.bag = nn.EmbeddingBag(50, 8)
            def forward(self, ids, offsets):
                return self.bag(ids, offsets), self.bag(ids[None])
    """
    inputs = {
        "ids": {"shape": ["n"], "dtype": "int64", "range": [0, 50]},
        "offsets": {"shape": ["bags"], "dtype": "int64", "kind": "offsets", "of": "n"},
    }
    recipe = modules.recipe(project, source, inputs, [{"n": [4, 12, 32], "bags": [1, 3, 4]}])
    assert statuses(project.result("build", recipe))[last_stage] == "passed"


def test_area_interpolation():
    assert_translated(F.interpolate, normal(2, 3, 7, 5), (3, 2), mode="area")


def test_adaptive_pools_keep_an_axis():
    for pool in (F.adaptive_avg_pool2d, F.adaptive_max_pool2d):
        assert_translated(pool, normal(2, 3, 7, 5), (None, 3))


@given(st.integers(1, 3), st.integers(2, 3), st.integers(1, 3), st.booleans())
def test_unpool(rank, kernel, stride, is_sized):
    x = normal(2, 3, *[7] * rank)
    pooled, indices = getattr(F, f"max_pool{rank}d")(x, kernel, stride, return_indices=True)
    if is_sized or (7 - kernel) % stride == 0:
        size = x.shape if is_sized else None
        unpool = getattr(F, f"max_unpool{rank}d")
        assert_translated(unpool, pooled, indices, kernel, stride, output_size=size)


@given(*[st.tuples(st.integers(low, 3), st.integers(low, 2)) for low in (1, 1, 0, 1)])
def test_fold(kernel, dilation, padding, stride):
    patches = F.unfold(normal(2, 3, 8, 9), kernel, dilation, padding, stride)
    for each in (patches, patches[0]):
        assert_translated(F.fold, each, (8, 9), kernel, dilation, padding, stride)


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("reduce", ["sum", "prod", "mean", "amax", "amin"])
@pytest.mark.parametrize("include_self", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_reducing_scatters(reduce, include_self, dtype):
    x, src = (3 * normal(3, 5)).to(dtype), (3 * normal(3, 6)).to(dtype)
    slots, options = torch.tensor([0, 3, 3, 0, 3, 1]), {"include_self": include_self}
    assert_translated(torch.scatter_reduce, x, -1, slots[:5].expand(2, 5), src, reduce, **options)
    if reduce == "sum":
        assert_translated(lambda: x.clone().index_add_(1, slots, src, alpha=2))
    else:
        assert_translated(torch.index_reduce, x, 1, slots, src, reduce, **options)


@given(st.lists(st.integers(-3, 3), min_size=1, max_size=9), st.sampled_from([1, 0.5]))
def test_cumprod(values, scale):
    x = torch.tensor([values, values[::-1]]) * scale
    assert_translated(torch.cumprod, x, 1)

    def translated(x):
        with TranslationMode():
            return x.cumprod(-1)

    with pytest.warns():  # under the tracer no length is static
        dynamic = torch.jit.trace(translated, x[:, :1], check_trace=False)
    torch.testing.assert_close(dynamic(x), x.cumprod(-1))


@given(st.integers(1, 16))
def test_inverse_pivots(size):
    matrices = (normal(3, size, size) / size + 2 * torch.eye(size)).tril().flip(-2)
    assert_translated(torch.linalg.inv, matrices)
    for right in (normal(size), normal(3, size), normal(3, size, 2)):
        assert_translated(torch.linalg.solve, matrices, right)


@given(st.lists(st.integers(2, 6), min_size=2, max_size=3), st.booleans())
def test_affine_grid(area, align_corners):
    theta = normal(2, len(area), len(area) + 1)
    assert_translated(F.affine_grid, theta, [2, 1, *area], align_corners)


EQUAL = """
    x.cummax(1); x.round().cummin(0); x.long().cummax(-1); (30 * x).logcumsumexp(1)
    torch.searchsorted(x.sort().values, y); torch.searchsorted(x[0].sort().values, x, right=True)
    torch.isin(x.round(), y[0].round()); x.kthvalue(1, 0, True); x.median(); x.median(1)
    x.log().nanmedian(1).values.nan_to_num(9); torch.atan2(x.round(), y.round())
    x.copysign(y.round()); x.hypot(y); x.fmax(y.log()); x.log().fmin(y); (0.99 * x.tanh()).erfinv()
    torch.special.ndtri(x.sigmoid()); (9 * x).lgamma(); (9 * x.abs()).digamma(); x.digamma() / 1e3
    x.take_along_dim(y[:1].argsort(), 1); x.put(y[0].argsort(), y[0], True); x.kron(y)
    x.diagonal_scatter(y.diagonal(1), 1); x.clone().fill_diagonal_(3); torch.cdist(x, y)
    torch.cdist(x, y, 1); x.cov(); x.corrcoef(); F.avg_pool2d(x[None], 2, 1, 1, divisor_override=3)
    torch.linalg.matrix_power(x @ x.T + 9 * torch.eye(len(x)), -2)
    torch.linalg.solve_triangular(x @ y.T / 9, y, upper=True, unitriangular=True)
    torch.complex(x, y)[:, None].transpose(0, 2).reshape(-1, len(x)).sum(0)
    torch.view_as_real((x + 1j * y).exp().conj().resolve_conj() / (2 - torch.complex(y, x) * 1j))
"""


@given(st.integers(2, 6), st.integers(2, 7))
def test_short_formulas(rows, columns):
    x, y = normal(2, rows, columns)
    for formula in EQUAL.strip().replace("\n", ";").split(";"):
        assert_translated(eval, formula.strip(), {"torch": torch, "F": F, "x": x, "y": y})


@given(st.sampled_from([8, 16]), st.booleans(), st.booleans(), st.sampled_from([None, 9, 20]))
def test_istft(n_fft, center, normalized, length):
    spectrum, window = torch.complex(*normal(2, 3, n_fft // 2 + 1, 12)), torch.hamming_window(n_fft)
    options = {"window": window, "center": center, "normalized": normalized, "length": length}
    for each in (spectrum, spectrum[0]):
        assert_translated(torch.istft, each, n_fft, 2, **options)


def test_formulas_build_at_dynamic_sizes(project, last_stage):
    body = """
        n = len(x)
        spectrum = x.T[:5].exp() * torch.exp(1j * x.T[1:])
        return (
            x, x.cummax(0).values, x.logcumsumexp(0), torch.fft.fftshift(x), x.median(0).values,
            torch.searchsorted(x.sort().values, x + 0.01), x.flatten().argmax(), torch.cdist(x, -x),
            x[: int(n * 0.75)] / float(n), torch.arange(20) % n,
            torch.view_as_real(torch.polar(x.abs(), x)[:, None] * spectrum[0, :, None, None]),

            torch.istft(spectrum, 8, 2, window=torch.hann_window(8)),
        )
    """
    inputs, profiles = {"x": {"shape": ["n", 6]}}, [{"n": [4, 6, 9]}]
    recipe = modules.recipe(project, modules.forward(body), inputs, profiles)
    assert statuses(project.result("build", recipe))[last_stage] == "passed"


def test_a_model_from_quantization_aware_training_keeps_its_scales(project):
    source = """
        import torch.ao.quantization as q
        def Net():
            net = nn.Sequential(q.QuantStub(), nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
            net.qconfig = q.get_default_qat_qconfig("fbgemm")
            q.prepare_qat(net, inplace=True)(torch.randn(64, 4))
            return net.eval()
    """
    recipe = modules.recipe(project, source, {"input": {"shape": ["batch", 4]}})
    manifest = project.result("export", recipe)
    assert manifest["arithmetic"] == "int8" and "observers" in str(manifest["warnings"])


EVERY_TRANSLATION = """
    rows = x[:, 0].transpose(0, 1)
    slots = (torch.arange(x.shape[2]) % 3).long()
    pooled, places = F.adaptive_max_pool2d(x, (3, 2), return_indices=True)
    places = places % 4 + 4 * torch.arange(6).view(3, 2)  # on a GPU, writes to one place race
    twice = 2 * x.shape[2], 2 * x.shape[3]
    return {
        "average": F.adaptive_avg_pool2d(x, (3, 5)),
        "peak": F.adaptive_max_pool2d(x, 1),
        "unpooled": F.max_unpool2d(pooled, places, 2),
        "folded": F.fold(x.flatten(2).repeat(1, 2, 1), twice, 2, stride=2),
        "mean": rows.new_zeros(4, *rows.shape[1:]).index_reduce_(0, slots, rows, "mean"),
        "products": x.cumprod(2),
        "rises": (torch.diff(x, prepend=x[..., :1] - 1) > 0).cumsum(-1),
        "inverse": torch.inverse(x[:, 0, :2, :2] + 9 * torch.eye(2).flip(0)),
        "grid": F.affine_grid(x[:, 0, :2, :3], x.shape, align_corners=False),
    }
"""


@pytest.fixture(
    params=[
        pytest.param(False, marks=pytest.mark.no_gpu),
        pytest.param(True, marks=pytest.mark.gpu),
    ]
)
def last_stage(request):
    return "engine" if request.param else "passes"


@pytest.mark.parametrize("exporter", list(export.EXPORTERS))
def test_they_build_at_dynamic_sizes(project, monkeypatch, exporter, last_stage):
    monkeypatch.setattr(export, "EXPORTERS", {exporter: export.EXPORTERS[exporter]})
    recipe = modules.recipe(
        project,
        modules.forward(EVERY_TRANSLATION),
        {"x": {"shape": ["batch", 2, "height", "width"]}},
        [{"batch": [1, 2, 3], "height": [4, 7, 12], "width": [4, 9, 14]}],
    )
    manifest = project.result("build", recipe)
    assert (manifest["exporter"], statuses(manifest)[last_stage]) == (exporter, "passed")


@pytest.mark.parametrize(
    "call",
    [
        "F.max_pool1d(x, 2)",
        "nn.MaxPool1d(3, 2, padding=1, dilation=2)(x)",
        "torch.max_pool1d(x, [3], [2], ceil_mode=True)",
        "F.avg_pool2d(x[:, None], 1280, ceil_mode=True)",
        "torch.einsum('bcl,bdl,bel->bcdl', x, x, x)",
        "x / math.sqrt(x.shape[2])",
        "x + torch.randn(x.shape, generator=None) * torch.rand(len(x), 1, 1, generator=None)",
    ],
)
def test_a_dynamic_length_needs_no_second_exporter(project, call, last_stage):
    shapes = {"x": {"shape": ["batch", 4, "length"]}}, [{"batch": [1, 2, 4], "length": [5, 8, 32]}]
    recipe = modules.recipe(project, modules.forward(f"return {call}"), *shapes)
    manifest = project.result("build", recipe)
    assert manifest["exporter"] == "dynamo"
    assert statuses(manifest)["passes" if "rand" in call else last_stage] == "passed"


def test_recurrent_layers_and_packed_sequences(project, last_stage):
    source = """
        from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.gru = nn.GRU(4, 5, num_layers=2, bidirectional=True)
                self.lstm = nn.LSTM(10, 3, bias=False, batch_first=True)
                self.rnn = nn.RNN(3, 2, nonlinearity="relu")

            def forward(self, x, lengths):
                packed = pack_padded_sequence(x, lengths.cpu(), True, enforce_sorted=False)
                packed, last = self.gru(packed)
                padded, _ = pad_packed_sequence(packed, True, -1.0, total_length=x.shape[1])
                state = last[:1, :, :3].contiguous()
                steps, (_, cell) = self.lstm(padded, (state, -state))
                return padded, last, cell, self.rnn(steps)[0]
    """
    inputs = {
        "x": {"shape": ["batch", "length", 4]},
        "lengths": {"shape": ["batch"], "dtype": "int64", "range": [1, 5]},
    }
    recipe = modules.recipe(project, source, inputs, [{"batch": [1, 3, 5], "length": [4, 6, 9]}])
    manifest = project.result("build", recipe)
    assert (manifest["exporter"], statuses(manifest)[last_stage]) == ("dynamo", "passed")
