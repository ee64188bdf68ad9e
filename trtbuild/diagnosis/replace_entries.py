"""Suggests a `model.replace` recipe entry for the function in which an export problem lies."""

from __future__ import annotations

import ast
import linecache
from contextlib import suppress
from pathlib import Path

from trtbuild.tracking.import_roots import import_root
from trtbuild.tracking.installed import PACKAGE, library_folders
from trtbuild.tracking.usercode import local_modules

_FILE = "export_forms.py"


def advice_for(line: str) -> str:
    """Return advice on swapping out the function at `file:line` with `model.replace`.

    The result is "" if that line is not inside a function of the model's code.
    """
    file, _, number = line.rpartition(":")
    if not number.isdecimal() or Path(file).is_relative_to(PACKAGE):
        return ""
    if not (found := _function_at(file, int(number))):
        return ""
    path, function = found
    return (
        f"to export the torch model without editing this code, write "
        f"`def {function.name}({_parameters(function)})` in {_FILE}, and add under `model`:\n"
        f"replace: {{{'.'.join([_module_name(Path(file)), *path])}: {_FILE}:{function.name}}}"
    )


def _function_at(file: str, number: int) -> tuple[list[str], ast.FunctionDef] | None:
    """Return the function or method around line `number`, with a path like `["Net", "forward"]`."""
    with suppress(SyntaxError, ValueError):
        body, path = ast.parse("".join(linecache.getlines(file))).body, list[str]()
        while node := next((n for n in body if n.lineno <= number <= (n.end_lineno or 0)), None):
            if isinstance(node, ast.FunctionDef):
                return [*path, node.name], node
            if isinstance(node, ast.ClassDef):
                path.append(node.name)
            body = [each for each in ast.iter_child_nodes(node) if isinstance(each, ast.stmt)]
    return None


def _parameters(function: ast.FunctionDef) -> str:
    """Return a function's parameters as source text, without annotations or a leading `cls`."""
    for node in ast.walk(function.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    if any(ast.unparse(each) == "classmethod" for each in function.decorator_list):
        function.args.args = function.args.args[1:]
    return ast.unparse(function.args)


def _module_name(file: Path) -> str:
    """Return the name of a file's module, which may have been unloaded by now."""
    names = (name for name, each in local_modules().items() if each == file)
    if loaded := next((name for name in names if name.rpartition(".")[2] == file.stem), None):
        return loaded
    installed = (folder for folder in library_folders() if file.is_relative_to(folder))
    root = next(installed, None) or import_root(file)
    return ".".join(file.relative_to(root).with_suffix("").parts)
