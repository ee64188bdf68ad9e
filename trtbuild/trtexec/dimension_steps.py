"""Infers each dimension's `step` (the spacing of its valid sizes), which trtexec has no flag for.

A build also tests odd sizes, so a model that takes only multiples of 32 fails without `step: 32`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

from pydantic import ValidationError

from trtbuild.errors import TrtbuildError
from trtbuild.graph.io import files
from trtbuild.graph.io.outline import Outline
from trtbuild.graph.sizes.shapes import ShapeMismatch, Trace
from trtbuild.profiles.optimization import Sizes, corner
from trtbuild.profiles.signature import refine
from trtbuild.recipe.schema.model import Input, Span
from trtbuild.recipe.yaml.draft import Draft

_LARGEST_STEP = 256


def add_steps(draft: Draft, path: Path, outline: Outline) -> None:
    """Add a `step` to the draft's profiles where the model accepts only every n-th size.

    The step is found by running shape inference on the ONNX file at `path` with several sizes.
    """
    graph = cache(partial(files.load, path))  # Most commands never need the graph.

    def takes(others: Sizes, name: str, size: int) -> bool:
        try:
            Trace.of(graph(), inputs, others | {name: size})
        except ShapeMismatch:
            return False
        return True

    with suppress(TrtbuildError, ValidationError):  # Recipe validation reports these errors later.
        given = {name: Input.model_validate(each) for name, each in draft.values["inputs"].items()}
        inputs = refine(outline.declared(), given)
        for profile in draft.values["profiles"]:
            spans = {name: Span.model_validate(sizes) for name, sizes in profile.items()}
            for name, span in spans.items():
                if (step := _smallest_step(span, partial(takes, corner(spans, "opt"), name))) > 1:
                    profile[name] = span.model_dump() | {"step": step}


def _smallest_step(span: Span, takes: Callable[[int], bool]) -> int:
    common = math.gcd(span.opt - span.min, span.max - span.min)
    if common < 2 or not takes(span.min):
        return 1
    steps = (step for step in range(1, _LARGEST_STEP + 1) if common % step == 0)
    return next((s for s in steps if all(map(takes, range(span.min, span.max + 1, s)[1:4]))), 1)
