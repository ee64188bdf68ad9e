"""Calls what a build wrote: its ONNX files on the CPU or, in the `gpu` variant, its plans."""

from pathlib import Path

import pytest

import trtbuild
from trtbuild.accuracy.cpu.emulation import emulated
from trtbuild.accuracy.cpu.session import Session
from trtbuild.graph.io import files
from trtbuild.pipeline.checks.parts_check import emulation_of
from trtbuild.records.build_view import BuildView
from trtbuild.records.manifest import Manifest

EITHER_WAY = pytest.mark.parametrize(
    "opened", ["emulated", pytest.param("run", marks=pytest.mark.gpu)], indirect=True
)


def emulation(path="build/net.json"):
    manifest, folder = Manifest.read(Path(path)), Path(path).parent
    if not BuildView(manifest).has_driver:
        return Session(emulated(files.load(folder / manifest.files["onnx"].name)))
    return emulation_of(manifest, {f.name: folder / f.name for f in manifest.files.values()})


def engine(path="build/net.json"):
    return trtbuild.Engine(path)
