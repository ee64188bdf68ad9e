"""Wraps a generative transformers model as a decoder with a KV cache, and an optional encoder."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import transformers

from trtbuild.data import Array, Arrays
from trtbuild.errors import ModelError, RecipeError
from trtbuild.frontends.settings import SourceSettings
from trtbuild.frontends.torch import private
from trtbuild.frontends.torch.calling.adapter import inference
from trtbuild.frontends.torch.calling.arguments import parameters
from trtbuild.frontends.torch.calling.arrays import to_numpy, to_torch
from trtbuild.frontends.torch.libraries import generation_settings
from trtbuild.frontends.torch.libraries.cached_attention import (
    ENCODER_MASK,
    AttentionCall,
    present_of,
)
from trtbuild.frontends.torch.loading.loaded_model import LoadedModel
from trtbuild.frontends.torch.source import TorchSource
from trtbuild.profiles.optimization import LARGEST_INPUTS
from trtbuild.records.generation import CACHE, LOGITS, NEW, PAST, TOKENS
from trtbuild.records.graph import TensorSpec
from trtbuild.tracking import usercode

_KEY = ("kv_cache",)
_LONGEST_WITH_A_BIAS = 4096
_TABLES_OF_POSITIONS = ("max_target_positions", "n_positions", "max_position_embeddings")


class _Part(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.whole = model

    def decode(self, tokens: Any, attention: AttentionCall, encoded: Any = None) -> Any:
        model = self.whole
        prefix = "decoder_" if model.config.is_encoder_decoder else ""
        arguments = {f"{prefix}input_ids": tokens, "use_cache": False}
        if attention.positions is not None and f"{prefix}position_ids" in parameters(model.forward):
            arguments[f"{prefix}position_ids"] = attention.positions
        if prefix:
            arguments["encoder_outputs"] = (encoded,)
        with attention.active(model.get_decoder()):
            return model(**arguments).logits


class CachingEncoder(_Part):
    """Runs the encoder, and returns the keys and values for the decoder's cross-attention.

    The decoder's layers compute those keys and values, so the decoder is run on one dummy token.
    The rest of the decoder's work is unused, and so is absent from the exported graph.
    """

    def forward(self, **inputs: Any) -> Any:
        encoded, collecting = self.whole.get_encoder()(**inputs)[0], AttentionCall()
        self.decode(torch.zeros_like(encoded[:, :1, 0], dtype=torch.int64), collecting, encoded)
        outputs = {name: each for name, each in collecting.results.items() if "cross" in name}
        if "attention_mask" in inputs:
            outputs[ENCODER_MASK] = inputs["attention_mask"].to(torch.int32)
        return outputs


class DecoderModule(_Part):
    """Returns the logits after the last new token of each sequence, and the updated KV cache."""

    def __init__(self, model: Any, encoded_width: int) -> None:
        super().__init__(model)
        self.encoded_width = encoded_width

    def forward(
        self, input_ids: Any, past_lengths: Any, new_lengths: Any, **cache_inputs: Any
    ) -> Any:
        if torch.compiler.is_exporting():
            # Otherwise each layer would equate two batch sizes, which clears torch's shape caches.
            for each in cache_inputs.values():
                private.assume(each.shape[0] == input_ids.shape[0])
        positions = past_lengths[:, None] + torch.arange(
            input_ids.shape[1], device=input_ids.device
        )
        last = (new_lengths - 1).clamp(min=0)[:, None, None]

        def only_the_last(_: Any, states: tuple[Any, ...]) -> Any:
            return states[0].gather(1, last.expand(-1, 1, states[0].shape[2]))

        # The keys that the layers compute from these zeros are never read, so the export drops
        # them.
        unread = torch.zeros(input_ids.shape[0], 1, self.encoded_width, device=input_ids.device)
        attention = AttentionCall(cache_inputs, positions)
        with self.whole.get_output_embeddings().register_forward_pre_hook(only_the_last):
            logits = self.decode(input_ids, attention, unread)
        return {LOGITS: logits[:, 0]} | attention.results


class GenerativeModel:
    """Splits a generative transformers model into an encoder and a decoder to export separately."""

    def __init__(self, loaded: LoadedModel, settings: SourceSettings, capacity: int) -> None:
        self._model = model = loaded.module.eval()
        self._loaded, self.capacity = loaded, capacity
        if (
            not isinstance(model, transformers.GenerationMixin)
            or model.get_output_embeddings() is None
        ):
            raise RecipeError(
                f"{type(model).__name__} generates no tokens, so it has no use for a cache",
                fix="under `model`, name a class that generates tokens, such as `class: "
                "AutoModelForCausalLM`",
                key=_KEY,
            )
        _require_positions_for(capacity, model)
        self.has_encoder: bool = model.config.is_encoder_decoder
        self.vocabulary: int = model.get_decoder().get_input_embeddings().weight.shape[0]
        start = getattr(model.config, "decoder_start_token_id", None) or 0
        self.first_token: int | None = start if self.has_encoder else None
        width = model.get_encoder().config.hidden_size if self.has_encoder else 1
        self._decoder = DecoderModule(model, width).eval()
        self._one_token = _cached_for_one_token(self._decoder)
        rows = max((each["batch"].max for each in settings.profiles if "batch" in each), default=1)
        _require_memory_for(self._caches(rows))
        self.settings = generation_settings.read(model, loaded.hints)
        self.warnings = loaded.warnings
        if overrides := self.settings.greedy_overrides:
            self.warnings.append(
                f"the checkpoint generates with {self.settings.not_greedy}, and `Engine.generate` "
                f"decodes only greedily, so it must be called with {overrides}"
            )

    def encoder(self, settings: SourceSettings) -> TorchSource:
        encoder = replace(
            self._loaded, module=CachingEncoder(self._model).eval(), part=None, warnings=[]
        )
        return TorchSource(encoder, settings)

    def decoder(
        self,
        settings: SourceSettings,
        tokens: TensorSpec,
        encoder_outputs: Sequence[TensorSpec],
        chunk_size: int,
    ) -> TorchSource:
        """Return the decoder as an exportable model, with its KV cache as inputs and outputs.

        `chunk_size` is the most tokens that one call may take.
        """
        batch, length = tokens.shape
        caches = self._caches(batch)
        starts = (0, self.capacity - chunk_size + 1)
        lengths = [
            TensorSpec(name=PAST, dtype="int64", shape=(batch,), kind="positions", range=starts),
            TensorSpec(name=NEW, dtype="int64", shape=(batch,), kind="lengths"),
        ]
        state = {spec.name: present_of(spec.name) for spec in caches}
        inputs = [tokens, *lengths, *caches, *encoder_outputs]
        decoder = LoadedModel(
            self._decoder,
            inputs,
            missing=self._loaded.missing,
            metadata=self._loaded.metadata,
            replacements=self._loaded.replacements,
        )
        source = TorchSource(decoder, replace(settings, inputs={}))
        source.inputs = [
            spec.model_copy(
                update={"of": length} if spec.name == NEW else {"fed_by": state.get(spec.name)}
            )
            for spec in source.inputs
        ]
        return source

    def _caches(self, batch: int | str | None) -> list[TensorSpec]:
        return [
            TensorSpec(
                name=name,
                dtype="float32",
                shape=(batch, each.shape[1], self.capacity, each.shape[3]),
                kind=CACHE,
            )
            for name, each in self._one_token.items()
        ]

    def uncached(self, tokens: Array, ends: Array, context: Arrays) -> Array:
        """Run the unmodified model on one sequence, without a cache, to get reference logits.

        Returns the logits after each prefix whose length is in `ends`.
        """
        arguments = {name: to_torch(each) for name, each in context.items()}
        arguments[f"decoder_{TOKENS}" if self.has_encoder else TOKENS] = to_torch(tokens[None])

        def only_these(_: Any, states: tuple[Any, ...]) -> Any:
            return states[0][:, to_torch(ends - 1)]

        head = self._model.get_output_embeddings()
        with (
            inference(),
            head.register_forward_pre_hook(only_these),
            usercode.blaming_user("running the model", _KEY),
        ):
            return to_numpy(self._model(**arguments, use_cache=False).logits[0])


def _cached_for_one_token(decoder: DecoderModule) -> dict[str, Any]:
    """Return each layer's keys and values for one token, which reveal the shapes of the cache."""
    collecting, encoded = AttentionCall(), torch.zeros(1, 1, decoder.encoded_width)
    with inference(), usercode.blaming_user("running the model", ("model",)):
        decoder.decode(torch.zeros(1, 1, dtype=torch.int64), collecting, encoded)
    cached = {name: each for name, each in collecting.results.items() if "past" in name}
    if not cached:
        raise ModelError(
            f"{type(decoder.whole).__name__} does not use transformers' attention interface, "
            "which trtbuild needs in order to add a KV cache",
            fix="remove `kv_cache`, for a plan that computes every token on each call",
            key=_KEY,
        )
    return cached


def _require_memory_for(caches: Sequence[TensorSpec]) -> None:
    size, limit = sum(2 * math.prod(each.shape_at({})) for each in caches), LARGEST_INPUTS["max"]
    if size > limit:
        raise RecipeError(
            f"at the largest batch, the cache takes {size / 2**30:,.0f} GiB even in 16 bits, but "
            f"the limit is {limit >> 30} GiB",
            fix="lower `kv_cache.length`, or the max of `batch` under `profiles`",
            key=(*_KEY, "length"),
        )


def _require_positions_for(capacity: int, model: Any) -> None:
    config = model.get_decoder().config
    if hasattr(config, "relative_attention_num_buckets"):
        # Such a model accepts any position, but checking it needs a bias for each pair of
        # positions.
        most, reason = _LONGEST_WITH_A_BIAS, "a model with a relative position bias can have"
    else:
        limits = (getattr(config, name, None) for name in _TABLES_OF_POSITIONS)
        most, reason = next(filter(None, limits), capacity), "the model supports at most"
    if capacity > most:
        raise RecipeError(
            f"the KV cache would hold {capacity} tokens, but {reason} {most} positions",
            fix=f"write `length: {most}` or less under `kv_cache`",
            key=(*_KEY, "length"),
        )
