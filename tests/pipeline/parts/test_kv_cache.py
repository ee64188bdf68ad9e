"""`kv_cache`: a built decoder gives the logits of its model run with no cache."""

import itertools
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

import trtbuild
from support import graphs
from support.built import EITHER_WAY
from support.judging import judge
from support.project import statuses
from trtbuild import api
from trtbuild.accuracy.cases import load_cases
from trtbuild.accuracy.limits import Limits
from trtbuild.accuracy.metrics import relative_error
from trtbuild.engine.runtime.decoder_loop import DecoderLoop
from trtbuild.pipeline.artifacts import stored
from trtbuild.pipeline.checks import parts_check, replay
from trtbuild.recipe.precision import Precision
from trtbuild.recipe.schema.accuracy import Criteria, OutputUse
from trtbuild.records.build_view import BuildView
from trtbuild.records.generation import Generation

SMALL = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "initializer_range": 0.2}
GROUPED = SMALL | {"num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 32}
WHISPER = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
} | dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 1)
T5 = {"vocab_size": 50, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
MODELS = {
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**GROUPED)),
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**SMALL, n_head=2, n_positions=32)),
    "qwen": lambda: hf.Qwen3ForCausalLM(hf.Qwen3Config(**GROUPED, head_dim=8)),
    "gemma": lambda: hf.Gemma2ForCausalLM(hf.Gemma2Config(**GROUPED, head_dim=8, sliding_window=5)),
    "t5": lambda: hf.T5ForConditionalGeneration(hf.T5Config(**T5, decoder_start_token_id=0)),
    "whisper": lambda: hf.WhisperForConditionalGeneration(
        hf.WhisperConfig(
            **WHISPER, vocab_size=50, d_model=32, num_mel_bins=8, max_source_positions=10
        )
    ),
}
CAPACITY = 24


def recipe(project, name, **keys):
    torch.manual_seed(0)
    model = MODELS[name]().eval()
    model.save_pretrained("model")
    profile = {"batch": [1, 1, 2]} | ({} if name == "whisper" else {"sequence": [1, 4, 8]})
    usual = {"profiles": [profile], "kv_cache": {"length": CAPACITY}, "precision": "fp16"}
    path = project.recipe(model={"huggingface": "model"}, **usual | keys)
    return path, type(model).from_pretrained("model", attn_implementation="eager")


def tokens(*shape, seed=0):
    return np.random.default_rng(seed).integers(2, 50, shape)


def uncached(model, **inputs):
    with torch.no_grad():
        return model(**{n: torch.tensor(v) for n, v in inputs.items()}).logits[:, -1].numpy()


@EITHER_WAY
@pytest.mark.parametrize(
    "name", ["llama", "gemma", *(pytest.param(n, marks=pytest.mark.slow) for n in ("gpt2", "qwen"))]
)
def test_rows_of_unequal_length_go_in_pieces_and_then_step_to_the_capacity(project, opened, name):
    path, model = recipe(project, name)
    manifest = project.result("build", path)
    assert statuses(manifest)["whole"] == "passed"
    assert sorted(each.name for each in Path("build").glob("*.plan")) == ["net.plan"]
    assert next(each["changes"] for each in manifest["passes"] if each["name"] == "wide_sums")
    decoder, text = opened(), tokens(2, CAPACITY)
    mask = np.arange(11) >= np.array([[0], [8]])
    found = decoder({"input_ids": text[:, :11], "attention_mask": mask})["logits"]
    for end in range(11, CAPACITY + 1):
        for row, start in enumerate([0, 8]):
            expected = uncached(model, input_ids=text[[row], start:end])
            assert relative_error(found[[row]], expected) < 0.01
        with pytest.raises(trtbuild.RecipeError, match=f"holds {end} of 24 tokens"):
            decoder({"input_ids": tokens(2, CAPACITY + 1 - end)})
        if end < CAPACITY:
            found = decoder({"input_ids": text[:, [end]]})["logits"]
    decoder.reset()
    found = decoder({"input_ids": text[:1, :3]})["logits"]
    assert relative_error(found, uncached(model, input_ids=text[:1, :3])) < 0.01


@EITHER_WAY
@pytest.mark.parametrize("name", ["t5", "whisper"])
def test_an_encoder_runs_once_and_its_decoder_steps(project, opened, name):
    path, model = recipe(project, name)
    manifest = project.result("build", path, "--report", "page.html", "--junit", "checks.xml")
    assert list(manifest["parts"]) == ["encoder", "decoder"]
    assert 'name="decoder.precision"' in Path("checks.xml").read_text(encoding="utf-8")
    described = json.loads(project.run("inspect", "build/net.json", "--json").stdout)
    assert [part["stale"] for part in described["parts"].values()] == [False, False]
    series, text = opened(), tokens(2, 6)
    for seed in (1, 2):
        features = np.random.default_rng(seed).standard_normal((2, 8, 20), np.float32)
        words = {"input_ids": tokens(2, 5, seed=seed), "attention_mask": np.tri(2, 5, 3, np.int64)}
        context = words if name == "t5" else {"input_features": features}
        for end in range(1, 7):
            given = {"decoder_input_ids": text[:, [end - 1]]} | (context if end == 1 else {})
            expected = uncached(model, **context, decoder_input_ids=text[:, :end])
            assert relative_error(series(given)["logits"], expected) < 0.01


@pytest.mark.slow
def test_the_accuracy_search_holds_a_decoder_to_its_limit(project):
    keys = {"verify": {"tolerance": 0.002}, "builder": {"tf32": False}}  # TF32 would use 80% of it.
    manifest = project.result("export", recipe(project, "llama", **keys)[0])
    assert manifest["precision"]["trials"] > 0
    assert manifest["precision"]["compute_share"]["fp32"] > 0
    assert statuses(manifest)["whole"] == "passed"
    project.run("export", "net.yaml", "--set", "kv_cache.length=20", "--out", "shorter")
    said = project.run("compare", "build/net.json", "shorter/net.json", exits=1).stdout
    assert "the capacity fell from 24 to 20" in said and "holds 20 of 20 tokens" in said


def test_a_decoder_that_was_built_without_tf32_is_up_to_date(project, monkeypatch):
    project.expects_recovery = True
    monkeypatch.setattr(
        "trtbuild.pipeline.build.recovered",
        lambda pipeline, with_plan: pipeline.without_tf32("the plan missed its tolerance"),
    )
    manifest = project.result("build", recipe(project, "llama", precision="fp32")[0])
    assert [each["name"] for each in manifest["left_out"]] == ["builder.tf32"]
    with api.started("net.yaml") as context:
        assert stored.built(context, Path("build")).manifest.plans
    assert manifest["recipe"]["builder"]["tf32"] is False


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "t5"])
def test_such_a_build_is_verified_and_timed_from_its_folder(project, name):
    project.run("build", recipe(project, name)[0])
    assert statuses(project.result("verify", "build/net.json"))["engine"] == "passed"
    timed = project.result("bench", "build/net.json")
    assert all(part["latency"] for part in timed["parts"].values() or [timed])


@pytest.mark.parametrize("name", ["llama", pytest.param("t5", marks=pytest.mark.slow)])
def test_verify_calls_the_decoder_in_each_of_its_fixed_shape_profiles(project, name):
    manifest = trtbuild.build(recipe(project, name)[0])
    paths = {each.name: Path("build", each.name) for each in manifest.files.values()}
    cases, tokens = parts_check.cases_for_the_plans(manifest, paths), manifest.generation.tokens
    length = "decoder_sequence" if name == "t5" else "sequence"
    exact = [each.dimensions for each in BuildView(manifest).parts[-1].profiles if each.is_exact]
    wanted = {(each["batch"].opt, each[length].opt) for each in exact}
    assert wanted and wanted <= {case.inputs[tokens].shape for case in cases}
    assert all(np.isfinite(case.expected["logits"]).all() for case in cases)


def test_verify_calls_each_profile_with_running_text_and_no_padding(project):
    manifest = trtbuild.build(recipe(project, "llama")[0])
    first = load_cases(Path("build/net.npz"))[0]
    mask = first.inputs["attention_mask"]
    assert not mask.all()
    counting = replace(first, inputs={"input_ids": mask.cumsum(1), "attention_mask": mask})
    calls = [case.inputs for case in replay.in_each_decoder_profile(manifest, counting)]
    assert calls
    for prompt, step in zip(calls[::2], calls[1::2], strict=True):
        text = [*prompt["input_ids"][0], *step["input_ids"][0]]
        assert len(text) > 2 and all(one != other for one, other in itertools.pairwise(text))
        assert (prompt["input_ids"] == prompt["attention_mask"].cumsum(1)).all()


def test_a_decoder_in_bf16_builds_with_every_pass(project):
    manifest = trtbuild.build(recipe(project, "llama", precision="bf16")[0])
    assert not any(part.left_out for part in BuildView(manifest).parts)


@pytest.mark.gpu
@pytest.mark.parametrize("skip", [[], ["cache_in_place"]])
def test_streams_keep_their_own_caches_and_take_torch_tensors(project, skip):
    path, model = recipe(project, "llama", passes={"skip": skip})
    project.run("build", path)
    engine, text = trtbuild.Engine("build/net.plan", warm_up=True), tokens(2, 10)
    streams = [engine, engine.new_stream()]
    for end in range(1, 11):
        for row, stream in enumerate(streams):
            found = stream(input_ids=torch.tensor(text[[row], end - 1 : end]).cuda())["logits"]
            expected = uncached(model, input_ids=text[[row], :end])
            assert relative_error(found.cpu().numpy(), expected) < 0.01


@pytest.mark.parametrize(
    ("name", "keys", "words"),
    [
        ("gpt2", {"kv_cache": {"length": 33}}, "write `length: 32` or less"),
        ("llama", {"kv_cache": 24}, "`kv_cache: {length: 2048}`"),
        ("llama", {"profiles": [{"seqence": 4}]}, "sequence"),
        ("llama", {"builder": {"buckets": "auto"}}, "cannot go together"),
    ],
)
def test_a_mistake_is_named_with_its_line(project, name, keys, words):
    error = project.error("export", recipe(project, name, **keys)[0], exits=2)
    assert "net.yaml:" in error and words in error, error


def test_an_offset_of_the_logits_neither_counts_nor_hides_an_error():
    limits = Limits(Precision.FP16, Criteria(task=OutputUse(chooses_tokens=True)))
    logits, noise = (graphs.normal(2, 500, seed=seed) for seed in (0, 1))
    assert judge("logits", logits + 0.1, logits, limits).problem is None
    assert (
        "is off by 0.02" in judge("logits", logits + 50 + noise / 40, logits + 50, limits).problem
    )


class Remembering:
    """A decoder whose logits are the tokens that it holds for each row."""

    def start(self, rows, context):
        self.slots = np.zeros((rows, CAPACITY), int)

    def step(self, piece, like):
        for row, start in enumerate(piece["past_lengths"]):
            self.slots[row, start : start + piece["input_ids"].shape[1]] = piece["input_ids"][row]
        ends = piece["past_lengths"] + piece["new_lengths"]
        return self.slots * (np.arange(CAPACITY) < ends[:, None])


@given(st.lists(st.lists(st.tuples(*[st.booleans()] * 2), min_size=1, max_size=12), max_size=8))
def test_any_series_of_calls_leaves_each_row_its_own_tokens(masks):
    facts = Generation(capacity=CAPACITY, vocabulary=50, batches=(1, 2), longest_piece=3)
    series, held = DecoderLoop(facts, Remembering()), [[], []]
    for seed, mask in enumerate(np.array(each).T for each in masks):
        given = {"input_ids": tokens(*mask.shape, seed=seed), "attention_mask": mask}
        if not 0 < mask.sum(1).max() <= CAPACITY - max(map(len, held)):
            with pytest.raises(trtbuild.RecipeError, match=r"no room|no token"):
                series(given)
            continue
        for row, found in enumerate(series(given)["logits"]):
            held[row] += given["input_ids"][row, mask[row]].tolist()
            assert found[found > 0].tolist() == held[row]
