"""The post-processing of single-shot detectors, as TFLite and Arm NN define it."""

import math
from collections.abc import Sequence
from functools import singledispatch
from typing import NamedTuple

import numpy as np

from ulna.errors import ModelError
from ulna.extents import span
from ulna.ir import FLOAT32, Value
from ulna.ops import Builder, NonMaxSuppression
from ulna.ops.checks import require
from ulna.records import record


@record
class DetectionOptions:
    max_detections: int
    num_classes: int
    score_threshold: float
    iou_threshold: float
    scales: tuple[float, float, float, float]
    """What the encoded y, x, height and width were multiplied by."""
    max_classes_per_detection: int = 1
    detections_per_class: int = 100
    regular: bool = False
    """Whether each class suppresses boxes by itself. Otherwise a box competes with its best score."""
    decodes_in_float64: bool = False
    """As LiteRT does, which shows in the last bit of a box."""


class Detections(NamedTuple):
    """Float32 tensors of `max_detections * max_classes_per_detection` places. Unused places hold zeros."""

    boxes: Value
    """`[batch, places, 4]`: top, left, bottom, right."""
    classes: Value
    scores: Value
    number: Value


@singledispatch  # so that the writer of a format with such a layer can keep it whole
def detect(b: Builder, encodings: Value, scores: Value, anchors: Value, options: DetectionOptions) -> Detections:
    """Decode and choose boxes, from `encodings[batch, n, 4 or more]`, `scores[batch, n, classes]` and `anchors[n, 4]`.

    The scores may begin with a background class, which is dropped.
    """
    fits = encodings.rank == scores.rank == 3 and encodings.shape[:2] == scores.shape[:2] and encodings.shape[2] >= 4
    if not fits or anchors.shape != (scores.shape[1], 4) or not scores.type.size:
        shapes = [list(x.shape) for x in (encodings, scores, anchors)]
        raise ModelError("box encodings {}, scores {} and anchors {} don't fit together".format(*shapes))
    background = scores.shape[2] - options.num_classes
    require(background in (0, 1), f"scores for {scores.shape[2]} classes don't fit {options.num_classes} classes")
    counts = options.num_classes, options.max_detections, options.max_classes_per_detection
    require(min(counts) > 0, "the numbers of classes and detections must be positive")
    require(0 < options.iou_threshold <= 1, f"an overlap threshold of {options.iou_threshold} is not in (0, 1]")

    def one_image(inner: Builder, image: Sequence[Value]) -> Detections:
        encoded, scored = image
        boxes = _decode(inner, encoded, anchors, options)
        scored = inner.slice(scored, 1, span(background, scored.shape[1]))
        return (_regular_nms if options.regular else _fast_nms)(inner, boxes, scored, options)

    return Detections(*b.for_each(one_image, [encodings, scores]))


def _decode(b: Builder, encodings: Value, anchors: Value, options: DetectionOptions) -> Value:
    """Corners, from centres and sizes relative to the anchors. The long axis goes last, for vector code."""

    def rows(x: Value) -> Value:
        real = b.cast(b.transpose(x, (1, 0)), FLOAT32)
        return b.cast(real, np.float64) if options.decodes_in_float64 else real

    encoded = b.div(rows(b.slice(encodings, 1, range(4))), np.reshape(options.scales, (4, 1)))
    shift, growth = b.split(encoded, 0, (2, 2))
    anchor_centre, anchor_size = b.split(rows(anchors), 0, (2, 2))
    centre = b.cast(b.add(b.mul(shift, anchor_size), anchor_centre), FLOAT32)
    half = b.cast(b.mul(b.map("exp", growth), b.mul(anchor_size, 0.5)), FLOAT32)
    return b.transpose(b.concat([b.sub(centre, half), b.add(centre, half)], 0), (1, 0))


def _best(b: Builder, scores: Value, count: int) -> Value:
    """The places of each row's `count` best scores: a suppression among boxes that never overlap."""
    points = b.full((scores.shape[1], 4), 0, FLOAT32)
    return b.apply(NonMaxSuppression(count, -math.inf, 1), points, scores)


def _fast_nms(b: Builder, boxes: Value, scores: Value, options: DetectionOptions) -> Detections:
    """One suppression, by each box's best score. A box that survives is listed once for each of its best classes."""
    count, each = options.max_detections, options.max_classes_per_detection
    best_scores = b.reshape(b.cast(b.reduce("max", scores, [1]), FLOAT32), (1, -1))
    picks = b.apply(NonMaxSuppression(count, options.score_threshold, options.iou_threshold), boxes, best_scores)
    picks = b.reshape(picks, [count])
    rows = b.cast(b.gather(scores, picks, 0), FLOAT32)
    classes = _best(b, rows, each)
    used = b.map("greater_equal", b.map("min", b.unsqueeze(picks, [1]), classes), 0)
    chosen = b.broadcast(b.unsqueeze(b.gather(boxes, picks, 0), [1]), (count, each, 4))
    return _results(b, used, chosen, classes, b.gather(rows, classes, 1, batch_axes=1), picks, count * each)


def _regular_nms(b: Builder, boxes: Value, scores: Value, options: DetectionOptions) -> Detections:
    """A suppression for each class, and then the best of all that survive."""
    count = options.max_detections
    each = min(options.detections_per_class, count)
    require(each > 0, "the number of detections per class must be positive")
    scores = b.cast(b.transpose(scores, (1, 0)), FLOAT32)
    picks = b.apply(NonMaxSuppression(each, options.score_threshold, options.iou_threshold), boxes, scores)
    candidates = b.select(b.map("less", picks, 0), math.nan, b.gather(scores, picks, 1, batch_axes=1))
    best = b.reshape(_best(b, b.reshape(candidates, (1, -1)), count), [count])
    chosen = b.gather(boxes, b.gather(b.reshape(picks, [-1]), best, 0), 0)
    best_scores = b.gather(b.reshape(candidates, [-1]), best, 0)
    used = b.map("greater_equal", best, 0)
    return _results(b, used, chosen, b.div(best, each), best_scores, best, count * options.max_classes_per_detection)


def _results(
    b: Builder, used: Value, boxes: Value, classes: Value, scores: Value, picks: Value, places: int
) -> Detections:
    def listed(x: Value, *item: int) -> Value:
        mask = b.reshape(used, (-1, *[1] * len(item)))
        x = b.select(mask, b.reshape(b.cast(x, FLOAT32), (-1, *item)), 0)
        return b.pad(x, [(0, places - x.shape[0]), *[(0, 0)] * len(item)])

    number = b.reduce("sum", b.cast(b.map("greater_equal", picks, 0), FLOAT32), [0], keep_axes=False)
    return Detections(listed(boxes, 4), listed(classes), listed(scores), number)
