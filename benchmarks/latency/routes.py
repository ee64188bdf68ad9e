"""The ways from a torch model to something that runs fast."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import torch
import yaml

import trtbuild
from benchmarks import autocast, networks
from benchmarks.latency import timers
from benchmarks.latency.timers import SHAPES, inputs_at, on_gpu
from benchmarks.racing import Ready

_STRESSED = ("bert", "mobilenet")


def ours(model: str, folder: Path) -> Ready:
    # For a model with no size grid, a lower limit only shortens the checks on the CPU.
    has_length = "length" in networks.recipe(model)["profiles"][0]
    keys = {} if has_length else {"verify": {"max_gflops": 30}}
    (recipe := folder / "net.yaml").write_text(
        yaml.safe_dump(networks.recipe(model) | keys, sort_keys=False), encoding="utf-8"
    )
    manifest, plan = trtbuild.build(recipe, folder), folder / "net.plan"
    about = manifest.model_dump(mode="json", include={"left_out", "profiles"})
    yield lambda: {"route": "manifest", "share": manifest.precision.compute_share, **about}
    yield from timers.of_plan("trtbuild", model, plan, manifest)
    engine = trtbuild.Engine(plan, warm_up=True)
    yield timers.of_engine(model, engine)
    if model in _STRESSED:
        yield timers.of_threads(model, engine)


def nvidias(model: str, folder: Path) -> Ready:
    """Prepare NVIDIA's AutoCast route, with the two profiles that trtbuild's default plan has."""
    plain, exact = nvidia_plans(model, folder)
    yield from timers.of_plan("autocast", model, exact, shapes=["opt"])
    yield from timers.of_plan("autocast", model, plain, shapes=[s for s in SHAPES if s != "opt"])


def nvidia_plans(model: str, folder: Path) -> list[Path]:
    recipe, example = networks.recipe(model), inputs_at(model, {"batch": 2, "length": 128})
    shapes = {name: spec["shape"] for name, spec in recipe["inputs"].items()}
    axes = ({i: s for i, s in enumerate(shape) if isinstance(s, str)} for shape in shapes.values())
    torch.onnx.export(
        networks.network(model),
        tuple(map(torch.tensor, example.values())),
        fp32 := folder / "fp32.onnx",
        input_names=list(example),
        dynamic_shapes=(tuple(axes),),
        verbose=False,
    )
    (ranges,) = recipe["profiles"]

    def profile(*corners: int) -> autocast.Profile:
        return {
            name: [[ranges[s][c] if s in ranges else s for s in shape] for c in corners]
            for name, shape in shapes.items()
        }

    return autocast.plans(fp32, example, [profile(0, 1, 2), profile(1, 1, 1)], folder)


def compiled(model: str, folder: Path) -> Ready:
    return _compiled_for("torch.compile", model, "reduce-overhead", SHAPES)


def autotuned(model: str, folder: Path) -> Ready:
    return _compiled_for("max-autotune", model, "max-autotune", ["opt"])


def _compiled_for(route: str, model: str, mode: str, shapes: Iterable[str]) -> Ready:
    function = torch.compile(_in_fp16(model), mode=mode, dynamic=False)
    for shape in shapes:
        run = partial(function, *on_gpu(inputs_at(model, SHAPES[shape])).values())
        result = [run().cpu().numpy() for _ in range(3)][-1]
        stream = torch.cuda.current_stream().cuda_stream
        yield timers.of_launch(route, model, shape, result, run, stream)


def compiled_once(model: str, folder: Path) -> Ready:
    yield timers.of_function(model, torch.compile(_in_fp16(model), dynamic=True))


def _in_fp16(model: str) -> Callable[..., torch.Tensor]:
    half = networks.network(model).cuda().half()
    return lambda *inputs: half(*(x.half() if x.is_floating_point() else x for x in inputs)).float()


ROUTES = (ours, autotuned, compiled, nvidias, compiled_once)
"""The routes that take longest to prepare come first, and get more of the cores."""
