"""Every architecture in transformers' registry that can be made small and runs on its main input,
with an image where it has a vision tower too.

Each is saved as a checkpoint with random weights, and built in fp16 from a recipe that names
only the folder and the ranges of its sizes.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from benchmarks.sweeps.judging import (
    ChoosingAsTheGraph,
    Skipped,
    Wrong,
    build,
    judge,
    settle,
    skipping_if_it_fails,
)
from trtbuild.data.generated import generate
from trtbuild.frontends.torch.calling.containers import leaves
from trtbuild.frontends.torch.libraries.usual_inputs import usual_inputs
from trtbuild.profiles.kinds import with_kinds

_MOST_PARAMETERS = 30_000_000
_COUNTS = {
    2: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers depth "
    "num_decoder_layers num_encoder_layers num_experts_per_tok moe_topk moe_k top_k_experts",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts",
    1: "n_group topk_group first_k_dense_replace",
    512: "vocab_size src_vocab_size tgt_vocab_size entity_vocab_size vocab_size_per_layer_input",
}
_WIDTHS = {
    64: "hidden_size d_model n_embd embed_dim dim emb_dim embedding_size projection_dim "
    "word_embed_proj_dim attention_hidden_size",
    128: "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim n_inner d_inner "
    "moe_intermediate_size shared_expert_intermediate_size ffn_hidden_size hidden_dim dff",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads",
    16: "head_dim d_kv d_head rotary_dim",
    32: "kv_lora_rank q_lora_rank",
}
_RANGES = {
    "batch": [1, 2, 4],
    "sequence": [8, 16, 32],
    "samples": [4000, 8000, 16000],
    "frames": [64, 96, 128],
    **{side: {"min": 160, "opt": 192, "max": 256, "step": 32} for side in ("height", "width")},
}
_UNSEEN = {"batch": 3, "sequence": 27, "samples": 6161, "frames": 75, "height": 224, "width": 160}


def subjects() -> list[str]:
    return list(MODEL_MAPPING_NAMES)


@torch.no_grad()
def examine(name: str, folder: Path) -> str:
    with skipping_if_it_fails("it cannot be made small"):
        model = _small(name)
        model.save_pretrained(folder / "checkpoint")
    part = _built_part(model)
    hints, _ = usual_inputs(part.forward, part.config, ())
    ranges = {each: _RANGES[each] for spec in hints for each in spec.dimensions}
    unseen, text = _UNSEEN, getattr(part.config, "text_config", part.config)
    if "sequence" in ranges and 0 < (getattr(text, "max_position_embeddings", 0) or 0) < 32:
        ranges["sequence"], unseen = [8, 12, 16], unseen | {"sequence": 13}
    recipe = {"model": {"huggingface": str(folder / "checkpoint")}, "precision": "fp16"}
    manifest = build(recipe | {"profiles": [ranges] if ranges else []}, folder)
    inputs = generate(with_kinds(manifest.bindings.inputs, {}), unseen, seed=987)
    tensors = {name: torch.tensor(values) for name, values in inputs.items()}
    result, again = (dict(leaves(part(**tensors))) for _ in range(2))
    if any(torch.is_tensor(each) and not each.equal(again[name]) for name, each in result.items()):
        raise Skipped("it builds, but draws noise, so one call of torch cannot judge it")
    try:
        return judge(manifest, folder, inputs, result)
    except Wrong:
        with ChoosingAsTheGraph(manifest, folder, inputs):
            result = dict(leaves(part(**tensors)))
        return judge(manifest, folder, inputs, result) + ", with the graph's side of near ties"


def _built_part(model: Any) -> Any:
    takes = inspect.signature(model.forward).parameters
    return model.get_encoder() if "decoder_input_ids" in takes else model


def _small(name: str) -> Any:
    """Return the model made narrow and shallow, or only shallow if narrowing breaks it."""
    failure: Exception = Skipped("it stays too large")
    for tables in ([_COUNTS, _WIDTHS], [_COUNTS]):
        sizes = {key: size for table in tables for size in table for key in table[size].split()}
        try:
            config = transformers.AutoConfig.for_model(name)
            _shrink(config, sizes)
            config = type(config).from_dict(config.to_dict())
            with torch.device("meta"):
                if transformers.AutoModel.from_config(config).num_parameters() > _MOST_PARAMETERS:
                    continue
            torch.manual_seed(0)
            model = transformers.AutoModel.from_config(config, dtype=torch.float32).eval()
            settle(model, partial(_run, model))
            return model
        except Exception as error:
            failure = error
    raise failure


def _shrink(config: Any, sizes: dict[str, int]) -> None:
    before = dict(vars(config))
    depth = getattr(config, "num_hidden_layers", None)
    for key, value in before.items():
        if isinstance(value, transformers.PreTrainedConfig):
            _shrink(value, sizes)
        elif type(value) is int and key in sizes:
            setattr(config, key, min(value, sizes[key]))
        elif type(value) is int and key.endswith(("token_id", "token_index")) and value >= 512:
            setattr(config, key, 511)
        elif isinstance(value, list | tuple) and key == "depths":
            setattr(config, key, [min(each, 2) for each in value])
        elif isinstance(value, list | tuple) and len(value) == depth and "layer" in key:
            setattr(config, key, [value[0], value[-1]])
    if before.get("num_key_value_heads") and "num_attention_heads" in sizes:
        is_grouped = before["num_key_value_heads"] < before.get("num_attention_heads", 0)
        config.num_key_value_heads = 2 if is_grouped else config.num_attention_heads
    config.use_cache = False


def _run(model: Any) -> None:
    part = _built_part(model)
    name = part.main_input_name if hasattr(part, "main_input_name") else model.main_input_name
    calls = [{name: value} for value in _candidates(name, part.config)]
    if name == "input_ids" and (vision := getattr(part.config, "vision_config", None)):
        calls += [calls[0] | {"pixel_values": each} for each in _candidates("pixel_values", vision)]
    for call in calls:
        with suppress(Exception):
            result = part(**call)
            tensors = [each for _, each in leaves(result) if torch.is_tensor(each)]
            if tensors and not any(each.isnan().any() for each in tensors):
                return
    raise Skipped(f"it does not run on `{name}` alone")


def _candidates(name: str, config: Any) -> Iterator[torch.Tensor]:
    if name == "input_ids":
        yield torch.randint(3, 20, (2, 16))
        return
    numbers = {key: value for key, value in config.to_dict().items() if type(value) is int}
    size, channels = getattr(config, "image_size", None) or 128, numbers.get("num_channels", 3)
    image_shape = (channels, *([size] * 2 if isinstance(size, int) else size))
    bins = numbers.get("num_mel_bins", 80)
    for shape in {
        "pixel_values": [image_shape, (numbers.get("num_frames", 2), *image_shape)],
        "pixel_values_videos": [(numbers.get("frames_per_clip", 2), *image_shape)],
        "input_values": [(8000,), (1, 8000), (numbers.get("max_length", 1024), bins)],
        "input_features": [(bins, 3000), (96, bins), (96, 160)],
        "past_values": [(numbers.get("context_length", 32), numbers.get("num_input_channels", 1))],
    }.get(name, []):
        yield torch.randn(2, *shape)
