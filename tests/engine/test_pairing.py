"""`Engine` pairs a plan with its manifest by hash, before it needs a GPU."""

import shutil
from pathlib import Path

import pytest

import trtbuild
from trtbuild.engine.runtime.pairing import pair

PLAN, MANIFEST = Path("build/net.plan"), Path("build/net.json")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    from support.project import Project

    folder = tmp_path_factory.mktemp("pairing")
    trtbuild.build(Project(folder).onnx_recipe(), folder / "build", cache_dir=folder / "cache")
    return folder / "build"


@pytest.fixture(autouse=True)
def copy_of_the_build(project, original):
    shutil.copytree(original, "build")


@pytest.mark.parametrize("path", [PLAN, MANIFEST])
def test_either_file_opens_the_build(path):
    paired = pair(path)
    assert (paired.manifest.name, list(paired.plans)) == ("net", [PLAN])


@pytest.mark.parametrize("path", [PLAN, MANIFEST])
@pytest.mark.parametrize("more", [b"", b"longer"], ids=["the same size", "another size"])
def test_another_plan_is_refused(path, more):
    content = bytearray(PLAN.read_bytes())
    content[-1] ^= 1
    PLAN.write_bytes(content + more)
    with pytest.raises(trtbuild.RecipeError, match=r"not the plan that build.net\.json describes"):
        trtbuild.Engine(path)


@pytest.mark.parametrize(
    "damage", [lambda text: text[:99], lambda text: "", lambda t: t.replace('"bindings"', '"x"')]
)
def test_a_damaged_manifest_is_not_dropped(damage):
    MANIFEST.write_text(damage(MANIFEST.read_text()))
    with pytest.raises(trtbuild.RecipeError, match=r"net\.json"):
        trtbuild.Engine(PLAN)


def test_a_missing_plan_is_named():
    PLAN.unlink()
    for path in (PLAN, MANIFEST):
        with pytest.raises(trtbuild.RecipeError, match=r"net\.plan"):
            trtbuild.Engine(path)


@pytest.mark.parametrize("folder", ["build", ".", ""])
def test_a_folder_is_not_a_plan(folder):
    with pytest.raises(trtbuild.RecipeError, match="cannot read the plan"):
        trtbuild.Engine(folder)


def test_a_plan_runs_alone_or_beside_another_tools_json():
    assert pair(Path(shutil.copy(PLAN, "build/net.fp16.plan"))).manifest is None
    MANIFEST.write_text('{"format": "engine", "names": ["cat"]}')
    assert pair(PLAN).manifest is None
    MANIFEST.unlink()
    assert pair(PLAN).manifest is None


def test_a_plan_that_trtexec_built_from_an_export_runs_with_a_warning(project):
    project.run("export", project.onnx_recipe(), "--out", "exported")
    with pytest.warns(UserWarning, match="describes no plan"):
        assert pair(Path(shutil.copy(PLAN, "exported"))).manifest is None
