"""A user's folder, and the command line run in it."""

import json
import textwrap
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import onnx
import yaml
from click.testing import CliRunner

from support import graphs
from trtbuild.cli import main
from trtbuild.errors import RecipeError
from trtbuild.records.build_view import BuildView
from trtbuild.records.manifest import Manifest

REPOSITORY = Path(__file__).parents[2]


@dataclass
class Project:
    folder: Path
    expects_recovery: bool = False

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
        return path

    def recipe(self, stem="net", **keys):
        return self.write(f"{stem}.yaml", yaml.safe_dump(keys, sort_keys=False))

    def onnx_recipe(self, proto=None, stem="net", **keys):
        """A recipe for a ModelProto; by default a small dense one with a `batch` dimension."""
        if proto is None:
            proto, keys = graphs.dense(), {"profiles": [{"batch": [1, 4, 8]}]} | keys
        onnx.save(proto, self.folder / f"{stem}.onnx")
        return self.recipe(stem, model={"onnx": f"{stem}.onnx"}, **keys)

    def case_recipe(self, name, **keys):
        """A recipe for one of the models in `support/models.py`."""
        from support import models

        case = models.CASES[name]
        defaults = {
            "model": {"torch": f"{models.__file__}:{case['model'].__name__}"},
            "inputs": case["inputs"],
            "profiles": [case["dims"]],
            "precision": case.get("precision", "fp32"),
        }
        return self.recipe(name, **defaults | keys)

    def run(self, *arguments, exits=0, stdin=None):
        result = CliRunner().invoke(main, list(map(str, arguments)), stdin, catch_exceptions=False)
        assert result.exit_code == exits, result.output
        assert "Traceback" not in result.output
        assert "failed unexpectedly" not in result.output, result.output
        if arguments[:1] in (("build",), ("export",)):
            self.assert_nothing_was_dropped()
        return result

    def assert_nothing_was_dropped(self):
        """A build that passes only by dropping a pass or repairing a node is our failure."""
        if self.expects_recovery:
            return
        for path in filter(Path.is_file, self.folder.rglob("*.json")):
            with suppress(RecipeError):
                parts = BuildView(Manifest.read(path)).parts
                dropped = [step for part in parts for step in (*part.left_out, *part.repairs)]
                assert not dropped, dropped

    def error(self, *arguments, exits):
        """What a failing command says."""
        return self.run(*arguments, "-q", exits=exits).stderr

    def result(self, *arguments):
        """The JSON result of a command on one recipe."""
        (outcome,) = json.loads(self.run(*arguments, "--json", "-q").stdout)
        return outcome["result"]


def statuses(manifest):
    return {check["stage"]: check["status"] for check in manifest["accuracy"]}
