"""Writes a DeepStream nvinfer config for a classifier, or a detector with `postprocess.nms`."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import resources
from typing import Any

from trtbuild.commands.packaging.deepstream_pixels import input_keys
from trtbuild.commands.packaging.server_folder import PLAN, BuildToPackage, ServerFiles, Unservable
from trtbuild.errors import listed
from trtbuild.graph import walk
from trtbuild.recipe.schema.processing import BOXES, EXTRAS, SCORES, Nms
from trtbuild.records.graph import TensorSpec

Keys = dict[str, Any]
_PARSER, _LIBRARY = "parser.cpp", "libtrtbuild_parser.so"
# Triton's labels.txt has another format, and both servers may share a folder.
_LABELS = "nvinfer_labels.txt"
_HEADERS = "/opt/nvidia/deepstream/deepstream/sources/includes"
_COMPILE = f"g++ -shared -fPIC -I {_HEADERS} {_PARSER} -ldl -o {_LIBRARY}"
_DETECTOR, _CLASSIFIER, _NO_CLUSTERING = 0, 1, 4


def bundle(model: BuildToPackage) -> ServerFiles:
    image, warnings = input_keys(model)
    outputs, nms = model.manifest.bindings.outputs, model.recipe.postprocess.nms
    task = _detector(model, outputs) if nms else _classifier(model, outputs)
    classes = task.get("num-detected-classes") or outputs[0].shape[1]
    contents, notes = {_LABELS: _label_file(model, classes, "\n" if nms else ";")}, []
    if not model.labels.names:
        notes.append("the labels are the class numbers; give names with `--labels FILE`")
    if needs_parser := any(key.startswith("parse-") and name for key, name in task.items()):
        contents[_PARSER] = resources.files(__package__).joinpath(_PARSER).read_bytes()
        notes.append(f"compile the output parser in that folder: {_COMPILE}")
    if nms and any(spec.name == EXTRAS for spec in outputs):
        notes.append(
            "keypoints and mask coefficients are attached as tensor metadata, not per object"
        )

    def config(version: int) -> str:
        paths = {
            "gie-unique-id": 1,
            "model-engine-file": f"{version}/{PLAN}",
            "labelfile-path": _LABELS,
            "custom-lib-path": _LIBRARY if needs_parser else None,
        }
        groups = _group("property", paths | image | task) + (_thresholds(nms) if nms else "")
        return f"# Written by `trtbuild package`.\n{groups}"

    return ServerFiles("deepstream", "config_infer.txt", config, contents, notes, warnings)


def _detector(model: BuildToPackage, outputs: tuple[TensorSpec, ...]) -> Keys:
    _require_float32([spec for spec in outputs if spec.name in (BOXES, SCORES)])
    if not (classes := model.detector_classes or len(model.labels.names)):
        raise Unservable(
            "nvinfer needs the number of classes, and it cannot be read from this model",
            fix="pass the class names with `--labels FILE`",
            key=("postprocess", "nms"),
        )
    return {
        "network-type": _DETECTOR,
        "num-detected-classes": classes,
        "cluster-mode": _NO_CLUSTERING,
        "parse-bbox-func-name": "TrtbuildParseDetections",
        "output-tensor-meta": 1 if any(spec.name == EXTRAS for spec in outputs) else None,
    }


def _classifier(model: BuildToPackage, outputs: tuple[TensorSpec, ...]) -> Keys:
    if len(outputs) != 1 or len(outputs[0].shape) != 2 or not isinstance(outputs[0].shape[1], int):
        raise Unservable(
            "DeepStream packaging needs a classifier with one output of [batch, classes], or a "
            f"detector with `postprocess.nms`; this model gives {listed(outputs)}",
            fix="select the class scores with `outputs`, or add `postprocess.nms` to a detector",
            key=("outputs",),
        )
    _require_float32(list(outputs))
    needs_softmax = not _gives_probabilities(model)
    if needs_softmax and outputs[0].shape[1] == 1:
        raise Unservable(
            f"`{outputs[0].name}` is a single score, whose softmax would always be 1",
            fix="end the model with a sigmoid, so that it gives a probability",
            key=("outputs",),
        )
    return {
        "network-type": _CLASSIFIER,
        "classifier-threshold": 0,
        "parse-classifier-func-name": "TrtbuildParseLogits" if needs_softmax else None,
    }


def _gives_probabilities(model: BuildToPackage) -> bool:
    """Return whether the model ends in a Softmax or a Sigmoid.

    nvinfer's built-in classifier parser expects probabilities, so logits need a custom parser.
    """
    (tensor,) = model.graph.outputs
    while node := walk.producer(tensor, "Cast", "Identity", "Reshape", "Flatten", "Squeeze"):
        tensor = node.inputs[0]
    return walk.producer(tensor, "Softmax", "Sigmoid") is not None


def _require_float32(outputs: list[TensorSpec]) -> None:
    if spec := next((each for each in outputs if each.dtype != "float32"), None):
        raise Unservable(
            f"nvinfer's parser reads float32, but `{spec.name}` is {spec.dtype}",
            fix=f"write `bindings: {{{spec.name}: float32}}`",
            key=("bindings",),
        )


def _label_file(model: BuildToPackage, classes: Any, separator: str) -> bytes:
    """Return the contents of nvinfer's label file.

    Without class names, the class numbers are written, since nvinfer drops a result that has no
    label. A semicolon in a name becomes a comma, since nvinfer would split the name there.
    """
    model.labels.require_count([classes])
    names = model.labels.names or map(str, range(classes))
    return (separator.join(name.replace(";", ",") for name in names) + "\n").encode()


def _thresholds(nms: Nms) -> str:
    """Return the config section that stops nvinfer from dropping boxes that the plan's NMS kept."""
    return "\n" + _group("class-attrs-all", {"pre-cluster-threshold": 0, "topk": nms.limit})


def _group(name: str, keys: Mapping[str, Any]) -> str:
    def text(value: Any) -> str:
        if isinstance(value, list):
            return ";".join(map(text, value))
        return f"{value:.9g}" if isinstance(value, float) else str(value)

    return f"[{name}]\n" + "".join(f"{k}={text(v)}\n" for k, v in keys.items() if v is not None)
