"""Brings what earlier releases stored up to date. Every such rule lives here.

Release 0.1 wrote the same format number, so each rule goes by what a manifest holds.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import PureWindowsPath
from typing import Any

from trtbuild.recipe import secrets
from trtbuild.records.generation import CACHE


def migrated(manifest: Any) -> Any:
    """Return a manifest's JSON as this release would have written it. Other JSON stays as it is."""
    if not isinstance(manifest, dict):
        return manifest
    try:
        parts = {name: migrated(part) for name, part in manifest.get("parts", {}).items()}
        return _with_aliases(_without_launcher(_without_secrets(manifest))) | {"parts": parts}
    except (AttributeError, KeyError, TypeError):  # Validation then says that it is damaged.
        return manifest


def folder_listings(names: Sequence[str]) -> list[list[str]]:
    """Return what 0.1 may have hashed for a folder with these names, as one of its `sources`.

    It counted hidden files and the build's own folder, which may have appeared since.
    """
    visible = [name for name in sorted(names) if not name.startswith(".")]
    return [sorted(names), visible, [name for name in visible if name != "build"]]


def _without_secrets(manifest: dict[str, Any]) -> dict[str, Any]:
    """0.1 stored the tokens in a recipe's `args`, and a warning may quote them."""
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
    """0.1 listed the script that pip writes among the sources."""
    sources = manifest["sources"].items()
    kept = {p: sha for p, sha in sources if PureWindowsPath(p).parts[-2:] != ("bin", "trtbuild")}
    return manifest | {"sources": kept}


def _with_aliases(manifest: dict[str, Any]) -> dict[str, Any]:
    """0.1 had no `is_aliased`, but reported the pass that aliases a KV cache."""
    if not any(each["name"] == "cache_in_place" and each["changes"] for each in manifest["passes"]):
        return manifest
    inputs = [{"is_aliased": s.get("kind") == CACHE} | s for s in manifest["bindings"]["inputs"]]
    return manifest | {"bindings": manifest["bindings"] | {"inputs": inputs}}
