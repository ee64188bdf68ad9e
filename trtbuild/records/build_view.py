"""Reads any manifest as a list of parts.

NAME.json has three layouts: a plain model, a decoder that is one part, and several parts. Code that
reads a manifest asks this view, and never which layout it has.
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
        """Return the parts by name, in run order. A build with only one graph has none."""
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
        """Return the whole build's manifest, with the manifests of its parts replaced."""
        if not self.manifest.parts:
            return parts[0]
        named = dict(zip(self.manifest.parts, parts, strict=True))
        return self.manifest.model_copy(update={"parts": named})
