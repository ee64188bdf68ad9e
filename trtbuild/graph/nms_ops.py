"""Builds batched non-maximum suppression (NMS) out of standard ONNX ops, with fixed shapes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trtbuild.graph.formula import Formula
from trtbuild.graph.ops import Ops

OUT = float(np.finfo(np.float32).min)
"""The score that marks a box as padding, below the threshold, or already suppressed."""
_MAX_UNROLLED = 300  # NMS steps; unrolling more takes minutes to compile
BLOCK = 256
"""How many boxes one trip of `in_blocks` compares with all the others."""
_SURE_ROUNDS = 5  # This must be odd, so that greedy NMS keeps every box that `_survivors` leaves.


@dataclass(frozen=True)
class Candidates:
    """The boxes that enter NMS, as float32 tensors of the shape [lists, boxes].

    NMS runs independently on each list, which holds the boxes of one image or one image and class.
    """

    corners: Sequence[gs.Tensor]
    """The four box coordinates: the two minima, then the two maxima."""
    scores: gs.Tensor
    labels: gs.Tensor | None = None
    """Class labels. If given, only boxes of the same class suppress each other."""

    def best(self, op: Formula, count: int) -> tuple[Candidates, gs.Tensor]:
        """Return exactly `count` boxes, sorted by descending score, and their original indices."""
        boxes = op.size(self.scores, 1)
        padded = op.pad(self.scores, {1: (0, op.Max(op.Sub(count, boxes), 0))}, OUT)
        scores, order = op.TopK(padded, [count], outputs=2, axis=1)
        scores.shape = order.shape = [self.scores.shape[0], count]
        order = op.Min(order, op.Sub(boxes, 1))
        corners = [op.GatherElements(each, order, axis=1) for each in self.corners]
        labels = self.labels and op.GatherElements(self.labels, order, axis=1)
        return Candidates(corners, scores, labels), order


ExactForm = Callable[[Formula, Candidates, float, int], tuple[gs.Tensor, gs.Tensor]]
"""A function that builds exact greedy NMS, such as `box_by_box` or `in_blocks`."""


def box_by_box(
    op: Formula, boxes: Candidates, iou: float, limit: int
) -> tuple[gs.Tensor, gs.Tensor]:
    """Build greedy NMS that needs little memory: unrolled for a small `limit`, else as a Loop."""
    form = greedy if limit <= _MAX_UNROLLED else greedy_in_a_loop
    return form(op, boxes, iou, limit)


def greedy(op: Formula, boxes: Candidates, iou: float, limit: int) -> tuple[gs.Tensor, gs.Tensor]:
    """Build greedy NMS as `limit` unrolled steps, each of which keeps at most one box.

    Each step takes the best remaining box and suppresses the boxes that overlap it. The steps are
    unrolled because a CUDA graph cannot contain a Loop. Return the indices of the kept boxes and a
    mask of the valid ones, both of the shape [batch, limit].
    """
    columns, scores, picks = _columns(op, boxes, iou), boxes.scores, []
    places = op.cast(op.positions(scores, 1), np.int32)
    for _ in range(limit):
        pick, scores = _step(op, columns, places, scores, iou)
        picks.append(pick)
    return _with_filled(op, op.Concat(*picks, axis=1))


def greedy_in_a_loop(
    op: Formula, boxes: Candidates, iou: float, limit: int
) -> tuple[gs.Tensor, gs.Tensor]:
    """Build greedy NMS as an ONNX Loop that stops after `limit` boxes, or when none is left."""
    columns, places = _columns(op, boxes, iou), op.cast(op.positions(boxes.scores, 1), np.int32)
    unpicked = op.Expand(np.int32(-1), op.shape(op.size(boxes.scores, 0), limit))
    carried: list[tuple[str, Any, Any]] = [("step", np.int64, []), ("goes_on", bool, [])]
    carried += [("scores", np.float32, boxes.scores.shape), ("picks", np.int32, unpicked.shape)]
    step, _, scores, picks = inputs = [
        gs.Variable(f"{op.stem}/loop/{name}", dtype, shape) for name, dtype, shape in carried
    ]
    body = Formula(gs.Graph([], inputs, name="step", opset=op.graph.opset), f"{op.stem}/body")
    pick, scores = _step(body, columns, places, scores, iou)
    picks = body.Where(body.Equal(np.arange(limit), step), pick, picks)
    keep_going = body.Greater(body.ReduceMax(scores, keepdims=0), OUT)
    body.graph.outputs = [keep_going, scores, picks]
    _, picks = op.Loop(np.int64(limit), True, boxes.scores, unpicked, outputs=2, body=body.graph)
    picks.dtype, picks.shape = unpicked.dtype, unpicked.shape
    return _with_filled(op, picks)


def in_blocks(
    op: Formula, boxes: Candidates, iou: float, limit: int
) -> tuple[gs.Tensor, gs.Tensor]:
    """Build exact greedy NMS as an ONNX Loop whose every trip decides a block of the best boxes.

    A trip keeps the boxes of its block that are sure to stay, and drops all that they overlap. The
    Loop ends when no box is left that could enter the result, which is usually after one trip.
    """
    columns, places = _columns(op, boxes, iou), op.cast(op.positions(boxes.scores, 1), np.int32)
    size = op.shape(op.size(boxes.scores, 0), limit)
    start = boxes.scores, op.Expand(np.float32(OUT), size), op.Expand(np.int32(0), size)
    types: list[tuple[Any, Any]] = [(np.int64, []), (bool, [])]
    types += [(each.dtype, each.shape) for each in start]
    inputs = [gs.Variable(f"{op.stem}/loop/{index}", *each) for index, each in enumerate(types)]
    body = Formula(gs.Graph([], inputs, name="block", opset=op.graph.opset), f"{op.stem}/body")
    undecided, kept_scores, picks = inputs[2:]

    block, order = Candidates(columns, undecided).best(body, BLOCK)
    is_better = np.triu(np.ones((BLOCK, BLOCK), bool), 1)
    stays = _survivors(body, block.corners, block.scores, is_better, iou, _SURE_ROUNDS)
    is_kept, order = body.Greater(stays, 0.0), body.cast(order, np.int32)

    rows = [body.Unsqueeze(each, [2]) for each in block.corners]
    covers = _overlap(body, rows, [body.Unsqueeze(each, [1]) for each in columns], iou)
    covers = body.Or(covers, body.Equal(body.Unsqueeze(order, [2]), places))
    covers = body.cast(body.And(covers, body.Unsqueeze(is_kept, [2])), np.float32)
    is_decided = body.Greater(body.ReduceMax(covers, axes=[1], keepdims=0), 0.0)
    undecided = body.Where(is_decided, OUT, undecided)

    merged = body.Concat(kept_scores, body.Where(is_kept, block.scores, OUT), axis=1)
    kept_scores, ranks = body.TopK(merged, [limit], outputs=2, axis=1)
    picks = body.GatherElements(body.Concat(picks, order, axis=1), ranks, axis=1)
    may_enter = body.Greater(undecided, body.ReduceMin(kept_scores, axes=[1]))
    keep_going = body.Greater(body.ReduceMax(body.cast(may_enter, np.float32), keepdims=0), 0.0)
    body.graph.outputs = [keep_going, undecided, kept_scores, picks]

    # Every trip keeps the best box that is left, so `limit` trips are enough.
    results = op.Loop(np.int64(limit), True, *start, outputs=3, body=body.graph)
    for result, first in zip(results, start, strict=True):
        result.dtype, result.shape = first.dtype, first.shape
    _, kept_scores, picks = results
    kept_scores.shape = picks.shape = [boxes.scores.shape[0], limit]
    return op.cast(picks, np.int64), op.Greater(kept_scores, OUT)


def in_rounds(
    op: Formula, boxes: Candidates, iou: float, limit: int, rounds: int
) -> tuple[gs.Tensor, gs.Tensor]:
    """Build approximate NMS as a few matrix iterations, for a fixed number of sorted boxes.

    The result is exact if no chain of overlapping boxes is longer than `rounds`.
    """
    count, columns = boxes.scores.shape[1], _columns(op, boxes, iou)
    rank = np.arange(count, dtype=np.float32)
    # `Ops` does not fold constants. This matrix would be too large to store.
    is_better = Ops(op.graph, f"{op.stem}/ranks").Less(rank[:, None], rank)
    priority = op.Mul(_survivors(op, columns, boxes.scores, is_better, iou, rounds), count - rank)
    priority, picks = op.TopK(priority, [limit], outputs=2, axis=1)
    return picks, op.Greater(priority, 0.0)


def _survivors(
    op: Formula,
    columns: Sequence[gs.Tensor],
    scores: gs.Tensor,
    is_better: Any,
    iou: float,
    rounds: int,
) -> gs.Tensor:
    """Return 1 for each of the sorted boxes that is left after `rounds` rounds, and else 0.

    In each round, a box stays unless it overlaps a better box that stayed in the previous round.
    After an odd number of rounds, greedy NMS keeps every box that is left, and perhaps others.
    """
    rows, across = ([op.Unsqueeze(each, [axis]) for each in columns] for axis in (2, 1))
    suppresses = op.cast(op.And(_overlap(op, rows, across, iou), is_better), np.float32)
    stays = valid = op.Unsqueeze(op.cast(op.Greater(scores, OUT), np.float32), [1])
    for _ in range(rounds):
        stays = op.Relu(op.Sub(valid, op.MatMul(stays, suppresses)))
    return op.Squeeze(stays, [1])


def _step(
    op: Formula, columns: Sequence[gs.Tensor], places: gs.Tensor, scores: gs.Tensor, iou: float
) -> tuple[gs.Tensor, gs.Tensor]:
    """Run one NMS step. Return the best box's index (-1 if none is left) and the updated scores."""
    best = op.cast(op.ArgMax(scores, axis=1), np.int32)
    picked = [op.GatherElements(each, best, axis=1) for each in columns]
    is_suppressed = op.Or(_overlap(op, picked, columns, iou), op.Equal(places, best))
    is_real = op.Greater(op.GatherElements(scores, best, axis=1), OUT)
    return op.Where(is_real, best, -1), op.Where(is_suppressed, OUT, scores)


def _with_filled(op: Formula, picks: gs.Tensor) -> tuple[gs.Tensor, gs.Tensor]:
    return op.cast(op.Max(picks, 0), np.int64), op.GreaterOrEqual(picks, 0)


def _columns(op: Formula, boxes: Candidates, iou: float) -> list[gs.Tensor]:
    """Return the per-box values that `_overlap` needs: corners, area * `iou`, and any labels."""
    width, height = (op.Relu(op.Sub(boxes.corners[i + 2], boxes.corners[i])) for i in (0, 1))
    return [*boxes.corners, op.Mul(op.Mul(width, height), iou), *filter(None, [boxes.labels])]


def _overlap(
    op: Formula, one: Sequence[gs.Tensor], other: Sequence[gs.Tensor], iou: float
) -> gs.Tensor:
    """Test `intersection / union > iou`, rearranged to avoid a division by zero."""
    width, height = (
        op.Relu(op.Sub(op.Min(one[i + 2], other[i + 2]), op.Max(one[i], other[i]))) for i in (0, 1)
    )
    is_over = op.Greater(op.Mul(op.Mul(width, height), 1 + iou), op.Add(one[4], other[4]))
    return op.And(is_over, op.Equal(one[5], other[5])) if len(one) > 5 else is_over
