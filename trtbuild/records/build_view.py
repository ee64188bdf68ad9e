"""Presents any manifest as a list of parts, each of which is one ONNX graph and its plan.

NAME.json has three layouts: a plain model, a lone decoder with a KV cache, and a model in several
parts. Code that reads a manifest uses `BuildView`, and so need not tell them apart.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from trtbuild.records.accuracy import Stage, StageCheck
from trtbuild.records.manifest import Bindings, Manifest


@dataclass(frozen=True)
class BuildView:
    manifest: Manifest

    @property
    def parts(self) -> list[Manifest]:
        """Return one manifest for each graph, in the order in which the graphs run."""
        return list(self.manifest.parts.values()) or [self.manifest]

    @property
    def named_parts(self) -> dict[str, Manifest]:
        """Return each graph's manifest by name, in run order. It is empty for a one-graph build."""
        return self.manifest.parts

    @property
    def has_driver(self) -> bool:
        """Return whether `Engine` calls the plans in a loop or chain, for `kv_cache` or `split`."""
        return self.manifest.interface is not None

    @property
    def interface(self) -> Bindings:
        """Return the inputs and outputs that a caller of `Engine` sees."""
        return self.manifest.interface or self.manifest.bindings

    def check(self, stage: Stage) -> StageCheck:
        return next(each for each in self.manifest.accuracy if each.stage == stage)

    def with_parts(self, parts: Sequence[Manifest]) -> Manifest:
        """Return the whole build's manifest, with `parts` as the manifests of its graphs."""
        if not self.manifest.parts:
            return parts[0]
        named = dict(zip(self.manifest.parts, parts, strict=True))
        return self.manifest.model_copy(update={"parts": named})
