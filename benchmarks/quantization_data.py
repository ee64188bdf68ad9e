"""Real samples for the pretrained models, from what is installed already.

The photographs ship with scikit-image, whose `skimage.data` credits each. The sentences are those
of Python's language reference, which ships as `pydoc_data`.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from importlib import resources
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
from PIL import Image

HUB = {"resnet50": "microsoft/resnet-50", "minilm": "sentence-transformers/all-MiniLM-L6-v2"}
PROFILES = {
    "resnet50": [{"batch": [1, 8, 32]}],
    "minilm": [{"batch": [1, 8, 32], "sequence": [1, 128, 512]}],
}
PHOTOGRAPHS = """astronaut.png brick.png camera.png chelsea.png clock_motion.png coffee.png
coins.png grass.png gravel.png hubble_deep_field.jpg motorcycle_left.png rocket.jpg""".split()
Sample = dict[str, Any]


def samples(model: str, count: int, *, unseen: bool = False) -> Iterator[Sample]:
    """Yield samples to calibrate on or, with `unseen`, different ones to score on."""
    return (_crops if model == "resnet50" else _sentences)(count, unseen)


def write(model: str, count: int, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for number, sample in enumerate(samples(model, count)):
        np.savez(folder / f"{number:04}.npz", **sample)
    return folder


def _crops(count: int, unseen: bool) -> Iterator[Sample]:
    """Yield square crops of 50 to 100% of a photograph's shorter side."""
    rng = np.random.default_rng(int(unseen))
    folder = resources.files("skimage") / "data"
    images = [Image.open(folder / name).convert("RGB") for name in PHOTOGRAPHS]
    for number in range(count):
        image = images[(number + number // len(images)) % len(images)]
        side = int(min(image.size) * rng.uniform(0.5, 1))
        left, top = (rng.integers(size - side + 1) for size in image.size)
        crop = image.crop((left, top, left + side, top + side))
        pixels = np.asarray(crop.resize((224, 224), Image.Resampling.BILINEAR)) / 255
        values = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        yield {"pixel_values": np.ascontiguousarray(values.transpose(2, 0, 1)[None], np.float32)}


def _sentences(count: int, unseen: bool) -> Iterator[Sample]:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_pretrained(HUB["minilm"])
    tokenizer.no_padding()
    paragraphs = (" ".join(p.split()) for text in topics.values() for p in text.split("\n\n"))
    parts = (part for paragraph in paragraphs for part in re.split(r"(?<=\.) ", paragraph))
    sentences = sorted({part for part in parts if re.fullmatch(r"[A-Z][a-z]* [^=>|]{12,}\.", part)})
    np.random.default_rng(0).shuffle(sentences)
    for sentence in sentences[int(unseen) :: 2][:count]:
        ids = np.array([tokenizer.encode(sentence).ids], np.int64)
        yield {"input_ids": ids, "attention_mask": np.ones_like(ids)}
