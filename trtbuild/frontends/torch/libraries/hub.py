"""Finds the files of a checkpoint, which is a folder or a name on the Hugging Face hub."""

from __future__ import annotations

from pathlib import Path, PurePosixPath
from types import ModuleType

from huggingface_hub import hf_hub_download

from trtbuild import logs
from trtbuild.frontends.checkpoints import ADAPTER_CONFIG
from trtbuild.recipe.schema.model import Model
from trtbuild.records.hub import HubLocation
from trtbuild.tracking import file_reads


def location(model: Model, repository: str | None = None) -> HubLocation:
    """Return the Hugging Face repository, revision and path of a model's or adapter's config."""
    folder = PurePosixPath(model.args.get("subfolder") or "")
    revision = model.args.get("revision")
    return HubLocation(
        repository=repository or model.name,
        revision=None if revision is None else str(revision),
        files=(str(folder / "config.json"), str(folder / ADAPTER_CONFIG)),
    )


def note_files(name: str, model: Model) -> Path:
    """Record a checkpoint's files as dependencies of the build, and return their folder.

    They must be recorded explicitly, since native code opens the weights, and the audit hook in
    `file_reads` cannot see that.
    """
    where = {key: value for key, value in model.checkpoint_args.items() if "trust" not in key}
    if Path(name).is_dir():
        folder = Path(name, where.get("subfolder", ""))
    else:
        folder = Path(hf_hub_download(name, "config.json", **where)).parent
    for path in (folder, *folder.iterdir()):
        file_reads.note(path)
    return folder


def silence(library: ModuleType) -> None:
    """Turn off the progress bars of transformers or diffusers, and the logs unless -v is given."""
    if not logs.is_verbose():
        library.logging.set_verbosity_error()
    library.logging.disable_progress_bar()
