"""`package --deepstream`: the config gives the plan the pixels that its build was checked on."""

import configparser
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from support import graphs

FOLDER = Path("nvinfer/net")
CLASSIFIER = """(float[batch, 3, 8, 8] image) => (float[batch, 3] scores) {{
    means = ReduceMean<keepdims = 0>(image, axes)
    scores = {}(means)
}}"""
DETECTOR = (
    "(float[batch, 3, 8, 8] image) => (float[batch, 6, 32] head) { head = Reshape(image, to) }"
)
BATCH = [{"batch": [1, 1, 2]}]
# The fields of NVIDIA's nvdsinfer.h that the parser uses, and a caller for it.
HEADER = """
struct NvDsInferLayerInfo {
  const char* layerName; void* buffer; struct { unsigned numElements; } inferDims;
};
struct NvDsInferNetworkInfo { unsigned width, height; };
struct NvDsInferObjectDetectionInfo {
  unsigned classId; float left, top, width, height, detectionConfidence;
};
struct NvDsInferAttribute {
  unsigned attributeValue; float attributeConfidence; char* attributeLabel;
};
"""
CALLER = """
#include <cstdio>
#include "parser.cpp"
int main() {
  int count = 1, classes[] = {1, 0};
  float boxes[] = {-1, 2, 5, 9, 0, 0, 0, 0}, scores[] = {0.5, 0};
  Layers layers = {{"detection_scores", scores}, {"num_detections", &count},
                   {"detection_boxes", boxes}, {"detection_classes", classes}};
  std::vector<NvDsInferObjectDetectionInfo> objects;
  if (TrtbuildParseDetections(layers, {8, 8}, {1}, objects)) return 1;
  TrtbuildParseDetections(layers, {8, 8}, {2}, objects);
  for (auto [label, left, top, width, height, score] : objects)
    printf("%u %g %g %g %g %g ", label, left, top, width, height, score);
}
"""
LOGITS_CALLER = """
#include <cstdio>
#include <string>
#include <vector>
#include "nvdsinfer.h"
extern "C" bool TrtbuildParseLogits(const std::vector<NvDsInferLayerInfo>&,
    const NvDsInferNetworkInfo&, float, std::vector<NvDsInferAttribute>&, std::string&);
int main() {
  float logits[] = {0, 0, 1.7917595};
  std::vector<NvDsInferAttribute> best;
  std::string text;
  if (!TrtbuildParseLogits({{"scores", logits, {3}}}, {8, 8}, 0, best, text)) return 1;
  auto [number, confidence, label] = best[0];
  printf("%u %g %s|%s", number, confidence, label, text.c_str());
}
"""


def classifier(project, last="Identity", **keys):
    Path("photos").mkdir()
    Image.new("RGB", (8, 8), (10, 100, 200)).save("photos/one.png")
    return project.onnx_recipe(
        graphs.model(CLASSIFIER.format(last), axes=[2, 3]), profiles=BATCH, **keys
    )


def config_of(project, recipe, labels):
    project.write("names.txt", labels)
    project.run("build", recipe)
    project.run("package", recipe, "--deepstream", "nvinfer", "--labels", "names.txt")
    config = configparser.ConfigParser()
    config.read(FOLDER / "config_infer.txt")
    plan = FOLDER / config["property"]["model-engine-file"]
    assert plan.read_bytes() == Path("build/net.plan").read_bytes()
    return config


def test_a_classifier_gets_the_numbers_that_its_samples_had(project):
    steps = {"mean": [0.1, 0.2, 0.3], "std": 0.5, "channel_order": "bgr"}
    recipe = classifier(project, data={"images": "photos", **steps})
    keys = config_of(project, recipe, "a;b\nc\nd\n")["property"]
    assert (keys["network-type"], keys["model-color-format"], keys["batch-size"]) == ("1", "1", "2")
    offsets = np.array(keys["offsets"].split(";"), float)
    fed = float(keys["net-scale-factor"]) * ([200, 100, 10] - offsets)
    np.testing.assert_allclose(fed, (np.array([200, 100, 10]) / 255 - steps["mean"]) / 0.5, 1e-6)
    assert keys["parse-classifier-func-name"] in (FOLDER / "parser.cpp").read_text()
    assert (FOLDER / keys["labelfile-path"]).read_text() == "a,b;c;d\n"


def test_a_plan_that_normalizes_and_gives_probabilities_needs_no_parser(project):
    steps = {"image": {"std": [0.2, 0.3, 0.4], "layout": "nhwc"}}
    keys = config_of(project, classifier(project, "Softmax", preprocess=steps), "a\nb\nc")[
        "property"
    ]
    assert (keys["net-scale-factor"], keys["network-input-order"]) == ("1", "1")
    assert keys["infer-dims"] == "3;8;8"
    assert not {"offsets", "custom-lib-path"} & set(keys)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_a_detector_is_letterboxed_and_its_resolved_box_format_parsed(project):
    recipe = project.onnx_recipe(
        graphs.model(DETECTOR, to=[-1, 6, 32]),
        preprocess={"image": {"letterbox": 8}},
        postprocess={"nms": {"format": "yolov8", "limit": 2}},
        profiles=[{"batch": 1, "frame_height": 9, "frame_width": 16}],
    )
    config = config_of(project, recipe, "person\ncar\n")
    wanted = {"infer-dims": "3;9;16", "maintain-aspect-ratio": "1", "num-detected-classes": "2"}
    assert wanted.items() <= dict(config["property"]).items()
    assert config["class-attrs-all"]["topk"] == "2"
    project.write("nvdsinfer.h", HEADER)
    subprocess.run(
        ["g++", "-I.", f"-I{FOLDER}", project.write("main.cpp", CALLER), "-ldl"], check=True
    )
    assert subprocess.check_output("./a.out", text=True) == "1 0 2 5 6 0.5 "


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_the_parser_of_logits_sets_the_label_itself(project):
    config_of(project, classifier(project, preprocess={"image": {}}), 'a\nb\n"c" %s\n')
    project.write("nvdsinfer.h", HEADER)
    library, caller = FOLDER.absolute() / "parser.so", project.write("main.cpp", LOGITS_CALLER)
    subprocess.run(
        ["g++", "-shared", "-fPIC", "-I.", FOLDER / "parser.cpp", "-ldl", "-o", library], check=True
    )
    subprocess.run(["g++", caller, library], check=True)
    assert subprocess.check_output("./a.out", text=True) == '2 0.75 "c" %s|"c" %s '


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"data": {"images": "photos", "std": [1, 2, 3]}}, "`std` differs by channel"),
        ({"data": {"images": "photos", "resize": 10, "crop": 8}}, "cannot crop"),
        ({"preprocess": {"image": {"dtype": "uint8"}}}, "preprocess.image.dtype=float32"),
        ({}, "does not state how pixels"),
    ],
)
def test_what_nvinfer_cannot_express_is_refused_and_nothing_is_written(project, keys, words):
    project.run("build", recipe := classifier(project, **keys))
    asked = ["--triton", "models", "--deepstream", "nvinfer"]
    assert words in project.error("package", recipe, *asked, exits=3)
    assert not Path("models").exists() and not Path("nvinfer").exists()


def test_a_single_logit_is_refused_since_its_softmax_is_constant(project):
    text = "(float[1, 3, 8, 8] image) => (float[1, 1] y) { m = ReduceMean(image) y = Flatten(m) }"
    project.run(
        "build", recipe := project.onnx_recipe(graphs.model(text), preprocess={"image": {}})
    )
    assert "sigmoid" in project.error("package", recipe, "--deepstream", "nvinfer", exits=3)
