"""Finds the files of a checkpoint, which is a folder or a name on the Hugging Face hub."""

from __future__ import annotations

from pathlib import Path

from huggingface_hub import hf_hub_download

from trtbuild.recipe import reads
from trtbuild.recipe.model import Model


def note_files(name: str, file: str, model: Model) -> Path:
    """Notes all that lies beside `file` as read, since native code opens weights unseen."""
    where = {key: value for key, value in model.checkpoint_args.items() if "trust" not in key}
    if Path(name).is_dir():
        folder = Path(name, where.get("subfolder", ""))
    else:
        folder = Path(hf_hub_download(name, file, **where)).parent
    for path in (folder, *folder.iterdir()):
        reads.note(path)
    return folder
