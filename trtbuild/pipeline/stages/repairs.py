"""The repair stage: works around a TensorRT bug by changing the affected nodes of the ONNX graph.

A repair blocks a node's fusion, rewrites it with other ops, or computes it in fp32. This stage runs
after the precision stage, so that trying a repair repeats neither calibration nor the search for
layers to keep in higher precision.
"""

from __future__ import annotations

import shutil
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

from trtbuild import stopwatch
from trtbuild.cache.store import Entry
from trtbuild.errors import RecipeError
from trtbuild.pipeline.stages.passes import PassStage
from trtbuild.recipe.schema.accuracy import Criteria
from trtbuild.recipe.schema.fields import RepairForm
from trtbuild.records.graph import PassReport
from trtbuild.records.stages import Lowered, files_by_role


def repair(
    passes: PassStage,
    lowered: Entry[Lowered],
    forms: Mapping[str, RepairForm],
    required: Collection[str],
    criteria: Criteria,
) -> Entry[Lowered]:
    """Apply workarounds for TensorRT bugs to the final ONNX graph, and check its accuracy again.

    `forms` maps each node name to `barrier`, `rewrite` or `fp32`. It is an error if the workaround
    for a name in `required` cannot be applied.
    """
    if not forms:
        return lowered

    @stopwatch.stage("repair")
    def make(folder: Path) -> Lowered:
        from trtbuild.accuracy.check import Checker
        from trtbuild.accuracy.cpu import plugins
        from trtbuild.accuracy.limits import Limits
        from trtbuild.graph import origins
        from trtbuild.graph.io import files
        from trtbuild.passes import repairs
        from trtbuild.pipeline.checks.plan_check import cases_of_export

        before, paths = lowered.record, files_by_role(lowered.folder, lowered.files)
        graph, where = files.load(paths["onnx"]), dict(before.origins)
        with origins.carried(graph, where):
            unused = repairs.repair(graph, forms)
        if name := next((each for each in unused if each in required), None):
            raise RecipeError(
                f"the final graph has no node `{name}` to which the repair `{forms[name]}` applies",
                fix="remove it from `repairs`; `build` finds a new repair if the plan needs one",
                key=("repairs", name),
            )
        cases = cases_of_export(passes.exported, (), criteria)
        cases = [each.without(plugins.reached(graph)) for each in cases]
        checker = Checker(before.bindings.inputs, cases, where, tf32=passes.settings.builder.tf32)
        *earlier, last = before.accuracy
        limits = Limits.of_build(before.bindings, before.arithmetic, criteria)
        check = checker.check(last.stage, graph, limits)
        files.save(graph, folder / paths["onnx"].name, passes.exported.record.metadata)
        for role in paths.keys() - {"onnx", "weights"}:
            shutil.copy(paths[role], folder)
        counts = Counter(form for name, form in forms.items() if name not in unused)
        report = PassReport(name="repairs", changes=tuple(f"{f} ({n})" for f, n in counts.items()))
        changes = {"passes": (*before.passes, report), "accuracy": (*earlier, check)}
        return before.model_copy(update=changes | {"origins": where})

    key = lowered.folder.name, list(forms.items()), sorted(required)
    entry = passes.cache.stage("repairs", key, Lowered, make)
    return replace(entry, sources=entry.sources | lowered.sources)
