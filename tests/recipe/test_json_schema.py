import json

import pytest
import yaml
from jsonschema import Draft202012Validator

from support.project import REPOSITORY
from trtbuild.recipe.yaml.json_schema import SCHEMA_FILE, schema_text
from trtbuild.recipe.yaml.validation import known_keys

VALIDATOR = Draft202012Validator(json.loads(schema_text()))


def test_the_committed_schema_is_that_of_the_models(project):
    Draft202012Validator.check_schema(VALIDATOR.schema)
    committed = (REPOSITORY / "configs" / SCHEMA_FILE).read_text(encoding="utf-8")
    stale = f"run: trtbuild schema > configs/{SCHEMA_FILE}"
    assert json.loads(project.run("schema").stdout) == json.loads(committed), stale


def test_every_key_is_offered():
    assert all(f'"{key.rpartition(".")[2]}": {{' in schema_text() for key in known_keys())


@pytest.mark.parametrize("path", sorted(REPOSITORY.glob("configs/**/*.yaml")), ids=lambda p: p.name)
def test_the_shipped_recipes_are_valid(path):
    VALIDATOR.validate(yaml.safe_load(path.read_text(encoding="utf-8")))


@pytest.mark.parametrize(
    "text",
    [
        "profiles: [{a: 1, b: [1, 2, 3], c: {min: 1, opt: 2, max: 3, step: 1}}]",
        "profiles: {a: 1}",
        "outputs: logits",
        "builder: {workspace: 4 GB, compute_capabilities: [8.9, current]}",
        "{extends: base.yaml, matrix: {precision: [fp16]}}",
        "inputs: {x: {shape: [batch, 3]}}",
    ],
)
def test_shorthand_is_valid(text):
    VALIDATOR.validate(yaml.safe_load(text))


@pytest.mark.parametrize(
    "text",
    ["precison: fp16", "precision: fp17", "profiles: [{a: [1, 2]}]", "builder: {workspace: lots}"],
)
def test_mistakes_are_not(text):
    assert not VALIDATOR.is_valid(yaml.safe_load(text))
