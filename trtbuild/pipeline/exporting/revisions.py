"""Resolves a Hugging Face model's revision to a commit, and pins the recipe to that commit.

Every build queries the hub, just as `from_pretrained` would. This module does not import torch, so
a fully cached build stays fast.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any
from weakref import WeakKeyDictionary

from trtbuild.cache.store import Cache
from trtbuild.errors import Key, RecipeError, first_line
from trtbuild.frontends import checkpoints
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
    """Return the Hugging Face commit that `model` resolves to now, or None for a non-hub model.

    If only its adapter, or only the base model of an adapter, is on the hub, that one counts.
    """
    if hub := _commit_of_checkpoint(cache, model):
        return hub
    whole = checkpoints.with_base(model)
    return _commit_of_checkpoint(cache, whole) or _commit_of_adapter(cache, whole)


def _commit_of_adapter(cache: Cache, model: Model) -> HubCommit | None:
    if (adapter := model.adapter) is None or Path(adapter.name).is_absolute():
        return None
    folder, revision = adapter.args.get("subfolder") or "", adapter.args.get("revision")
    names = (checkpoints.ADAPTER_CONFIG, adapter.args.get("weight_name", checkpoints.LORA_FILE))
    location = HubLocation(
        repository=adapter.name,
        revision=None if revision is None else str(revision),
        files=tuple(str(PurePosixPath(folder, name)) for name in names),
    )
    return _commit_at(cache, location, adapter.args, ("model", "adapter"))


def _commit_of_checkpoint(cache: Cache, model: Model) -> HubCommit | None:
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
    try:
        return _commit_at(cache, location, model.checkpoint_args, ("model", model.source))
    except RecipeError:
        if model.diffusers:
            checkpoints.require_one_model(model)
        raise


def _commit_at(cache: Cache, location: HubLocation, args: dict[str, Any], key: Key) -> HubCommit:
    known = _commits.setdefault(cache, {})
    if location not in known:
        known[location] = _resolve(location, args, key)
    return known[location]


def pinned(cache: Cache, recipe: Recipe) -> Recipe:
    """Return the recipe with its hub model, adapter, tokenizer and processor pinned to commits.

    If the recipe names only an adapter, the result names the adapter's base model too.
    """
    recipe = _with_checkpoint_pinned(cache, recipe)
    if (whole := checkpoints.with_base(recipe.model)) is not recipe.model:
        named = recipe.model
        recipe = _with_data_changed(recipe, lambda data: _with_base_processor(data, named, whole))
        recipe = _with_checkpoint_pinned(cache, recipe.model_copy(update={"model": whole}))
    if (adapter := recipe.model.adapter) and (hub := _commit_of_adapter(cache, recipe.model)):
        adapter = adapter.model_copy(update={"args": adapter.args | {"revision": hub.commit}})
        return recipe.with_changes({"model.adapter": adapter})
    return recipe


def _with_checkpoint_pinned(cache: Cache, recipe: Recipe) -> Recipe:
    model = recipe.model
    if (hub := _commit_of_checkpoint(cache, model)) is None:
        return recipe
    assert model.library.pin
    name, args = model.library.pin(model.name, model.args, hub.repository, hub.commit)
    recipe = _with_data_changed(recipe, lambda data: _pinned_processor(data, model, hub))
    return recipe.with_changes({f"model.{model.source}": name, "model.args": args})


def _with_data_changed(recipe: Recipe, change: Callable[[Media], Media]) -> Recipe:
    """Apply `change` to the recipe's `data` and `calibration.data`, where they are media files."""
    given = {"data": recipe.data, "calibration.data": recipe.calibration.data}
    return recipe.with_changes({k: change(v) for k, v in given.items() if isinstance(v, Media)})


def _with_base_processor(data: Media, adapter: Model, base: Model) -> Media:
    """Use the base model's tokenizer or processor for `data`, unless the adapter has its own."""
    fields = [name for name, value in data if value == adapter.checkpoint]
    file = checkpoints.TOKENIZER_CONFIG if "tokenizer" in fields else "preprocessor_config.json"
    if not fields or checkpoints.find_file(adapter.name, file, adapter.args):
        return data
    args = {k: v for k, v in data.args.items() if k not in adapter.checkpoint_args}
    changes = {**dict.fromkeys(fields, base.name), "args": base.checkpoint_args | args}
    return data.model_copy(update=changes)


def _resolve(location: HubLocation, args: dict[str, Any], key: Key) -> HubCommit:
    """Find which commit a Hugging Face revision points to, by downloading one of its files.

    `from_pretrained` downloads in the same way, so offline mode and outages behave as they do
    there.
    """
    from huggingface_hub import hf_hub_download

    options = {k: v for k, v in args.items() if k in _REQUEST_OPTIONS}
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
        key=key,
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
