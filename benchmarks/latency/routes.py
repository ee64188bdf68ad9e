"""The ways from a torch model to something that runs fast."""

from __future__ import annotations

import json
import os
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import BrokenBarrierError
from typing import Any

import numpy as np
import torch
import yaml

import trtbuild
from benchmarks import networks
from benchmarks.latency import timers
from benchmarks.latency.timers import SHAPES, Ready, inputs_at, on_gpu
from trtbuild.engine.gpu import timing_lock
from trtbuild.engine.runtime.cuda import Device
from trtbuild.targets.target import resolve

_STRESSED = ("bert", "mobilenet")


def ours(model: str, folder: Path) -> Ready:
    # The lower limit shortens the checks on the CPU, and does not change the plan.
    keys = {"builder": {"buckets": "auto"}, "verify": {"max_gflops": 30}}
    (recipe := folder / "net.yaml").write_text(
        yaml.safe_dump(networks.recipe(model) | keys, sort_keys=False), encoding="utf-8"
    )
    manifest, plan = trtbuild.build(recipe, folder), folder / "net.plan"
    about = manifest.model_dump(mode="json", include={"left_out", "bucket_cost", "profiles"})
    yield lambda: {"route": "manifest", "share": manifest.precision.compute_share, **about}
    yield from timers.of_plan("trtbuild", model, plan, manifest)
    engine = trtbuild.Engine(plan, warm_up=True)
    yield timers.of_engine(model, engine)
    if model in _STRESSED:
        yield timers.of_threads(model, engine)


def nvidias(model: str, folder: Path) -> Ready:
    plain, exact = nvidia_plans(model, folder)
    yield from timers.of_plan("autocast", model, plain)
    yield from timers.of_plan("autocast + exact", model, exact, shapes=["opt"])


def nvidia_plans(model: str, folder: Path) -> list[Path]:
    os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = str(int(resolve("auto").flavor == "rtx"))
    import onnx
    from modelopt.onnx.autocast import convert_to_mixed_precision
    from polygraphy.backend import trt

    recipe, example = networks.recipe(model), inputs_at(model, {"batch": 2, "length": 128})
    shapes = {name: spec["shape"] for name, spec in recipe["inputs"].items()}
    axes = ({i: s for i, s in enumerate(shape) if isinstance(s, str)} for shape in shapes.values())
    fp32, fp16, samples = (str(folder / name) for name in ("fp32.onnx", "fp16.onnx", "data.npz"))
    torch.onnx.export(
        networks.network(model),
        tuple(map(torch.tensor, example.values())),
        fp32,
        input_names=list(example),
        dynamic_shapes=(tuple(axes),),
        verbose=False,
    )
    np.savez(samples, **example)
    onnx.save(convert_to_mixed_precision(fp32, keep_io_types=True, calibration_data=samples), fp16)

    def profile(corners: tuple[int, ...]) -> Any:
        made, (ranges,) = trt.Profile(), recipe["profiles"]
        for name, shape in shapes.items():
            made.add(name, *([ranges[s][c] if s in ranges else s for s in shape] for c in corners))
        return made

    plans = []
    for corners in ((0, 1, 2), (1, 1, 1)):
        network = trt.network_from_onnx_path(fp16, strongly_typed=True)
        config = trt.CreateConfig(profiles=[profile(corners)])
        plans.append(folder / f"{len(plans)}.plan")
        plans[-1].write_bytes(trt.engine_bytes_from_network(network, config))
    return plans


def compiled(model: str, folder: Path) -> Ready:
    function = torch.compile(_in_fp16(model), mode="reduce-overhead", dynamic=False)
    for shape, sizes in SHAPES.items():
        run = partial(function, *on_gpu(inputs_at(model, sizes)).values())
        result = [run().cpu().numpy() for _ in range(3)][-1]
        stream = torch.cuda.current_stream().cuda_stream
        yield timers.of_launch("torch.compile", model, shape, result, run, stream)


def compiled_once(model: str, folder: Path) -> Ready:
    yield timers.of_function(model, torch.compile(_in_fp16(model), dynamic=True))


def _in_fp16(model: str) -> Callable[..., torch.Tensor]:
    half = networks.network(model).cuda().half()
    return lambda *inputs: half(*(x.half() if x.is_floating_point() else x for x in inputs)).float()


ROUTES = (ours, compiled, nvidias, compiled_once)
"""Those with the longest way come first, and get more of the cores."""


def run(
    route: Callable[[str, Path], Ready], model: str, results: Path, barrier: Any, deadline: float
) -> None:
    """A route that fails leaves a gap in the table, and the others still count."""
    os.nice(3 * ROUTES.index(route))
    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    started, ready, name = time.time(), [], f"{route.__name__} on {model}"
    with tempfile.TemporaryDirectory() as folder, Device(0):
        os.environ["TRTBUILD_CACHE_DIR"] = f"{folder}/cache"
        try:
            for each in route(model, Path(folder)):
                ready.append(each)
        except Exception:
            print(f"{name} failed:\n{traceback.format_exc(limit=-6)}", file=sys.stderr)
        print(f"{name} is ready after {time.time() - started:.0f} s", file=sys.stderr, flush=True)
        with suppress(BrokenBarrierError):
            barrier.wait(max(deadline - time.time(), 0))
        with timing_lock(0), results.open("a", buffering=1) as file:
            for timed in ready:
                print(json.dumps({"model": model} | timed()), file=file)
        with suppress(BrokenBarrierError):
            barrier.wait(300)  # a process that is shutting down disturbs those still timing
