"""Lists the libraries that a model can be loaded from, such as transformers and timm.

To add a library, add a row to `LIBRARIES`, a field of the same name to `Model`, and a loader in
`frontends/torch/libraries/KEY.py`. Every command imports this module, so it must not import the
libraries themselves.
"""

from __future__ import annotations

from collections.abc import Callable, Set
from dataclasses import dataclass
from typing import Any

Args = dict[str, Any]
NameAndArgs = tuple[str, Args]
"""The name of a model or a processor, and the keyword arguments to load it with."""

TIMM = "timm:"
"""A `processor` that starts with this prefix is the name of a timm model."""
_MODULE_KEYS = ("args", "weights", "method", "unpickle", "root", "prepare", "replace")
_DOWNLOAD_ARGS = "revision subfolder token cache_dir local_files_only trust_remote_code".split()


@dataclass(frozen=True)
class Library:
    """Describes a library that models are loaded from, such as timm, without importing it."""

    key: str
    """The key under `model` in a recipe, which is also the name of the loader's file."""
    extra: str = "torch"
    """The pip extra that installs the library, as in `trtbuild[torch]`."""
    packages: tuple[str, ...] = ()
    """The Python packages that the loader needs besides torch."""
    allowed_keys: tuple[str, ...] = _MODULE_KEYS
    """The keys that a recipe's `model` may have besides `key`."""
    takes_checkpoint: bool = False
    """Whether a model's name is a folder or a hub repository, as `from_pretrained` takes it."""
    supports_kv_cache: bool = False
    """Whether the library can return a transformers model, which `kv_cache` needs."""
    pin: Callable[[str, Args, str, str], NameAndArgs] | None = None
    """Maps (name, args, hub repository, commit) to the name and args that load that commit. It is
    None for a library that downloads nothing from the hub."""
    processor: Callable[[str, Args], NameAndArgs] | None = None
    """Maps a model's name and args to those that load its tokenizer or image processor."""
    hub_owner: str | None = None
    """The library's account on the hub. `trtbuild init OWNER/NAME` then uses this library."""
    recognize: Callable[[Set[str]], Args | None] = lambda files: None
    """Maps the file names in a checkpoint to the `args` that `trtbuild init` should write, or to
    None if this library cannot load the checkpoint."""
    missing_weights_fix: str = "name a checkpoint that was trained with these `args`"
    """The advice for a checkpoint that lacks weights which the model uses."""


def download_args(args: Args) -> Args:
    """Return the arguments that say where and how to fetch a checkpoint's files."""
    found = {key: value for key, value in args.items() if key in _DOWNLOAD_ARGS}
    if "cache_folder" in args:  # This is what sentence-transformers calls `cache_dir`.
        found["cache_dir"] = args["cache_folder"]
    return found


def _pin_revision(name: str, args: Args, repository: str, commit: str) -> NameAndArgs:
    return repository, args | {"revision": commit}


def _pin_timm(name: str, args: Args, repository: str, commit: str) -> NameAndArgs:
    """Return the name and args that make timm load one exact commit of a hub repository.

    timm has no `revision` argument, and takes the commit as `repository@commit`.
    """
    hub_id = f"{repository}@{commit}"
    if ":" in name:
        return f"hf-hub:{hub_id}", args
    overlay = (args.get("pretrained_cfg_overlay") or {}) | {"hf_hub_id": hub_id}
    return name, args | {"pretrained_cfg_overlay": overlay}


def _checkpoint_processor(name: str, args: Args) -> NameAndArgs:
    return name, download_args(args)


def _timm_processor(name: str, args: Args) -> NameAndArgs:
    used = ("pretrained_cfg", "pretrained_cfg_overlay", "img_size", "cache_dir")
    return TIMM + name, {key: value for key, value in args.items() if key in used}


def _recognize_diffusers(files: Set[str]) -> Args | None:
    if any(each.startswith(("diffusion_", "pytorch_lora_weights")) for each in files):
        return {}
    if "model_index.json" in files:  # This is a pipeline, and its denoiser takes most of the time.
        return {"subfolder": "unet" if "unet" in files else "transformer"}
    return None


LIBRARIES = (
    Library("torch", supports_kv_cache=True),
    Library("onnx", allowed_keys=()),
    Library("program", allowed_keys=("module", "root", "replace")),
    Library(
        "huggingface",
        extra="huggingface",
        packages=("transformers",),
        allowed_keys=(*_MODULE_KEYS, "class", "adapter"),
        takes_checkpoint=True,
        supports_kv_cache=True,
        pin=_pin_revision,
        processor=_checkpoint_processor,
        recognize=lambda files: {},
        missing_weights_fix="name a checkpoint that was trained with this `class` and these `args`",
    ),
    Library(
        "sentence_transformers",
        extra="sentence-transformers",
        packages=("sentence_transformers", "transformers"),
        takes_checkpoint=True,
        pin=_pin_revision,
        processor=_checkpoint_processor,
        recognize=lambda files: {} if "modules.json" in files else None,
    ),
    Library(
        "diffusers",
        extra="diffusers",
        packages=("diffusers",),
        allowed_keys=(*_MODULE_KEYS, "class", "adapter"),
        takes_checkpoint=True,
        pin=_pin_revision,
        recognize=_recognize_diffusers,
    ),
    Library(
        "timm",
        extra="timm",
        packages=("timm",),
        pin=_pin_timm,
        processor=_timm_processor,
        hub_owner="timm",
        missing_weights_fix="leave `num_classes` as it was trained, or name your trained file "
        "with `weights`",
    ),
    Library(
        "ultralytics",
        extra="ultralytics",
        packages=("ultralytics",),
        allowed_keys=("unpickle", "root", "replace"),
    ),
)
"""If several libraries recognize a checkpoint, `trtbuild init` picks the last of them."""
