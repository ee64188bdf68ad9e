import numpy as np
import pytest
import tifffile
from PIL import Image

from support.precisions import Export, residual_block
from trtbuild.data.samples import Samples
from trtbuild.errors import RecipeError
from trtbuild.recipe.schema.images import Images
from trtbuild.recipe.schema.model import Span
from trtbuild.records.graph import TensorSpec


def read(folder, shape, dtype="float32", **options):
    spec = TensorSpec(name="x", dtype=dtype, shape=shape)
    return [s.arrays["x"] for s in Samples(Images(images=str(folder), **options), [spec])]


@pytest.fixture
def orange(tmp_path):
    Image.new("RGB", (40, 20), (255, 102, 0)).save(tmp_path / "orange.PNG")
    return tmp_path


def test_pixels_are_scaled_then_normalized_in_the_given_channel_order(orange):
    options = {"scale": "1/51", "mean": [1, 0, 1], "std": 2, "channel_order": "BGR"}
    (x,) = read(orange, ("batch", 3, 4, 6), **options)
    assert x.shape == (1, 3, 4, 6)
    np.testing.assert_allclose(x[0, :, 0, 0], [-0.5, 1, 2])


def test_the_layout_and_scale_follow_the_input(orange):
    assert read(orange, (1, 4, 6, 3), "uint8")[0][0, 0, 0].tolist() == [255, 102, 0]
    np.testing.assert_allclose(read(orange, (3, 4, 6))[0][:, 0, 0], [1, 0.4, 0])
    assert read(orange, (1, 1, 4, 6))[0].shape == (1, 1, 4, 6)


@pytest.mark.parametrize(
    ("options", "size"),
    [
        ({}, (20, 40)),
        ({"resize": 10}, (10, 20)),
        ({"resize": [7, 5]}, (7, 5)),
        ({"crop": 8}, (8, 8)),
    ],
)
def test_sizes(orange, options, size):
    assert read(orange, (1, 3, "height", "width"), **options)[0].shape[2:] == size


def test_the_crop_is_from_the_centre(tmp_path):
    Image.fromarray(np.arange(24, dtype=np.uint8).reshape(4, 6)).save(tmp_path / "a.png")
    assert read(tmp_path, (1, 2, 2), "uint8", crop=2)[0].tolist() == [[[8, 9], [14, 15]]]


def test_images_as_cameras_and_scanners_save_them(tmp_path):
    (tmp_path / "class").mkdir()
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.new("RGB", (8, 4), "white").save(tmp_path / "a.jpg", exif=turned)
    Image.new("RGBA", (4, 8), "white").save(tmp_path / "b.png")
    Image.fromarray(np.full((8, 4), 1 << 15, np.uint16)).save(tmp_path / "class" / "c.png")
    (tmp_path / "._a.jpg").write_text("a resource fork")
    found = read(tmp_path, (1, 3, "height", "width"))
    assert [x.shape for x in found] == [(1, 3, 8, 4)] * 3
    np.testing.assert_allclose([x.mean() for x in found], [1, 1, 0.5], atol=0.01)


def test_images_of_floats_and_of_16_bits_keep_their_values(tmp_path):
    depths = np.float32([[0.25, 0.5], [-3, 700]])
    Image.fromarray(depths).save(tmp_path / "a.tiff")
    Image.fromarray(np.uint16([[1, 2], [300, 65535]])).save(tmp_path / "b.png")
    floats, wide = read(tmp_path, (1, 2, 2))
    np.testing.assert_array_equal(floats[0], depths)
    np.testing.assert_allclose(wide[0] * 65535, [[1, 2], [300, 65535]], rtol=1e-6)
    assert read(tmp_path, (1, 2, 2), "int32")[1].tolist() == [[[1, 2], [300, 65535]]]
    assert read(tmp_path, (1, 2, 2), "uint8")[1].tolist() == [[[0, 0], [1, 255]]]
    Image.fromarray(depths * np.nan).save(tmp_path / "c.tiff")
    with pytest.raises(RecipeError, match=r"c\.tiff cannot be read"):
        read(tmp_path, (1, 2, 2))


@pytest.mark.parametrize(
    ("shape", "options", "words"),
    [
        ((1, 3, 30, 30), {"crop": 30}, "orange.PNG is 20 x 40"),
        ((1, 3, 8, 8), {"resize": 8}, "orange.PNG: it holds float32"),
        ((1, 3, 8, 8), {"mean": [0, 1]}, "2 numbers for 3"),
        ((1, 3, 8, 8), {"layout": "nhwc"}, "has 8 channels"),
        ((1, 8), {}, "3 or 4 dimensions"),
    ],
)
def test_refusals(orange, shape, options, words):
    with pytest.raises(RecipeError, match=words):
        read(orange, shape, **options)


def test_a_boolean_input_is_refused(orange):
    with pytest.raises(RecipeError, match="images need a float or integer input"):
        read(orange, (1, 3, 8, 8), "bool")


def test_a_damaged_image_is_named(orange):
    (orange / "torn.jpg").write_bytes(b"\xff\xd8\xff")
    with pytest.raises(RecipeError, match=r"torn\.jpg cannot be read"):
        read(orange, (1, 3, 8, 8))


def test_a_recipe_calibrates_on_a_folder_and_sees_it_change(project):
    def add(number):
        pixels = np.random.default_rng(number).integers(0, 256, (12, 16, 3), np.uint8)
        Image.fromarray(pixels).save(project.folder / "photos" / "cats" / f"{number}.png")

    def runs():
        data = {"images": "photos", "resize": 10, "crop": 8, "mean": 0.5, "std": 0.25}
        export = Export.of(project, residual_block(), precision="int8", data=data)
        return export.report["calibration"]["runs"]

    (project.folder / "photos" / "cats").mkdir(parents=True)
    for number in range(8):
        add(number)
    assert runs() == 6
    add(8)
    assert runs() == 7


def test_a_misspelt_option_is_located(project):
    recipe = project.onnx_recipe(data={"images": ".", "resise": 8})
    error = project.error("export", recipe, exits=2)
    assert "unknown key `data.resise`" in error
    assert "did you mean `resize`" in error


def test_images_are_joined_to_fill_a_fixed_batch(orange):
    Image.new("RGB", (40, 20), (51, 0, 0)).save(orange / "red.png")
    spec = TensorSpec(name="x", dtype="float32", shape=("batch", 3, 4, 6))
    (batch,) = Samples(Images(images=str(orange)), [spec], [{"batch": Span.model_validate(3)}])
    assert batch.sizes == {"batch": 3}
    np.testing.assert_allclose(batch.arrays["x"][:, 0, 0, 0], [1, 0.2, 1])


def test_every_image_that_pillow_reads_counts(tmp_path):
    (tmp_path / "photos").mkdir()
    (tmp_path / "store").mkdir()
    (tmp_path / "photos" / "night").symlink_to("../store")
    saved = {"a.jfif": "JPEG", "b.tga": "TGA", "c.jp2": "JPEG2000", "d.ico": "ICO", "0001": "PNG"}
    for name, form in (saved | {"night/e.mpo": "JPEG"}).items():
        Image.new("RGB", (16, 16), "white").save(tmp_path / "photos" / name, form)
    for name in ("labels.txt", "labels.h5", "paper.pdf", "clip.mpg", "LICENSE"):
        (tmp_path / "photos" / name).write_text("0 0.5 0.5 0.1 0.1")
    assert len(read(tmp_path / "photos", (1, 3, 8, 8))) == 6


def test_an_image_that_needs_a_plugin_is_named(orange):
    (orange / "c.HEIC").write_bytes(b"\0\0\0\x18ftypheic" + bytes(99))
    with pytest.raises(RecipeError, match=r"(?s)c\.HEIC cannot be read.*convert it"):
        read(orange, (1, 3, 8, 8))


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_a_tiff_in_which_zero_is_white(tmp_path, dtype):
    values = np.array([[0, np.iinfo(dtype).max]], dtype)
    tifffile.imwrite(tmp_path / "xray.tif", values, photometric="miniswhite")
    assert read(tmp_path, (1, 1, 2))[0].tolist() == [[[1, 0]]]


def test_an_image_that_resizing_makes_huge_is_refused(tmp_path):
    Image.new("RGB", (30000, 2)).save(tmp_path / "strip.png")
    with pytest.raises(RecipeError, match=r"strip\.png is 2 x 30000, so .* 256 x 3840000"):
        read(tmp_path, (1, 3, 8, 8), resize=256, crop=8)
