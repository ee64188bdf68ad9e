"""Resolves a Hugging Face model's revision to a commit, and pins the recipe to that commit.

Every build queries the hub, just as `from_pretrained` would. This module does not import torch, so
a fully cached build stays fast.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from trtbuild.cache.store import Cache
from trtbuild.errors import RecipeError, first_line
from trtbuild.recipe import Recipe
from trtbuild.recipe.schema.media import Media
from trtbuild.recipe.schema.model import Model
from trtbuild.records import Record
from trtbuild.records.hub import HubCommit, HubLocation

_REQUEST_OPTIONS = ("token", "cache_dir", "local_files_only")
_commits: WeakKeyDictionary[Cache, dict[HubLocation, HubCommit]] = WeakKeyDictionary()
"""The commits that have been resolved for each open cache. A cache is open for one command, and
that command must use one commit throughout, even if the branch moves meanwhile."""


class _CachedLocation(Record):
    location: HubLocation | None


def commit_of(cache: Cache, model: Model) -> HubCommit | None:
    """Return the Hugging Face commit that `model` resolves to now, or None for a non-hub model."""
    is_local = model.checkpoint and Path(model.checkpoint).is_absolute()
    if is_local or not model.library.pin:
        return None

    def locate(_: Path) -> _CachedLocation:
        from trtbuild.frontends import hub_location

        return _CachedLocation(location=hub_location(model))

    # Only the library knows which repository a short name stands for, and it is slow to import.
    location = cache.stage("repository", model, _CachedLocation, locate).record.location
    if location is None:
        return None
    known = _commits.setdefault(cache, {})
    if location not in known:
        known[location] = _resolve(location, model)
    return known[location]


def pinned(cache: Cache, recipe: Recipe) -> Recipe:
    """Return the recipe with its hub model, tokenizer and processor pinned to one commit."""
    model = recipe.model
    if (hub := commit_of(cache, model)) is None:
        return recipe

    def pin(data: Any) -> Any:
        return _pinned_processor(data, recipe.model, hub) if isinstance(data, Media) else data

    calibration = recipe.calibration.model_copy(update={"data": pin(recipe.calibration.data)})
    assert model.library.pin
    name, args = model.library.pin(model.name, model.args, hub.repository, hub.commit)
    model = model.model_copy(update={model.source: name, "args": args})
    return recipe.model_copy(
        update={"model": model, "data": pin(recipe.data), "calibration": calibration}
    )


def _resolve(location: HubLocation, model: Model) -> HubCommit:
    """Find which commit a Hugging Face revision points to, by downloading one of its files.

    `from_pretrained` downloads in the same way, so offline mode and outages behave as they do
    there.
    """
    from huggingface_hub import hf_hub_download

    options = {k: v for k, v in model.checkpoint_args.items() if k in _REQUEST_OPTIONS}
    failures = []
    for file in location.files:
        try:
            path = hf_hub_download(location.repository, file, revision=location.revision, **options)
        except Exception as error:  # The hub client and its HTTP library share no error type.
            failures.append(error)
            continue
        snapshot = Path(str(path)).parents[file.count("/")]
        return HubCommit(repository=location.repository, commit=snapshot.name)
    revision = f" at revision `{location.revision}`" if location.revision else ""
    raise RecipeError(
        f"{location.repository}{revision} cannot be fetched from the Hugging Face hub: "
        f"{_reason(failures[0], location)}",
        fix="check the name and the revision; a private or gated model needs `HF_TOKEN`, and a "
        "local folder is written as `./NAME`",
        key=("model", model.source),
    ) from failures[0]


def _reason(error: Exception, location: HubLocation) -> str:
    from huggingface_hub import errors

    reasons = {
        errors.GatedRepoError: "it is gated",
        errors.RepositoryNotFoundError: "there is no such repository, or it is private",
        errors.RevisionNotFoundError: "there is no such revision",
        errors.LocalEntryNotFoundError: "the hub cannot be reached, and there is no local copy",
        errors.EntryNotFoundError: f"it has no {location.files[0]}",
    }
    return next(
        (why for kind, why in reasons.items() if isinstance(error, kind)), first_line(error)
    )


def _pinned_processor(data: Media, model: Model, hub: HubCommit) -> Media:
    """Pin the tokenizer or processor in `data` to the model's Hugging Face commit.

    This applies only if it names the same repository and revision as the model.
    """
    fields = [name for name, value in data if value is not None and value == model.checkpoint]
    if not fields or data.args.get("revision") != model.args.get("revision"):
        return data
    args = data.args | {"revision": hub.commit}
    return data.model_copy(update={**dict.fromkeys(fields, hub.repository), "args": args})
