"""Class names: read as people save them, counted against the model, and kept between builds."""

import configparser
import shutil
from pathlib import Path

import onnx
import pytest

from support import graphs
from trtbuild.commands.packaging.labels import Labels, classes_of_detector
from trtbuild.errors import RecipeError
from trtbuild.graph.io import files

NAMES = ["cat", "wild dog", "no"]
CLASSIFIER = """(float[1, 3, 8, 8] image) => (float[1, 3] scores) {
    scores = ReduceMean<keepdims = 0>(image, axes)
}"""
DETECTOR = "(float[1, 3, 8, 8] image) => (float[1, {}] head) {{ head = Reshape(image, to) }}"


def classifier(project, names=None):
    model = graphs.model(CLASSIFIER, axes=[2, 3])
    if names:
        onnx.helper.set_model_props(model, {"names": repr(dict(enumerate(names)))})
    return project.onnx_recipe(model, preprocess={"image": {}})


def detector(project, shape=(6, 32), nms=(), **keys):
    return project.onnx_recipe(
        graphs.model(DETECTOR.format("{}, {}".format(*shape)), to=[1, *shape]),
        preprocess={"image": {}},
        postprocess={"nms": {"format": "yolov8", "limit": 2} | dict(nms)},
        **keys,
    )


def nvinfer_labels(folder):
    config = configparser.ConfigParser()
    config.read(f"{folder}/net/config_infer.txt")
    return Path(folder, "net", config["property"]["labelfile-path"]).read_text()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "\ufeffcat \r\nwild\xa0dog\r\n\r\nno\r\n".encode()),
        ("a.txt", "cat\rwild dog\rno".encode("utf-16")),
        ("a.txt", b"cat;wild dog;no;\n"),
        ("a.txt", b"0: cat\n1: wild dog\n2: no\n"),
        ("a.csv", b'Animals,\n,\nid,name\n2,"wild dog"\n1,cat\n3,no\n'),
        ("a.csv", b"id;name\n0;cat\n1;wild dog\n2;no\n"),
        ("a.csv", b'"name","id"\n"cat","0"\n"wild dog","1"\n"no","2"\n'),
        ("a.csv", b"index,mid,display_name\n0,/m/a,cat\n1,/m/b,wild dog\n2,/m/c,no\n"),
        ("a.json", b'[\n\t"cat",\n\t"wild dog",\n\t"no"\n]'),
        ("config.json", b'{"id2label": {"1": "wild dog", "0": "cat", "2": "no"}}'),
        ("data.yaml", b"path: here\nnames:\n  0: cat\n  1: wild dog\n  2: no\n"),
    ],
)
def test_names_read_the_same_however_they_are_saved(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert Labels.of(tmp_path / name, {}).names == NAMES


@pytest.mark.parametrize("names", [["0,5 l", "0,7 l"], ["1 star", "2 stars"], ["0", "1"]])
def test_a_name_may_start_with_a_number(project, names):
    assert Labels.of(project.write("a.txt", "\n".join(names)), {}).names == names


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", b"\n"),
        ("a.csv", b"id,en,fr\n0,cat,chat\n1,dog,chien"),
        ("a.txt", b"caf\xe9"),
        ("a.json", b'{"0": "a", "2": "b"}'),
        ("a.json", b"["),
    ],
)
def test_a_faulty_file_is_named(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(RecipeError, match=name):
        Labels.of(tmp_path / name, {})


@pytest.mark.parametrize(
    ("shape", "nms", "keys", "classes"),
    [
        ((8, 24), {"rounds": 2, "candidates": 8}, {"precision": "fp16"}, 4),
        ((32, 6), {"format": "yolov5", "agnostic": True}, {}, 1),
        ((24, 8), {"format": "yolov5"}, {"target": "tensorrt-10.3"}, 3),
    ],
)
def test_a_detectors_classes_are_found_in_its_graph(project, shape, nms, keys, classes):
    project.run("export", detector(project, shape, nms, **keys))
    assert classes_of_detector(files.load(Path("build/net.onnx"))) == classes


def test_a_detector_takes_only_as_many_labels_as_it_has_classes(project):
    project.run("build", recipe := detector(project))
    for server, names in (("--deepstream", "person"), ("--triton", "Classes\nperson\ncar")):
        arguments = [server, "models", "--labels", project.write("names.txt", names)]
        error = project.error("package", recipe, *arguments, exits=2)
        assert "names.txt" in error and "2 classes" in error
    project.run("package", recipe, "--deepstream", "models")
    assert nvinfer_labels("models") == "0\n1\n"


def test_a_classifier_with_no_names_is_labelled_by_number(project):
    project.run("build", recipe := classifier(project))
    project.run("package", recipe, "--deepstream", "models")
    assert nvinfer_labels("models") == "0;1;2\n"


def test_the_sources_names_are_counted_too(project):
    project.run("build", recipe := classifier(project, NAMES[:2]))
    assert "--labels" in project.error("package", recipe, "--deepstream", "models", exits=2)
    assert "no labels" in project.run("package", recipe, "--triton", "models").stdout


def test_both_servers_keep_their_labels_in_one_folder(project):
    project.run("build", recipe := classifier(project, NAMES))
    for server in ("--triton", "--deepstream"):
        project.run("package", recipe, server, "models")
    assert Path("models/net/labels.txt").read_text().splitlines() == NAMES
    assert nvinfer_labels("models") == "cat;wild dog;no\n"


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (NAMES, NAMES[::-1], "0 was `cat` and is `no`"),
        (NAMES, None, "are gone"),
        (NAMES, NAMES, None),
        (None, NAMES, None),
    ],
)
def test_compare_fails_when_class_names_change(project, old, new, words):
    project.run("export", classifier(project, old))
    shutil.copytree("build", "old")
    project.run("export", classifier(project, new))
    arguments = ["old/net.json", "build/net.json", "--accept-drift"]
    said = project.run("compare", *arguments, exits=1 if words else 0).stdout
    assert (words or "passed") in " ".join(said.split())
