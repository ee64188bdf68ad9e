"""Lists the public surface of the trtbuild that is imported, as one line for each fact.

`python surface.py CHECKOUT`, run with that checkout of a release on the path, prints the lines
whose names its user docs show. So this file uses nothing but the public API and the command line.
"""

import inspect
import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import click
from click.testing import CliRunner

import trtbuild
from trtbuild.cli import main

STORED = Path(__file__).with_name("stored")
ERRORS = ["AccuracyError", "RecipeError", "ModelError", "MachineError"]


def run(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False).stdout


def python_api():
    for name in trtbuild.__all__:
        yield f"python {name}"
    for name in ["load_recipe", "export", "build", "verify", "bench", "Engine"]:
        parameters = inspect.signature(getattr(trtbuild, name)).parameters
        for index, each in enumerate(parameters.values()):
            place = "keyword" if each.kind == each.KEYWORD_ONLY else index
            default = "" if each.default is each.empty else f" = {each.default!r}"
            yield f"python {name}({place}: {each.name}{default})"
    for name in dir(trtbuild.Engine):
        if not name.startswith("_"):
            yield f"python Engine.{name}"
    for name in ERRORS:
        error = getattr(trtbuild, name)
        yield f"python {name} exits {error.exit_code}"
        if issubclass(error, trtbuild.TrtbuildError):
            yield f"python {name} is a TrtbuildError"


def flags():
    for name, command in main.commands.items():
        for each in command.params:
            if isinstance(each, click.Argument):
                yield f"command {name} takes {'files' if each.nargs < 0 else 'a file'}"
                continue
            kind = "flag" if each.is_flag else "values" if each.multiple else "value"
            yield from (f"command {name} {spelling} {kind}" for spelling in each.opts)


def keys_in_schema(schema, definitions, path):
    """Every key of a JSON Schema, with the values that it enumerates and its default."""
    if (name := schema.get("$ref", "").split("/")[-1]) in definitions:
        others = {key: each for key, each in definitions.items() if key != name}
        yield from keys_in_schema(definitions[name], others, path)
    yield from (f"{path} may be {json.dumps(value)}" for value in schema.get("enum", ()))
    for name, inner in schema.get("properties", {}).items():
        yield f"{path}.{name}"
        if isinstance(inner.get("default"), str | int | float):
            yield f"{path}.{name} defaults to {json.dumps(inner['default'])}"
        yield from keys_in_schema(inner, definitions, f"{path}.{name}")
    for inner in schema.get("anyOf", ()):
        yield from keys_in_schema(inner, definitions, path)
    for inner in (schema.get("items"), schema.get("additionalProperties")):
        if isinstance(inner, dict):
            yield from keys_in_schema(inner, definitions, f"{path}.*")


def fields(value, path, depth):
    for item in value if isinstance(value, list) else [value]:
        for name, inner in item.items() if isinstance(item, dict) and depth else ():
            yield f"{path}.{name}"
            if name not in ("versions", "ops", "can", "cannot", "result", "manifest"):
                yield from fields(inner, f"{path}.{name}", depth - 1)


def json_results():
    """The current folder must hold a copy of the stored project."""
    schema = json.loads(run("schema"))
    yield from keys_in_schema(schema, schema["$defs"], "recipe")
    manifest = trtbuild.build("net.yaml", "again")
    schema = manifest.model_json_schema()
    keys = keys_in_schema(schema, schema["$defs"], "manifest")
    yield from (key for key in keys if " defaults to " not in key)
    yield from (f"pass {each.name}" for each in manifest.passes)
    yield from (f"file {role} is {file.name}" for role, file in manifest.files.items())
    yield from (f"stage {check.stage}" for check in manifest.accuracy)
    yield from (f"case {case.kind}" for case in manifest.accuracy[0].cases)
    for index, profile in enumerate(manifest.profiles):
        yield f"profile {index} {profile.model_dump_json(include={'dimensions', 'specializes'})}"
    for command in (
        "inspect again/net.plan",
        "export net.yaml --out again --set precision=fp32",
        "export missing.yaml",
        "build net.yaml --list",
        "inspect",
        "inspect source.onnx",
    ):
        yield from fields(json.loads(run(*command.split(), "--json")), f"json of `{command}`: ", 2)


def surface():
    return {*python_api(), *flags(), *json_results()}


def documented(lines, checkout):
    """Keep the lines whose keys, fields and options all appear as code in the user docs."""
    pages = [checkout / "README.md", *checkout.glob("docs/**/*.md")]
    text = "".join(page.read_text("utf-8") for page in pages if page.name != "architecture.md")
    code = " ".join(re.findall(r"(?s)```.*?```|`[^`]*`", text))
    shown = set(re.findall(r"\w+", code))
    for line in lines:
        fact = re.sub(r"^json of `.*`| (may be|defaults to) .*", "", line)
        if set(re.findall(r"(?:\.|--|: |^pass |^case )([a-z]\w*)", fact)) <= shown:
            yield line


if __name__ == "__main__":
    release = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(shutil.copytree(STORED, folder, dirs_exist_ok=True))
        print(*sorted(documented(surface(), release)), sep="\n")
