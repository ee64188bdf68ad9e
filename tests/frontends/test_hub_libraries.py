"""Hub models, called as their libraries call them, on text and sound as users have them."""

import numpy as np
import pytest
import transformers

from support import graphs, hub_models
from support.project import statuses
from trtbuild.accuracy.cases import load_cases
from trtbuild.accuracy.cpu.session import Session
from trtbuild.graph.io import files

LINES = ["the cat sat", "a red dog ran on the mat", "the dog", "a cat ran", "the red mat"]
PROFILES = [{"batch": [1, 2, 4], "sequence": [2, 8, 16]}]


def result(project, manifest, encoded):
    inputs = {
        i["name"]: np.asarray(encoded[i["name"]], i["dtype"])
        for i in manifest["bindings"]["inputs"]
    }
    return next(iter(Session(files.load(project.folder / "build/net.onnx"))(inputs).values()))


def samples(project):
    return [case.inputs for case in load_cases(project.folder / "build/net.npz") if case.inputs]


def test_a_sentence_embedding_equals_encode(project):
    from sentence_transformers import SentenceTransformer

    _, tokenizer = hub_models.bert(transformers.BertModel)
    model = SentenceTransformer("bert", device="cpu")
    model.save("sentences")
    path = project.recipe(model={"sentence_transformers": "sentences"}, profiles=PROFILES)
    manifest = project.result("export", path)
    found = result(project, manifest, tokenizer(LINES[:3], padding=True))
    np.testing.assert_allclose(found, model.encode(LINES[:3]), atol=1e-4)
    bare = project.recipe(model={"huggingface": "sentences"}, profiles=PROFILES)
    assert "sentence_transformers" in " ".join(project.result("export", bare)["warnings"])


def test_text_gives_the_same_samples_however_it_is_saved(project):
    _, tokenizer = hub_models.bert(transformers.BertModel)
    path = project.recipe(
        model={"huggingface": "bert"}, profiles=PROFILES, data={"text": "lines.txt"}
    )
    found = []
    for text in ("\n".join(LINES), "\ufeff" + "\r\n\r\n".join(LINES) + "\r\n"):
        (project.folder / "lines.txt").write_bytes(text.encode())
        project.run("export", path)
        found.append([each["input_ids"].tolist() for each in samples(project)])
    assert found[0] == found[1]
    held_out = tokenizer(LINES[3])["input_ids"]
    assert any(held_out == row[:5] for ids in found[0] for row in ids)


def test_sound_is_resampled_and_a_broken_file_is_named(project):
    soundfile = pytest.importorskip("soundfile")

    (project.folder / "clips/more").mkdir(parents=True)
    tone = 0.5 * np.sin(2 * np.pi * 1000 * np.arange(4410) / 44100)
    soundfile.write("clips/more/tone.wav", np.stack([tone, tone], 1), 44100)
    path = project.onnx_recipe(
        graphs.model("(float[1, n] x) => (float[1, n] y) { y = Tanh(x) }"),
        profiles=[{"n": [160, 1600, 1600]}],
        data={"audio": "clips", "sampling_rate": 16000},
    )
    project.run("export", path)
    wave = next(each["x"][0] for each in samples(project) if each["x"].size == 1600)
    assert np.abs(np.fft.rfft(wave)).argmax() * 16000 / 1600 == 1000
    (project.folder / "clips/broken.wav").write_text("no sound")
    assert "broken.wav" in project.error("export", path, exits=2)


def test_a_diffusers_unet(project):
    import diffusers

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    sizes = {
        "sample_size": 8,
        "block_out_channels": [8],
        "layers_per_block": 1,
        "norm_num_groups": 4,
    }
    diffusers.UNet2DModel(**blocks, **sizes).save_pretrained("unet")
    path = project.recipe(model={"diffusers": "unet"}, profiles=[{"batch": [1, 2, 4]}])
    manifest = project.result("export", path)
    assert [each["name"] for each in manifest["bindings"]["inputs"]] == ["sample", "timestep"]
    assert statuses(manifest)["source"] == "passed"
