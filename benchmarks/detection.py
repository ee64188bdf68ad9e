"""From camera frames to boxes, against torch and torchvision around NVIDIA's plan of the network.

    python -m benchmarks.detection results.jsonl yolov8.onnx PHOTOS

The ONNX file is your own: a YOLOv8 detector with its raw head, and the input
`images: float32[batch, 3, 640, 640]`. The frames are the images in PHOTOS, as 720p BGR bytes
that lie on the GPU. NMS alone is timed on a crowded head of 8400 boxes and 80 classes. Each call
is waited for. It needs `nvidia-modelopt[onnx]` and torchvision.
"""

from __future__ import annotations

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.parser
import torch
import torch.nn.functional as F
import yaml
from PIL import Image
from torchvision.ops import batched_nms

import trtbuild
from benchmarks import autocast, racing
from benchmarks.racing import Ready, Timer

BATCHES = (1, 16)
HEIGHT, WIDTH, SIDE = 720, 1280, 640
SCORE, IOU, LIMIT = 0.25, 0.45, 100
FORMS = {"exact": {}, "rounds: 12": {"rounds": 12}}
PEER = "torchvision"
_BORDER = (SIDE - HEIGHT * SIDE // WIDTH) // 2
_CALLS = 100


@dataclass(frozen=True)
class Subject:
    form: str
    batch: int
    network: Path
    photos: Path

    def __str__(self) -> str:
        return f"{self.form}, batch {self.batch}"

    def frames(self) -> torch.Tensor:
        paths = islice(cycle(sorted(self.photos.iterdir())), self.batch)
        resized = [Image.open(each).convert("RGB").resize((WIDTH, HEIGHT)) for each in paths]
        return torch.tensor(np.stack(resized)[..., ::-1].copy()).cuda()

    def head(self) -> torch.Tensor:
        rng = np.random.default_rng(0)
        centres, sides = (rng.uniform(*r, (self.batch, 2, 8400)) for r in ((0, SIDE), (40, 160)))
        scores = rng.random((self.batch, 80, 8400)) ** 1000
        return torch.tensor(np.concatenate([centres, sides, scores], 1), dtype=torch.float).cuda()

    def timer(self, task: str, call: Callable[[], Any], count: Callable[[Any], Any]) -> Timer:
        row = {"task": task, "form": self.form, "batch": self.batch, "boxes": int(count(call()))}
        racing.waited([call] * 10)
        return lambda: row | {"ms": statistics.median(racing.waited([call] * _CALLS))}


def ours(subject: Subject, folder: Path) -> Ready:
    engine = _engine(
        subject,
        folder,
        model={"onnx": str(subject.network)},
        inputs={"images": {"shape": ["batch", 3, SIDE, SIDE]}},
        preprocess={
            "images": {
                "dtype": "uint8",
                "layout": "nhwc",
                "channel_order": "bgr",
                "letterbox": SIDE,
            }
        },
        profiles=[{"batch": subject.batch, "frame_height": HEIGHT, "frame_width": WIDTH}],
        data={"images": str(subject.photos)},
        precision="fp16",
    )
    yield subject.timer("frames to boxes", partial(engine, images=subject.frames()), _counted)


def our_nms(subject: Subject, folder: Path) -> Ready:
    shape, head = f"float[{subject.batch}, 84, 8400]", subject.head()
    text = f"main ({shape} x) => ({shape} head) {{ head = Identity(x) }}"
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> {text}')
    onnx.save(model, folder / "head.onnx")
    np.save(folder / "head.npy", head.cpu().numpy())
    engine = _engine(subject, folder, model={"onnx": "head.onnx"}, data="head.npy")
    yield subject.timer("NMS alone", partial(engine, x=head), _counted)


def theirs(subject: Subject, folder: Path) -> Ready:
    frames = subject.frames()
    example = {"images": _letterboxed(frames[:1]).cpu().numpy()}
    exact = {"images": [[subject.batch, 3, SIDE, SIDE]] * 3}
    engine = trtbuild.Engine(*autocast.plans(subject.network, example, [exact], folder))
    offsets = torch.tensor([0, _BORDER] * 2).cuda()

    def detect() -> list[tuple[torch.Tensor, ...]]:
        (head,) = engine(images=_letterboxed(frames)).values()
        return [((boxes - offsets) * (WIDTH / SIDE), *rest) for boxes, *rest in _suppressed(head)]

    def count(detections: list[tuple[torch.Tensor, ...]]) -> int:
        return sum(len(boxes) for boxes, *_ in detections)

    yield subject.timer("frames to boxes", detect, count)
    yield subject.timer("NMS alone", partial(_suppressed, subject.head()), count)


def _engine(subject: Subject, folder: Path, **keys: Any) -> trtbuild.Engine:
    nms = {"format": "yolov8", "score": SCORE, "iou": IOU, "limit": LIMIT, **FORMS[subject.form]}
    (folder / "net.yaml").write_text(yaml.safe_dump(keys | {"postprocess": {"nms": nms}}))
    trtbuild.build(folder / "net.yaml", folder / "build")
    return trtbuild.Engine(folder / "build" / "net.plan", warm_up=True)


def _counted(outputs: dict[str, torch.Tensor]) -> torch.Tensor:
    return outputs["num_detections"].sum()


def _letterboxed(frames: torch.Tensor) -> torch.Tensor:
    pixels = frames.permute(0, 3, 1, 2).float()
    resized = F.interpolate(pixels, (SIDE - 2 * _BORDER, SIDE), mode="bilinear")
    return F.pad(resized.flip(1), (0, 0, _BORDER, _BORDER), value=114) / 255


def _suppressed(head: torch.Tensor) -> list[tuple[torch.Tensor, ...]]:
    centres, halves = head[:, :2], head[:, 2:4] / 2
    corners = torch.cat([centres - halves, centres + halves], 1).transpose(1, 2)
    detections = []
    for boxes, scores, classes in zip(corners, *head[:, 4:].max(1), strict=True):
        chosen = (scores > SCORE).nonzero()[:, 0]
        kept = chosen[batched_nms(boxes[chosen], scores[chosen], classes[chosen], IOU)[:LIMIT]]
        detections.append((boxes[kept], scores[kept], classes[kept]))
    return detections


def main() -> None:
    parser = racing.parser_for(__doc__)
    parser.add_argument("network", type=Path)
    parser.add_argument("photos", type=Path)
    args = parser.parse_args()
    work = [
        (route, Subject(form, batch, args.network.absolute(), args.photos.absolute()))
        for route, forms in ((ours, FORMS), (our_nms, FORMS), (theirs, [PEER]))
        for form in forms
        for batch in BATCHES
    ]
    rows = racing.race(work, args.results, args.minutes)
    cells = {(row["task"], row["batch"], row["form"]): row for row in rows}

    def cell(task: str, batch: int, form: str) -> str:
        own, peer = cells.get((task, batch, form)), cells.get((task, batch, PEER))
        ratio = f", {peer['ms'] / own['ms']:.2f}x" if own and peer and own is not peer else ""
        return f"{own['ms']:.2f}{ratio} ({own['boxes']})" if own else ""

    racing.print_table(
        ["ms, speed-up (boxes)", "Batch", PEER, *FORMS],
        (
            [task, str(batch), *(cell(task, batch, form) for form in (PEER, *FORMS))]
            for task, batch in sorted({key[:2] for key in cells})
        ),
    )


if __name__ == "__main__":
    main()
