"""Works out from which folder a Python file must be imported, so that its own imports work."""

from __future__ import annotations

import ast
from contextlib import suppress
from pathlib import Path


def import_root(file: Path, root: Path | None = None) -> Path:
    """Return the folder to add to `sys.path` in order to import `file`.

    Research code often has no `__init__.py`, so the file's imports are read too. Either of
    `from .parts import x` and `from nets.parts import x` makes nets/m.py the module `nets.m`.
    `root` is the top folder of the repository, if known.
    """
    folders = list(file.parents)
    depth = next((i for i, each in enumerate(folders) if not (each / "__init__.py").is_file()), 0)
    level, names = _imports_in(file)
    named = [i + 1 for i, each in enumerate(folders) if any(_is_in(name, each) for name in names)]
    if named:
        depth = max(depth, named[0])
    elif level > depth and root in folders and "." not in str(file.parent.relative_to(root)):
        depth = folders.index(root)  # The files that it imports may climb higher than it does.
    return folders[min(max(depth, level), len(folders) - 1)]


def _imports_in(file: Path) -> tuple[int, list[str]]:
    """Return the most dots in any relative import of a file, and its absolute imports' names."""
    level, names = 0, list[str]()
    with suppress(SyntaxError, ValueError, OSError):  # Importing the file reports these.
        tree = ast.parse(file.read_bytes())
        # `try: from . import x` is how a file works both as a script and in a package.
        tries = (node for node in ast.walk(tree) if isinstance(node, ast.Try))
        optional = {inner for node in tries for inner in ast.walk(node)}
        for node in set(ast.walk(tree)) - optional:
            if isinstance(node, ast.Import):
                names += [each.name for each in node.names]
            elif isinstance(node, ast.ImportFrom) and node.level:
                level = max(level, node.level)
            elif isinstance(node, ast.ImportFrom):
                names += [f"{node.module}.{each.name}" for each in node.names]
    return level, names


def _is_in(name: str, package: Path) -> bool:
    """Return whether an import such as `nets.parts` names a file or folder in `package`."""
    first, second, *_ = *name.split("."), ""
    is_there = (package / second).is_dir() or (package / f"{second}.py").is_file()
    return first == package.name and bool(second) and is_there
