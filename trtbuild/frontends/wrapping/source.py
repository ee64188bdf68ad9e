"""A source with the recipe's `preprocess` before it and its `postprocess` after it."""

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
from trtbuild.frontends.source import Export, Source, Traced
from trtbuild.frontends.wrapping import box_mapping, detection_head, nms_nodes
from trtbuild.frontends.wrapping.nms_reference import ReferenceNms
from trtbuild.frontends.wrapping.preprocessor import Preprocessor
from trtbuild.graph import opset, origins, walk
from trtbuild.graph.formula import Formula
from trtbuild.graph.io import skeleton
from trtbuild.graph.sizes import shapes
from trtbuild.passes.framework import OLDEST_OPSET
from trtbuild.profiles.optimization import corner
from trtbuild.recipe.schema.pixels import FRAME, layout_of
from trtbuild.recipe.schema.processing import DETECTIONS
from trtbuild.records.graph import Origin, TensorSpec


def inner_settings(settings: SourceSettings) -> SourceSettings:
    """The settings without the dimensions that only the frames have."""
    if not any(each.takes_frames for each in settings.preprocess.values()):
        return settings
    profiles = ({n: s for n, s in each.items() if n not in FRAME} for each in settings.profiles)
    return replace(settings, profiles=tuple(profiles))


def wrapped(model: Source, settings: SourceSettings) -> Source:
    if not settings.preprocess and not settings.postprocess.nms:
        return model
    return (WrappedCodeSource if isinstance(model, Traced) else Wrapped)(model, settings)


class Wrapped:
    def __init__(self, model: Source, settings: SourceSettings) -> None:
        self.model, self.metadata = model, model.metadata
        self._nms = settings.postprocess.nms
        self.shows_head = False
        """Whether the outputs that NMS reads are outputs too, so that the checks compare them."""
        self._plain: ReferenceNms | None = None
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
                f"`preprocess` fixes `{name}` at {self._fixed[name]}",
                fix=f"remove it, and give ranges to {' and '.join(FRAME)}",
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
        return [*self.model.warnings, *before, *(self._plain.warnings() if self._plain else ())]

    def run(self, inputs: Arrays) -> Arrays:
        return self._through(self.model.run, inputs)

    def exporters(
        self, inputs: Sequence[TensorSpec], example: Arrays, scratch: Path
    ) -> Iterator[tuple[str, Callable[[], Export]]]:
        own = [self._as_the_model_takes(spec) for spec in inputs]
        for name, attempt in self.model.exporters(own, self._prepared(example), scratch):
            yield name, partial(self._extended, attempt, inputs, own)

    def _through(self, run: Callable[[Arrays], Arrays], inputs: Arrays) -> Arrays:
        outputs = run(prepared := self._prepared(inputs))
        step = self._framed()
        places = step.placements(inputs[step.model.name]) if step else ()
        if self._nms is None:
            return self._boxes.moved(outputs, places) if self._boxes else outputs
        plain = self._plain_nms()
        size = [prepared[name].shape[axis] for name, axis in self._sides()]
        others = {name: each for name, each in outputs.items() if name not in plain.head.outputs}
        if self.shows_head:
            others |= {raw_head.name_for(name): outputs[name] for name in plain.head.outputs}
        return plain(outputs, size, places) | others

    def _prepared(self, inputs: Arrays) -> Arrays:
        return inputs | {name: step(inputs[name]) for name, step in self._steps.items()}

    def _output_shapes(self) -> detection_head.Shapes:
        outputs = self.model.run(self._prepared(generate(self.inputs, self._opt, 0)))
        return {name: values.shape for name, values in outputs.items()}

    @cached_property
    def _boxes(self) -> box_mapping.BoxMapping | None:
        """The boxes to move into the frame's pixels, where there is no `postprocess` to do so."""
        step = self._framed()
        if not (step and step.steps.sizing and box_mapping.are_described(self.metadata)):
            return None
        key = ("preprocess", step.model.name)
        return box_mapping.find(self.metadata, self._output_shapes(), step.steps.sizing, key)

    def _plain_nms(self) -> ReferenceNms:
        assert self._nms
        if self._plain is None:
            outputs = self._output_shapes()
            found = detection_head.find(self._nms, outputs, self.metadata)
            if taken := (outputs.keys() - found.outputs) & set(DETECTIONS):
                raise RecipeError(
                    f"the model has outputs named {listed(sorted(taken))} already",
                    fix="rename them, or leave them out, with `outputs`",
                    key=detection_head.KEY,
                )
            self._plain = ReferenceNms(self._nms, found)
        return self._plain

    def _framed(self) -> Preprocessor | None:
        """The input whose frame the boxes are given in."""
        return next((step for step in self._steps.values() if step.size), None)

    def _sides(self) -> list[tuple[str, int]]:
        """The input and axis of the model's height and width, if boxes are shares of them."""
        if not (self._nms and self._nms.normalized):
            return []
        for spec in self.model.inputs:
            if len(spec.shape) == 4:
                return [(spec.name, layout_of(spec.shape).index(axis)) for axis in "hw"]
        raise RecipeError(
            "the model takes no image to scale them by", key=(*detection_head.KEY, "normalized")
        )

    def _as_the_model_takes(self, spec: TensorSpec) -> TensorSpec:
        """`spec` may have numbers for the dimensions that the profiles fix."""
        if (step := self._steps.get(spec.name)) is None:
            return spec
        sizes = dict(zip(step.sent.shape, spec.shape, strict=True)) | self._fixed
        return step.model.model_copy(
            update={"shape": tuple(sizes.get(s, s) for s in step.model.shape)}
        )

    def _extended(
        self, attempt: Callable[[], Export], sent: Sequence[TensorSpec], own: Sequence[TensorSpec]
    ) -> Export:
        export = attempt()
        graph = skeleton.copy(export.graph)
        # A node with no origin would later take that of the `postprocess` that it feeds.
        where = {node.name: Origin() for node in walk.nodes(graph)} | export.origins
        shapes.name_dimensions(graph, own)
        with origins.carried(graph, where):
            opset.raise_to(graph, OLDEST_OPSET, "`preprocess` or `postprocess`", ("model",))
        inner = {tensor.name: tensor for tensor in graph.inputs}
        places: list[Placement] = []
        for index, spec in enumerate(sent):
            if step := self._steps.get(spec.name):
                inner[spec.name].name += "/prepared"
                graph.inputs[index] = gs.Variable(spec.name, np.dtype(spec.dtype), list(spec.shape))
                op = Formula(graph, f"preprocess/{spec.name}")
                found = step.prepend(op, graph.inputs[index], inner[spec.name], where)
                places = places or found
        heads = [
            t for t in graph.outputs if self.shows_head and t.name in self._plain_nms().head.outputs
        ]
        with origins.given(graph, where, Origin(module="postprocess", needs_fp32=True)):
            op = Formula(graph, "postprocess")
            if self._nms:
                size = [op.size(inner[name], axis) for name, axis in self._sides()]
                nms_nodes.append(op, self._nms, self._plain_nms().head, size, places)
            elif self._boxes:
                self._boxes.append(op, places)
        for tensor in heads:
            tensor.name = raw_head.name_for(tensor.name)
        graph.outputs += heads
        walk.tidy(graph)
        branches = [replace(point, sizes=self._opt | point.sizes) for point in export.branches]
        return replace(export, graph=graph, origins=where, branches=branches, unwrapped=export)


class WrappedCodeSource(Wrapped):
    """What explains a failed export concerns the model alone."""

    @property
    def _code(self) -> Traced:
        assert isinstance(self.model, Traced)
        return self.model

    @property
    def note(self) -> str:
        return self._code.note

    def reference(self, inputs: Arrays) -> Arrays:
        return self._through(self._code.reference, inputs)

    def fingerprint(self, examples: Sequence[Arrays]) -> str:
        return self._code.fingerprint(list(map(self._prepared, examples)))

    def refuse_hidden_state(self, samples: Sequence[Arrays]) -> None:
        self._code.refuse_hidden_state(list(map(self._prepared, samples)))

    def blockers(self, example: Arrays, moved: Sequence[tuple[str, Arrays]]) -> list[Blocker]:
        own = [(name, self._prepared(inputs)) for name, inputs in moved if name not in FRAME]
        return self._code.blockers(self._prepared(example), own)

    def first_mismatch(self, export: Export, inputs: Arrays) -> Blocker | None:
        return self._code.first_mismatch(export.unwrapped or export, self._prepared(inputs))
