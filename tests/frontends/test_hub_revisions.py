"""A hub model follows its revision as its library does. The hub here is a mock with no socket."""

import hashlib
import sys
from pathlib import Path

import huggingface_hub
import pytest
import safetensors.torch
import transformers
from huggingface_hub import constants
from huggingface_hub.utils import _http

from support import hub_models
from trtbuild import load_recipe
from trtbuild.cache.store import Cache
from trtbuild.errors import RecipeError
from trtbuild.pipeline.exporting import revisions

FIRST, SECOND = "1" * 40, "2" * 40
PROFILES = [{"batch": 1, "sequence": 4}]


class Hub:
    """Serves the folder `hub/COMMIT` as that commit of every repository."""

    def __init__(self, http):
        self.http, self.branches, self.is_up, self.requests = http, {"main": FIRST}, True, 0

    def __call__(self, request):
        self.requests += 1
        if not self.is_up:
            raise self.http.ConnectError("no route")
        revision, _, name = request.url.path.partition("/resolve/")[2].partition("/")
        commit = self.branches.get(revision, revision)
        file, headers = Path("hub", commit, name), {"X-Repo-Commit": commit}
        if not file.is_file():
            code = "EntryNotFound" if Path("hub", commit).is_dir() else "RevisionNotFound"
            return self.http.Response(404, headers=headers | {"X-Error-Code": code})
        content = file.read_bytes()
        headers["ETag"] = hashlib.sha256(content).hexdigest()
        return self.http.Response(200, headers=headers, content=content)


@pytest.fixture
def hub(project, monkeypatch, tmp_path):
    for seed, commit in enumerate([FIRST, SECOND]):
        hub_models.bert(transformers.BertModel, f"hub/{commit}", seed=seed)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "downloads"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    http = sys.modules[type(huggingface_hub.get_session()).__module__.partition(".")[0]]
    mock = Hub(http)
    huggingface_hub.set_client_factory(
        lambda: http.Client(
            transport=http.MockTransport(mock),
            event_hooks={"request": [_http.hf_request_event_hook]},
        )
    )
    yield mock
    huggingface_hub.set_client_factory(_http.default_client_factory)


def pinned(project, **keys):
    with Cache() as cache:
        return revisions.pinned(cache, load_recipe(project.recipe(**keys)))


def test_a_build_follows_the_branch_and_names_the_commit(project, hub):
    path = project.recipe(model={"huggingface": "owner/net"}, profiles=PROFILES)
    first = project.result("export", path)
    assert first["hub"] == {"repository": "owner/net", "commit": FIRST}
    assert f"owner/net at commit {FIRST}" in project.run("export", path).stdout
    hub.branches["main"] = SECOND
    second = project.result("export", path)
    assert second["hub"]["commit"] == SECOND
    assert second["files"]["onnx"]["sha256"] != first["files"]["onnx"]["sha256"]
    assert "revision" not in second["recipe"]["model"]["args"]


@pytest.mark.parametrize("how", ["unreachable", "offline", "local_files_only", "pinned"])
def test_a_moved_branch_is_not_followed_where_the_library_would_not(project, hub, monkeypatch, how):
    model = {"huggingface": "owner/net"}
    assert pinned(project, model=model).model.args["revision"] == FIRST
    hub.branches["main"], hub.is_up, hub.requests = SECOND, how != "unreachable", 0
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", how == "offline")
    args = {"local_files_only": {"local_files_only": True}, "pinned": {"revision": FIRST}}
    assert pinned(project, model=model | {"args": args.get(how)}).model.args["revision"] == FIRST
    assert bool(hub.requests) == (how == "unreachable")


def test_one_command_sees_one_commit(project, hub):
    model = load_recipe(project.recipe(model={"huggingface": "owner/net"})).model
    with Cache() as cache:
        revisions.commit_of(cache, model)
        hub.branches["main"] = SECOND
        assert revisions.commit_of(cache, model).commit == FIRST


def test_a_short_sentence_transformers_name_gets_its_owner(project, hub):
    recipe = pinned(project, model={"sentence_transformers": "mini"}, data={"text": "lines.txt"})
    assert recipe.model.checkpoint == recipe.data.tokenizer == "sentence-transformers/mini"
    assert recipe.data.args == {"revision": FIRST}


def test_an_unknown_revision_is_named(project, hub):
    with pytest.raises(RecipeError, match=r"`v9`.*no such revision"):
        pinned(project, model={"huggingface": "owner/net", "args": {"revision": "v9"}})


def test_a_timm_model_is_loaded_at_the_commit(project, hub):
    timm = pytest.importorskip("timm")
    state = timm.create_model("test_resnet").state_dict()
    safetensors.torch.save_file(state, f"hub/{FIRST}/model.safetensors")
    model = pinned(project, model={"timm": "test_resnet"}).model
    hub.branches["main"] = SECOND
    loaded = timm.create_model(model.timm, pretrained=True, **model.args)
    assert loaded.pretrained_cfg["hf_hub_id"] == f"timm/test_resnet.r160_in1k@{FIRST}"


def test_an_adapter_and_its_base_model_are_both_pinned(project, hub):
    hub.branches["tuned"] = tuned = "3" * 40
    project.write(f"hub/{tuned}/adapter_config.json", '{"base_model_name_or_path": "owner/net"}')
    for model in (
        {"huggingface": "owner/lora", "args": {"revision": "tuned"}},
        {
            "huggingface": "owner/net",
            "adapter": {"name": "owner/lora", "args": {"revision": "tuned"}},
        },
    ):
        recipe = pinned(project, model=model, data={"text": "texts.txt"})
        assert (recipe.model.name, recipe.model.args) == ("owner/net", {"revision": FIRST})
        assert (recipe.data.tokenizer, recipe.data.args) == ("owner/net", {"revision": FIRST})
        assert recipe.model.adapter.args == {"revision": tuned}
