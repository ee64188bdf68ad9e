"""`preprocess` and `data.images` for a hub model, against that library's own transform."""

import numpy as np
import pytest
import skimage.data
import torch
import transformers
from PIL import Image

from support.built import EITHER_WAY, emulation
from trtbuild.data import image_transforms
from trtbuild.data.samples import Samples
from trtbuild.data.sizing import Sizing
from trtbuild.errors import RecipeError
from trtbuild.frontends.wrapping.preprocess_steps import resolve
from trtbuild.recipe.schema.processing import Preprocess
from trtbuild.recipe.yaml.loading import load_recipe
from trtbuild.records.graph import TensorSpec

BYTES = {"dtype": "uint8", "layout": "nhwc"}
FRAMES = [{"batch": [1, 1, 2], "frame_height": [16, 60, 200], "frame_width": [16, 80, 300]}]
SQUARE = {"height": 32, "width": 32}
CLIP = {"size": {"shortest_edge": 36}, "crop_size": SQUARE}


def photograph(height, width):
    return np.ascontiguousarray(skimage.data.astronaut()[30 : 30 + height, 140 : 140 + width])


def save_processor(folder, kind, **settings):
    processor = getattr(transformers, f"{kind}ImageProcessor")(**settings)
    processor.save_pretrained(folder)
    return processor


def save_model(folder):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.ViTConfig(
        image_size=32, patch_size=8, num_hidden_layers=1, num_labels=10, **sizes
    )
    model = transformers.ViTForImageClassification(config).eval()
    model.save_pretrained(folder)
    return model


def steps_for(folder, **keys):
    given = Preprocess(**keys).with_defaults(has_processor=True)
    return resolve(given, lambda: image_transforms.load(str(folder), {}, 3, ()), ())


def error_of(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@EITHER_WAY
def test_resize_auto_gives_what_the_library_gives_in_fp16(project, opened):
    model, processor = save_model("hf"), save_processor("hf", "CLIP", **CLIP)
    path = project.recipe(
        model={"huggingface": "hf"},
        preprocess={"pixel_values": BYTES | {"resize": "auto", "channel_order": "bgr"}},
        profiles=FRAMES,
        precision="fp16",
    )
    project.run("build", path)
    run = opened()
    for size in ((200, 300), (171, 113), (20, 27), (36, 43), (200, 16)):
        image = photograph(*size)
        with torch.no_grad():
            expected = model(**processor(Image.fromarray(image), return_tensors="pt")).logits
        actual = run({"pixel_values": image[None, ..., ::-1].copy()})["logits"]
        assert error_of(actual, expected.numpy()) < 0.005, size


def test_without_a_resize_the_mean_and_std_are_the_processors(project):
    model, processor = save_model("hf"), save_processor("hf", "ViT", size=SQUARE)
    keys = {"preprocess": {"pixel_values": BYTES}, "profiles": [{"batch": 1}]}
    project.run("export", project.recipe(model={"huggingface": "hf"}, **keys))
    image = photograph(32, 32)
    with torch.no_grad():
        expected = model(**processor(image, return_tensors="pt")).logits.numpy()
    assert error_of(emulation()({"pixel_values": image[None]})["logits"], expected) < 1e-4


def test_a_plan_that_differs_from_the_library_fails_its_check(project, monkeypatch):
    """This processor mirrors only frames of the max size, so only the checks can see it."""
    save_model("hf")
    kind = type(save_processor("hf", "ViT", size=SQUARE))

    def mirroring(self, images, **options):
        is_large = images.size == (300, 200)
        mirrored = images.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return original(self, mirrored if is_large else images, **options)

    original = kind.__call__
    monkeypatch.setattr(kind, "__call__", mirroring)
    preprocess = {"pixel_values": BYTES | {"resize": "auto"}}
    path = project.recipe(model={"huggingface": "hf"}, preprocess=preprocess, profiles=FRAMES)
    assert "frame_width=300" in project.run("export", path, exits=1).output


@pytest.mark.parametrize(
    ("kind", "settings", "expected"),
    [
        ("ViT", {"size": {"height": 24, "width": 40}}, ((24, 40), (24, 40), "bilinear", "rgb")),
        ("CLIP", CLIP, ((36,), (32, 32), "bicubic", "rgb")),
        ("DeiT", {}, ((256, 256), (224, 224), "bicubic", "rgb")),
        ("ConvNext", {"size": {"shortest_edge": 224}}, ((256,), (224, 224), "bicubic", "rgb")),
        ("ConvNext", {"size": {"shortest_edge": 384}}, ((384, 384), (384, 384), "bicubic", "rgb")),
        ("MobileViT", {"size": {"shortest_edge": 288}}, ((288,), (256, 256), "bicubic", "bgr")),
    ],
)
def test_each_kind_of_processor_is_followed(tmp_path, kind, settings, expected):
    processor = save_processor(tmp_path, kind, **settings)
    steps = steps_for(tmp_path, resize="auto")
    sizing, normalization = steps.sizing, steps.normalization
    assert (sizing.resize, sizing.size, sizing.filter, normalization.channel_order) == expected
    image = photograph(250, 333)
    theirs = processor(image, return_tensors="np")["pixel_values"][0].transpose(1, 2, 0)
    assert error_of(normalization(sizing(image)), theirs) < 0.002


def test_either_order_of_the_two_passes_matches_and_a_shift_does_not():
    image = np.random.default_rng(0).integers(0, 256, (333, 250, 1), np.uint8)
    sizing, bicubic = Sizing((256, 256), filter="bicubic"), Image.Resampling.BICUBIC
    lowered = Image.fromarray(image[..., 0]).resize((250, 256), bicubic)
    height_first = np.atleast_3d(lowered.resize((256, 256), bicubic))
    assert sizing.matches(image, sizing(image), height_first).all()
    assert sizing.matches(image, np.roll(sizing(image), 1, 0), height_first).mean() < 0.1


def test_a_stated_key_replaces_only_itself(tmp_path):
    processor = save_processor(tmp_path, "CLIP", **CLIP)
    steps = steps_for(tmp_path, mean=0.25, resize=[20, 20])
    assert steps.normalization.mean == (0.25,)
    np.testing.assert_allclose(steps.normalization.std, processor.image_std, atol=1e-6)
    assert (steps.sizing.size, steps.sizing.filter, steps.library) == ((20, 20), "bicubic", None)
    assert not steps_for(tmp_path, resize="auto", antialias=False).sizing.antialias
    assert not steps_for(tmp_path, letterbox=32).sizing.antialias


@pytest.mark.parametrize(
    ("kind", "settings", "words"),
    [
        ("Detr", {"size": {"shortest_edge": 64, "longest_edge": 128}}, "images of different sizes"),
        ("Sam", {"size": {"longest_edge": 32}, "pad_size": SQUARE}, "more than a resize"),
        ("ViT", {"size": SQUARE, "resample": 0}, "the nearest filter"),
        ("Pix2Struct", {"max_patches": 4}, "no `pixel_values`"),
    ],
)
def test_what_a_plan_cannot_follow_is_refused_with_the_cause(tmp_path, kind, settings, words):
    save_processor(tmp_path, kind, **settings)
    with pytest.raises(RecipeError, match=words):
        steps_for(tmp_path, resize="auto")


def samples_of(project, model, shape, **keys):
    Image.fromarray(photograph(90, 131)).save("a.png")
    recipe = load_recipe(project.recipe(model=model, data={"images": "a.png"} | keys))
    (sample,) = Samples(recipe.data, [TensorSpec(name="x", dtype="float32", shape=shape)])
    return sample.arrays["x"]


def test_samples_with_a_size_of_their_own_keep_the_processors_values(project):
    save_model("hf")
    processor = save_processor("hf", "CLIP", **CLIP)
    found = samples_of(project, {"huggingface": "hf"}, (1, 3, 32, 32), resize=36, crop=32)
    expected = processor(photograph(90, 131), return_tensors="np")["pixel_values"]
    assert error_of(found, expected) < 0.002
    bare = samples_of(project, {"huggingface": "hf"}, (1, 3, 32, 32), mean=0, std=1)
    assert 0 <= bare.min() < bare.max() <= 1


@EITHER_WAY
def test_a_timm_model_follows_its_pretrained_cfg(project, opened):
    timm = pytest.importorskip("timm")
    overlay = {"input_size": [3, 64, 64], "crop_pct": 0.9, "mean": [0.3, 0.4, 0.5]}
    args = {"pretrained": False, "pretrained_cfg_overlay": overlay}
    net = timm.create_model("test_resnet", **args).eval()
    torch.save(net.state_dict(), "net.pt")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(net))
    model = {"timm": "test_resnet", "args": args, "weights": "net.pt"}
    expected = transform(Image.fromarray(photograph(90, 131)))[None]
    np.testing.assert_allclose(samples_of(project, model, (1, 3, 64, 64)), expected, atol=1e-6)
    preprocess = {"x": BYTES | {"resize": "auto"}}
    project.run("build", project.recipe(model=model, preprocess=preprocess, profiles=FRAMES))
    (actual,) = opened()({"x": photograph(90, 131)[None]}).values()
    assert error_of(actual, net(expected).detach().numpy()) < 0.003
