"""`Engine.generate` gives the tokens that transformers gives, with the checkpoint's settings."""

import functools
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given
from hypothesis import strategies as st

import trtbuild
from support import built
from support.project import REPOSITORY
from trtbuild.engine.runtime import greedy
from trtbuild.errors import RecipeError
from trtbuild.frontends.torch.libraries import generation_settings
from trtbuild.frontends.torch.libraries.usual_inputs import usual_inputs
from trtbuild.records.generation import Generation
from trtbuild.records.manifest import Manifest

WORDS = 12
LAYERS = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 16))
} | {"vocab_size": WORDS, "d_model": 16, "init_std": 0.6}
SPECIAL = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
token = st.integers(1, WORDS - 1)
tokens = st.lists(token, min_size=1, max_size=3, unique=True)
SETTINGS = st.fixed_dictionaries(
    {"max_new_tokens": st.integers(1, 8)},
    optional={
        "eos_token_id": tokens,
        "min_length": st.integers(0, 7),
        "min_new_tokens": st.integers(1, 4),
        "repetition_penalty": st.sampled_from([0.5, 1.3, 3.0]),
        "no_repeat_ngram_size": st.integers(2, 3),
        "bad_words_ids": st.lists(st.lists(token, min_size=1, max_size=2), min_size=1, max_size=4),
        "sequence_bias": st.tuples(tokens, st.sampled_from([-3.0, 3.0])).map(lambda e: [list(e)]),
        "forced_bos_token_id": token,
        "forced_eos_token_id": token,
        "suppress_tokens": tokens,
        "begin_suppress_tokens": tokens,
    },
)


def made(name):
    torch.manual_seed(0)
    if name == "gpt2":
        sizes = {"vocab_size": WORDS, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32}
        return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, **SPECIAL, initializer_range=0.6)).eval()
    if name == "bart":
        return hf.BartForConditionalGeneration(hf.BartConfig(**LAYERS, **SPECIAL)).eval()
    audio = {"num_mel_bins": 4, "max_source_positions": 5, "decoder_start_token_id": 1}
    return hf.WhisperForConditionalGeneration(hf.WhisperConfig(**LAYERS, **SPECIAL, **audio)).eval()


shared = functools.cache(made)


class InTorch:
    """Stands in for a plan: it keeps the tokens, and runs the model on all of them."""

    def __init__(self, model):
        self.model, is_seq2seq = model, model.config.is_encoder_decoder
        hints = usual_inputs(model.get_encoder(), model.config, ())[0] if is_seq2seq else []
        sizes = {"capacity": 32, "vocabulary": WORDS, "batches": (1, 2), "longest_piece": 8}
        settings = generation_settings.read(model, hints)
        self.facts = Generation(**sizes, has_encoder=is_seq2seq, settings=settings)

    def reset(self):
        self.held = {}

    def __call__(self, inputs):
        name = self.facts.tokens
        new = {key: torch.tensor(value) for key, value in inputs.items()}
        if list(new) == [name] and self.held:
            new[name] = torch.cat([self.held[name], new[name]], 1)
        self.held |= new
        with torch.no_grad():
            return {"logits": self.model(**self.held).logits[:, -1].numpy()}

    def generate(self, **arguments):
        return greedy.generate(self, self.facts, arguments)


def expected(model, **arguments):
    arrays = {k: torch.tensor(v) for k, v in arguments.items() if isinstance(v, np.ndarray)}
    return model.generate(**arguments | arrays).tolist()


@given(st.sampled_from(["gpt2", "bart"]), SETTINGS, st.integers(1, 4), st.integers(0, 99))
def test_each_setting_acts_as_in_transformers(name, settings, length, seed):
    ids = np.random.default_rng(seed).integers(3, WORDS, (2, length))
    found = InTorch(shared(name)).generate(input_ids=ids, **settings)
    assert found.tolist() == expected(shared(name), input_ids=ids, **settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"encoder_repetition_penalty": 4.0},
        {"encoder_no_repeat_ngram_size": 1},
        {"exponential_decay_length_penalty": (1, 3.0)},
        {"max_length": 6},
    ],
)
def test_the_rarer_settings_come_from_the_checkpoint(settings):
    model, ids = made("bart"), np.arange(3, WORDS - 1).reshape(2, -1)
    before = expected(model, input_ids=ids)
    model.generation_config.update(**settings)
    found = InTorch(model).generate(input_ids=ids).tolist()
    assert before != found == expected(model, input_ids=ids)


@pytest.mark.parametrize("language", [None, "<|fr|>"])
def test_whisper_starts_with_its_language_and_task(language):
    model = made("whisper")
    model.generation_config = hf.GenerationConfig(
        **SPECIAL,
        decoder_start_token_id=1,
        lang_to_id={"<|en|>": 7, "<|fr|>": 8, "<|de|>": 9},
        task_to_id={"transcribe": 10},
        forced_decoder_ids=[[1, None], [2, 10]],
        no_timestamps_token_id=11,
        language=language,
        suppress_tokens=[0, 2, 4],
        begin_suppress_tokens=[3],
    )
    decoder = InTorch(model)
    assert decoder.facts.settings.start_tokens == (1, language and 8, 10, 11)
    audio = np.random.default_rng(0).normal(size=(2, 4, 10)).astype(np.float32)
    found = decoder.generate(input_features=audio, max_new_tokens=5)
    options = {"max_new_tokens": 5, "return_dict_in_generate": True}
    assert found.tolist() == model.generate(torch.tensor(audio), **options).sequences.tolist()


@pytest.mark.parametrize("wrong", [WORDS, -1])
@pytest.mark.parametrize("name", ["forced_bos_token_id", "forced_eos_token_id", "sequence_bias"])
def test_a_setting_cannot_pick_a_token_outside_the_vocabulary(name, wrong):
    value = [[[wrong], 3.0]] if name == "sequence_bias" else wrong
    with pytest.raises(RecipeError, match=f"`{name}` holds the id {wrong}, which is outside"):
        InTorch(shared("gpt2")).generate(input_ids=[[3]], max_new_tokens=1, **{name: value})


def test_sampling_and_beams_are_refused_until_they_are_turned_off():
    model, ids = made("gpt2"), np.array([[3, 4]])
    model.generation_config.update(do_sample=True, temperature=0.7, num_beams=4)
    decoder, off = InTorch(model), {"do_sample": False, "num_beams": 1}
    assert decoder.facts.settings.not_greedy["temperature"] == 0.7
    with pytest.raises(RecipeError, match="pass do_sample=False, num_beams=1"):
        decoder.generate(input_ids=ids)
    assert decoder.generate(input_ids=ids, **off).tolist() == expected(model, input_ids=ids, **off)


def on_the_cpu(path):
    """What `Engine` does, with the build's ONNX files in place of its plans."""
    decoder, facts = built.emulation(path), Manifest.read(path).generation
    return SimpleNamespace(
        generate=lambda inputs=(), /, **named: greedy.generate(decoder, facts, dict(inputs) | named)
    )


@pytest.mark.parametrize("where", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_build_carries_the_settings(project, where):
    model = made("gpt2")
    model.generation_config.update(
        repetition_penalty=2.0, suppress_tokens=[5], min_new_tokens=3, max_new_tokens=6
    )
    model.save_pretrained("model")
    profiles = [{"batch": [1, 1, 2], "sequence": [1, 2, 4]}]
    path = project.recipe(
        model={"huggingface": "model"}, kv_cache={"length": 16}, profiles=profiles
    )
    assert project.result("build", path)["generation"]["settings"]["suppress_tokens"] == [5]
    ids = np.array([[3, 4, 6, 7, 8], [0, 0, 9, 10, 11]])
    inputs = {"input_ids": ids, "attention_mask": (ids > 0).astype(np.int64)}
    engine = (on_the_cpu if where == "cpu" else trtbuild.Engine)(project.folder / "build/net.json")
    # Each prompt is asked alone, since some releases of transformers penalize padding as a repeat.
    alone = [expected(model, input_ids=row[None, row > 0])[0] for row in ids]
    wanted = [alone[0], [0, 0, *alone[1]]]
    wanted = [row + [0] * (max(map(len, wanted)) - len(row)) for row in wanted]
    for _ in range(2):  # the second call starts from an empty cache too
        assert engine.generate(inputs).tolist() == wanted


@pytest.mark.slow
def test_the_guide_gives_the_text_of_transformers(project, monkeypatch):
    page = (REPOSITORY / "docs/guides/decoders.md").read_text(encoding="utf-8")
    recipe = project.write("writer.yaml", re.search(r"```yaml\n(.*?)```", page, re.S)[1])
    project.run("export", recipe, "--set", "precision=fp32")
    monkeypatch.setattr(trtbuild, "Engine", lambda path: on_the_cpu(project.folder / path))
    exec(re.search(r"```python\n(.*?)```", page, re.S)[1], names := {})
    model = hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    options = {"max_new_tokens": 20, "no_repeat_ngram_size": 2}
    assert names["tokens"].tolist() == expected(model, **names["prompt"], **options)


@pytest.mark.parametrize(
    ("length", "batch", "words"),
    [(10**6, 1, "131072"), (5000, 1, "`length: 4096` or less"), (4096, 10**7, "limit is 128 GiB")],
)
def test_a_cache_past_its_limit_is_refused(project, length, batch, words):
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 20}
    hf.T5ForConditionalGeneration(hf.T5Config(**sizes)).save_pretrained("t5")
    path = project.recipe(
        model={"huggingface": "t5"},
        kv_cache={"length": length},
        profiles=[{"batch": [1, 1, batch], "sequence": 4}],
    )
    assert words in project.error("export", path, exits=2)
