"""What is timed: launches at three shapes, and calls of mixed shapes that are each waited for."""

from __future__ import annotations

import random
import statistics
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import networks
from benchmarks.racing import Ready, Timer, waited
from trtbuild.accuracy.metrics import relative_error
from trtbuild.cache.folders import default_folder
from trtbuild.data.generated import generate
from trtbuild.engine.library import load_plan, load_tensorrt
from trtbuild.engine.runtime.bucket_picker import BucketPicker
from trtbuild.engine.runtime.caller import Caller
from trtbuild.engine.runtime.cuda import Device
from trtbuild.engine.runtime.kernel_cache import kernel_cache_path
from trtbuild.engine.runtime.loaded_plan import LoadedPlan
from trtbuild.engine.worker.timing import measure
from trtbuild.profiles.kinds import with_kinds
from trtbuild.records.graph import TensorSpec
from trtbuild.records.manifest import Manifest
from trtbuild.targets.target import resolve

SHAPES = {
    "opt": {"batch": 16, "length": 128},
    "middle": {"batch": 7, "length": 100},  # These are not bucket sizes.
    "batch 1": {"batch": 1, "length": 40},
}
_SECONDS = 0.15
_MIXED_CALLS, _REPLAYED_CALLS = 3000, 100
_THREADS, _STRESS_CALLS, _TOLERANCE = 4, 10_000, 0.01


def inputs_at(model: str, sizes: dict[str, int]) -> dict[str, Any]:
    described = networks.recipe(model)["inputs"].items()
    specs = [TensorSpec(name=name, **{"dtype": "float32", **spec}) for name, spec in described]
    return generate(with_kinds(specs, {}), sizes, seed=1)


def on_gpu(inputs: dict[str, Any]) -> dict[str, torch.Tensor]:
    return {name: torch.tensor(values).cuda() for name, values in inputs.items()}


def of_plan(
    route: str,
    model: str,
    plan: Path,
    manifest: Manifest | None = None,
    shapes: Iterable[str] = SHAPES,
) -> Ready:
    """Yield a timer for each shape. It replays a CUDA graph of kernels compiled for that shape."""
    trt, device = load_tensorrt(resolve("auto").module), Device(0)
    graphs = [manifest.files["onnx"].sha256] if manifest else []
    kernels = [kernel_cache_path(each, device.gpu, default_folder()) for each in graphs]
    engine = load_plan(trt, plan)
    for shape in shapes:
        loaded = LoadedPlan(
            trt, engine, device, graphs=True, specialization="EAGER", kernels=kernels
        )
        caller = Caller(loaded, BucketPicker.of(manifest) if manifest else None)
        (result,) = caller(inputs := inputs_at(model, SHAPES[shape])).values()
        yield of_launch(route, model, shape, result, caller.replay(inputs)[1], caller.stream)


def of_launch(
    route: str, model: str, shape: str, result: Any, launch: Callable[[], object], stream: int
) -> Timer:
    expected = _in_fp32(model)(*on_gpu(inputs_at(model, SHAPES[shape])).values())
    row = {"route": route, "shape": shape, "error": relative_error(result, expected.cpu().numpy())}
    return lambda: row | {"ms": statistics.median(measure(Device(0), launch, stream, _SECONDS))}


def of_engine(model: str, engine: Any) -> Timer:
    """Time one pass over the mixed calls, in which most shapes of a text model are new."""
    calls = _mixed(model)

    def replayed(inputs: dict[str, torch.Tensor]) -> float:
        _, launch = engine._caller.replay({n: v.cpu().numpy() for n, v in inputs.items()})
        return statistics.median(waited([launch] * 7))

    def timed() -> dict[str, Any]:
        times = waited([partial(engine, each) for each in calls])
        return {
            "route": "Engine",
            "mean": statistics.fmean(times),
            "p99": statistics.quantiles(times, n=100)[-1],
            "replays": statistics.fmean(map(replayed, calls[:_REPLAYED_CALLS])),
        }

    return timed


def of_function(model: str, function: Callable[..., object]) -> Timer:
    calls = [partial(function, *each.values()) for each in _mixed(model)]
    waited(calls)
    return lambda: {"route": "dynamic", "mean": statistics.fmean(waited(calls))}


def of_threads(model: str, engine: Any) -> Timer:
    cases = [(each, _in_fp32(model)(*each.values())) for each in _mixed(model)[:_REPLAYED_CALLS]]

    def wrong_results(seed: int) -> int:
        wrong = 0
        with torch.cuda.stream(torch.cuda.Stream()):
            for inputs, expected in random.Random(seed).choices(cases, k=_STRESS_CALLS // _THREADS):
                (result,) = engine(inputs).values()
                wrong += not (result - expected).norm() < _TOLERANCE * expected.norm()
        return wrong

    def timed() -> dict[str, Any]:
        with ThreadPoolExecutor(_THREADS) as pool:
            wrong = sum(pool.map(wrong_results, range(_THREADS)))
        return {"route": "threads", "calls": _STRESS_CALLS, "wrong": wrong}

    return timed


@cache
def _in_fp32(model: str) -> torch.nn.Module:
    return networks.network(model).cuda()


@cache
def _mixed(model: str) -> list[dict[str, torch.Tensor]]:
    rng, has_length = random.Random(0), "length" in networks.recipe(model)["profiles"][0]

    @cache
    def inputs(batch: int, length: int) -> dict[str, torch.Tensor]:
        return on_gpu(inputs_at(model, {"batch": batch, "length": length}))

    lengths = range(12, 201) if has_length else [0]
    return [inputs(rng.randint(1, 16), rng.choice(lengths)) for _ in range(_MIXED_CALLS)]
