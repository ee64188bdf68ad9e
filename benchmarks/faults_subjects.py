"""For each network: its recipe, the inputs that it meets in use, and what its user reads."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import faults_networks as networks
import numpy as np
import onnx
import torch
import yaml

Array = np.ndarray
Draw = Callable[[np.random.Generator, tuple[int, ...]], Array]
SAMPLES = 32


def _noise(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    return rng.standard_normal(shape)


def _zeros(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    return np.zeros(shape)


def _images(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Draw patches of colour with noise on them. One image in twenty is blank."""
    patches = rng.random((*shape[:2], shape[2] // 4, shape[3] // 4)).repeat(4, 2).repeat(4, 3)
    return (0.7 * patches + 0.3 * rng.random(shape)) * (rng.random((shape[0], 1, 1, 1)) > 0.05)


def _audio(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """Draw a tone in noise, at any volume. One clip in twenty is silent."""
    rows = (shape[0], 1)
    tone = np.sin(np.arange(shape[1]) * rng.uniform(0.05, 2, rows)) + rng.normal(0, 0.5, shape)
    return (tone * rng.uniform(0.05, 0.5, rows) * (rng.random(rows) > 0.05)).clip(-1, 1)


def _prefix(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    return np.arange(shape[1]) < rng.integers(1, shape[1] + 1, (shape[0], 1))


def _positions(rng: np.random.Generator, shape: tuple[int, ...]) -> Array:
    return rng.integers(networks.POSITIONS - shape[1], size=(shape[0], 1)) + np.arange(shape[1])


@dataclass(frozen=True)
class Input:
    shape: tuple[int | str, ...]
    draw: Draw = _noise
    dtype: str = "float32"
    range: tuple[float, float] | None = None
    up_to: str | None = None
    """The dimension that its values are lengths of."""


def _integers(shape: tuple[int | str, ...], end: int) -> Input:
    return Input(shape, lambda rng, sizes: rng.integers(end, size=sizes), "int64", (0, end))


@dataclass(frozen=True)
class Subject:
    network: type[torch.nn.Module]
    inputs: Mapping[str, Input]
    profile: Mapping[str, tuple[int, int, int, int]] = field(default_factory=dict)
    """The min, opt, max and step of each dimension but the batch."""
    read: Callable[..., list[Array]] = lambda *outputs: list(outputs)
    """Computes, from the outputs, the quantities that a user looks at."""
    has_data: bool = False
    """Whether the recipe gives samples. If not, trtbuild makes up its own."""
    state: Sequence[str] = ()
    """The inputs that the outputs after the first one feed, in their order."""
    longest_result: int = 0
    """For a model that is split where its length is computed, the max of that length."""

    @property
    def name(self) -> str:
        return self.network.__name__

    @property
    def precisions(self) -> tuple[str, ...]:
        return ("fp32", "fp16", "int8") if self.has_data else ("fp32", "fp16")

    @property
    def spans(self) -> dict[str, tuple[int, int, int, int]]:
        has_batch = any("batch" in each.shape for each in self.inputs.values())
        return ({"batch": (1, 4, 8, 1)} if has_batch else {}) | dict(self.profile)

    @property
    def opt(self) -> dict[str, int]:
        return {name: span[1] for name, span in self.spans.items()}

    def draw(self, rng: np.random.Generator, sizes: Mapping[str, int] | None = None) -> Any:
        """Draw valid inputs, at these sizes or at any in the profile."""
        sizes = sizes or self._sizes(rng)
        arrays = {}
        for name, each in self.inputs.items():
            shape = tuple(sizes.get(size, size) for size in each.shape)
            longest = sizes.get(each.up_to)
            values = rng.integers(1, longest + 1, shape) if longest else each.draw(rng, shape)
            arrays[name] = values.astype(each.dtype)
        return arrays

    def _sizes(self, rng: np.random.Generator) -> dict[str, int]:
        """Draw sizes. In one draw of eight they are all equal, where the profile allows that."""
        ranges = {n: range(low, high + 1, step) for n, (low, _, high, step) in self.spans.items()}
        shared = [size for size in range(2, 65) if all(size in each for each in ranges.values())]
        if len(ranges) > 1 and shared and rng.random() < 1 / 8:
            return dict.fromkeys(ranges, int(rng.choice(shared)))
        return {name: int(rng.choice(each)) for name, each in ranges.items()}

    def write(self, folder: Path, seed: int) -> Path:
        """Write the model with this seed's weights, its samples, and a recipe for them."""
        folder.mkdir(parents=True, exist_ok=True)
        torch.manual_seed(seed)
        rng, network = np.random.default_rng(seed), self.network().eval()
        example = tuple(map(torch.from_numpy, self.draw(rng, self.opt).values()))
        axes = {
            name: {axis: size for axis, size in enumerate(each.shape) if isinstance(size, str)}
            for name, each in self.inputs.items()
        }
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            options = {"input_names": list(axes), "dynamic_axes": axes, "opset_version": 18}
            # The tracing exporter takes a tenth of a second, and the other one several.
            torch.onnx.export(network, example, folder / "net.onnx", dynamo=False, **options)
        spans = {
            name: dict(zip(("min", "opt", "max", "step"), span, strict=True))
            for name, span in self.spans.items()
        }
        recipe = {
            "model": {"onnx": "net.onnx"},
            "target": "tensorrt-10.16",
            "inputs": {n: {"range": list(i.range)} for n, i in self.inputs.items() if i.range},
            "profiles": [spans] if spans else [],
        }
        graph = onnx.load(folder / "net.onnx").graph
        if self.state:
            recipe["state"] = dict(zip(self.state, (o.name for o in graph.output[1:]), strict=True))
        if self.longest_result:
            recipe["split"] = [next(n.input[1] for n in graph.node if n.op_type == "Range")]
            spans["length"] = {
                "min": 1,
                "opt": self.longest_result // 2,
                "max": self.longest_result,
            }
        if self.has_data:
            drawn = [self.draw(rng, self.opt | {"batch": 1}) for _ in range(SAMPLES)]
            stacked = {name: np.concatenate([each[name] for each in drawn]) for name in axes}
            np.savez(folder / "samples.npz", **stacked)
            recipe["data"] = "samples.npz"
        (folder / "net.yaml").write_text(yaml.safe_dump(recipe, sort_keys=False))
        return folder / "net.yaml"


def _best_boxes(rows: Array) -> list[Array]:
    """Weigh each box by its score's lead over the last one, so that a near tie changes nothing."""
    boxes, scores = rows[..., :4], rows[..., 4:]
    return [scores, (boxes * (scores - scores[:, -1:])).sum(1)]


_TEXT = ("batch", "sequence")
IMAGE = {"image": Input(("batch", 3, "height", "width"), _images, range=(0, 1))}
FIXED_IMAGE = {"image": Input((1, 3, 32, 32), _images, range=(0, 1))}
IDS = {"input_ids": _integers(_TEXT, networks.WORDS)}
TEXT = IDS | {"attention_mask": Input(_TEXT, _prefix, "int64")}
AUDIO = {"audio": Input(("batch", "samples"), _audio, range=(-1, 1))}
CACHE = Input(("batch", 4, "past", 8))
FRAMES = {"height": (16, 24, 40, 8), "width": (16, 32, 40, 8)}
SEQUENCE = {"sequence": (2, 12, 32, 1)}
DURATION = {"samples": (128, 256, 512, 32)}


def _position_ids(shape: tuple[int | str, ...]) -> dict[str, Input]:
    return {"position_ids": Input(shape, _positions, "int64", (0, networks.POSITIONS))}


SUBJECTS = (
    Subject(networks.ResNet, IMAGE, FRAMES, has_data=True),
    Subject(networks.MobileNet, IMAGE, FRAMES),
    Subject(networks.UNet, IMAGE, FRAMES),
    Subject(networks.LabelMap, IMAGE, FRAMES, lambda y: [y == k for k in range(4)], True),
    Subject(networks.DefectMask, IMAGE, FRAMES),
    Subject(networks.TextDetector, IMAGE, FRAMES, has_data=True),
    Subject(networks.Yolo, IMAGE, FRAMES, lambda y: [y[:, :4], y[:, 4:]]),
    Subject(networks.BestBoxes, IMAGE, FRAMES, _best_boxes, has_data=True),
    Subject(networks.Detr, IMAGE, FRAMES, has_data=True),
    Subject(networks.Keypoints, FIXED_IMAGE, {}, lambda y: [y[:, k::3] for k in range(3)]),
    Subject(networks.Upscaler, IMAGE, FRAMES, has_data=True),
    Subject(
        networks.Diffusion,
        {"sample": Input(("batch", 4, 8, 8)), "timestep": _integers(("batch",), 1000)},
    ),
    Subject(networks.Vit, FIXED_IMAGE, has_data=True),
    Subject(networks.Bert, TEXT, SEQUENCE),
    Subject(networks.Embedder, TEXT, SEQUENCE, has_data=True),
    Subject(
        networks.Reranker,
        TEXT | {"token_type_ids": Input(_TEXT, lambda *draw: ~_prefix(*draw), "int64")},
        SEQUENCE,
    ),
    Subject(networks.Decoder, IDS | _position_ids(_TEXT), SEQUENCE),
    Subject(
        networks.DecoderStep,
        {"input_ids": _integers(("batch", 1), networks.WORDS)}
        | _position_ids(("batch", 1))
        | {"keys": CACHE, "values": CACHE},
        {"past": (1, 24, 64, 1)},
        lambda logits, *caches: [logits, *caches, *(each[:, :, -1] for each in caches)],
    ),
    Subject(
        networks.Policy,
        {
            "state": Input(("batch", 24)),
            "legal": Input(("batch", 12), lambda rng, shape: rng.random(shape) < 0.7, "bool"),
        },
        read=lambda logits, worth: [logits > -1e4, np.where(logits > -1e4, logits, 0), worth],
    ),
    Subject(networks.Tagger, TEXT, SEQUENCE, has_data=True),
    Subject(networks.VoiceDetector, AUDIO | {"state": Input(("batch", 16))}, DURATION),
    Subject(networks.KeywordSpotter, AUDIO, DURATION, has_data=True),
    Subject(networks.Denoiser, AUDIO, DURATION),
    Subject(
        networks.Transcriber,
        {
            "features": Input(("batch", "frames", 16)),
            "lengths": Input(("batch",), dtype="int64", up_to="frames"),
        },
        {"frames": (4, 20, 40, 1)},
        has_data=True,
    ),
    Subject(
        networks.Recommender,
        {"items": _integers(("batch", 4), networks.WORDS), "counts": Input(("batch", 6))},
    ),
    Subject(
        networks.Forecaster,
        {"history": Input(("batch", "steps", 4))},
        {"steps": (4, 16, 48, 1)},
        lambda y: list(y.T),
        has_data=True,
    ),
    Subject(
        networks.OffsetLogits,
        {"features": Input(("batch", 24))},
        read=lambda y: [y - y.mean(-1, keepdims=True)],
        has_data=True,
    ),
    Subject(
        networks.Prices, {"features": Input(("batch", 24))}, read=lambda y: [y[:, :31], y[:, 31:]]
    ),
    Subject(
        networks.TwoMasks,
        IDS | dict.fromkeys(("query_mask", "key_mask"), Input(_TEXT, _prefix, "int64")),
        SEQUENCE,
    ),
    Subject(networks.Hasher, {"ids": _integers(("batch", 256), 30_000)}),
    Subject(
        networks.Tracker,
        {
            "x": Input((1, 16)),
            "hidden": Input((1, 16), _zeros),
            "total": Input((1, 16), _zeros),
            "count": Input((1, 1), _zeros),
        },
        read=lambda y, *state: [y],
        state=("hidden", "total", "count"),
    ),
    Subject(
        networks.Speaker,
        {
            "phonemes": Input((1, "count", 16)),
            "durations": Input((1, "count"), lambda rng, s: rng.integers(1, 5, s), "int64", (1, 5)),
        },
        {"count": (2, 8, 16, 1)},
        longest_result=64,
    ),
)
