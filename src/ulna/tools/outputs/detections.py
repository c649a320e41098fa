"""A detector's outputs as a list of objects."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from ulna.ir import Array
from ulna.ops.detection import overlaps
from ulna.records import record
from ulna.tools.inputs.images import Scene

BoxOrder: TypeAlias = Literal["xyxy", "yxyx", "cxcywh"]

_MOST_OVERLAP = 0.45
_FEWEST_ANCHORS = 100
_YOLO_STRIDES = (8, 16, 32)
_LARGEST_FRACTION = 2
"""A box that is given in fractions of the picture may reach past its edge, but not as far as this."""


@dataclass(frozen=True)
class Detection:
    index: int
    label: str | None
    score: float
    box: tuple[int, int, int, int]
    """Left, top, right and bottom, in the pixels of the upright picture."""


@record
class Candidates:
    """Boxes as the model gave them, each with its best class and that class's score."""

    boxes: Array
    classes: Array
    scores: Array
    order: BoxOrder
    class_count: int | None = None
    """Known if the model scores every class. Such a model also leaves its duplicate boxes in."""


def _in_pixels(boxes: Array) -> bool:
    """Whether boxes are in pixels rather than fractions. Rows of zeros are only padding, and don't count."""
    reach = np.abs(boxes).max(1)
    return bool(reach.any() and np.median(reach[reach > 0]) > _LARGEST_FRACTION)


def _are_probabilities(scores: Array) -> bool:
    return bool(np.all((scores >= 0) & (scores <= 1.001)))


def _are_indices(numbers: Array) -> bool:
    return bool(np.all(np.isfinite(numbers) & (numbers == np.rint(numbers))))


def _listed(arrays: Sequence[Array]) -> Candidates | None:
    """Boxes, classes, scores and perhaps a count, in any order: TFLite's detectors, and torchvision's."""
    places = [place for place, array in enumerate(arrays) if array.ndim > 1 and array.shape[-1] == 4]
    if len(arrays) not in (3, 4) or not places:
        return None
    place = max(places, key=lambda place: arrays[place].ndim)
    boxes, others = arrays[place], [*arrays[:place], *arrays[place + 1 :]]
    columns = [array.ravel() for array in others if array.shape == boxes.shape[:-1]]
    counts = [array.item() for array in others if array.shape != boxes.shape[:-1] and array.size == 1]
    if len(columns) != 2 or len(counts) != len(arrays) - 3 or boxes.shape[:-2] not in ((), (1,)):
        return None
    # Either column may be the classes. Integers are tried first, and then the usual order: TensorFlow 1 writes
    # boxes, classes, scores, and TensorFlow 2 puts the scores first.
    pairs = [columns, columns[::-1]] if place == 0 else [columns[::-1], columns]
    pairs.sort(key=lambda pair: pair[0].dtype.kind == "f")
    for classes, scores in pairs:
        if _are_indices(classes) and _are_probabilities(scores) and _are_indices(np.array(counts)):
            used = slice(max(int(counts[0]), 0) if counts else None)
            boxes = boxes.reshape(-1, 4)[used]
            is_tensorflow = counts and not _in_pixels(boxes)
            return Candidates(boxes, classes[used].astype(int), scores[used], "yxyx" if is_tensorflow else "xyxy")
    return None


def _best_classes(boxes: Array, scores: Array, order: BoxOrder, has_background: bool = False) -> Candidates:
    first = int(has_background)
    return Candidates(boxes, scores[:, first:].argmax(1) + first, scores[:, first:].max(1), order, scores.shape[1])


def _scored(arrays: Sequence[Array], order: BoxOrder | None) -> Candidates | None:
    """Boxes `[1, n, 4]`, and scores `[1, n, classes]`. After a softmax, class 0 is the background."""
    if len(arrays) != 2 or any(x.ndim != 3 or x.shape[:2] != (1, arrays[0].shape[1]) or not x.size for x in arrays):
        return None
    for (boxes,), (scores,) in (arrays, arrays[::-1]):
        if boxes.shape[1] != 4 or not _are_probabilities(scores):
            continue
        # Offsets from anchors have the same shape, but their second corner isn't past their first.
        if order or np.all(boxes[:, 2:] >= boxes[:, :2], 1).mean() > 0.95:
            is_softmax = scores.shape[1] > 1 and np.allclose(scores.sum(1), 1, atol=0.02)
            return _best_classes(boxes, scores, "xyxy", is_softmax)
    return None


def _yolo(arrays: Sequence[Array], size: tuple[int, int]) -> Candidates | None:
    """One table, with a column for each cell of three grids, or as in YOLOv5 three rows for each cell."""
    if len(arrays) != 1 or arrays[0].ndim != 3 or len(arrays[0]) != 1:
        return None
    table, cells = arrays[0][0], sum((size[0] // stride) * (size[1] // stride) for stride in _YOLO_STRIDES)
    if table.shape[1] == cells and len(table) > 4 and _are_probabilities(table[4:]):
        return _best_classes(table[:4].T, table[4:].T, "cxcywh")
    if len(table) == 3 * cells and table.shape[1] > 5 and _are_probabilities(table[:, 4:]):
        return _best_classes(table[:, :4], table[:, 4:5] * table[:, 5:], "cxcywh")
    return None


def candidates(arrays: Sequence[Array], size: tuple[int, int], order: BoxOrder | None = None) -> Candidates | None:
    """`arrays` are all the outputs, as real numbers, for one picture. `size` is the input's width and height."""
    if any(array.dtype.kind not in "iuf" for array in arrays):
        return None
    return _listed(arrays) or _scored(arrays, order) or _yolo(arrays, size)


def has_raw_boxes(arrays: Sequence[Array]) -> bool:
    """Whether the outputs are rows for many anchors, of which one has a box's four numbers."""
    if len(arrays) < 2 or any(x.ndim != 3 or x.shape[:2] != (1, arrays[0].shape[1]) for x in arrays):
        return False
    return arrays[0].shape[1] >= _FEWEST_ANCHORS and any(x.shape[2] == 4 for x in arrays)


def _corners(boxes: Array, order: BoxOrder) -> Array:
    if order == "cxcywh":
        return np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])
    return boxes[:, [1, 0, 3, 2]] if order == "yxyx" else boxes


def _without_duplicates(picks: Array, corners: Array, classes: Array) -> list[int]:
    """Non-max suppression within each class. `picks` are best first."""
    kept = []
    while picks.size:
        best, picks = picks[0], picks[1:]
        kept.append(best)
        with np.errstate(invalid="ignore", divide="ignore"):
            is_same = overlaps(corners[best], corners[picks]) > _MOST_OVERLAP
        picks = picks[~(is_same & (classes[picks] == classes[best]))]
    return kept


def detect(
    found: Candidates, scene: Scene, names: Sequence[str], threshold: float, order: BoxOrder | None
) -> tuple[list[Detection], str]:
    """The objects that score at least `threshold`, best first, and a note on how the boxes were read."""
    order, in_pixels = order or found.order, _in_pixels(found.boxes)
    corners = _corners(found.boxes.astype(np.float64), order) / (np.tile(scene.input_size, 2) if in_pixels else 1)
    ranking = np.argsort(-found.scores, kind="stable")
    picks = ranking[((found.scores >= threshold) & np.isfinite(corners).all(1))[ranking]]
    labels = dict(enumerate(names))
    detections = [
        Detection(int(found.classes[i]), labels.get(found.classes[i]), float(found.scores[i]), scene.box(corners[i]))
        for i in (_without_duplicates(picks, corners, found.classes) if found.class_count else picks)
    ]
    note = f"boxes read as {order}, in {'pixels' if in_pixels else 'fractions'} of the input"
    return detections, note + (", duplicates dropped" if found.class_count else "")
