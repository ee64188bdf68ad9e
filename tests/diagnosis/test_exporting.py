"""What a model that cannot be exported is told."""

import pytest
import torch
import transformers

from support import modules
from trtbuild.tracking import usercode

SEQUENCE = {"x": {"shape": ["batch", "length", 4]}}, [{"batch": [1, 2, 4], "length": [3, 8, 40]}]


def refusal(project, source, exits=3):
    return project.error(
        "export", modules.recipe(project, source, *SEQUENCE, target="rtx"), exits=exits
    )


def entry(project, error, code):
    """The one blocker that blames the line with `code`."""
    (found,) = (each for each in error.split("fix:") if modules.place(project, code) in each)
    return found


def test_a_wrong_result_is_not_blamed_on_an_op_that_the_target_lacks(project):
    body = "return x[x > 0].sum() + torch.onnx.is_in_onnx_export() * 100 + x"
    error = refusal(project, modules.forward(body), exits=1)
    assert "no export computes what the model does" in error
    assert "lacks such an op" not in error


def test_a_crash_in_a_librarys_model_names_that_models_line():
    config = transformers.BertConfig(hidden_size=12, num_hidden_layers=0, vocab_size=9)
    with pytest.raises(IndexError) as caught:
        transformers.BertModel(config)(torch.tensor([[9]]))
    without_this_test = caught.value.with_traceback(caught.tb.tb_next)
    _, line = usercode.describe(without_this_test).splitlines()
    assert "modeling_bert.py:" in line and "self.word_embeddings(input_ids)" in line


def test_every_blocker_is_in_one_report(project):
    source = """
        class Block(nn.Module):
            def forward(self, x):
                x = x * x.mean().numpy().item()
                return x / int(x.shape[1])

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.blocks = nn.Sequential(Block(), Block())

            def forward(self, x):
                x = self.blocks(x) * len(x) / math.sqrt(x.shape[2])
                for step in range(x.shape[1]):
                    x = x.tanh()
                if x.max().item() > 0:
                    x = -x
                x = x * math.log(x.shape[1])
                x = x[x > 0]
                return torch.special.bessel_j0(x).nextafter(x)
    """
    error = refusal(project, source)
    for code, words in {
        ".numpy()": "module: blocks.0, blocks.1",
        "x[x > 0]": "depends on the data",
        "math.log": "the dynamic dimension `length`",
    }.items():
        assert words in entry(project, error, code)
    assert "bessel_j0\n" in error
    assert "nextafter\n" in error
    assert "5 blockers" in error  # control flow is none, nor are len(), int() and sqrt() of a size


def test_a_node_is_blamed_on_the_helper_that_made_it(project):
    source = "def positive(x):\n    return x[x > 0]\n" + modules.forward("return positive(x)")
    error = project.error("build", modules.recipe(project, source, target="rtx"), exits=3)
    assert entry(project, error, "x[x > 0]")


SCRIPTED = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.scripted = torch.jit.script(nn.Tanh())

        def forward(self, x):
            return self.scripted(-x if CONDITION else x)
"""


def test_a_branch_on_data_in_a_model_that_cannot_be_converted(project):
    error = refusal(project, SCRIPTED.replace("CONDITION", "x.max() > 1000"))
    assert "the data in `x`" in entry(project, error, "x.max()")
    assert "no TorchScript modules" in error


def test_the_same_for_a_branch_at_one_size_between_those_that_are_checked(project):
    error = refusal(project, SCRIPTED.replace("CONDITION", "x.shape[1] == 17"))
    assert "size of `length`" in entry(project, error, "== 17")
    assert "length=17" in error


def test_a_padded_length_that_follows_the_data(project):
    body = """
        packed = nn.utils.rnn.pack_padded_sequence(x, 1 + (x[:, 0, 0] > 0), True, False)
        return nn.utils.rnn.pad_packed_sequence(packed, True)[0]
    """
    error = refusal(project, modules.forward(body))
    assert "total_length" in error
    assert entry(project, error, "pad_packed")


def test_the_first_mismatch_is_named(project):
    body = """
        x = x.tanh() + 1
        wave = x.sin() if torch.onnx.is_in_onnx_export() else x.cos()
        return (x + wave).relu()
    """
    error = refusal(project, modules.forward(body), exits=1)
    assert "first mismatch" in entry(project, error, "x.cos()")
    assert "amplifies" not in error


def test_the_same_where_the_model_rejects_jittered_values(project):
    body = """
        if not torch.onnx.is_in_onnx_export():
            torch.testing.assert_close(torch.eye(2) @ torch.eye(2), torch.eye(2), rtol=0, atol=0)
        return x.sin() if torch.onnx.is_in_onnx_export() else x.cos()
    """
    error = refusal(project, modules.forward(body), exits=1)
    assert "first mismatch" in entry(project, error, "x.cos()")


def test_the_search_starts_from_the_worst_output(project):
    body = """
        exporting = torch.onnx.is_in_onnx_export()
        slightly = x * (1.02 if exporting else 1.01)
        return slightly, x.sin() if exporting else x.cos()
    """
    assert entry(project, refusal(project, modules.forward(body), exits=1), "x.cos()")


def test_a_model_that_amplifies_rounding_is_told_so(project):
    body = """
        for _ in range(40):
            x = (3 * x).sin()
        return x
    """
    cause = entry(project, refusal(project, modules.forward(body), exits=1), "(3 * x).sin()")
    assert "amplifies rounding" in cause


def test_the_same_where_a_fused_norm_amplifies_it(project):
    source = """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.conv, self.norm = nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4)
                self.norm.running_mean.copy_(self.conv.bias.detach().fill_(1000))
                self.conv.weight.detach().mul_(1e-3)

            def forward(self, x):
                return self.norm(self.conv(x.transpose(1, 2)))
    """
    assert "amplifies rounding" in refusal(project, source, exits=1)


def test_amplified_rounding_elsewhere_does_not_hide_a_wrong_export(project):
    body = """
        x = x.sin() if torch.onnx.is_in_onnx_export() else x.cos()
        for _ in range(40):
            x = (3 * x).sin()
        return x
    """
    error = refusal(project, modules.forward(body), exits=1)
    assert "but not the result" in entry(project, error, "x.cos()")


def test_attention_that_differs_when_traced_gets_a_fix_in_the_recipe(project):
    source = """
        import types

        class Net(nn.Module):
            config = types.SimpleNamespace(_attn_implementation="sdpa")

            def forward(self, x):
                is_causal = not (torch.jit.is_tracing() or torch.compiler.is_exporting())
                return F.scaled_dot_product_attention(*[x[:, None]] * 3, is_causal=is_causal)
    """
    assert "attn_implementation: eager" in refusal(project, source, exits=1)


def test_no_loop_is_blamed_where_there_is_none(project):
    body = """
        assert x.isfinite().all()
        gain = list(range(50))[x.shape[1]]
        return torch.stack(x.unbind(0)) * gain
    """
    error = refusal(project, modules.forward(body))
    assert "Python loop" not in error
    assert "how many Python items" in entry(project, error, "unbind")


def test_a_graph_that_fails_to_run_is_reported_at_a_line(project):
    body = """
        is_traced = torch.jit.is_tracing() or torch.compiler.is_exporting()
        halved = x[:, ::2]
        return halved + torch.ones(4 if is_traced else halved.shape[1], 1).cumsum(0)
    """
    error = refusal(project, modules.forward(body), exits=1)
    assert "its exported graph fails at this step" in entry(project, error, "torch.ones")
    assert "onnxruntime" not in error


def test_a_long_running_sum_is_blamed_and_not_the_step_that_shows_it(project):
    body = """
        phase = torch.cumsum(x.repeat_interleave(64, 1) / 16000, 1)
        return torch.sin(2 * math.pi * phase)
    """
    inputs = {"x": {"shape": [1, 250], "range": [80, 1600]}}
    recipe = modules.recipe(project, modules.forward(body), inputs, [])
    assert "in float64" in entry(project, project.error("export", recipe, exits=1), "cumsum")


def test_the_summary_says_that_the_plan_draws_noise(project):
    recipe = modules.recipe(project, modules.forward("return x + torch.randn_like(x)"))
    assert any("draws noise" in each for each in project.result("export", recipe)["warnings"])


def test_too_few_output_names_get_each_place_and_shape(project):
    source = modules.forward("return [x[:, :1], x[:, :2]], x + 1")
    error = project.error("export", modules.recipe(project, source, outputs=["frame"]), exits=2)
    assert "0.0 is [1, 1], 0.1 is [1, 2], 1 is [1, 4]" in error


def test_a_constant_that_must_be_a_tensor_is_told_its_dtype(project):
    source = modules.forward("return x * sizes[:, 0].sum() * gain", "x, gain, sizes")
    inputs = {"x": {"shape": ["batch", 4]}, "gain": {"value": 2}, "sizes": {"value": [[2, 2]]}}
    error = project.error("export", modules.recipe(project, source, inputs), exits=2)
    assert "add `dtype: int64` to `sizes`" in error
    assert "`gain`" not in error
