"""The one harness for passes."""

from dataclasses import dataclass
from pathlib import Path

import onnx

from support.graphs import ops
from support.judging import judge
from trtbuild.accuracy import arithmetic
from trtbuild.accuracy.cpu.emulation import emulated
from trtbuild.accuracy.cpu.session import Session
from trtbuild.accuracy.limits import DEFAULT_TOLERANCE, Limits
from trtbuild.data.generated import generate
from trtbuild.engine.library import load_tensorrt
from trtbuild.engine.worker import builder
from trtbuild.engine.worker.jobs import BuildJob, RunJob
from trtbuild.graph import walk
from trtbuild.graph.io import files
from trtbuild.graph.io.skeleton import Skeleton
from trtbuild.graph.sizes import shapes
from trtbuild.passes.framework import Context
from trtbuild.passes.registry import PASSES
from trtbuild.passes.runner import run_passes
from trtbuild.pipeline.checks.plan_runs import run_on_the_gpu
from trtbuild.profiles.kinds import guessed
from trtbuild.profiles.optimization import corner, plan_profiles
from trtbuild.recipe.precision import Precision, lowest
from trtbuild.recipe.schema.accuracy import Criteria
from trtbuild.recipe.schema.builder import Builder
from trtbuild.recipe.schema.model import Span
from trtbuild.targets.target import resolve


def context_for(graph, *, target="rtx", dims=None, ranges=None, tf32=True, **context):
    inputs = _inputs(graph, ranges)
    return Context(
        resolve(target), inputs, [_profile(inputs, dims)], builder=Builder(tf32=tf32), **context
    )


def samples_for(context):
    (profile,) = context.profiles
    return [generate(context.inputs, corner(profile, which), 1) for which in ("min", "max")]


def apply(name, graph, **options):
    """Run one pass in place, and return its report."""
    (chosen,) = [each for each in PASSES if each.name == name]
    (report,) = run_passes(graph, [chosen], context_for(graph, **options))
    return report


def assert_untouched(name, graph, *, because=None, **options):
    """A near miss. `because` is part of the reason, if the pass must give one."""
    before = ops(graph)
    report = apply(name, graph, **options)
    assert (ops(graph), report.changes) == (before, ())
    assert because is None or because in " ".join(report.declined)


@dataclass
class Rewriting:
    folder: Path
    on_gpu: bool

    def __call__(self, name, graph, *, removes=(), tolerance=1e-5, **options):
        """A hit: the pass changes the graph, once, into valid ONNX that is equal and builds."""
        samples = samples_for(context_for(graph, **options))
        expected = list(map(Session(emulated(graph)), samples))

        report = apply(name, graph, **options)
        assert report.changes, report.declined
        assert not ops(graph).keys() & set(removes)
        assert apply(name, graph, **options).changes == ()
        onnx.checker.check_model(Skeleton.of(graph).model, full_check=True)
        assert_close(map(Session(emulated(graph)), samples), expected, tolerance)
        self.assert_runs(graph, samples, expected, tolerance, **options)
        return report

    def assert_runs(self, graph, samples, expected, tolerance, **options):
        """The graph builds and, on a GPU, its plan gives the expected results."""
        built = graph.copy()
        if any(map(walk.bodies, built.nodes)):  # as in a real build, whatever the graph is for
            apply("control_flow", built, **options | {"target": "rtx"})
        apply("widened_steps", built, **options | {"target": "rtx"})
        blockers = self.blockers(built, context_for(graph, **options))
        assert not blockers, blockers
        if self.on_gpu:
            results = self._run(samples)
            tolerance = max(tolerance, _on_a_gpu(graph)) if options.get("tf32", True) else tolerance
            assert_close((r for _, r in results), [expected[i] for i, _ in results], tolerance)

    def _job(self):
        paths = {"onnx": self.folder / "graph.onnx", "plan": self.folder / "graph.plan"}
        return {"module": resolve("auto").module, "options": Builder(tf32=False), **paths}

    def blockers(self, graph, context):
        profiles = plan_profiles(context.profiles, specialize=False)
        job = BuildJob(**self._job(), inputs=context.inputs, profiles=profiles)
        files.save(graph, job.onnx)
        return builder.handle(load_tensorrt(job.module), job).blockers

    def _run(self, samples):
        job = RunJob(**self._job(), inputs=self.folder / "in.npz", outputs=self.folder / "out.npz")
        runs, results = run_on_the_gpu(job, samples)
        return list(zip((run.case for run in runs), results, strict=True))


def _on_a_gpu(graph):
    """Products round as TF32 does there, even with that flag cleared."""
    if (precision := lowest(Precision.FP32, *arithmetic.of_source(graph).values())) != "fp32":
        return DEFAULT_TOLERANCE[precision]
    products = {"Conv", "ConvTranspose", "Einsum", "Gemm", "GRU", "LSTM", "MatMul", "RNN"}
    return DEFAULT_TOLERANCE["tf32"] if products & ops(graph).keys() else 0


def _inputs(graph, ranges):
    specs = (shapes.spec_of(tensor) for tensor in graph.inputs if walk.dtype_of(tensor) is not None)
    ranged = [spec.model_copy(update={"range": (ranges or {}).get(spec.name)}) for spec in specs]
    return [guessed(s, "mask", ranged) if s.name == "attention_mask" else s for s in ranged]


def _profile(inputs, dims):
    """Every named dimension runs from 2 to 5 unless `dims` says otherwise."""
    spans = {name: [2, 3, 5] for spec in inputs for name in spec.dimensions} | (dims or {})
    return {name: Span.model_validate(span) for name, span in spans.items()}


def assert_close(results, references, tolerance):
    limits = Limits(Precision.FP32, Criteria(tolerance=tolerance))
    for actual, expected in zip(results, references, strict=True):
        for name, values in expected.items():
            problem = judge(name, actual[name], values, limits).problem
            assert problem is None, f"`{name}` {problem}"
