"""Parses an ONNX file and builds a strongly typed plan from it, on any TensorRT release."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trtbuild import progress, writing
from trtbuild.engine.builder_options import configure
from trtbuild.engine.library import load_plugins, log_of, target_of
from trtbuild.engine.locks import taking_turns
from trtbuild.engine.worker.jobs import BuilderError, BuildJob, BuildResult
from trtbuild.errors import RecipeError
from trtbuild.profiles.optimization import corner
from trtbuild.recipe.schema.model import Profile


def handle(trt: Any, job: BuildJob) -> BuildResult:
    return BuildResult(version=trt.__version__, blockers=tuple(_build(trt, job)))


def _build(trt: Any, job: BuildJob) -> list[BuilderError]:
    """Build and write the job's plan. Return TensorRT's errors, or an empty list on success."""
    log = log_of(trt)
    load_plugins(trt, job.options.plugins)
    builder = trt.Builder(log)
    config = builder.create_builder_config()
    configure(trt, builder, config, job.options)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, log)
    progress.step("parsing the graph")
    if not parser.parse_from_file(str(job.onnx)):
        errors = [parser.get_error(index) for index in range(parser.num_errors)]
        blockers = [BuilderError(message=e.desc(), node=e.node_name() or None) for e in errors]
        return blockers or [BuilderError(message=log.last_error())]
    if job.parse_only:
        return []
    if target_of(trt).has("attention"):
        _allow_unfused_attention(trt, network)
    if job.options.version_compatible:
        _embed_plugins(builder, config, parser)
    for profile in [planned.dimensions for planned in job.profiles] or [{}]:
        config.add_optimization_profile(_profile(builder, network, job, profile))
    # The local variable keeps the monitor from being garbage collected during the build.
    config.progress_monitor = monitor = _progress_monitor(trt)
    with _timing_cache(config, job.options.timing_cache):
        plan = builder.build_serialized_network(network, config)
    del monitor
    if plan is None:
        return [BuilderError(message=message) for message in log.errors or [log.last_error()]]
    if warnings := [each for each in log.warnings if re.search("not self-consistent", each)]:
        raise RecipeError(
            f"TensorRT finds the shapes of a profile inconsistent: {warnings[0]}", key=("profiles",)
        )
    job.plan.write_bytes(plan)
    return []


def _allow_unfused_attention(trt: Any, network: Any) -> None:
    """Let Attention layers run unfused. By default, the build fails if no fused kernel exists."""
    for layer in map(network.get_layer, range(network.num_layers)):
        if layer.type == trt.LayerType.ATTENTION_INPUT:
            boundary = layer
            boundary.__class__ = trt.IAttentionInputLayer  # This is how the bindings downcast.
            boundary.attention.decomposable = True


def _embed_plugins(builder: Any, config: Any, parser: Any) -> None:
    """Embed the NVIDIA plugins that the graph uses in a version-compatible plan.

    The later TensorRT release that loads the plan may no longer ship them.
    """
    if libraries := parser.get_used_vc_plugin_libraries():
        registry = builder.get_plugin_registry()
        for library in libraries:
            registry.load_library(library)
        config.plugins_to_serialize = libraries


def _profile(builder: Any, network: Any, job: BuildJob, dimensions: Profile) -> Any:
    profile = builder.create_optimization_profile()
    corners = [corner(dimensions, which) for which in ("min", "opt", "max")]
    for index, spec in enumerate(job.inputs):
        tensor = network.get_input(index)
        if tensor.is_shape_tensor:
            if spec.values is None:
                raise RecipeError(
                    f"`{spec.name}` is a shape tensor, so TensorRT needs the range of its values",
                    fix="list its values, as numbers or as dimensions from `profiles`:\n"
                    f"inputs:\n  {spec.name}: {{values: [height, width]}}",
                    key=("inputs", spec.name),
                )
            profile.set_shape_input(tensor.name, *(list(spec.values_at(c)) for c in corners))
        elif -1 in tuple(tensor.shape):
            profile.set_shape(tensor.name, *(spec.shape_at(c) for c in corners))
    return profile


def _progress_monitor(trt: Any) -> Any:
    class Monitor(trt.IProgressMonitor):
        """Forwards TensorRT's build progress to the progress bar.

        TensorRT's phases are nested. Only the outermost one with more than one step is shown.
        """

        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self.steps: dict[str, int] = {}

        def phase_start(self, phase_name: str, parent_phase: str, num_steps: int) -> None:
            if not self.steps and num_steps > 1:
                self.steps[phase_name] = num_steps
                progress.step("building the plan", 0, num_steps)

        def step_complete(self, phase_name: str, step: int) -> bool:
            if phase_name in self.steps:
                progress.step("building the plan", step + 1, self.steps[phase_name])
            return True

        def phase_finish(self, phase_name: str) -> None:
            self.steps.pop(phase_name, None)

    progress.step("building the plan")
    return Monitor()


@contextmanager
def _timing_cache(config: Any, path: Path | None) -> Iterator[None]:
    """Load the timing cache before the build, and merge the new timings into it afterwards."""
    if path is None:
        yield
        return

    def stored() -> Any:
        return config.create_timing_cache(path.read_bytes() if path.exists() else b"")

    if (cache := stored()) is None or not config.set_timing_cache(cache, False):
        raise RecipeError(
            f"the timing cache {path} is damaged, or comes from another GPU or TensorRT release",
            fix="delete it, or set `builder.timing_cache` to another file",
            key=("builder", "timing_cache"),
        )
    yield
    with taking_turns(Path(f"{path}.lock"), "adding to the timing cache"):
        merged = stored()  # Another build may have updated the file in the meantime.
        merged.combine(config.get_timing_cache(), False)
        with writing.guarded():
            fix = "set `builder.timing_cache` to another file"
            writing.publish(path.parent, {path.name: bytes(merged.serialize())}, fix)
