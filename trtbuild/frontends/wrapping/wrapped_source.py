"""Wraps the source model with the recipe's `preprocess` before it and `postprocess` after it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.accuracy.detection import raw_head
from trtbuild.data import Arrays
from trtbuild.data.generated import generate
from trtbuild.data.sizing import Placement
from trtbuild.diagnosis.report import Blocker
from trtbuild.errors import RecipeError, listed, suggest
from trtbuild.frontends.settings import SourceSettings
from trtbuild.frontends.source import CodeSource, Export, Source, Visit
from trtbuild.frontends.wrapping import box_mapping, detection_head, nms_nodes
from trtbuild.frontends.wrapping.nms_reference import ReferenceNms
from trtbuild.frontends.wrapping.preprocessor import Preprocessor
from trtbuild.graph import opset, origins, walk
from trtbuild.graph.formula import Formula
from trtbuild.graph.io import skeleton
from trtbuild.graph.sizes import shapes
from trtbuild.passes.framework import OLDEST_OPSET
from trtbuild.passes.profile_sizes import ProfileSizes
from trtbuild.profiles.optimization import corner
from trtbuild.recipe.schema.pixels import FRAME, layout_of
from trtbuild.recipe.schema.processing import DETECTIONS
from trtbuild.records.graph import Origin, TensorSpec


def inner_settings(settings: SourceSettings) -> SourceSettings:
    """Return the settings for the model itself, without its `preprocess`.

    The raw image's height and width are removed from the profiles, as the model never sees them.
    """
    if not any(each.takes_frames for each in settings.preprocess.values()):
        return settings
    profiles = ({n: s for n, s in each.items() if n not in FRAME} for each in settings.profiles)
    return replace(settings, profiles=tuple(profiles))


def wrapped(model: Source, settings: SourceSettings) -> Source:
    """Return the model with its pre- and postprocessing, or unchanged if the recipe has neither."""
    if not settings.preprocess and not settings.postprocess.nms:
        return model
    return (WrappedCodeSource if isinstance(model, CodeSource) else WrappedSource)(model, settings)


class WrappedSource:
    """Implements `Source` for a model together with its pre- and postprocessing."""

    def __init__(self, model: Source, settings: SourceSettings) -> None:
        self.model, self.metadata = model, model.metadata
        self._nms = settings.postprocess.nms
        self.shows_head = False
        """Whether to also output the raw tensors that NMS reads, so that checks compare them."""
        self._reference: ReferenceNms | None = None
        self._profiles = settings.profiles
        self._opt = corner(settings.profiles[0], "opt") if settings.profiles else {}
        specs = {spec.name: spec for spec in model.inputs}
        if name := next((each for each in settings.preprocess if each not in specs), None):
            raise RecipeError(
                f"the model has no input `{name}`",
                fix=suggest(name, specs),
                key=("preprocess", name),
            )
        self._steps = {name: Preprocessor(specs[name], settings) for name in settings.preprocess}
        specs |= {name: step.model for name, step in self._steps.items()}
        self._fixed = {n: s for p in self._steps.values() for n, s in p.fixed_dimensions.items()}
        if name := min(self._fixed.keys() & self._opt.keys() - set(FRAME), default=None):
            raise RecipeError(
                f"a profile sets `{name}`, but `preprocess` fixes `{name}` at {self._fixed[name]}",
                fix=f"remove `{name}` from the profile, and give ranges to {' and '.join(FRAME)}",
                key=("profiles", 0, str(name)),
            )
        model.inputs = [
            spec.model_copy(update={"shape": tuple(self._fixed.get(s, s) for s in spec.shape)})
            for spec in specs.values()
        ]
        self.inputs = [
            self._steps[s.name].sent if s.name in self._steps else s for s in model.inputs
        ]

    @property
    def warnings(self) -> list[str]:
        before = [warning for step in self._steps.values() for warning in step.warnings]
        return [
            *self.model.warnings,
            *before,
            *(self._reference.warnings() if self._reference else ()),
        ]

    def run(self, inputs: Arrays) -> Arrays:
        return self._run_wrapped(self.model.run, inputs)

    def exporters(
        self, inputs: Sequence[TensorSpec], example: Arrays, scratch: Path
    ) -> Iterator[tuple[str, Callable[[], Export]]]:
        model_inputs = [self._model_spec(spec) for spec in inputs]
        for name, attempt in self.model.exporters(model_inputs, self._prepared(example), scratch):
            yield name, partial(self._export_wrapped, attempt, inputs, model_inputs)

    def _run_wrapped(self, run: Callable[[Arrays], Arrays], inputs: Arrays) -> Arrays:
        outputs = run(prepared := self._prepared(inputs))
        step = self._resizing_step()
        placements = step.placements(inputs[step.model.name]) if step else ()
        if self._nms is None:
            return self._boxes.apply(outputs, placements) if self._boxes else outputs
        reference_nms = self._reference_nms()
        size = [prepared[name].shape[axis] for name, axis in self._sides()]
        others = {
            name: each for name, each in outputs.items() if name not in reference_nms.head.outputs
        }
        if self.shows_head:
            others |= {
                raw_head.name_for(name): outputs[name] for name in reference_nms.head.outputs
            }
        return reference_nms(outputs, size, placements) | others

    def _prepared(self, inputs: Arrays) -> Arrays:
        return inputs | {name: step(inputs[name]) for name, step in self._steps.items()}

    def _output_shapes(self) -> detection_head.Shapes:
        outputs = self.model.run(self._prepared(generate(self.inputs, self._opt, 0)))
        return {name: values.shape for name, values in outputs.items()}

    @cached_property
    def _boxes(self) -> box_mapping.BoxMapping | None:
        """How to map the model's boxes back to the original image, for a recipe without NMS."""
        step = self._resizing_step()
        if not (step and step.steps.sizing and box_mapping.are_described(self.metadata)):
            return None
        key = ("preprocess", step.model.name)
        return box_mapping.find(self.metadata, self._output_shapes(), step.steps.sizing, key)

    def _reference_nms(self) -> ReferenceNms:
        assert self._nms
        if self._reference is None:
            outputs = self._output_shapes()
            found = detection_head.find(self._nms, outputs, self.metadata)
            if taken := (outputs.keys() - found.outputs) & set(DETECTIONS):
                raise RecipeError(
                    f"the model has outputs named {listed(sorted(taken))} already, "
                    "but `postprocess.nms` needs those names for its own outputs",
                    fix="use `outputs` to rename them or leave them out",
                    key=detection_head.KEY,
                )
            self._reference = ReferenceNms(self._nms, found)
        return self._reference

    def _resizing_step(self) -> Preprocessor | None:
        """Return the first preprocessor that resizes, or None.

        Output boxes are mapped back to the original image of that preprocessor's input.
        """
        return next((step for step in self._steps.values() if step.size), None)

    def _sides(self) -> list[tuple[str, int]]:
        """Return (input name, axis) for the height and width that scale normalized boxes."""
        if not (self._nms and self._nms.normalized):
            return []
        for spec in self.model.inputs:
            if len(spec.shape) == 4:
                return [(spec.name, layout_of(spec.shape).index(axis)) for axis in "hw"]
        raise RecipeError(
            "`normalized` scales the boxes by the image size, but the model has no 4-D image input",
            fix="remove `normalized`, and scale the boxes after the call",
            key=(*detection_head.KEY, "normalized"),
        )

    def _model_spec(self, spec: TensorSpec) -> TensorSpec:
        """Convert a plan input's spec to the spec that the model sees after `preprocess`.

        A dimension that the profiles fix to one size stays fixed.
        """
        if (step := self._steps.get(spec.name)) is None:
            return spec
        sizes = dict(zip(step.sent.shape, spec.shape, strict=True)) | self._fixed
        return step.model.model_copy(
            update={"shape": tuple(sizes.get(s, s) for s in step.model.shape)}
        )

    def _export_wrapped(
        self,
        attempt: Callable[[], Export],
        sent: Sequence[TensorSpec],
        model_inputs: Sequence[TensorSpec],
    ) -> Export:
        """Export the model, and add the nodes of `preprocess` and `postprocess` to its graph."""
        export = attempt()
        graph = skeleton.copy(export.graph)
        # Give every node an origin, or it would later inherit that of the `postprocess` nodes.
        where = {node.name: Origin() for node in walk.nodes(graph)} | export.origins
        shapes.name_dimensions(graph, model_inputs)
        with origins.carried(graph, where):
            opset.raise_to(graph, OLDEST_OPSET, "`preprocess` or `postprocess`", ("model",))
        inner = {tensor.name: tensor for tensor in graph.inputs}
        placements: list[Placement] = []
        for index, spec in enumerate(sent):
            if step := self._steps.get(spec.name):
                inner[spec.name].name += "/prepared"
                graph.inputs[index] = gs.Variable(spec.name, np.dtype(spec.dtype), list(spec.shape))
                op = Formula(graph, f"preprocess/{spec.name}")
                found = step.prepend(op, graph.inputs[index], inner[spec.name], where)
                placements = placements or found
        heads = [
            t
            for t in graph.outputs
            if self.shows_head and t.name in self._reference_nms().head.outputs
        ]
        with origins.given(graph, where, Origin(module="postprocess", needs_fp32=True)):
            op = Formula(graph, "postprocess")
            if self._nms:
                size = [op.size(inner[name], axis) for name, axis in self._sides()]
                graph.toposort()
                head, sizes = self._reference_nms().head, ProfileSizes(graph, sent, self._profiles)
                nms_nodes.append(op, self._nms, head, size, placements, sizes)
            elif self._boxes:
                self._boxes.append(op, placements)
        for tensor in heads:
            tensor.name = raw_head.name_for(tensor.name)
        graph.outputs += heads
        walk.tidy(graph)
        branches = [replace(point, sizes=self._opt | point.sizes) for point in export.branches]
        return replace(export, graph=graph, origins=where, branches=branches, unwrapped=export)


class WrappedCodeSource(WrappedSource):
    """Wraps a model that is Python code, and preprocesses the inputs of its extra methods too."""

    @property
    def _code(self) -> CodeSource:
        assert isinstance(self.model, CodeSource)
        return self.model

    @property
    def note(self) -> str:
        return self._code.note

    def reference(self, inputs: Arrays) -> Arrays:
        return self._run_wrapped(self._code.reference, inputs)

    def fingerprint(self, examples: Sequence[Arrays]) -> str:
        return self._code.fingerprint(list(map(self._prepared, examples)))

    def refuse_hidden_state(self, samples: Sequence[Arrays]) -> None:
        self._code.refuse_hidden_state(list(map(self._prepared, samples)))

    def blockers(self, example: Arrays, resized: Sequence[tuple[str, Arrays]]) -> list[Blocker]:
        prepared = [(name, self._prepared(inputs)) for name, inputs in resized if name not in FRAME]
        return self._code.blockers(self._prepared(example), prepared)

    def visit(self, inputs: Arrays) -> Visit:
        return self._code.visit(self._prepared(inputs))

    def first_mismatch(self, export: Export, inputs: Arrays) -> Blocker | None:
        return self._code.first_mismatch(export.unwrapped or export, self._prepared(inputs))
