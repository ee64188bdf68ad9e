"""Finds the files of a checkpoint, which is a folder or a name on the Hugging Face hub."""

from __future__ import annotations

from pathlib import Path, PurePosixPath

from huggingface_hub import hf_hub_download

from trtbuild.recipe.schema.model import Model
from trtbuild.records.hub import HubLocation
from trtbuild.tracking import file_reads, usercode


def location(model: Model) -> HubLocation | None:
    if model.timm:
        with usercode.blaming_user(f"loading {model.timm}", ("model", "timm")):
            return _location_in_timm(model.timm, model)
    config = PurePosixPath(model.args.get("subfolder") or "", "config.json")
    revision = model.args.get("revision")
    return HubLocation(
        repository=repository(model),
        revision=None if revision is None else str(revision),
        files=(str(config),),
    )


def repository(model: Model) -> str:
    """Return the folder or the whole hub name. sentence-transformers lets a name omit its owner."""
    name = model.checkpoint or ""
    if not model.sentence_transformers or "/" in name or Path(name).is_dir():
        return name
    from sentence_transformers.util.misc import ORIGINAL_TRANSFORMER_MODELS

    is_whole = name.lower() in ORIGINAL_TRANSFORMER_MODELS
    return name if is_whole else f"sentence-transformers/{name}"


def _location_in_timm(name: str, model: Model) -> HubLocation | None:
    import timm

    prefix, _, hub_id = name.rpartition(":")
    files: tuple[str, ...] = ("config.json",)
    if not prefix:
        registered = timm.models.get_pretrained_cfg(name)
        config = registered.to_dict() if registered else {}
        config |= model.args.get("pretrained_cfg_overlay") or {}
        is_pretrained = model.args.get("pretrained", not model.weights)
        if not is_pretrained or config.get("file") or "pretrained_cfg" in model.args:
            return None
        hub_id, file = config.get("hf_hub_id", ""), config.get("hf_hub_filename")
        file = file or "pytorch_model.bin"
        safe = PurePosixPath(file.replace("pytorch_model", "model")).with_suffix(".safetensors")
        files = (str(safe), file)
    if not hub_id or prefix.lower() not in ("", "hf-hub", "hf_hub"):
        return None
    owner_and_name, _, revision = hub_id.partition("@")
    return HubLocation(repository=owner_and_name, revision=revision or None, files=files)


def note_files(name: str, file: str, model: Model) -> Path:
    """Notes all that lies beside `file` as read, since native code opens weights unseen."""
    where = {key: value for key, value in model.checkpoint_args.items() if "trust" not in key}
    if Path(name).is_dir():
        folder = Path(name, where.get("subfolder", ""))
    else:
        folder = Path(hf_hub_download(name, file, **where)).parent
    for path in (folder, *folder.iterdir()):
        file_reads.note(path)
    return folder
