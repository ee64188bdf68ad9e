"""The inputs that a checkpoint's tokenizer or processor makes, and that a recipe leaves out.

Those that follow from the token ids are computed in the graph, so that the bindings stay as they
are. The others get a warning.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers

from trtbuild.data import Arrays
from trtbuild.frontends.torch.adapter import Derivation, Loaded

_FIRST = ["a cat sat on the mat under a big tree", "it ran", "the dog"]
_SECOND = ["it was red", "the big dog sat on the red mat and it was a cat", "a"]
_AXES = {
    "input_ids": ("batch", "sequence"),
    "pixel_values": ("batch", "height", "width"),
    "input_values": ("batch", "samples"),
    "input_features": ("batch", "frames"),
}


@dataclass(frozen=True)
class Checkpoint:
    name: str
    options: Mapping[str, Any]
    """Arguments to `from_pretrained`."""

    def load(self, kind: str) -> Any:
        """None if the checkpoint has no such part, or nothing installed can run it."""
        with suppress(Exception):  # each loader has its own kinds
            return getattr(transformers, kind).from_pretrained(self.name, **self.options)
        return None


def supply_missing(
    loaded: Loaded,
    checkpoint: Checkpoint,
    method: Any,
    takes: Collection[str],
    given: Collection[str],
) -> None:
    """`takes` are the method's arguments, and `given` those that the recipe passes."""
    missing = [name for name in takes if name not in given]
    if "input_ids" in given and missing:
        _for_text(loaded, checkpoint, method, missing, given)
    for main, made in _other_inputs(checkpoint, given):
        for name in (each for each in missing if each in made):
            if np.ptp(values := np.asarray(made[name]).astype(float)) or "mask" not in name:
                axes = _AXES[main][: values.ndim]
                loaded.warnings.append(_advice(loaded, name, "processor", axes, made[name]))


def _for_text(
    loaded: Loaded, checkpoint: Checkpoint, method: Any, missing: list[str], given: Collection[str]
) -> None:
    tokenizer = checkpoint.load("AutoTokenizer")
    if tokenizer is None or len(tokenizer) <= len(tokenizer.all_special_ids):
        types = getattr(loaded.module.config, "type_vocab_size", 0) or 0
        if "token_type_ids" in missing and types > 1:
            loaded.warnings.append(
                f"{checkpoint.name} has no tokenizer, so every token has type 0, which is wrong "
                "for pairs; to pass the types, add `token_type_ids: {}` under `inputs`"
            )
        return
    batches = list(_encoded(tokenizer))
    pairs = batches[-1] if batches else {}
    for name in sorted(pairs.keys() & set(missing)):  # the mask first, as the types may need it
        if not _changes_the_result(method, pairs, name):
            continue
        known = [*given, *loaded.derived]
        derive = _derivation(name, tokenizer, pairs)
        if derive and all(_gives(derive, batch, name, known) for batch in batches):
            loaded.derived[name] = derive
        else:
            axes = _AXES["input_ids"]
            loaded.warnings.append(_advice(loaded, name, "tokenizer", axes, pairs[name].numpy()))
    if loaded.derived:
        loaded.hard["pair"] = partial(_as_pair, tokenizer.sep_token_id, tokenizer.pad_token_id)


def _encoded(tokenizer: Any) -> Iterator[dict[str, Any]]:
    """Single texts and then pairs, padded on either side if the tokenizer can pad."""
    rows = None if tokenizer.pad_token_id is not None else 1
    for texts in ((_FIRST[:rows],), (_FIRST[:rows], _SECOND[:rows])):
        for side in ("left", "right"):
            with suppress(Exception):  # some take no pairs, or need more than text
                yield dict(
                    tokenizer(*texts, padding=not rows, padding_side=side, return_tensors="pt")
                )


def _changes_the_result(method: Any, batch: dict[str, Any], name: str) -> bool:
    def first_output(arguments: dict[str, Any]) -> Any:
        with suppress(Exception), torch.no_grad():
            result = method(**arguments)
            return result if torch.is_tensor(result) else result[0]
        return None

    with_it, without = first_output(batch), first_output({k: batch[k] for k in batch if k != name})
    if without is None:  # the model needs other inputs too
        return len(batch[name].unique()) > 1
    return with_it is not None and not torch.allclose(with_it, without, rtol=1e-4, atol=1e-6)


def _derivation(name: str, tokenizer: Any, pairs: dict[str, Any]) -> Derivation | None:
    pad, separator = tokenizer.pad_token_id, tokenizer.sep_token_id
    if name == "attention_mask" and pad is not None and pad != tokenizer.eos_token_id:
        return lambda inputs: (inputs["input_ids"] != pad).long()
    if name != "token_type_ids" or separator is None:
        return None
    ids, types = pairs["input_ids"], pairs[name]
    of_class = types[ids == tokenizer.cls_token_id].tolist() if tokenizer.cls_token_id else []
    special = {tokenizer.cls_token_id: of_class[0]} if any(of_class[:1]) else {}
    return partial(_token_types, separator, special, pad, tokenizer.pad_token_type_id)


def _token_types(
    separator: int,
    special: dict[int, int],
    pad: int | None,
    padding: int,
    inputs: Mapping[str, Any],
) -> Any:
    """The second text starts after the first separator."""
    ids = inputs["input_ids"]
    # ArgMax finds that separator. It gives 0 where there is none, and then `any` is false.
    is_separator = (ids == separator).float()
    first = is_separator.argmax(-1, keepdim=True)
    is_second = (torch.arange(ids.shape[-1]) > first) & (is_separator.amax(-1, keepdim=True) > 0)
    types = is_second.long()
    for token, kind in special.items():
        types = types.masked_fill(ids == token, kind)
    if (mask := inputs.get("attention_mask")) is not None and mask.ndim == ids.ndim:
        return types.masked_fill(mask == 0, padding)
    return types if pad is None else types.masked_fill(ids == pad, padding)


def _gives(derive: Derivation, batch: dict[str, Any], name: str, known: Collection[str]) -> bool:
    return name not in batch or derive({k: batch[k] for k in batch if k in known}).equal(
        batch[name]
    )


def _as_pair(separator: int | None, pad: int | None, arrays: Arrays) -> Arrays:
    """Random ids hardly ever hold a separator or padding."""
    ids = arrays["input_ids"].copy()
    if separator is not None and ids.size:
        ids[..., ids.shape[-1] // 3] = separator
    if pad is not None and ids.shape[-1] > 2:
        ids[..., -1] = pad
    mask = {name: np.ones_like(each) for name, each in arrays.items() if name == "attention_mask"}
    return arrays | mask | {"input_ids": ids}


def _other_inputs(checkpoint: Checkpoint, given: Collection[str]) -> Iterator[tuple[str, Any]]:
    """What a processor makes of two pictures or two sounds that differ in size."""
    if "pixel_values" in given and (processor := checkpoint.load("AutoImageProcessor")):
        with suppress(Exception):
            pictures = [np.zeros((48, width, 3), np.uint8) for width in (48, 64)]
            yield "pixel_values", processor(pictures, return_tensors="np")
    for main in {"input_values", "input_features"}.intersection(given):
        if processor := checkpoint.load("AutoFeatureExtractor"):
            with suppress(Exception):
                rate = processor.sampling_rate
                sounds = [np.sin(np.arange(n, dtype=np.float32)) for n in (rate // 2, rate)]
                yield main, processor(sounds, sampling_rate=rate, padding=True, return_tensors="np")


def _advice(loaded: Loaded, name: str, maker: str, axes: tuple[str, ...], values: Any) -> str:
    sizes = ", ".join(map(str, [*axes, *values.shape[len(axes) :]]))
    is_known = any(spec.name == name for spec in (*loaded.hints, *loaded.optional))
    entry = "" if is_known else f"shape: [{sizes}], dtype: {values.dtype}"
    return (
        f"the model's {maker} also makes `{name}`, which changes the result and which the plan "
        f"does not take; to pass it, add `{name}: {{{entry}}}` under `inputs`"
    )
