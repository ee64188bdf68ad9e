"""Compares a classifier's fp16 plan, with `resize: auto`, against its own library on photographs.

    python -m benchmarks.photographs WEIGHTS [--emulate]

WEIGHTS is a folder that holds a timm or transformers checkpoint as the hub has it. The photographs
are those that come with scikit-image, whole and as random crops, or with `--images` your own. The
library runs in fp32 with its own transform. `--emulate` runs the fp16 graph on the CPU in place
of the plan. On a GPU the time of a call is printed too, for three frame sizes up to 1080p.
"""

from __future__ import annotations

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

import trtbuild
from trtbuild.accuracy.cpu.emulation import emulated
from trtbuild.accuracy.cpu.session import Session
from trtbuild.graph.io import files

PHOTOGRAPHS = """astronaut.png brick.png camera.png chelsea.png clock_motion.png coffee.png
coins.png grass.png gravel.png hubble_deep_field.jpg ihc.png moon.png motorcycle_left.png
retina.jpg rocket.jpg""".split()
PROFILE = {"batch": 1, "frame_height": [64, 480, 1500], "frame_width": [64, 640, 2000]}


def frames(paths: list[Path], count: int) -> Iterator[Image.Image]:
    """Yield each photograph, and then crops that keep at least half of each side."""
    rng, images = np.random.default_rng(0), [Image.open(path).convert("RGB") for path in paths]
    yield from images[:count]
    for index in range(count - len(images)):
        image = images[index % len(images)]
        width, height = (rng.integers(side // 2, side) for side in image.size)
        left, top = rng.integers(image.width - width), rng.integers(image.height - height)
        yield image.crop((left, top, left + width, top + height))


def library(weights: Path) -> tuple[dict[str, str], str, Callable[[Image.Image], Any]]:
    """Return the recipe's `model`, the input's name, and the library's logits for an image."""
    if "pretrained_cfg" in json.loads((weights / "config.json").read_bytes()):
        import timm

        net = timm.create_model(name := f"local-dir:{weights}", pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(net))
        return {"timm": name}, "x", lambda image: net(transform(image)[None])
    import transformers

    net = transformers.AutoModelForImageClassification.from_pretrained(weights).eval()
    processor = transformers.AutoImageProcessor.from_pretrained(weights)
    model = {"huggingface": str(weights)}
    return model, "pixel_values", lambda image: net(**processor(image, return_tensors="pt")).logits


def milliseconds(engine: Any, name: str, height: int, width: int) -> float:
    frame = torch.randint(0, 256, (1, height, width, 3), dtype=torch.uint8, device="cuda")
    times = []
    for _ in range(200):
        start = time.perf_counter()
        engine({name: frame})
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[100:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", type=Path)
    parser.add_argument("--emulate", action="store_true")
    parser.add_argument("--images", type=Path)
    parser.add_argument("--count", type=int, default=200)
    options = parser.parse_args()
    if options.images:
        paths = sorted(options.images.iterdir())
    else:
        import skimage

        paths = [Path(skimage.__file__).with_name("data") / name for name in PHOTOGRAPHS]
    model, name, logits_of = library(options.weights.absolute())
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "photos").mkdir()
        for index, image in enumerate(frames(paths, 8)):
            image.save(folder / "photos" / f"{index}.png")
        recipe = {
            "model": model,
            "preprocess": {name: {"dtype": "uint8", "layout": "nhwc", "resize": "auto"}},
            "profiles": [PROFILE],
            "data": {"images": "photos"},
            "precision": "fp16",
        }
        (path := folder / "net.yaml").write_text(json.dumps(recipe), encoding="utf-8")
        (trtbuild.export if options.emulate else trtbuild.build)(path, out=folder)
        run: Any = (
            Session(emulated(files.load(folder / "net.onnx")))
            if options.emulate
            else trtbuild.Engine(folder / "net.json")
        )
        same, errors = 0, []
        for image in frames(paths, options.count):
            (actual,) = run({name: np.array(image)[None]}).values()
            with torch.no_grad():
                expected = logits_of(image).numpy()
            same += int(actual.argmax() == expected.argmax())
            errors.append(np.linalg.norm(actual - expected) / expected.std() / expected.size**0.5)
        print(f"the top class is the library's on {same} of {len(errors)} photographs")
        print(
            f"error over the logits' spread: median {np.median(errors):.2g}, most {max(errors):.2g}"
        )
        if not options.emulate:
            for size in ((224, 224), (480, 640), (1080, 1920)):
                print(f"{size[0]} x {size[1]}: {milliseconds(run, name, *size):.3f} ms")


if __name__ == "__main__":
    main()
