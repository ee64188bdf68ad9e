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
        """One manifest for each graph, in the order in which they run."""
        return list(self.manifest.parts.values()) or [self.manifest]

    @property
    def has_driver(self) -> bool:
        """Whether a loop calls the plans, as for `split` and `kv_cache`, and not the user."""
        return self.manifest.interface is not None

    @property
    def interface(self) -> Bindings:
        """What `Engine` takes and gives."""
        return self.manifest.interface or self.manifest.bindings

    def check(self, stage: Stage) -> StageCheck:
        return next(each for each in self.manifest.accuracy if each.stage == stage)

    def with_parts(self, parts: Sequence[Manifest]) -> Manifest:
        if not self.manifest.parts:
            return parts[0]
        named = dict(zip(self.manifest.parts, parts, strict=True))
        return self.manifest.model_copy(update={"parts": named})
