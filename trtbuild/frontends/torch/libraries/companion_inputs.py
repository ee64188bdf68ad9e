"""Finds which extra outputs of a tokenizer or processor the model needs, such as an attention mask.

These are called companion inputs, since they accompany a main input such as `input_ids`. The model
is called on a padded batch with and without each one. Those that change the result become inputs of
the plan, and the others are recorded as ignored.
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from trtbuild import logs
from trtbuild.errors import RecipeError, first_line
from trtbuild.frontends.torch.calling import containers
from trtbuild.frontends.torch.calling.arguments import parameters
from trtbuild.frontends.torch.calling.arrays import dtype_name
from trtbuild.frontends.torch.loading.loaded_model import Companion, LoadedModel
from trtbuild.records import ignored_inputs
from trtbuild.records.graph import TensorSpec

Batch = dict[str, Any]
_FIRST = ["it ran", "a cat sat on the mat under a big tree"]
_SECOND = ["a dog", "the big dog sat on the red mat and it was a cat"]
_PROCESSORS = {
    "pixel_values": "AutoImageProcessor",
    "input_values": "AutoFeatureExtractor",
    "input_features": "AutoFeatureExtractor",
}


@dataclass(frozen=True)
class ProcessorLoader:
    """Loads the tokenizer or processors of one checkpoint."""

    name: str
    folder: Path
    options: Mapping[str, Any]
    """Arguments to `from_pretrained`."""

    def load(self, kind: str, file: str, warnings: list[str]) -> Any:
        """Load a tokenizer or processor with the transformers class `kind`, or return None.

        A failure adds a warning if the checkpoint has a file that matches the pattern `file`.
        """
        try:
            return getattr(transformers, kind).from_pretrained(self.name, **self.options)
        except Exception as error:  # The loaders share no error type.
            if any(self.folder.glob(file)):
                warnings.append(
                    f"{kind} cannot load {self.name}, so the plan takes only the usual inputs and "
                    f"those under `inputs`: {first_line(error)}"
                )
        return None


def add_companions(
    loaded: LoadedModel, checkpoint: ProcessorLoader, method: Any, given: Collection[str]
) -> None:
    """Find the extra inputs, such as masks, that the checkpoint's tokenizer or processors produce.

    They are run on dummy text, images or audio, and the inputs that the model needs are added to
    `loaded.companions`. `given` names the inputs that the plan already has, such as `input_ids`.
    """
    batches = {}
    if "input_ids" in given:
        tokenizer = checkpoint.load("AutoTokenizer", "tokenizer_config.json", loaded.warnings)
        if tokenizer is not None and len(tokenizer) > len(tokenizer.all_special_ids):
            batches["input_ids"] = tokenized(tokenizer, _token_types(loaded) != 1)
        elif _token_types(loaded) > 1 and "token_type_ids" not in given:
            loaded.warnings.append(
                f"{checkpoint.name} has no tokenizer, so the plan takes single texts; for pairs, "
                "add `token_type_ids: {}` under `inputs`"
            )
    for main, kind in _PROCESSORS.items():
        if main not in given:
            continue
        if processor := checkpoint.load(kind, "*processor_config.json", loaded.warnings):
            batches[main] = _processed(processor, main)
    classify(loaded, method, batches, given)


def classify(
    loaded: LoadedModel, method: Any, batches: Mapping[str, Batch], given: Collection[str]
) -> None:
    """Decide which extra outputs of a tokenizer or processor should become inputs of the plan.

    `batches` maps a main input, such as `input_ids`, to all that its processor returned. An extra
    tensor is added to `loaded.companions` if it is named in `given` or changes the result of
    `method`. Otherwise its name is recorded in `loaded.metadata` as ignored.
    """
    takes = parameters(method)
    made = {name: value for batch in batches.values() for name, value in batch.items()}
    probe = _Probe(method, {name: value for name, value in made.items() if name in takes})
    ignored = []
    for main, batch in batches.items():
        for name in sorted(batch.keys() - {main}):
            if name in given or probe.depends_on(name, batch[name]):
                loaded.companions.append(_companion(name, main, batch))
            else:
                ignored.append(name)
    loaded.metadata |= ignored_inputs.as_metadata(ignored)


def tokenized(tokenizer: Any, has_pairs: bool = True) -> Batch:
    """Tokenize a short and a long pair of texts, padded on the left so that the mask matters."""
    if tokenizer.pad_token_id is None:  # Users of such a tokenizer also have to pick a pad token.
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)
    options = {"padding": True, "padding_side": "left", "return_tensors": "pt"}
    for texts in [(_FIRST, _SECOND), (_FIRST,)] if has_pairs else [(_FIRST,)]:
        with suppress(Exception):  # Some tokenizers take no pairs, or need more than text.
            return dict(tokenizer(*texts, **options))
    return {}


def _token_types(loaded: LoadedModel) -> int:
    return getattr(loaded.module_to_build.config, "type_vocab_size", 0) or 0


def _processed(processor: Any, main: str) -> Batch:
    """Run `processor` on two random images or audio clips of unequal size. Return {} on error."""
    random = np.random.default_rng(0)
    with suppress(Exception):  # Some processors need more inputs, or cannot batch unequal sizes.
        if main == "pixel_values":
            images = [random.integers(0, 256, (48, width, 3), np.uint8) for width in (48, 54)]
            made = processor(images, return_tensors="pt")
        else:
            rate = processor.sampling_rate
            clips = [random.uniform(-1, 1, n).astype(np.float32) for n in (rate // 2, rate)]
            # Whisper needs clips that are padded to a fixed length.
            padding = "max_length" if hasattr(processor, "n_samples") else True
            made = processor(clips, sampling_rate=rate, padding=padding, return_tensors="pt")
        return dict(made) if main in made else {}
    return {}


class _Probe:
    """Calls the model with and without an argument, to find out whether it changes the result."""

    def __init__(self, method: Any, arguments: Batch) -> None:
        self._method, self._arguments = method, arguments
        self._results: dict[frozenset[str], list[Any] | None] = {}

    def depends_on(self, name: str, value: Any) -> bool:
        """Return whether the argument changes the model's result.

        If the model fails to run, any argument in its signature is assumed to matter.
        """
        others = {key: each for key, each in self._arguments.items() if key != name}
        with_it = self._result(others | {name: value})
        if with_it is None:
            return name in self._arguments
        without = self._result(others)
        if without is None or len(without) != len(with_it):
            return True
        return not all(
            a.nan_to_num().equal(b.nan_to_num()) for a, b in zip(with_it, without, strict=True)
        )

    def _result(self, arguments: Batch) -> list[Any] | None:
        if (key := frozenset(arguments)) not in self._results:
            self._results[key] = None
            with suppress(Exception), torch.no_grad(), logs.python_silenced():
                with torch.random.fork_rng(devices=[]):
                    result = self._method(**copy.deepcopy(arguments))
                self._results[key] = [v for _, v in containers.leaves(result) if torch.is_tensor(v)]
        return self._results[key]


def _companion(name: str, main: str, batch: Batch) -> Companion:
    """Describe `batch[name]`, a tensor such as a mask that accompanies the input `batch[main]`.

    Where the two have an axis of the same size, it is assumed to be the same dimension.
    """
    values, free = batch[name], dict(enumerate(batch[main].shape))
    if not torch.is_tensor(values):
        raise RecipeError(
            f"the model's processor makes `{name}`, which changes the result but is not a tensor",
            fix="wrap the model in a module that takes only tensors, and point `model.torch` at it",
            key=("model",),
        )
    axes = {}
    for axis, size in enumerate(values.shape):
        if (match := next((other for other in free if free[other] == size), None)) is not None:
            axes[axis] = match
            del free[match]
    dtype, bounds = dtype_name(values), None
    if "int" in dtype:
        dtype = "int64"
        bounds = (0, 2) if "mask" in name else (int(values.min()), int(values.max()) + 1)
    example = TensorSpec(name=name, dtype=dtype, shape=tuple(values.shape), range=bounds)
    return Companion(example, main, axes)
