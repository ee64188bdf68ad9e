"""Upgrades the files that earlier releases stored. Every migration rule lives here.

Release 0.1 wrote the same format number, so each rule looks at the manifest's content instead.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import PureWindowsPath
from typing import Any

from trtbuild.recipe import secrets
from trtbuild.records.generation import CACHE


def migrated(manifest: Any) -> Any:
    """Upgrade a manifest's parsed JSON to this release's format. Other JSON is left unchanged."""
    if not isinstance(manifest, dict):
        return manifest
    try:
        parts = {name: migrated(part) for name, part in manifest.get("parts", {}).items()}
        return _with_aliases(_without_launcher(_without_secrets(manifest))) | {"parts": parts}
    except (AttributeError, KeyError, TypeError):  # Validation then says that it is damaged.
        return manifest


def folder_listings(names: Sequence[str]) -> list[list[str]]:
    """Return the lists of file names that release 0.1 may have hashed for a folder of `names`.

    That release also hashed the names of hidden files and of the `build` folder. Either may have
    appeared since, so there is a list with them and there are lists without.
    """
    visible = [name for name in sorted(names) if not name.startswith(".")]
    return [sorted(names), visible, [name for name in visible if name != "build"]]


def _without_secrets(manifest: dict[str, Any]) -> dict[str, Any]:
    """Hide the tokens that release 0.1 stored in a recipe's `args` and quoted in warnings."""
    recipe = secrets.hidden_in(manifest["recipe"])
    if recipe == manifest["recipe"]:
        return manifest

    def hidden(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: hidden(each) for name, each in value.items()}
        if isinstance(value, list):
            return list(map(hidden, value))
        return secrets.hidden(value) if isinstance(value, str) else value

    return hidden(manifest) | {"recipe": recipe}


def _without_launcher(manifest: dict[str, Any]) -> dict[str, Any]:
    """Remove the `bin/trtbuild` script, which release 0.1 listed among a build's input files."""
    sources = manifest["sources"].items()
    kept = {p: sha for p, sha in sources if PureWindowsPath(p).parts[-2:] != ("bin", "trtbuild")}
    return manifest | {"sources": kept}


def _with_aliases(manifest: dict[str, Any]) -> dict[str, Any]:
    """Migrate a manifest of release 0.1: mark the KV cache inputs that are updated in place.

    Such an input shares its buffer with an output, which the field `is_aliased` now records.
    """
    if not any(each["name"] == "cache_in_place" and each["changes"] for each in manifest["passes"]):
        return manifest
    inputs = [{"is_aliased": s.get("kind") == CACHE} | s for s in manifest["bindings"]["inputs"]]
    return manifest | {"bindings": manifest["bindings"] | {"inputs": inputs}}
