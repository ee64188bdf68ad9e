"""Builds of release c915b55 open whole: with parts, a key-value cache, state and buckets.

`c915b55/` is a project as that release left it in /srv/project, and is never written again. Its
plans are mostly kernels that repeat, so they are stored in one archive.
"""

import hashlib
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

import trtbuild
from support import built, graphs
from support.project import statuses
from support.releases import is_within, read
from trtbuild.records.build_view import BuildView
from trtbuild.records.manifest import Manifest

RELEASE = Path(__file__).with_name("c915b55")
EVERY_BUILD = pytest.mark.parametrize("name", ["speaker", "decoder", "stream", "pooler"])


@pytest.fixture
def stored(project):
    shutil.copytree(RELEASE, project.folder, dirs_exist_ok=True)
    with tarfile.open("plans.tar.xz") as archive:
        for member in archive:
            Path("build", member.name).write_bytes(archive.extractfile(member).read())
    return project


@pytest.fixture(params=["emulated", pytest.param("run", marks=pytest.mark.gpu)])
def open_build(request, stored):
    """Opens a stored build: its graphs on the CPU, or its plans through `Engine`."""
    if request.param == "emulated":
        return lambda name: built.emulation(f"build/{name}.json")
    return lambda name: trtbuild.Engine(with_plans_for_this_machine(name))


def with_plans_for_this_machine(name):
    """A plan loads only in the TensorRT that built it, so each is built again from its graph."""
    import tensorrt_rtx as trt

    path = Path(f"build/{name}.json")
    text, manifest = path.read_text("utf-8"), Manifest.read(path)
    for part in BuildView(manifest).parts:
        old, plan = part.files["plan"], plan_of(trt, part)
        path.with_name(old.name).write_bytes(plan)
        text = text.replace(old.sha256, hashlib.sha256(plan).hexdigest())
        text = text.replace(f'"bytes": {old.bytes}', f'"bytes": {len(plan)}')
    release = ".".join(trt.__version__.split(".")[:2])
    path.write_text(text.replace(f'"{manifest.target}"', f'"rtx-{release}"'), "utf-8")
    return path


def plan_of(trt, part):
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    assert parser.parse_from_file(f"build/{part.files['onnx'].name}")
    config = builder.create_builder_config()
    for planned in part.profiles:
        profile = builder.create_optimization_profile()
        corners = [
            {name: getattr(span, corner) for name, span in planned.dimensions.items()}
            for corner in ("min", "opt", "max")
        ]
        for spec in part.bindings.inputs:
            if spec.values:
                profile.set_shape_input(spec.name, *(list(spec.values_at(c)) for c in corners))
            else:
                profile.set_shape(spec.name, *(spec.shape_at(c) for c in corners))
        config.add_optimization_profile(profile)
    return bytes(builder.build_serialized_network(network, config))


def source(name, **inputs):
    return onnxruntime.InferenceSession(f"{name}.onnx").run(None, inputs)


def gates(stored, old, new):
    found = json.loads(stored.run("compare", old, new, "--json").stdout)
    return {gate["name"]: gate["status"] for gate in found["gates"]}


@EVERY_BUILD
def test_the_manifest_opens_whole(stored, name):
    path = Path(f"build/{name}.json")
    assert is_within(read(path), Manifest.read(path).model_dump(mode="json"))


@EVERY_BUILD
def test_inspect_pairs_each_plan_with_its_manifest(stored, name):
    manifest = read(f"build/{name}.json")
    for part in manifest["parts"].values() or [manifest]:
        plan = Path("build", part["files"]["plan"]["name"])
        found = json.loads(stored.run("inspect", plan, "--json").stdout)
        assert found["manifest"] and is_within(part["bindings"], found["bindings"])
        assert len(found["profiles"]) == len(part["profiles"])


@EVERY_BUILD
def test_the_recipe_gives_a_build_that_can_replace_the_stored_one(stored, name):
    stored.run("export", f"{name}.yaml", "--out", "again")
    found = gates(stored, f"build/{name}.json", f"again/{name}.json")
    assert (found["interface"], found["results"]) == ("passed", "passed")


@EVERY_BUILD
@pytest.mark.no_gpu
def test_verify_lacks_only_a_gpu(stored, name):
    assert gates(stored, f"build/{name}.json", f"build/{name}.json")["results"] == "passed"
    assert "GPU" in stored.error("verify", f"build/{name}.json", exits=4)


@EVERY_BUILD
@pytest.mark.gpu
def test_verify_passes(stored, name):
    assert (
        statuses(stored.result("verify", with_plans_for_this_machine(name)))["engine"] == "passed"
    )


@pytest.mark.parametrize(
    ("name", "words"), [("stream", "next_hidden"), ("pooler", "attention_mask")]
)
def test_it_is_packaged_for_triton(stored, name, words):
    stored.run("package", f"build/{name}.json", "--triton", "models")
    assert words in Path(f"models/{name}/config.pbtxt").read_text("utf-8")
    plan = Path(f"models/{name}/1/model.plan")
    assert plan.read_bytes() == Path(f"build/{name}.plan").read_bytes()


def test_the_parts_run_in_order(open_build):
    x = graphs.normal(1, 5, 4)
    (expected,) = source("speaker", x=x)
    np.testing.assert_allclose(open_build("speaker")({"x": x})["audio"], expected, atol=5e-3)


def test_the_decoder_keeps_its_cache(open_build):
    import torch
    import transformers

    tokens, decoder = np.array([[3, 9, 4, 12, 7, 5]]), open_build("decoder")
    model = transformers.AutoModelForCausalLM.from_pretrained("llama")
    expected = model(torch.tensor(tokens)).logits.detach().numpy()
    for start, end in ((0, 5), (5, 6)):
        logits = decoder({"input_ids": tokens[:, start:end]})["logits"]
        np.testing.assert_allclose(logits, expected[:, end - 1], atol=0.02)


@pytest.mark.gpu
def test_the_state_carries_over(stored):
    engine = trtbuild.Engine(with_plans_for_this_machine("stream"))
    hidden = np.zeros((2, 4), np.float32)
    for seed in range(3):
        x = graphs.normal(2, 4, seed=seed)
        expected, hidden = source("stream", x=x, hidden=hidden)
        np.testing.assert_allclose(engine(x=x)["y"], expected, atol=0.01)


def test_a_call_between_the_buckets_is_right(open_build):
    inputs = {"x": graphs.normal(3, 5, 4), "attention_mask": np.ones((3, 5), np.int32)}
    (expected,) = source("pooler", **inputs)
    np.testing.assert_allclose(open_build("pooler")(inputs)["y"], expected, atol=0.03)
