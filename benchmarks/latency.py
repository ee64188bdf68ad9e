"""The latency of trtbuild's plans against three peers, in one run on one GPU.

    python benchmarks/latency.py results.json [MODEL...]

Every route is prepared in a process of its own, all at once, and then timed one at a time. The
peers need `nvidia-modelopt[onnx]`.
"""

from __future__ import annotations

import json
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import networks
import numpy as np
import torch
import yaml

import trtbuild
from trtbuild.accuracy.metrics import relative_error
from trtbuild.data.generated import generate
from trtbuild.engine.gpu import timing_lock
from trtbuild.engine.library import load_plan, load_tensorrt
from trtbuild.engine.runtime.calls import Caller
from trtbuild.engine.runtime.cuda import Device
from trtbuild.engine.runtime.loaded import LoadedPlan
from trtbuild.engine.worker.timing import measure
from trtbuild.records.graph import TensorSpec
from trtbuild.targets.target import resolve

SHAPES = {
    "batch 1": {"batch": 1, "length": 128},
    "batch 32": {"batch": 32, "length": 128},
    "not opt": {"batch": 12, "length": 96},
}
OPT = ("batch 1", "batch 32")
PEERS = ("autocast", "autocast + exact", "torch.compile")
SECONDS = 0.3
Row = dict[str, Any]
Ready = list[Callable[[], Row]]
"""For each route and shape, what times it."""


def inputs_at(model: str, sizes: dict[str, int]) -> dict[str, Any]:
    described = networks.recipe(model)["inputs"].items()
    specs = [TensorSpec(name=name, **{"dtype": "float32", **spec}) for name, spec in described]
    return generate(specs, sizes, seed=1)


def on_gpu(inputs: dict[str, Any]) -> dict[str, torch.Tensor]:
    return {name: torch.tensor(values).cuda() for name, values in inputs.items()}


def trtbuild_route(model: str, folder: Path) -> Ready:
    recipe = folder / f"{model}.yaml"
    recipe.write_text(yaml.safe_dump(networks.recipe(model), sort_keys=False), encoding="utf-8")
    trtbuild.build(recipe, folder, cache_dir=folder / "cache")
    plan = folder / f"{model}.plan"
    return [*plan_timers("trtbuild", model, plan), *(call_timer(model, plan, s) for s in OPT)]


def nvidia_route(model: str, folder: Path) -> Ready:
    plain, exact = nvidia_plans(model, folder)
    return plan_timers("autocast", model, plain) + plan_timers("autocast + exact", model, exact)


def nvidia_plans(model: str, folder: Path) -> list[Path]:
    os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = str(int(resolve("auto").flavor == "rtx"))
    import onnx
    from modelopt.onnx.autocast import convert_to_mixed_precision
    from polygraphy.backend import trt

    recipe, example = networks.recipe(model), inputs_at(model, {"batch": 2, "length": 128})
    shapes = {name: spec["shape"] for name, spec in recipe["inputs"].items()}
    fp32, fp16, samples = (str(folder / name) for name in ("fp32.onnx", "fp16.onnx", "data.npz"))
    torch.onnx.export(
        networks.network(model),
        tuple(map(torch.tensor, example.values())),
        fp32,
        input_names=list(example),
        dynamic_shapes=[
            {axis: size for axis, size in enumerate(shape) if isinstance(size, str)}
            for shape in shapes.values()
        ],
    )
    np.savez(samples, **example)
    cast = convert_to_mixed_precision(fp32, keep_io_types=True, calibration_data=samples)
    onnx.save(cast, fp16)

    def profile(ranges: dict[str, list[int]], corners: tuple[int, ...]) -> Any:
        made = trt.Profile()
        for name, shape in shapes.items():
            made.add(name, *([ranges[s][c] if s in ranges else s for s in shape] for c in corners))
        return made

    plans = []
    for kinds in ([(0, 1, 2)], [(0, 1, 2), (1, 1, 1)]):
        profiles = [profile(ranges, corners) for corners in kinds for ranges in recipe["profiles"]]
        network = trt.network_from_onnx_path(fp16, strongly_typed=True)
        plan = trt.engine_bytes_from_network(network, trt.CreateConfig(profiles=profiles))
        plans.append(folder / f"{len(kinds)}.plan")
        plans[-1].write_bytes(plan)
    return plans


def compiled_route(model: str, folder: Path) -> Ready:
    half = networks.network(model).cuda().half()

    @torch.compile(mode="reduce-overhead", dynamic=False)
    def compiled(**inputs: torch.Tensor) -> torch.Tensor:
        return half(
            **{k: v.half() if v.is_floating_point() else v for k, v in inputs.items()}
        ).float()

    ready = []
    for shape, sizes in SHAPES.items():
        run = partial(compiled, **on_gpu(inputs_at(model, sizes)))
        result = [run().cpu().numpy() for _ in range(3)][-1]
        stream = torch.cuda.current_stream().cuda_stream
        ready.append(timer("torch.compile", model, shape, result, run, stream))
    return ready


def loaded(plan: Path, *, graphs: bool = True) -> Caller:
    trt = load_tensorrt(resolve("auto").module)
    return Caller(LoadedPlan(trt, load_plan(trt, plan), Device(0), graphs=graphs, eager=True))


def plan_timers(route: str, model: str, plan: Path) -> Ready:
    ready = []
    for shape, sizes in SHAPES.items():
        caller, inputs = loaded(plan), inputs_at(model, sizes)
        (result,) = caller(inputs).values()
        ready.append(timer(route, model, shape, result, caller.replay(inputs)[1], caller.stream))
    return ready


def timer(
    route: str, model: str, shape: str, result: Any, run: Callable[[], object], stream: int
) -> Callable[[], Row]:
    inputs = on_gpu(inputs_at(model, SHAPES[shape]))
    error = relative_error(result, networks.on_gpu(model)(**inputs).cpu().numpy())
    row = {"route": route, "model": model, "shape": shape, "error": error}
    return lambda: row | {"ms": statistics.median(measure(Device(0), run, stream, SECONDS))}


def call_timer(model: str, plan: Path, shape: str) -> Callable[[], Row]:
    """`trtbuild.Engine` on torch tensors, a bare enqueue and a bare graph, each waited for."""
    inputs, engine = inputs_at(model, SHAPES[shape]), trtbuild.Engine(plan)
    plain, recorded = loaded(plan, graphs=False), loaded(plan)
    (shaped, _), (_, launch) = plain.replay(inputs), recorded.replay(inputs)
    calls = {
        "Engine": partial(engine, on_gpu(inputs)),
        "enqueue": lambda: shaped.context.handle.execute_async_v3(plain.stream),
        "graph launch": launch,
    }
    calls["Engine"]()

    def timed() -> Row:
        seconds: dict[str, list[float]] = {name: [] for name in calls}
        for name, call in [*calls.items()] * 3:
            for _ in range(30):
                started = time.perf_counter()
                _result = call()  # outlives the next call's start, as a user's would
                torch.cuda.synchronize()
                seconds[name].append(time.perf_counter() - started)
        medians = {name: 1000 * statistics.median(each) for name, each in seconds.items()}
        return {"route": "calls", "model": model, "shape": shape, **medians}

    return timed


def run_route(route: Callable[[str, Path], Ready], model: str, barrier: Any) -> list[Row]:
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    with tempfile.TemporaryDirectory() as folder, Device(0):
        try:
            ready = route(model, Path(folder))
        except Exception:  # the table shows the gap, and the other routes still count
            ready = []
            print(f"{route.__name__} failed on {model}:\n{traceback.format_exc()}", file=sys.stderr)
        print(f"{route.__name__} is ready for {model}", file=sys.stderr, flush=True)
        barrier.wait()
        with timing_lock(0):
            rows = [timed() for timed in ready]
        print(*rows, sep="\n", file=sys.stderr, flush=True)
        barrier.wait()  # a process that is shutting down disturbs those still timing
        return rows


def report(rows: list[Row]) -> None:
    cells = {(row["model"], row["shape"], row["route"]): row for row in rows}
    models, routes = list(dict.fromkeys(row["model"] for row in rows)), ("trtbuild", *PEERS)
    print("| Model | Shape |", " | ".join(routes), "|\n" + "|---" * (2 + len(routes)) + "|")
    for model in models:
        for shape in SHAPES:
            found = [cells.get((model, shape, route)) for route in routes]
            texts = [f"{c['ms']:.3f} ({c['error']:.1e})" if c else "failed" for c in found]
            print(f"| {model} | {shape} |", " | ".join(texts), "|")
    for peer in PEERS:
        for group in (networks.TUNED_ON, networks.HELD_OUT, models):
            ratios = [
                cells[model, shape, peer]["ms"] / cells[model, shape, "trtbuild"]["ms"]
                for model in group
                for shape in OPT
                if {(model, shape, peer), (model, shape, "trtbuild")} <= cells.keys()
            ]
            if ratios:
                mean = statistics.geometric_mean(ratios)
                print(f"{mean:.2f}x {peer} over {len(ratios)} opt shapes of {', '.join(group)}")
    for row in (row for row in rows if row["route"] == "calls"):
        ratios = [f"{row['Engine'] / row[b]:.3f}x {b}" for b in ("enqueue", "graph launch")]
        print(f"Engine on {row['model']}, {row['shape']}: {', '.join(ratios)}")


def main(results: Path, models: list[str]) -> None:
    work = [(r, model) for model in models for r in (trtbuild_route, nvidia_route, compiled_route)]
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(work), context) as pool:
        barrier = manager.Barrier(len(work))
        running = [pool.submit(run_route, route, model, barrier) for route, model in work]
        rows = [row for each in running for row in each.result()]
    about = {"gpu": torch.cuda.get_device_name(), "target": str(resolve("auto"))}
    results.write_text(json.dumps(about | {"torch": torch.__version__, "rows": rows}, indent=1))
    report(rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or [*networks.TUNED_ON, *networks.HELD_OUT])
