"""Builds the hub recipes in configs/ with their pretrained weights, from an empty cache.

    python -m benchmarks.recipes --image PHOTO --audio SPEECH [--against CHECKOUT] [NAME...]

For each recipe it prints the build's wall time, and what the build had to leave out or repair. On a
GPU it also compares `Engine` with the model's own library on text, the photo or the speech. With
`--against`, another checkout of trtbuild builds the same recipe, and the times are compared.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

import numpy as np

import trtbuild
from trtbuild.accuracy.metrics import relative_error
from trtbuild.recipe import Recipe
from trtbuild.recipe.schema.media import Audio
from trtbuild.records.build_view import BuildView
from trtbuild.records.manifest import Manifest

CHECKOUT = Path(__file__).resolve().parents[1]
SENTENCES = (CHECKOUT / "configs" / "sentences.txt").read_text(encoding="utf-8").splitlines()[:4]
SAMPLING_RATE = 16_000
NEW_TOKENS = 40


def hub_name(recipe: Recipe) -> str | None:
    return recipe.model.huggingface or recipe.model.sentence_transformers


def timed_build(checkout: Path, name: str, folder: Path, flags: list[str]) -> tuple[float, int]:
    """Return the seconds that the command takes, and its exit code."""
    recipe = CHECKOUT / "configs" / f"{name}.yaml"
    paths = os.pathsep.join([str(checkout), os.environ.get("PYTHONPATH", "")])
    changes = {"PYTHONPATH": paths, "TRTBUILD_CACHE_DIR": str(folder / "cache")}
    # CUDA caches compiled kernels too, which would favour whichever checkout builds second.
    changes["CUDA_CACHE_PATH"] = str(folder / "cuda")
    command = [sys.executable, "-m", "trtbuild", "build", str(recipe), "--out", str(folder)]
    command += flags
    folder.mkdir()
    started = time.perf_counter()
    done = subprocess.run(
        command, cwd=folder, env=os.environ | changes, stdout=sys.stderr, check=False
    )
    return time.perf_counter() - started, done.returncode


def calls(name: str, takes: set[str], options: argparse.Namespace) -> list[dict[str, Any]]:
    """Return the inputs of a few calls, as the model's own processor makes them."""
    import transformers

    if "pixel_values" in takes:
        from PIL import Image

        processor = transformers.AutoImageProcessor.from_pretrained(name)
        return [dict(processor(Image.open(options.image).convert("RGB"), return_tensors="pt"))]
    if takes & {"input_features", "input_values"}:
        import soundfile
        import soxr

        samples, rate = soundfile.read(options.audio, dtype="float32", always_2d=True)
        speech = soxr.resample(samples.mean(1), rate, SAMPLING_RATE)[: 10 * SAMPLING_RATE]
        extractor = transformers.AutoFeatureExtractor.from_pretrained(name)
        return [dict(extractor(speech, sampling_rate=SAMPLING_RATE, return_tensors="pt"))]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return [dict(tokenizer(each, return_tensors="pt")) for each in SENTENCES]


def library_model(recipe: Recipe, outputs: set[str], *, generates: bool) -> Any:
    import transformers

    name = str(recipe.model.huggingface)
    config = transformers.AutoConfig.from_pretrained(name)
    kind = recipe.model.model_dump(by_alias=True)["class"] or config.architectures[0]
    model = getattr(transformers, kind).from_pretrained(name).float().eval()
    is_encoder = model.config.is_encoder_decoder and "logits" not in outputs and not generates
    return model.get_encoder() if is_encoder else model


def compared(recipe: Recipe, path: Path, options: argparse.Namespace) -> Iterator[str]:
    """Yield how the plan's answers differ from the library's."""
    import torch
    import transformers

    manifest, name = Manifest.read(path), str(hub_name(recipe))
    interface, engine = manifest.interface or manifest.bindings, trtbuild.Engine(path)
    inputs = calls(name, {spec.name for spec in interface.inputs}, options)
    arrays = [{key: value.numpy() for key, value in call.items()} for call in inputs]
    if recipe.model.sentence_transformers:
        from sentence_transformers import SentenceTransformer

        wanted = SentenceTransformer(name, device="cpu").encode(SENTENCES)
        found = np.concatenate([engine(call)["sentence_embedding"] for call in arrays])
        yield f"embeddings are off by {relative_error(found, wanted):.2g}"
        return
    outputs = {spec.name for spec in interface.outputs}
    model = library_model(recipe, outputs, generates=manifest.generation is not None)
    if manifest.generation:
        greedy = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "num_beams": 1}
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        texts = [
            [
                tokenizer.decode(tokens[0].tolist(), skip_special_tokens=True)
                for tokens in (engine.generate(array, **greedy), model.generate(**call, **greedy))
            ]
            for call, array in zip(inputs, arrays, strict=True)
        ]
        same = sum(ours == theirs for ours, theirs in texts)
        yield f"{same} of {len(texts)} texts equal `generate`'s, such as {texts[0][0][:60]!r}"
        return
    with torch.no_grad():
        pairs = [(engine(a), model(**call)) for call, a in zip(inputs, arrays, strict=True)]
    for output in sorted(outputs):
        values = [(ours[output], theirs[output].numpy()) for ours, theirs in pairs]
        yield f"`{output}` is off by {max(relative_error(*pair) for pair in values):.2g}"
        if output == "logits" and values[0][1].shape[-1] > 1:
            agree = np.concatenate([(a.argmax(-1) == b.argmax(-1)).ravel() for a, b in values])
            yield f"{agree.sum()} of {agree.size} best classes are the library's"


def examine(name: str, options: argparse.Namespace) -> str:
    recipe = trtbuild.load_recipe(CHECKOUT / "configs" / f"{name}.yaml")
    takes_audio = options.audio and isinstance(recipe.data, Audio)
    flags = ["--set", f"data.audio={options.audio.absolute()}"] if takes_audio else []
    with tempfile.TemporaryDirectory() as scratch:
        seconds, error = timed_build(CHECKOUT, name, ours := Path(scratch, "ours"), flags)
        cells = [name, f"{seconds:.0f} s"]
        if options.against:
            other = options.against.resolve()
            theirs, failure = timed_build(other, name, Path(scratch, "theirs"), flags)
            outcome = "failed after" if failure else "took"
            cells.append(f"{seconds / theirs:.2f} of the other, which {outcome} {theirs:.0f} s")
        if error:
            return " | ".join([*cells, f"FAILED with exit code {error}"])
        manifest = Manifest.read(path := ours / f"{name}.json")
        for part in BuildView(manifest).parts:
            cells += [f"WITHOUT {each.name}" for each in part.left_out]
            if part.repairs:
                cells.append(f"{len(part.repairs)} repaired nodes")
            if part.precision:
                share = part.precision.compute_share.get(recipe.precision, 0)
                cells.append(f"{share:.0%} in {recipe.precision}")
        cells.append(f"engine check {BuildView(manifest).check('engine').status}")
        if manifest.gpu:
            os.environ["TRTBUILD_CACHE_DIR"] = str(ours / "cache")
            print(" | ".join(cells), file=sys.stderr, flush=True)
            cells += compared(recipe, path, options)
    return " | ".join(cells)


def main() -> None:
    recipes = (trtbuild.load_recipe(path) for path in sorted(CHECKOUT.glob("configs/*.yaml")))
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--image", type=Path, help="a photograph, for the vision models on a GPU")
    parser.add_argument("--audio", type=Path, help="English speech, for the audio models on a GPU")
    parser.add_argument("--against", type=Path, help="another checkout of trtbuild")
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    names = options.names or [each.name for each in recipes if hub_name(each)]
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        rows = []
        for finished in as_completed([pool.submit(examine, name, options) for name in names]):
            rows.append(finished.result())
            print(rows[-1], flush=True)
    sys.exit(any("FAILED" in row or "WITHOUT" in row for row in rows))


if __name__ == "__main__":
    main()
