"""Exports a model with `kv_cache`: its decoder and, if it has one, its encoder."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.accuracy.cases import Case, load_cases, run_cases, save_cases
from trtbuild.accuracy.limits import Limits
from trtbuild.accuracy.verdict import Mismatch, check_cases
from trtbuild.data import Array, Arrays, state_values
from trtbuild.data.generated import generate
from trtbuild.data.readers import Reader
from trtbuild.data.samples import Samples
from trtbuild.data.selection import select
from trtbuild.engine.runtime.decoder_loop import left_align, prefill_chunks
from trtbuild.errors import ModelError, RecipeError, suggest
from trtbuild.frontends.source import Source
from trtbuild.pipeline.exporting.decode_calls import DecodeSequence
from trtbuild.pipeline.exporting.part_inputs import (
    MOST_SAMPLES,
    observed,
    restricted,
    write_samples,
)
from trtbuild.pipeline.exporting.whole_model import RANDOM_WARNING, export_checked, export_model
from trtbuild.pipeline.reference.settings import ExportSettings
from trtbuild.pipeline.reference.source_runs import Reference
from trtbuild.profiles.optimization import Sizes, corner, overall_bounds
from trtbuild.profiles.points import Point, small_sizes
from trtbuild.recipe.precision import Precision
from trtbuild.recipe.schema.accuracy import RANDOM
from trtbuild.recipe.schema.model import Profile, Span
from trtbuild.records.generation import (
    CACHE,
    DECODER,
    ENCODER,
    LOGITS,
    NEW,
    PAST,
    TOKENS,
    Generation,
)
from trtbuild.records.graph import TensorSpec
from trtbuild.records.manifest import Bindings
from trtbuild.records.stages import CASES, SAMPLES, Exported, ExportedModel, ExportedPart

if TYPE_CHECKING:
    from trtbuild.frontends.torch.libraries.generating import GenerativeModel
    from trtbuild.frontends.torch.source import TorchSource

_USUAL_PROMPT = [1, 64, 256]
_BATCH, _PROMPT, _DECODER_PROMPT = "batch", "sequence", "decoder_sequence"
_ONE = Span.model_validate(1)
_STEPS_OF_EACH_STAGE = 4
_LARGEST_CACHE_CHECKED = 1 << 27  # This counts elements, not bytes.
_RANDOM_SAMPLES = 16
_RANDOM_PROMPTS_JUDGED = 4


def export(model: GenerativeModel, settings: ExportSettings, folder: Path) -> ExportedModel:
    return _DecoderExport(model, settings, folder).run()


class _DecoderExport:
    def __init__(self, model: GenerativeModel, settings: ExportSettings, folder: Path) -> None:
        self.model, self.folder = model, folder
        self.length = _DECODER_PROMPT if model.has_encoder else _PROMPT
        self.settings = replace(settings, profiles=_profiles(settings.profiles, self.length, model))
        bounds = overall_bounds(self.settings.profiles)
        self.generation = Generation(
            capacity=model.capacity,
            vocabulary=model.vocabulary,
            batches=bounds[_BATCH],
            longest_piece=bounds[self.length][1],
            has_encoder=model.has_encoder,
            settings=model.settings,
        )
        shape, ids = (_BATCH, self.length), (0, model.vocabulary)
        self.tokens = TensorSpec(name=TOKENS, dtype="int64", shape=shape, range=ids)
        self.mask = TensorSpec(name=self.generation.mask, dtype="int64", shape=shape, kind="mask")
        batch = self.settings.profiles[0][_BATCH]
        self.sizes = small_sizes(self.settings.profiles[0]) | {
            _BATCH: min(max(2, batch.min), batch.max)
        }
        self.parts: dict[str, ExportedPart] = {}
        self.encoder: tuple[TorchSource, Samples] | None = None

    def run(self) -> ExportedModel:
        encoded_inputs = self._export_encoder() if self.model.has_encoder else []
        context = self.encoder[1].judging_at(self.sizes, 0) if self.encoder else {}
        if self.settings.data in (None, RANDOM) or self.encoder:
            text = np.random.default_rng(0).integers(
                self.model.vocabulary, size=2 * self.model.capacity
            )
        else:
            text = np.concatenate([row for row, _ in self._rows(judging=True)])
        sequence = DecodeSequence(
            self.generation,
            self.model.uncached,
            text,
            context,
            self.sizes[_BATCH],
            self.model.first_token,
        )
        save_cases(self.folder / CASES, calls := sequence.to_the_capacity())
        self._export_decoder(sequence, encoded_inputs)
        tokens = self.tokens.model_copy(update={"name": self.generation.tokens})
        shape = (_BATCH, calls[0].expected[LOGITS].shape[1])
        bindings = Bindings(
            inputs=(*(self.encoder[1].inputs if self.encoder else ()), tokens, self.mask),
            outputs=(TensorSpec(name=LOGITS, dtype="float32", shape=shape),),
        )
        warnings = list(self.model.warnings)
        if self.settings.data in (None, RANDOM):
            warnings.append(RANDOM_WARNING)
        return ExportedModel(
            parts=self.parts,
            interface=bindings,
            generation=self.generation,
            warnings=tuple(warnings),
        )

    def _export_encoder(self) -> list[TensorSpec]:
        """Export the encoder, and return the specs of its outputs as inputs of the decoder."""
        profiles = (
            {n: s for n, s in each.items() if n != self.length} for each in self.settings.profiles
        )
        settings = replace(self.settings, profiles=tuple(profiles), outputs_with_limits=())
        folder = self.folder / ENCODER
        folder.mkdir()
        source = self.model.encoder(settings)
        exported = export_model(source, settings, folder)
        self.parts[ENCODER] = ExportedPart(
            exported=_as_a_part(exported), profiles=settings.profiles, has_samples=False
        )
        self.encoder = source, Samples(settings.data, exported.inputs, settings.profiles)
        seen = [
            (case.point.sizes, case.expected)
            for case in load_cases(folder / CASES)
            if case.expected
        ]
        return [
            spec.model_copy(
                update={
                    "shape": (_BATCH, *spec.shape[1:]),
                    "kind": "mask" if "int" in spec.dtype else "data",
                }
            )
            for spec in (observed(name, seen) for name in seen[0][1])
        ]

    def _export_decoder(
        self, sequence: DecodeSequence, encoded_inputs: Sequence[TensorSpec]
    ) -> None:
        source = self.model.decoder(
            self.settings, self.tokens, encoded_inputs, self.generation.longest_piece
        )
        profiles = restricted(self.settings.profiles, source.inputs)
        free = [spec.name for spec in source.inputs if spec.kind != CACHE]
        prompts = (
            {TOKENS: row[None], PAST: np.array([0]), NEW: np.array([len(row)])} | encoded
            for row, encoded in islice(self._rows(judging=False), MOST_SAMPLES)
        )
        write_samples(self.folder, {DECODER: free}, prompts)
        folder = self.folder / DECODER
        has_text = self.settings.data not in (None, RANDOM) and not self.encoder
        settings = replace(
            self.settings,
            profiles=profiles,
            data=str(folder / SAMPLES),
            max_samples=self.settings.max_samples if has_text else _RANDOM_PROMPTS_JUDGED,
        )
        steps = list(self._steps(sequence, source.inputs, profiles[0]))
        _require_the_same_with_a_cache(source, steps, Limits(Precision.FP32, settings.criteria))
        exported = export_checked(
            source, _DecoderReference(source, settings, steps), settings, folder
        )
        if not has_text:  # These prompts were generated, and are not the user's samples.
            source_check = exported.accuracy[0].model_copy(update={"samples_read": None})
            exported = exported.model_copy(
                update={"accuracy": (source_check, *exported.accuracy[1:])}
            )
        single = (each | {self.length: _ONE} for each in profiles if each[self.length].max > 1)
        self.parts[DECODER] = ExportedPart(
            exported=_as_a_part(exported), profiles=(*profiles, *single)
        )

    def _rows(self, *, judging: bool) -> Iterator[tuple[Array, Arrays]]:
        """Yield (prompt tokens, encoder outputs) for each sample; the latter is {} with no encoder.

        `judging` selects the samples for accuracy checks, instead of those for calibration.
        """
        data = (not judging and self.settings.calibration_data) or self.settings.data
        inputs, profiles = [self.tokens, self.mask], self.settings.profiles
        if self.encoder:
            inputs, profiles = list(self.encoder[1].inputs), tuple(self.encoder[1].profiles)
        elif isinstance(data, str) and data != RANDOM:
            first: tuple[str, Arrays] = next(
                Reader(inputs[:1], profiles, ("data",)).read(data), ("", {})
            )
            inputs = inputs[: 1 + (self.mask.name in first[1])]
        samples = Samples(data, inputs, profiles)
        if samples.is_random:
            sizes = corner(profiles[0], "opt") | {_BATCH: 1}
            batches: Iterable[Arrays] = (
                generate(inputs, sizes, seed) for seed in range(_RANDOM_SAMPLES)
            )
        else:
            batches = (
                each.arrays
                for each in (
                    samples.held_out() if judging else select(samples, MOST_SAMPLES).chosen.values()
                )
            )
        for seed, batch in enumerate(batches):
            for row in range(len(batch[inputs[0].name])):
                yield self._row({name: each[[row]] for name, each in batch.items()}, seed)

    def _row(self, arrays: Arrays, seed: int) -> tuple[Array, Arrays]:
        if self.encoder is None:
            tokens = arrays[TOKENS][arrays.get(self.mask.name, np.ones_like(arrays[TOKENS])) != 0]
            return tokens[: self.generation.longest_piece], {}
        tokens = np.random.default_rng(seed).integers(
            self.model.vocabulary, size=self.generation.longest_piece
        )
        tokens[: seed % 2] = self.model.first_token or 0
        return tokens, self.encoder[0].reference(arrays)

    def _steps(
        self, sequence: DecodeSequence, inputs: Sequence[TensorSpec], profile: Profile
    ) -> Iterator[Case]:
        """Yield test cases for a prompt and a few decode steps, as inputs of the ONNX decoder."""
        prompt = min(self.sizes[self.length], self.generation.capacity // 2)
        steps = min(_STEPS_OF_EACH_STAGE, self.generation.capacity - prompt)
        encoded = self.encoder[0].run(sequence.context) if self.encoder else {}
        lengths = np.zeros(sequence.rows, np.int64)
        for call in sequence.of([prompt, *[1] * steps]):
            tokens, counts = left_align(
                call.inputs[self.generation.tokens], call.inputs[self.generation.mask]
            )
            (piece,) = prefill_chunks(tokens, counts, lengths, prompt)
            sizes = {name: self.sizes[name] for name in profile} | {self.length: tokens.shape[1]}
            arrays = piece | state_values.initial(inputs, sizes) | encoded
            yield Case(replace(call.point, sizes=sizes), arrays, call.expected)
            lengths = lengths + counts


class _DecoderReference(Reference):
    """Collects a decoder's test cases, and keeps only the logits as their expected outputs.

    The KV cache is too large to store, and an error in it shows in the logits of later steps.
    """

    def __init__(self, source: Source, settings: ExportSettings, steps: list[Case]) -> None:
        self._answered_with_no_cache = steps
        super().__init__(source, source.inputs, settings)

    def _steps(self) -> list[Case]:
        return self._answered_with_no_cache

    def _answer(self, point: Point, inputs: Arrays) -> Arrays:
        return {LOGITS: super()._answer(point, inputs)[LOGITS]}

    def _is_affordable(self, graph: gs.Graph, sizes: Sizes, fraction: float = 1) -> bool:
        held = sum(math.prod(spec.shape_at(sizes)) for spec in self.source.inputs)
        return held <= _LARGEST_CACHE_CHECKED * fraction and super()._is_affordable(
            graph, sizes, fraction
        )


def _profiles(given: Sequence[Profile], length: str, model: GenerativeModel) -> tuple[Profile, ...]:
    """Fill in the default batch size and prompt length in the profiles of a KV-cache model.

    `length` names the prompt's dimension. Its min is always 1, since the last chunk of a prefill
    may have any length.
    """
    usual = Span.model_validate(1 if model.has_encoder else _USUAL_PROMPT)
    profiles = []
    for index, profile in enumerate(given or [{}]):
        name = next((each for each in profile if each not in (_BATCH, length)), None)
        if name and not model.has_encoder:
            raise RecipeError(
                f"no input has a dimension named `{name}`",
                fix=suggest(name, [_BATCH, length]),
                key=("profiles", index, name),
            )
        span = profile.get(length, usual)
        opt, most = (min(max(size, 1), model.capacity) for size in (span.opt, span.max))
        profiles.append({_BATCH: _ONE} | profile | {length: Span(min=1, opt=opt, max=most)})
    return tuple(profiles)


def _require_the_same_with_a_cache(source: Source, steps: Sequence[Case], limits: Limits) -> None:
    try:
        results = run_cases(source.run, steps, source.inputs)
        check_cases(steps, results, limits).require_passed("source")
    except Mismatch as error:
        raise ModelError(
            "this model gives different logits with a KV cache than without one, which can happen "
            f"if it has recurrent layers or takes no `position_ids`: {error}",
            fix="remove `kv_cache`, for a plan that computes every token on each call",
            key=("kv_cache",),
        ) from error


def _as_a_part(exported: Exported) -> Exported:
    """Tidy the export of the encoder or decoder, before it is combined with the other.

    This removes our wrapper module's prefix from the module paths. It also drops the warning about
    random inputs, which is given once for the whole model.
    """
    origins = {
        name: origin.model_copy(update={"module": origin.module.partition(".")[2]})
        for name, origin in exported.origins.items()
    }
    warnings = tuple(each for each in exported.warnings if each != RANDOM_WARNING)
    return exported.model_copy(update={"origins": origins, "warnings": warnings})
