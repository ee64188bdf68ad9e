"""Adapts a torch module to the interface that the pipeline uses to run and export a model."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from trtbuild import logs
from trtbuild.accuracy.cpu.session import RunFailed
from trtbuild.data import Arrays
from trtbuild.diagnosis.report import Blocker
from trtbuild.errors import RecipeError, TrtbuildError, first_line
from trtbuild.frontends.settings import SourceSettings
from trtbuild.frontends.source import Export, ExportBlocked, Visit
from trtbuild.frontends.torch import replacing, weights_checksum
from trtbuild.frontends.torch.calling import endless_loops, gpu, hidden_state, signature, timing
from trtbuild.frontends.torch.calling.adapter import inference
from trtbuild.frontends.torch.calling.arrays import to_numpy, to_torch
from trtbuild.frontends.torch.calling.devices import RedirectToCpu
from trtbuild.frontends.torch.calling.fixed_random import FixedRandom
from trtbuild.frontends.torch.control_flow.conversion import Conversion
from trtbuild.frontends.torch.explain import escapes, unsupported
from trtbuild.frontends.torch.exporting import export
from trtbuild.frontends.torch.fingerprint import fingerprint
from trtbuild.frontends.torch.guards import size_decisions
from trtbuild.frontends.torch.loading import missing_weights
from trtbuild.frontends.torch.loading.load import make_traceable
from trtbuild.frontends.torch.loading.loaded_model import LoadedModel
from trtbuild.profiles.optimization import with_constants_fixed
from trtbuild.profiles.points import export_sizes
from trtbuild.recipe.precision import Precision
from trtbuild.records.graph import TensorSpec
from trtbuild.records.latency import TorchTiming
from trtbuild.targets.target import resolve
from trtbuild.tracking import usercode

_ENDLESS = "The plan would not return on such an input either"


class TorchSource:
    """Implements `Source` and `CodeSource` for a loaded torch model."""

    def __init__(self, model: LoadedModel, settings: SourceSettings) -> None:
        module, self.warnings = model.module_to_build, model.warnings
        if any(getattr(part, "training", False) for part in module.modules()):
            self.warnings.append("the model was in training mode, and was put in eval mode")
        self.metadata = model.metadata | weights_checksum.as_metadata(module)
        self.warnings += make_traceable(module)
        self.inputs, invocation = signature.of(module, model, settings)
        self.adapter = replacing.ReplacingAdapter(module, invocation, model.replacements)
        self._invocation, self._replacements = invocation, model.replacements
        self._gpu_copy: gpu.GpuCopy | None = None
        self._may_use_gpu = gpu.is_worth_it(module)
        self.note = ""
        self._missing, self._settings = model.missing, settings
        self._is_random = False
        self.target, self.profiles = resolve(settings.target), settings.profiles
        self.output_names: list[str] = []
        self._conversion = Conversion(self.adapter, self.profiles)

    def run(self, inputs: Arrays) -> Arrays:
        try:
            outputs = self._outputs(inputs) if self.output_names else self._first_outputs(inputs)
        except TrtbuildError:
            raise
        except endless_loops.EndlessLoop as error:
            if not any(_ENDLESS in each for each in self.warnings):
                self.warnings.append(f"on one of the test inputs {error}. {_ENDLESS}")
            raise RunFailed(str(error)) from error
        except Exception as error:
            if not self.adapter.redirects_to_cpu and self._asks_for_a_gpu(inputs):
                self.adapter.redirects_to_cpu = True
                return self.run(inputs)
            raise RunFailed(usercode.describe(error)) from error
        if name := next((each for each in outputs if each in inputs), None):
            raise RecipeError(
                f"`{name}` names both an input and an output",
                fix=f"rename the output: `outputs: {{{name}: out_{name}}}`",
                key=("outputs",),
            )
        if self._missing:
            missing_weights.refuse_if_used(
                self._missing, partial(self._outputs, inputs), self._settings
            )
            self._missing = {}
        self.output_names = self.output_names or list(outputs)
        return {name: to_numpy(tensor) for name, tensor in outputs.items()}

    def reference(self, inputs: Arrays) -> Arrays:
        """Run the model to get the reference outputs, on the GPU where that is safe.

        The first call runs on the CPU. If a GPU copy of the model gives the same outputs, later
        calls use that copy.
        """
        if self._gpu_copy:
            with suppress(Exception), endless_loops.stopped():  # On failure, use the CPU.
                return self._gpu_copy.run(self._tensors(inputs))
        outputs = self.run(inputs)
        if self._may_use_gpu:
            self._may_use_gpu, self.note = False, self._move_to_gpu(inputs, outputs)
        return outputs

    def _move_to_gpu(self, inputs: Arrays, expected: Arrays) -> str:
        """Copy the model to the GPU for later runs, provided that the copy reproduces `expected`.

        Returns a remark for the report that says which device is used, and why.
        """
        if self._is_random:
            return "run on the CPU, since the model draws noise"
        try:
            copy = self._copy_to_gpu()
            actual = copy.run(self._tensors(inputs))
        except Exception as error:  # The GPU may lack memory, or a tensor may stay on the CPU.
            return f"run on the CPU, since on the GPU it fails: {first_line(error)}"
        if not gpu.agrees(actual, expected):
            return "run on the CPU, since the GPU gives other results"
        self._gpu_copy = copy
        return "run on the GPU, in fp32"

    def timings(self, calls: Sequence[Arrays], precision: Precision) -> list[TorchTiming]:
        """Time a GPU copy of the model on each set of inputs, eager and compiled."""
        timing.require_cuda()
        return timing.time_model(self._copy_to_gpu(), list(map(self._tensors, calls)), precision)

    def _copy_to_gpu(self) -> gpu.GpuCopy:
        with self.adapter.in_initial_state():
            return gpu.GpuCopy(self.adapter.wrapped_model, self._invocation, self._settings.device)

    def exporters(
        self, inputs: Sequence[TensorSpec], example: Arrays, scratch: Path
    ) -> Iterator[tuple[str, Callable[[], Export]]]:
        def run(exporter: str) -> Export:
            tensors = self._tensors(example)
            request = export.ExportRequest(
                self.adapter, inputs, tensors, self.output_names, self.profiles, scratch
            )
            return self._export(exporter, request)

        conversion, dynamo = self._conversion, partial(run, "dynamo")
        torchscript = "the torchscript exporter", partial(run, "torchscript")
        if self.adapter.has_scripts:
            yield torchscript
            return
        yield "the dynamo exporter", partial(conversion.export_unless_it_loops, dynamo)
        if not conversion.has_loop:
            yield torchscript
        converting = partial(conversion.export, dynamo, inputs)
        yield "control flow converted", partial(converting, on_sizes=False)
        if conversion.has_size_branches:
            yield "branches on sizes converted", partial(converting, on_sizes=True)
        if conversion.has_loop:  # An unrolled loop is right if no output depends on its length.
            yield "the dynamo exporter", dynamo
            yield torchscript

    def _export(self, exporter: str, request: export.ExportRequest) -> Export:
        try:
            with self.adapter.replacing():
                result = export.export(exporter, request)
        except ExportBlocked as error:
            error.blockers = [replacing.attributed(b, self._replacements) for b in error.blockers]
            raise
        unused = [
            f"the export did not reach `{each.name}`, so its `replace` entry has no effect"
            for each in self._replacements
            if not each.was_used and not self._settings.kv_cache  # Another graph may reach it.
        ]
        return replace(result, warnings=[*result.warnings, *unused])

    def fingerprint(self, examples: Sequence[Arrays]) -> str:
        return fingerprint(self.adapter, self.run, examples)

    def refuse_hidden_state(self, samples: Sequence[Arrays]) -> None:
        hidden_state.refuse(self.adapter, self.run, samples)

    def blockers(self, example: Arrays, resized: Sequence[tuple[str, Arrays]]) -> list[Blocker]:
        if faulty := self._faulty_replacements(example):
            return faulty
        with self.adapter.replacing():
            found = self._untraceable(example, resized)
        return [replacing.attributed(each, self._replacements) for each in found]

    def _faulty_replacements(self, inputs: Arrays) -> list[Blocker]:
        def run() -> Arrays:
            return {name: to_numpy(tensor) for name, tensor in self._outputs(inputs).items()}

        return replacing.faulty(self.adapter, run)

    def _untraceable(self, example: Arrays, resized: Sequence[tuple[str, Arrays]]) -> list[Blocker]:
        def watch(inputs: Arrays) -> escapes.Escapes:
            with suppress(Exception):  # If this trace fails too, the exporters' errors are shown.
                return escapes.watch(self.adapter, self.inputs, self._tensors(inputs))
            return {}

        def reported(chosen: escapes.Escapes) -> list[Blocker]:
            return [*escapes.on_data(chosen), *escapes.on_sizes(chosen, others, deciding)]

        with logs.python_silenced():
            escaped = watch(example)
            others = [(name, watch(inputs)) for name, inputs in resized if escaped]
            trace = cache(partial(self._trace, example))
            has_stand_ins = any(each.has_stand_in for each in escaped.values())
            deciding = [each.origin for each in trace().decisions()] if has_stand_ins else []
            flow = {
                site: each for site, each in escaped.items() if escapes.is_control_flow(site, each)
            }
            found = self._conversion.blockers()
            found += reported({site: each for site, each in escaped.items() if site not in flow})
            with suppress(Exception):
                found += unsupported.blockers(self.adapter, self._tensors(example), self.target)
            # Control flow is to blame only if nothing else has kept it from being converted.
            if self.adapter.has_scripts or not found:
                is_converted = self._conversion.is_converted
                found += reported(
                    {s: e for s, e in flow.items() if not is_converted(s.origin.line)}
                )
            return found or [  # Otherwise report the torch calls that froze a dynamic size.
                escapes.size_blocker(escapes.EscapeSite("argument", op, origin), [name])
                for name, (op, origin) in trace().frozen_by.items()
                if not self._conversion.is_converted(origin.line)
            ]

    def _trace(self, example: Arrays) -> size_decisions.SizeTrace:
        inputs = with_constants_fixed(self.inputs, self.profiles)
        sizes = export_sizes(self.profiles)
        return size_decisions.trace(self.adapter, inputs, self._tensors(example), sizes)

    def visit(self, inputs: Arrays) -> Visit:
        try:
            with self.adapter.replacing():
                return self._conversion.visit(partial(self._outputs, inputs))
        except Exception as error:  # The search tries inputs that the model may reject.
            raise RunFailed(usercode.describe(error)) from error

    def first_mismatch(self, export: Export, inputs: Arrays) -> Blocker | None:
        from trtbuild.frontends.torch.explain.mismatch import first_mismatch

        if faulty := self._faulty_replacements(inputs):
            return faulty[0]
        with self.adapter.replacing():
            found = first_mismatch(self.adapter, self._tensors(inputs), export, inputs)
        return found and replacing.attributed(found, self._replacements)

    def _first_outputs(self, inputs: Arrays) -> dict[str, Any]:
        """Run the model with `.cuda()` redirected, and keep redirecting only if that was needed.

        A first run with no redirection could leave GPU tensors in the model's caches, then fail.
        """
        with RedirectToCpu() as redirecting:
            outputs = self._outputs(inputs)
        self.adapter.redirects_to_cpu |= redirecting.was_needed
        return outputs

    def _asks_for_a_gpu(self, inputs: Arrays) -> bool:
        redirecting = RedirectToCpu()
        with suppress(Exception), self.adapter.in_initial_state(), redirecting:
            self.adapter.named_outputs(*self._tensors(inputs))
        return redirecting.was_needed

    def _outputs(self, inputs: Arrays) -> dict[str, Any]:
        """Run the model, with fixed random numbers if it draws any.

        Replacing the random numbers means intercepting every op, which is slow. So that is turned
        on only after a run is seen to change torch's RNG state.
        """
        before = torch.random.get_rng_state()
        noise = FixedRandom() if self._is_random else nullcontext()
        with inference(), endless_loops.stopped(), noise:
            outputs = self.adapter.named_outputs(*self._tensors(inputs))
        if self._is_random or before.equal(torch.random.get_rng_state()):
            return outputs
        self._is_random = True
        return self._outputs(inputs)

    def _tensors(self, inputs: Arrays) -> tuple[Any, ...]:
        return tuple(to_torch(inputs[spec.name]) for spec in self.inputs)
