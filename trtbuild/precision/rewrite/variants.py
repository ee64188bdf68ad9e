"""Builds low-precision versions of one fp32 graph, which differ in the nodes that are exempt."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import onnx_graphsurgeon as gs

from trtbuild.accuracy.cpu import plugins
from trtbuild.graph import origins
from trtbuild.graph.io import skeleton
from trtbuild.graph.origins import Origins
from trtbuild.passes.accumulation import widen_all_sums
from trtbuild.passes.framework import Context
from trtbuild.precision.calibrate import smoothing
from trtbuild.precision.calibrate.ranges import Ranges
from trtbuild.precision.formats import DTYPES
from trtbuild.precision.layers import Layer, layers_of, quantizable
from trtbuild.precision.rewrite import (
    casts,
    masked_rows,
    masks,
    policy,
    qdq,
    rescaling,
    sensitive_ops,
)
from trtbuild.precision.settings import PrecisionSettings
from trtbuild.recipe.precision import Precision
from trtbuild.records.generation import CACHE
from trtbuild.records.graph import Origin, TensorSpec
from trtbuild.targets.target import Target

Fallbacks = Mapping[str, Precision]
"""Maps the name of each node that the search keeps in higher precision to that precision."""


class Hold(NamedTuple):
    """Gives the precision that a node is kept in, and the reason to show in the report."""

    precision: Precision
    reason: str


class Variants:
    """Builds low-precision copies of an fp32 graph, with some nodes kept in higher precision.

    Those nodes come from the recipe's `keep`, from built-in rules, and from the accuracy search,
    whose choices the methods take as `fallbacks`.
    """

    def __init__(
        self,
        graph: gs.Graph,
        settings: PrecisionSettings,
        ranges: Ranges,
        node_origins: Origins,
        target: Target,
        inputs: Sequence[TensorSpec],
    ) -> None:
        """Rescale the activations of `graph` in place where that helps, and plan the conversion."""
        self.graph, self.ranges, self.origins, self.target = graph, ranges, node_origins, target
        self.precision, self.keep = settings.precision, settings.keep
        self._state = {s.name: s.fed_by for s in inputs if s.fed_by and s.kind != CACHE}
        self.held_for_guesses: list[str] = []
        """The nodes that stay in fp32 only in case an input with no range is large."""
        self.float_precision: Precision = self.precision
        """The precision of the nodes that are not quantized."""
        if settings.precision.is_quantized:
            self.float_precision = Precision.FP16 if target.has("strong_typing") else Precision.FP32
            with origins.carried(graph, node_origins):
                smoothing.apply(graph, quantizable(graph, self.precision), ranges.smoothing)
        elif settings.precision == Precision.FP16:
            with origins.carried(graph, node_origins):
                self.ranges = rescaling.avoid_overflow(graph, ranges)
        self.masks = masks.find(graph) if self.float_precision != Precision.FP32 else []
        self._requested = {
            node.name: Hold(precision, f"`keep` names it as `{pattern}`")
            for pattern, precision in settings.keep.items()
            for node in policy.matching(graph, pattern, node_origins)
            if precision != self.precision
        }
        layers = layers_of(graph) if self.precision.is_quantized else []
        self._by_rule = self._held_by_rule(layers, settings.slower)
        held = self.holds({})
        self.layers = [layer.node.name for layer in layers if layer.node.name not in held]
        """The names of the layers that are quantized unless they fall back."""
        self.narrow = [
            node.name
            for node in graph.nodes
            if held.get(node.name, Hold(self.float_precision, "")).precision != Precision.FP32
            and casts.lowerable(node, graph.opset, DTYPES[self.float_precision])
        ]
        """The names of the nodes that run in 16 bits or fewer unless they fall back."""

    def holds(self, fallbacks: Fallbacks) -> dict[str, Hold]:
        """Return the nodes that are not converted to the recipe's precision.

        Each node's name maps to the precision that it is kept in, and the reason.
        """
        searched = {n: Hold(to, "the accuracy search chose it") for n, to in fallbacks.items()}
        held = self._by_rule | self._requested | searched
        held |= {n: hold for n, hold in self._by_rule.items() if hold.precision == Precision.FP32}
        for mask in self.masks:
            if self._is_exact(mask, fallbacks):
                held |= _in_fp32(dict.fromkeys(mask.users, "it reads a mask that is in fp32"))
        wide = [name for name, hold in held.items() if hold.precision == Precision.FP32]
        return held | _in_fp32(policy.held_with(self.graph, wide, DTYPES[self.float_precision]))

    def clamped(self, fallbacks: Fallbacks) -> list[masks.Mask]:
        """Return the attention masks to clamp to fp16's range: all except those kept in fp32."""
        return [mask for mask in self.masks if not self._is_exact(mask, fallbacks)]

    def lowered(self, fallbacks: Fallbacks, node_origins: Origins | None = None) -> gs.Graph:
        """Return a copy of the graph in low precision, except for `fallbacks` and other kept nodes.

        The origin of each new node is recorded in `node_origins`.
        """
        held, graph = self.holds(fallbacks), skeleton.copy(self.graph)
        with origins.carried(graph, {} if node_origins is None else node_origins):
            leaders = _clamp(graph, self.clamped(fallbacks))
            self.quantize(graph, set(self.layers) - held.keys(), held)
            precisions = {node.name: self.float_precision for node in graph.nodes}
            precisions |= {name: hold.precision for name, hold in held.items()}
            precisions |= {name: precisions[leader] for name, leader in leaders.items()}
            casts.lower(graph, {name: DTYPES[each] for name, each in precisions.items()})
        return graph

    def with_wide_sums(self, graph: gs.Graph) -> gs.Graph:
        """Apply in place the later pass that makes a 16-bit graph accumulate its sums in fp32."""
        if self.target.has("strong_typing"):
            widen_all_sums(graph, Context(self.target))
        return graph

    def with_masks(self, clamped: Collection[masks.Mask]) -> gs.Graph:
        """Return an fp32 copy of the graph in which only these attention masks are clamped."""
        _clamp(graph := skeleton.copy(self.graph), clamped)
        return graph

    def quantize(self, graph: gs.Graph, names: Collection[str], held: Collection[str] = ()) -> None:
        """Insert Q/DQ nodes for the named layers into `graph`, a copy of `self.graph`."""
        if layers := [layer for layer in layers_of(graph) if layer.node.name in names]:
            as_floats = self.float_precision == Precision.FP32
            qdq.quantize(graph, layers, held, self.ranges, self.precision, float_weights=as_floats)

    def _held_by_rule(self, layers: Sequence[Layer], slower: Collection[str]) -> dict[str, Hold]:
        held: dict[str, Hold] = {}
        graph = skeleton.copy(self.graph)
        masked = masks.clamp(masks.find(graph))
        for layer in layers:
            reason = layer.obstacle(self.precision)
            if self.precision != Precision.INT4 and layer.data.name not in self.ranges.clip:
                reason = reason or "`calibration.cache` has no range for its input"
            if layer.node.name in slower:
                reason = f"{self.precision} is not faster there on this GPU"
            if reason:
                held[layer.node.name] = Hold(self.float_precision, reason)
        requested = {name: hold.precision for name, hold in self._requested.items()}
        for precision in {self.float_precision, *requested.values()} - {Precision.FP32}:
            unfit = policy.held_in_fp32(graph, DTYPES[precision], self.ranges.largest, masked)
            unfit |= casts.unfit_for(self.target, graph, DTYPES[precision])
            guessed = policy.held_for_guesses(graph, DTYPES[precision], self.ranges.guessed)
            self.held_for_guesses += [name for name in guessed if name not in unfit]
            held |= {
                name: Hold(Precision.FP32, reason)
                for name, reason in (guessed | unfit).items()
                if requested.get(name, self.float_precision) == precision
            }
        summing = sensitive_ops.accumulators(graph, self._state)
        # A plugin's stand-in may give ranges that are good enough for 16 bits, but not for scales.
        tame = {name for name, origin in self.origins.items() if origin.keeps_range}
        unknown = plugins.dependents(graph, () if self.precision.is_quantized else tame)
        reasons = {}
        for node in graph.nodes:
            if self.origins.get(node.name, Origin()).needs_fp32:
                reasons[node.name] = "it computes with coordinates"
            elif not casts.lowerable(node, graph.opset):
                continue
            elif node.name in summing:
                reasons[node.name] = "it computes with state that accumulates"
            elif id(node.outputs[0]) in unknown:
                reasons[node.name] = "it follows a plugin, so its range is unknown"
        return held | _in_fp32(reasons)

    def _is_exact(self, mask: masks.Mask, fallbacks: Fallbacks) -> bool:
        """Return whether an attention mask keeps its huge value, as its node is kept in fp32."""
        requested = self._requested.get(mask.node.name)
        precision = fallbacks.get(mask.node.name, requested.precision if requested else None)
        return precision == Precision.FP32 and mask.is_too_large


def _in_fp32(reasons: Mapping[str, str]) -> dict[str, Hold]:
    return {name: Hold(Precision.FP32, reason) for name, reason in reasons.items()}


def _clamp(graph: gs.Graph, clamped: Collection[masks.Mask]) -> dict[str, str]:
    """Clamp these attention masks in place in `graph`, a copy of the graph they were found in.

    Return {new node's name: name of the existing node whose precision it must share}.
    """
    names = {mask.node.name for mask in clamped}
    found = [mask for mask in masks.find(graph) if mask.node.name in names] if names else []
    additions = masked_rows.find(graph, found)
    masks.clamp(found)
    return masked_rows.rewrite(graph, additions)
