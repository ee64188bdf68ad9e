"""A config for DeepStream's nvinfer, for a classifier or a detector with `postprocess.nms`."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import resources
from typing import Any

from trtbuild.commands.packaging.deepstream_pixels import picture_keys
from trtbuild.commands.packaging.repository import LABELS, PLAN, Bundle, Subject, Unservable
from trtbuild.errors import listed
from trtbuild.graph import files, walk
from trtbuild.recipe.processing import BOXES, EXTRAS, SCORES, Nms
from trtbuild.records.graph import TensorSpec

Keys = dict[str, Any]
_PARSER, _LIBRARY = "parser.cpp", "libtrtbuild_parser.so"
_HEADERS = "/opt/nvidia/deepstream/deepstream/sources/includes"
_COMPILE = f"g++ -shared -fPIC -I {_HEADERS} {_PARSER} -o {_LIBRARY}"
_DETECTOR, _CLASSIFIER, _NO_CLUSTERING = 0, 1, 4


def bundle(subject: Subject) -> Bundle:
    picture, warnings = picture_keys(subject)
    outputs, nms = subject.manifest.bindings.outputs, subject.recipe.postprocess.nms
    task = _detector(subject, outputs) if nms else _classifier(subject, outputs)
    contents, notes = _labels(subject, "\n" if nms else ";"), []
    if needs_parser := any(key.startswith("parse-") and name for key, name in task.items()):
        contents[_PARSER] = resources.files(__package__).joinpath(_PARSER).read_bytes()
        notes.append(f"compile its parser in that folder: {_COMPILE}")
    if nms and any(spec.name == EXTRAS for spec in outputs):
        notes.append(
            "keypoints and mask coefficients come as tensor metadata, not with each object"
        )

    def config(version: int) -> str:
        own = {
            "gie-unique-id": 1,
            "model-engine-file": f"{version}/{PLAN}",
            "labelfile-path": LABELS if LABELS in contents else None,
            "custom-lib-path": _LIBRARY if needs_parser else None,
        }
        groups = _group("property", own | picture | task) + (_thresholds(nms) if nms else "")
        return f"# Written by `trtbuild package`.\n{groups}"

    return Bundle("deepstream", "config_infer.txt", config, contents, notes, warnings)


def _detector(subject: Subject, outputs: tuple[TensorSpec, ...]) -> Keys:
    _require_float32([spec for spec in outputs if spec.name in (BOXES, SCORES)])
    nms = subject.recipe.postprocess.nms
    if nms and nms.classes:
        subject.require_labels_for([nms.classes])
    if not (classes := (nms and nms.classes) or len(subject.labels)):
        raise Unservable(
            "nvinfer needs the number of classes, and the source names none",
            fix="give their names with `--labels FILE`",
            key=("postprocess", "nms"),
        )
    return {
        "network-type": _DETECTOR,
        "num-detected-classes": classes,
        "cluster-mode": _NO_CLUSTERING,
        "parse-bbox-func-name": "TrtbuildParseDetections",
        "output-tensor-meta": 1 if any(spec.name == EXTRAS for spec in outputs) else None,
    }


def _classifier(subject: Subject, outputs: tuple[TensorSpec, ...]) -> Keys:
    if len(outputs) != 1 or len(outputs[0].shape) != 2:
        raise Unservable(
            "nvinfer is configured for a classifier, with one output of [batch, classes], or for a "
            f"detector with `postprocess.nms`; this model gives {listed(outputs)}",
            fix="pick that output with `outputs`, or export the raw head and add `postprocess.nms`",
            key=("outputs",),
        )
    _require_float32(list(outputs))
    subject.require_labels_for([outputs[0].shape[1]])
    return {
        "network-type": _CLASSIFIER,
        "classifier-threshold": 0,
        "parse-classifier-func-name": None
        if _gives_probabilities(subject)
        else "TrtbuildParseLogits",
    }


def _gives_probabilities(subject: Subject) -> bool:
    """nvinfer's own parser takes its scores to be those."""
    onnx = subject.build.path("onnx")
    assert onnx
    (tensor,) = files.load(onnx).outputs
    while node := walk.producer(tensor, "Cast", "Identity", "Reshape", "Flatten", "Squeeze"):
        tensor = node.inputs[0]
    return walk.producer(tensor, "Softmax", "Sigmoid") is not None


def _require_float32(outputs: list[TensorSpec]) -> None:
    for spec in (each for each in outputs if each.dtype != "float32"):
        raise Unservable(
            f"nvinfer's parser reads float32, and `{spec.name}` is {spec.dtype}",
            fix=f"write `bindings: {{{spec.name}: float32}}`",
            key=("bindings",),
        )


def _labels(subject: Subject, separator: str) -> dict[str, bytes]:
    """nvinfer splits each line at its semicolons."""
    text = separator.join(name.replace(";", ",") for name in subject.labels)
    return {LABELS: f"{text}\n".encode()} if text else {}


def _thresholds(nms: Nms) -> str:
    """nvinfer's own would drop more boxes than the plan does."""
    return "\n" + _group("class-attrs-all", {"pre-cluster-threshold": 0, "topk": nms.limit})


def _group(name: str, keys: Mapping[str, Any]) -> str:
    def text(value: Any) -> str:
        if isinstance(value, list):
            return ";".join(map(text, value))
        return f"{value:.9g}" if isinstance(value, float) else str(value)

    return f"[{name}]\n" + "".join(f"{k}={text(v)}\n" for k, v in keys.items() if v is not None)
